"""Neural posterior estimation: a density of the parameters given the data, by maximum likelihood.

Later rounds draw from the prior cut down to a region around the posterior (Deistler and others,
2022). Inside that region the proposal is still the prior, so the loss needs no correction.
"""

from functools import partial
from typing import Any

import numpy as np

from pymc_scientist.estimators.posterior import NeuralPosterior, PosteriorModel
from pymc_scientist.estimators.rounds import Region, draw_roughly, next_round, round_totals
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.problem.fingerprint import array_digest
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.simulation.engine import Runs


@register("npe", needs="simulator", trains=True)
def npe(
    problem: Problem,
    *,
    rng: np.random.Generator,
    simulations: int = 10_000,
    rounds: int = 1,
    estimator: Any = "auto",
    embedding: Any = None,
    steps: int | None = None,
    device: str = "cpu",
) -> NeuralPosterior:
    """A network for the posterior. Trained in one round, it serves any data set.

    Parameters
    ----------
    simulations : int
    rounds : int
        More than one focuses the runs on the observed data.
    estimator : {"auto", "gaussian", "mixture", "flow"} or callable
        "auto" blends the linear-Gaussian fit with a mixture network by held-out loss. Your own
        is a torch module that maps a context to a distribution, or a function
        ``(features, context)`` of the two sizes that builds one, such as ``zuko.flows.MAF``.
    embedding : {"set", "series"} or torch.nn.Module, optional
        Learns summaries: of exchangeable rows, of a series, or by your module, which maps
        scaled data (n, ...) to (n, features).
    steps : int, optional
        A bound on the training steps. Training stops sooner when the held-out loss does.
    device : str
        Where to train, such as "cuda".
    """
    recipe = Recipe(estimator, "mixture", embedding, steps, device)
    PosteriorModel.check(problem, recipe)
    totals = round_totals(problem, simulations, rounds)
    history = [problem.prior_runs(totals[0])]
    # A region is only known to hold the posterior of the very summaries that it was cut for.
    proposal = f"prior truncated for {array_digest(problem.observed)[:12]}"
    if rounds > 1:
        history += problem.earlier_runs(10 * simulations, proposals=("prior", proposal))
    fitted = NeuralPosterior(PosteriorModel.fit(problem, Runs.join(history), recipe, rng))
    while rounds > 1:  # ends when the budget does
        theta = fitted.draw_inside(problem, problem.observed[None], 4000, rng)[0]
        inside = partial(
            Region.around(problem.to_unconstrained(theta, rng), rng).log_weight, problem
        )
        if count := next_round(problem, totals):
            points = draw_roughly(problem, inside, count, rng)[:count]
            history.append(problem.run_round(problem.from_unconstrained(points), proposal))
        runs = Runs.join(history)
        fitted.posterior = PosteriorModel.fit(problem, runs[inside(runs.theta) > -3], recipe, rng)
        if not problem.simulations_left:
            break
    fitted.amortised, fitted.notes = rounds == 1, dict(fitted.posterior.density.losses)
    return fitted
