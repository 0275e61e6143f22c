"""Neural ratio estimation: one classifier gives p(data | theta) / p(data) for any data.

    log r(theta, x) = log q(theta | x) + the classifier's log odds - log p(theta)

with theta of shape (parameters,) and x of shape (outputs,). The classifier tells simulated pairs
from pairs whose parameters were drawn afresh from q, a linear-Gaussian fit of the posterior.
"""

from typing import Any

import numpy as np

from pymc_scientist.densities.conditional import NetworkSettings
from pymc_scientist.estimators.posterior import RatioEstimator
from pymc_scientist.learning.posterior import PosteriorLearner
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.samplers.surrogate import check_sampler
from pymc_scientist.sequential.arrays import spec_of
from pymc_scientist.sequential.loop import run_rounds
from pymc_scientist.sequential.proposals import Amortised
from pymc_scientist.sequential.schedule import first_runs, round_totals


@register("nre", needs="simulator", trains=True, tables=True)
def nre(
    problem: Problem,
    *,
    rng: np.random.Generator,
    simulations: int = 20_000,
    embedding: Any = None,
    steps: int | None = None,
    device: str = "cpu",
    sampler: str = "tempered",
) -> RatioEstimator:
    """A classifier for the likelihood-to-evidence ratio, which serves any data set.

    Parameters
    ----------
    simulations : int
    embedding, steps, device
        As for ``npe``.
    sampler : {"tempered", "mcmc", "importance", "nested"}
    """
    learner = PosteriorLearner(NetworkSettings("auto", "ratio", embedding, steps, device).check())
    check_sampler(sampler)
    problem.require_prior_density()
    spec, totals = spec_of(problem, simulations), round_totals(problem, simulations, rounds=1)
    learner.check(spec)
    problem.table_from_prior("nre")
    proposal, start = Amortised(totals, "nre"), first_runs(problem, totals, focus=False)
    (posterior,) = run_rounds(problem, spec, [learner], proposal, start, rng).fits.values()
    return RatioEstimator(
        posterior=posterior, amortised=True, notes=dict(posterior.density.losses), sampler=sampler
    )
