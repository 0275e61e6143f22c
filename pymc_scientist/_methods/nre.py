"""Neural ratio estimation: one classifier gives p(data | theta) / p(data) for any data.

The classifier tells simulated pairs from pairs whose parameters were drawn afresh. Those come
from the linear-Gaussian fit, whose ratio to the prior is known and is added back.
"""

from typing import Any

import numpy as np

from pymc_scientist.estimators.likelihood import check_sampler
from pymc_scientist.estimators.posterior import NeuralRatio, PosteriorModel
from pymc_scientist.estimators.rounds import round_totals
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register


@register("nre", needs="simulator", trains=True)
def nre(
    problem: Problem,
    *,
    rng: np.random.Generator,
    simulations: int = 20_000,
    embedding: Any = None,
    steps: int | None = None,
    device: str = "cpu",
    sampler: str = "tempered",
) -> NeuralRatio:
    """A classifier for the likelihood-to-evidence ratio, which serves any data set.

    Parameters
    ----------
    simulations : int
    embedding, steps, device
        As for ``npe``.
    sampler : {"tempered", "mcmc", "importance", "nested"}
    """
    recipe = Recipe("auto", "ratio", embedding, steps, device)
    PosteriorModel.check(problem, recipe)
    check_sampler(sampler)
    runs = problem.prior_runs(round_totals(problem, simulations, rounds=1)[0])
    posterior = PosteriorModel.fit(problem, runs, recipe, rng)
    return NeuralRatio(
        posterior, amortised=True, notes=dict(posterior.density.losses), sampler=sampler
    )
