"""Rejection ABC: keep the prior runs whose summaries fall nearest the data, then adjust them.

Runs are made in slices and only the nearest are held, so memory does not grow with the budget.
"""

from collections.abc import Iterator

import numpy as np

from pymc_scientist.base.validation import number_between, require_memory
from pymc_scientist.numerics.reduction import is_long
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.rejection import (
    Distance,
    Metric,
    adjusted,
    check_distance,
    default_accepted,
    peak_floats,
)
from pymc_scientist.simulation.engine import Runs

_RUNS_IN_SLICE = 100_000
_VALUES_IN_SLICE = 2**23


@register("abc", needs="simulator", tables=True)
def abc(
    problem: Problem,
    *,
    simulations: int = 20_000,
    epsilon: float | None = None,
    quantile: float | None = None,
    distance: Distance | None = None,
    adjust: bool = True,
) -> Draws:
    """Rejection ABC with regression adjustment, for cheap simulators and few parameters.

    Parameters
    ----------
    simulations : int
    epsilon : float, optional
        Accept the runs within this distance of the data.
    quantile : float, optional
        Or accept this share of the runs, the nearest. By default the share falls as the budget
        grows: 10% of 3,000 runs, and 5% of 30,000.
    distance : callable, optional
        ``distance(simulated, observed)`` on two summary vectors. By default Euclidean, with
        each summary scaled by its robust spread.
    adjust : bool
        Correct the accepted draws by regression for their remaining distance.
    """
    if epsilon is not None and quantile is not None:
        raise ValueError("Give either `epsilon` or `quantile`, not both.")
    check_distance(distance, problem.observed)
    table = problem.table_from_prior("abc")
    total = simulations + (0 if table is None else len(table))
    wanted, limit = default_accepted(total), float(np.finfo(float).max)
    if quantile is not None:
        wanted = max(1, round(total * number_between("quantile", quantile, 0, 1)))
    if epsilon is not None:
        wanted, limit = total, 0.0 if epsilon == 0 else number_between("epsilon", epsilon, 0)
    width = problem.layout.size + len(problem.observed)
    step = int(np.clip(_VALUES_IN_SLICE // width, 1000, _RUNS_IN_SLICE))
    # Learned summaries are learned again among the nearer runs, where they fit better.
    relearn = (
        is_long(len(problem.observed), problem.layout.size) and distance is None and epsilon is None
    )
    held = 5 * wanted if relearn else wanted
    scaled = min(total, max(step, held * relearn))
    require_memory(
        peak_floats(problem, min(total, 2 * held + step), scaled, wanted),
        f"Accepting up to {wanted:,} runs of {len(problem.observed):,} values",
    )

    slices = _slices(problem, table, total, step)
    runs = next(slices)
    metric = Metric(problem, runs, distance)
    parts = [_nearest(runs, metric(runs.summaries), held, limit)]
    for runs in slices:
        parts.append(_nearest(runs, metric(runs.summaries), held, limit))
        if sum(len(part) for part, _ in parts) > 2 * held:
            parts = [_nearest(*_joined(parts), held, limit)]
    runs, distances = _nearest(*_joined(parts), held, limit)
    del parts
    if relearn:
        metric = Metric(problem, runs, distance)
        runs, distances = _nearest(runs, metric(runs.summaries), wanted, limit)
    if not len(runs):
        raise ValueError(f"None of {total:,} runs was accepted. Raise `epsilon`, or leave it out.")

    theta, log_weights = runs.theta, None
    if adjust:
        theta, log_weights = adjusted(
            problem, theta, metric.gaps(runs.summaries), np.ones(len(runs))
        )
    record = {
        "acceptance_rate": len(runs) / total,
        "epsilon": distances.max() if epsilon is None else limit,
        "distance": ("accepted", distances),
        "unadjusted": (("accepted", "parameter"), runs.theta),
    }
    return Draws(theta, log_weights, record=record)


def _slices(problem: Problem, table: Runs | None, total: int, step: int) -> Iterator[Runs]:
    """The table's runs and then new ones, ``step`` at a time."""
    for start in range(0, total, step):
        parts = [] if table is None else [table[start : start + step]]
        if missing := min(step, total - start) - sum(map(len, parts)):
            parts.append(problem.prior_runs(missing))
        yield parts[0] if len(parts) == 1 else Runs.join(parts)


def _nearest(
    runs: Runs, distances: np.ndarray, count: int, limit: float
) -> tuple[Runs, np.ndarray]:
    """The nearest runs, in the order in which they were drawn."""
    rows = np.flatnonzero(distances <= limit)
    rows = np.sort(rows[np.argsort(distances[rows], kind="stable")[:count]])
    return runs[rows], distances[rows]


def _joined(parts: list[tuple[Runs, np.ndarray]]) -> tuple[Runs, np.ndarray]:
    return Runs.join([runs for runs, _ in parts]), np.concatenate([d for _, d in parts])
