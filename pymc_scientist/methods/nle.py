"""Neural likelihood estimation, in rounds (Papamakarios and others, 2019).

A likelihood is learned without bias from any proposal, so each round draws from a flattened
posterior. The network is then trained on the runs in a wide region around that posterior, where
it can spend all its precision.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pymc_scientist.estimators.likelihood import check_sampler
from pymc_scientist.estimators.neural_likelihood import NeuralLikelihood
from pymc_scientist.estimators.rounds import Region, draw_roughly, round_size
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.problem.problem import Problem
from pymc_scientist.problem.trials import independent_trials
from pymc_scientist.registry import register
from pymc_scientist.simulation.engine import Runs

_FLATTENING = 0.5
_INTERIM_STEPS = 700  # a network that only proposes need not be polished


@register("nle", needs="simulator", trains=True)
def nle(
    problem: Problem,
    *,
    rng: np.random.Generator,
    simulations: int = 10_000,
    rounds: int | None = None,
    iid: bool | None = None,
    estimator: Any = "auto",
    steps: int | None = None,
    device: str = "cpu",
    sampler: str = "tempered",
) -> NeuralLikelihood:
    """A network for the likelihood, trained in rounds; handles counts, failures and trials.

    Parameters
    ----------
    simulations : int
    rounds : int, optional
        By default 6, or fewer for a tiny budget. With 1 the estimator serves any data set.
    iid : bool, optional
        Whether the rows of the data are independent trials given the parameters. Then each row
        is a training pair, and their likelihoods multiply. By default this is read from the
        model's graph, so a black box must be declared.
    estimator : {"auto", "gaussian", "autoregressive", "mixture", "flow"} or callable
        As for ``npe``. "auto" chooses between the linear-Gaussian fit and an autoregressive
        mixture, both of which treat counts as discrete.
    steps, device
        As for ``npe``.
    sampler : {"tempered", "mcmc", "importance", "nested"}
    """
    recipe = Recipe(estimator, "autoregressive", None, steps, device).check()
    check_sampler(sampler)
    problem.compiled.prior.require_density()
    trials = independent_trials(problem.structure, problem.summary.is_raw, iid)
    rounds = int(np.clip(simulations // 100, 1, 6)) if rounds is None else rounds
    batch = round_size(problem, simulations, rounds)
    history, region = [problem.prior_runs(batch)], None
    if rounds > 1:
        history += problem.earlier_runs(10 * simulations)
    interim = replace(recipe, steps=min(steps or _INTERIM_STEPS, _INTERIM_STEPS))

    def fit(recipe: Recipe) -> NeuralLikelihood:
        runs = Runs.join(history)
        if region is not None:
            runs = runs[region.log_weight(problem, runs.theta) > -6]
        return NeuralLikelihood.fit(problem, runs, trials, region, recipe, rng)

    while count := min(batch, problem.simulations_left):
        points = _flattened_posterior(problem, fit(interim), count, rng)
        history.append(problem.run_round(problem.from_unconstrained(points[:count]), "nle"))
        region = Region.around(points, rng)
    fitted = fit(recipe)
    fitted.amortised, fitted.sampler = rounds == 1, sampler
    fitted.notes = {**fitted.density.losses, "trials": trials}
    return fitted


def _flattened_posterior(
    problem: Problem, fitted: NeuralLikelihood, count: int, rng: np.random.Generator
) -> np.ndarray:
    return draw_roughly(problem, lambda t: _FLATTENING * fitted.surrogate(problem, t), count, rng)
