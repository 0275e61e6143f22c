"""Simulation-based inference that chooses for itself.

    p(theta | x) is proportional to p(theta) prod_k q_k(x | theta) ** w_k

Several learners fit likelihoods q_k to one training set, in rounds that close in on the data. Each
round is first held out, and gives the weights w_k.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.estimators.likelihood import LikelihoodEstimator
from pymc_scientist.learning.ensemble import Ensemble
from pymc_scientist.learning.gaussian_process import SyntheticLikelihoodLearner
from pymc_scientist.learning.plugins import with_outside_learners
from pymc_scientist.learning.posterior import PosteriorLearner, PosteriorRatioLearner
from pymc_scientist.learning.protocols import Learner
from pymc_scientist.learning.stacking import information
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import find_method, register
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.surrogate import check_sampler
from pymc_scientist.sequential.arrays import spec_of, total_runs
from pymc_scientist.sequential.learners import likelihood_learners
from pymc_scientist.sequential.loop import Outcome, run_rounds
from pymc_scientist.sequential.proposals import TemperedPosterior
from pymc_scientist.sequential.schedule import default_rounds, first_runs, round_totals

_FEWEST_TO_VALIDATE = 75  # runs
_MOST_TO_TEMPER = 30  # parameters


@register("auto", needs="simulator", evidence=True, trains=True, tables=True)
def auto(
    problem: Problem,
    *,
    rng: np.random.Generator,
    simulations: int = 5000,
    learners: Sequence[Learner] = (),
    embedding: Any = None,
    device: str = "cpu",
    sampler: str = "tempered",
) -> Estimator | Draws:
    """Fits several likelihoods to the same runs, and lets held-out runs weigh them.

    Its record has the ``choice`` and the ``reason``. It gives evidence where it has learned a
    likelihood of the raw data.

    Parameters
    ----------
    simulations : int
    learners : sequence of Learner
        Your own, to compete beside the built-in and the installed ones.
    embedding, device
        As for ``npe``. With an embedding, a posterior network that reads it competes too.
    sampler : {"tempered", "mcmc", "importance", "nested"}
    """
    network = Recipe("auto", "autoregressive", device=device, curved=True)
    posterior = PosteriorLearner(Recipe("auto", "mixture", embedding, device=device).check())
    check_sampler(sampler)
    other = None if learners else _only_method(problem, total_runs(problem, simulations))
    if other is not None:
        options = {"rng": rng, "embedding": embedding, "device": device, "sampler": sampler}
        return _hand_over(problem, *other, options | {"simulations": simulations})

    spec = spec_of(problem, simulations)
    totals = round_totals(problem, simulations, default_rounds(simulations))
    posterior.check(spec)
    built_in = likelihood_learners(problem, network, iid=None)
    built_in += [PosteriorRatioLearner(posterior), SyntheticLikelihoodLearner()]
    rivals = [each for each in with_outside_learners(built_in, learners) if each.applies(spec)]
    proposal, start = TemperedPosterior(totals, "auto"), first_runs(problem, totals, focus=True)
    outcome = run_rounds(problem, spec, rivals, proposal, start, rng)

    weights = np.array([outcome.validation.weights.get(name, 1.0) for name in outcome.fits])
    ensemble = Ensemble(outcome.fits, weights / weights.sum())
    notes = _record(ensemble, outcome)
    return LikelihoodEstimator.after(outcome, ensemble, rng, sampler=sampler, notes=notes)


def _record(ensemble: Ensemble, outcome: Outcome) -> dict[str, Any]:
    validation, weights = (
        outcome.validation,
        dict(zip(ensemble.members, ensemble.weights, strict=True)),
    )
    names = list(dict.fromkeys([*validation.names, *weights]))
    scores = information(validation.tables) if validation.runs else []
    if not validation.runs:
        reason = "No other learner applied to this problem at this budget."
    elif weights.keys() != validation.weights.keys():
        reason = "With all the runs in, a leader's assumptions failed, and it was left out."
    else:
        who = "It" if len(weights) == 1 else "Together they"
        reason = f"{who} did best of {len(names)} learners on {validation.runs} held-out runs."
    return {
        **next(iter(ensemble.members.values())).notes,
        "choice": " + ".join(weights),
        "reason": reason,
        "candidate": ("candidate", names),
        "weight": ("candidate", [weights.get(name, 0.0) for name in names]),
        "information": ("candidate", np.r_[scores, np.full(len(names) - len(scores), np.nan)]),
    }


def _only_method(problem: Problem, simulations: int) -> tuple[str, str] | None:
    """The method and the reason, where learners cannot be compared."""
    size = problem.layout.size
    if not problem.prior_has_density:
        return "abc", "The prior has no density, and only rejection needs none."
    if simulations < _FEWEST_TO_VALIDATE and size <= SyntheticLikelihoodLearner.most_parameters:
        return "bolfi", f"{simulations} simulations are too few for validation, so BOLFI is used."
    if size > _MOST_TO_TEMPER:
        return "npe", f"With {size} parameters, drawing from a network beats sampling a likelihood."
    return None


def _hand_over(
    problem: Problem, choice: str, reason: str, options: dict[str, Any]
) -> Estimator | Draws:
    method = find_method(choice)
    answer = method.function(
        problem, **{k: v for k, v in options.items() if k in method.parameters}
    )
    decision = {"choice": choice, "reason": reason}
    if isinstance(answer, Draws):
        return replace(answer, record={**answer.record, **decision})
    return replace(answer, notes=answer.notes | decision)
