"""Sequential ABC that keeps every run.

Each round proposes from a widened fit to the runs accepted so far, and the distance is scaled
afresh to the later rounds (Prangle, 2017). A run has the weight prior / proposal of its own
round. The rounds are independent estimates of one ABC posterior, so they are pooled, each in
proportion to its effective sample size.
"""

import numpy as np

from pymc_scientist.base.validation import require_memory, whole_number
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.ridge import Ridge, with_products
from pymc_scientist.numerics.scaling import squash
from pymc_scientist.numerics.weights import effective_size, normalise
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.rejection import (
    Distance,
    Metric,
    adjusted,
    check_distance,
    peak_floats,
    propose,
)
from pymc_scientist.simulation.engine import Runs


@register("smc_abc", needs="simulator", tables=True)
def smc_abc(
    problem: Problem,
    *,
    rng: np.random.Generator,
    simulations: int = 10_000,
    rounds: int | None = None,
    distance: Distance | None = None,
    adjust: bool = True,
) -> Draws:
    """ABC in rounds that close in on the data, with adaptive tolerances and scales.

    Parameters
    ----------
    simulations : int
    rounds : int, optional
        Rounds of equal size. By default 2 to 10, more for a larger budget.
    distance : callable, optional
        As for ``abc``.
    adjust : bool
        As for ``abc``.
    """
    check_distance(distance, problem.observed)
    problem.require_prior_density()
    table = problem.table_from_prior("smc_abc")
    history = [] if table is None else [table]
    given = sum(map(len, history))
    total = simulations + given
    _require_room(problem, total)
    size = len(problem.is_integer)
    if rounds is None:
        rounds = int(np.clip(simulations // (100 * (size + 1)), 2, 10))
    batch = -(-simulations // whole_number("rounds", rounds))
    if given < batch:  # a table stands in for the first round, as far as it goes
        history.append(problem.prior_runs(batch - given))
    history += problem.earlier_runs(10 * simulations, with_density=True)
    _require_room(problem, sum(map(len, history)) + problem.simulations_left)
    tolerances: list[float] = []
    distances: list[np.ndarray] = []

    while True:  # each pass but the last spends part of the budget
        last = not problem.simulations_left
        metric = Metric(problem, Runs.join(history[len(history) // 2 :]), distance)
        known = distances if distance is not None else []  # only the default distance adapts
        distances = known + [metric(runs.summaries) for runs in history[len(known) :]]
        wanted = min(total / 4, 3 * total**0.7) if last else max(batch / 3, 15 * size)
        parts, tolerance = _accept(history, distances, int(wanted))
        accepted, weights = Runs.join(parts), _pooled_weights(parts, metric if adjust else None)
        tolerances.append(tolerance)
        if last:
            break
        points = problem.to_unconstrained(accepted.theta, rng)
        proposal = GaussianMixture.select(points, weights, rng).widened(1.5).widened(1.7, share=0.3)
        theta, log_proposal = propose(
            problem, proposal, min(batch, problem.simulations_left), 0.1, rng
        )
        history.append(problem.run_round(theta, "smc_abc", log_proposal))

    theta, log_weights = accepted.theta, np.log(weights)
    if adjust:
        theta, log_weights = adjusted(problem, theta, metric.gaps(accepted.summaries), weights)
    record = {
        "epsilon": ("round", tolerances),
        "acceptance_rate": len(accepted) / sum(map(len, history)),
        "ess": effective_size(weights),
    }
    order = rng.permutation(len(theta))  # so that each chain draws on every round
    return Draws(theta[order], log_weights[order], record=record)


def _require_room(problem: Problem, runs: int) -> None:
    require_memory(
        peak_floats(problem, runs, 2 * runs // 3, runs // 4),
        f"Keeping {runs:,} runs of {len(problem.observed):,} values",
    )


def _accept(
    history: list[Runs], distances: list[np.ndarray], wanted: int
) -> tuple[list[Runs], float]:
    """The runs of each round that are among the nearest of all, and the tolerance."""
    ranked = np.sort(np.concatenate(distances))
    ranked = ranked[np.isfinite(ranked)]
    if not len(ranked):
        raise ValueError("No run has a finite distance from the data.")
    tolerance = ranked[min(wanted, len(ranked) - 1)]
    # Where many runs tie, as at a count of zero, accepting them all would stall the tolerance.
    if np.sum(ranked == tolerance) > wanted and np.sum(ranked < tolerance) >= 3:
        tolerance = ranked[ranked < tolerance][-1]
    parts = [runs[values <= tolerance] for runs, values in zip(history, distances, strict=True)]
    return [part for part in parts if len(part)], float(tolerance)


def _pooled_weights(parts: list[Runs], metric: Metric | None) -> np.ndarray:
    """Importance weights, in which each round counts by its effective sample size.

    The adjustment needs only the parameters given the summaries, which no function of the
    summaries changes. So, with a metric, the part of a weight that they explain is taken out.
    """
    weights = []
    for part in parts:
        log_weights = -part.log_proposal
        if metric is not None and len(part) >= 20 and np.ptp(log_weights):
            gaps = metric.gaps(part.summaries)
            features = with_products(squash(gaps / (gaps.std(0) + 1e-300), knee=2), most=6)
            log_weights = log_weights - Ridge.fit(features, log_weights[:, None]).held_out[:, 0]
        share = normalise(log_weights)
        weights.append(share * effective_size(share))
    return np.maximum(np.concatenate(weights), 1e-300)
