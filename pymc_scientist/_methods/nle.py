"""Neural likelihood estimation, in rounds (Papamakarios and others, 2019).

A likelihood is learned without bias from any proposal, so each round draws from a flattened
posterior. The network is then trained on the runs in a wide region around that posterior, where
it can spend all its precision. Held-out runs choose whether it models the whole output, one trial
of it, or a few learned summaries.
"""

from typing import Any

import numpy as np

from pymc_scientist.estimators.contest import Contest
from pymc_scientist.estimators.entrants import Entrants
from pymc_scientist.estimators.likelihood import check_sampler
from pymc_scientist.estimators.neural_likelihood import NeuralLikelihood
from pymc_scientist.estimators.rounds import default_rounds, round_totals
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.problem.problem import Problem
from pymc_scientist.problem.trials import independent_trials
from pymc_scientist.registry import register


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
        By default 6; under 300 simulations, as many as they allow up to 10. With 1 the estimator
        serves any data set.
    iid : bool, optional
        Whether the rows of the data are independent trials given the parameters. Then each row
        is a training pair, and their likelihoods multiply. By default this is read from the
        model's graph; for a black box, held-out runs decide, given more than one round.
    estimator : {"auto", "gaussian", "autoregressive", "mixture", "flow"} or callable
        As for ``npe``. Here the Gaussian fit is a sparse polynomial. "auto" chooses between it
        and an autoregressive mixture, both of which treat counts as discrete.
    steps, device
        As for ``npe``.
    sampler : {"tempered", "mcmc", "importance", "nested"}
    """
    recipe = Recipe(estimator, "autoregressive", None, steps, device, curved=True).check()
    check_sampler(sampler)
    problem.compiled.prior.require_density()
    trials = independent_trials(problem.structure, problem.summary.is_raw, iid)
    rounds = default_rounds(simulations) if rounds is None else rounds
    entrants = Entrants(problem, recipe, trials, rng).likelihoods(seek_trials=iid is None)
    if iid:
        entrants.pop("reduced", None)
    totals = round_totals(problem, simulations, rounds)
    [fitted] = Contest.hold(problem, entrants, totals, rng, "nle").finalists(1).values()
    assert isinstance(fitted, NeuralLikelihood)
    fitted.amortised, fitted.sampler = rounds == 1, sampler
    fitted.notes = {**fitted.density.losses, "trials": fitted.trials}
    return fitted
