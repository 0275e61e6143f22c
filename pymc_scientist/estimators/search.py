"""The loop that BOLFI and LFIRE share: fit a surrogate, acquire points, simulate, repeat."""

from collections.abc import Callable

import numpy as np
from scipy import stats

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.rounds import Region
from pymc_scientist.estimators.surfaces import Surrogate
from pymc_scientist.numerics.acquisition import Acquisition
from pymc_scientist.problem.problem import Problem
from pymc_scientist.simulation.engine import Runs

MOST_PARAMETERS = 20
_GROWTH = 1.35  # of the data, between one learning of the hyperparameters and the next

# Maps the rounds so far, the last surrogate if its hyperparameters are to be kept, and the region
# of the posterior so far, to a surrogate; or to None while too few runs have succeeded.
FitSurrogate = Callable[[list[Runs], Surrogate | None, Region | None], Surrogate | None]


def require_few_parameters(problem: Problem, method: str) -> None:
    """Refuse a problem that a Gaussian process cannot cover, or whose prior has no density."""
    if problem.layout.size > MOST_PARAMETERS:
        raise UnsupportedModel(
            f"{method!r} takes up to {MOST_PARAMETERS} parameters, and {problem.layout.names} "
            f"make {problem.layout.size}. Pick some with `var_names`, or use 'npe'."
        )
    problem.compiled.prior.require_density()


def latin_hypercube(problem: Problem, count: int, rng: np.random.Generator) -> np.ndarray:
    """One point in each of ``count`` equally likely strata of each coordinate, under any prior.

    Prior draws keep their ranks, and so their dependence (Iman and Conover, 1982).
    """
    pool = problem.prior_points(max(4096, 4 * count), rng)
    ranks = stats.rankdata(pool[:count], method="ordinal", axis=0)
    levels = (ranks - rng.random(ranks.shape)) / count
    points = np.column_stack([np.quantile(*pair) for pair in zip(pool.T, levels.T, strict=True)])
    theta, log_prior = problem.prior_at(points)
    return np.where(
        np.isfinite(log_prior)[:, None], theta, problem.from_unconstrained(pool[:count])
    )


def search(
    problem: Problem,
    history: list[Runs],
    fit: FitSurrogate,
    acquisition: Acquisition,
    rng: np.random.Generator,
    *,
    name: str,
    runs_a_point: int,
    batch_size: int | None,
) -> Surrogate:
    """Spend the rest of the budget, adding its rounds to ``history``."""
    surrogate, region, relearn_at, candidates = None, None, 0.0, np.empty((0, 0))
    while left := problem.simulations_left // runs_a_point:
        points = sum(map(len, history)) / runs_a_point
        relearn = points >= relearn_at or surrogate is None
        surrogate = fit(history, None if relearn else surrogate, region)
        count = min(left, batch_size or int(np.ceil((_GROWTH - 1) * points)))
        if surrogate is None:
            theta = latin_hypercube(problem, count, rng)
        else:
            if relearn or len(candidates) < 5 * count:
                flattened = surrogate.flattened(problem, 5 * count, rng)
                relearn_at, candidates = _GROWTH * points, problem.from_unconstrained(flattened)
                region = Region.around(flattened, rng)
            # A short list keeps "uncertainty" near the posterior, where the noise must be learned.
            offered = 3 * count + 5 if acquisition.rule == "uncertainty" else len(candidates)
            seen = surrogate.process.predict(surrogate.inputs(Runs.join(history).theta[-2000:]))
            picks = acquisition.choose(
                surrogate.process,
                surrogate.inputs(candidates[:offered]),
                surrogate.reading.cost,
                surrogate.reading.cost(seen)[0].min(),
                count,
            )
            theta = candidates[picks]
            candidates = rng.permutation(np.delete(candidates, picks, axis=0))
        history.append(problem.run_round(np.repeat(theta, runs_a_point, axis=0), name))
    problem.engine.require_success()
    if (surrogate := fit(history, None, region)) is None:
        raise UnsupportedModel(
            f"Too few runs succeeded for {name!r} to fit its surrogate. Raise `simulations`, or "
            "keep the prior to values where the simulator works."
        )
    return surrogate
