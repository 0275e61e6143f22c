"""Simulation-based inference that chooses for itself.

    p(theta | x) is proportional to p(theta) prod_k q_k(x | theta) ** w_k

Several learners fit likelihoods q_k to one training set, in rounds that close in on the data. Each
round is first held out, and gives the weights w_k.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_scientist.densities.conditional import NetworkSettings
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.estimators.hierarchy import HierarchyEstimator
from pymc_scientist.estimators.likelihood import LikelihoodEstimator
from pymc_scientist.hierarchy.inputs import SimulatorInputs
from pymc_scientist.hierarchy.training import MOST_TO_TEMPER, Attempt, learn_groups, output_index
from pymc_scientist.learning.ensemble import Ensemble
from pymc_scientist.learning.gaussian_process import SyntheticLikelihoodLearner
from pymc_scientist.learning.plugins import with_outside_learners
from pymc_scientist.learning.posterior import PosteriorLearner, PosteriorRatioLearner
from pymc_scientist.learning.protocols import Learner
from pymc_scientist.learning.stacking import information
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import find_method, register
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.surrogate import check_sampler
from pymc_scientist.sequential.arrays import SideTerms, spec_of, total_runs
from pymc_scientist.sequential.learners import likelihood_learners
from pymc_scientist.sequential.long_outputs import with_scores
from pymc_scientist.sequential.loop import Outcome, run_rounds
from pymc_scientist.sequential.proposals import TemperedPosterior
from pymc_scientist.sequential.schedule import default_rounds, first_runs, round_totals
from pymc_scientist.simulation.engine import Runs

_FEWEST_TO_VALIDATE = 75  # runs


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
    likelihood of the raw data. For a hierarchy whose groups the runs show to be independent, it
    learns one group's likelihood and samples with NUTS.

    Parameters
    ----------
    simulations : int
    learners : sequence of Learner
        Your own, to compete beside the built-in and the installed ones.
    embedding, device
        As for ``npe``. With an embedding, a posterior network that reads it competes too.
    sampler : {"tempered", "mcmc", "importance", "nested"}
    """
    network = NetworkSettings("auto", "autoregressive", device=device, curved=True)
    posterior = PosteriorLearner(
        NetworkSettings("auto", "mixture", embedding, device=device).check()
    )
    check_sampler(sampler)
    is_default = not learners and embedding is None and sampler == "tempered"
    attempt = _try_groups(problem, simulations, rng, device) if is_default else None
    if attempt is not None and attempt.likelihood is not None and attempt.trained is not None:
        return HierarchyEstimator(
            likelihood=attempt.likelihood,
            trained=attempt.trained,
            start=attempt.start,
            typicality=attempt.typicality,
            terms=SideTerms(attempt.success),
            notes={"choice": "groups", "reason": attempt.reason},
        )
    no_groups = {}
    if attempt is not None:
        problem, simulations = _with_runs(problem, attempt), problem.simulations_left
        no_groups = {"groups": f"They were not learned one by one, as {attempt.reason}."}
    other = None if learners else _only_method(problem, total_runs(problem, simulations))
    if other is not None:
        options = {"rng": rng, "embedding": embedding, "device": device, "sampler": sampler}
        decision = {"choice": other[0], "reason": other[1], **no_groups}
        return _hand_over(problem, decision, options | {"simulations": simulations})

    spec = spec_of(problem, simulations)
    totals = round_totals(problem, simulations, default_rounds(simulations))
    posterior.check(spec)
    built_in = likelihood_learners(problem, network, iid=None)
    built_in += [PosteriorRatioLearner(posterior), SyntheticLikelihoodLearner()]
    rivals = [each for each in with_outside_learners(built_in, learners) if each.applies(spec)]
    proposal, start = TemperedPosterior(totals, "auto"), first_runs(problem, totals, focus=True)
    rivals, start = with_scores(problem, spec, rivals, network, proposal, start, rng)
    outcome = run_rounds(problem, spec, rivals, proposal, start, rng)

    weights = np.array([outcome.validation.weights.get(name, 1.0) for name in outcome.fits])
    ensemble = Ensemble(outcome.fits, weights / weights.sum())
    notes = _record(ensemble, outcome) | no_groups
    return LikelihoodEstimator.after(outcome, ensemble, rng, sampler=sampler, notes=notes)


def _try_groups(
    problem: Problem, simulations: int, rng: np.random.Generator, device: str
) -> Attempt | None:
    """Learn one group's likelihood, if the model is a hierarchy or too large to temper."""
    index, inputs = output_index(problem), SimulatorInputs(problem)
    if index is None or total_runs(problem, simulations) < _FEWEST_TO_VALIDATE:
        return None
    is_wanted = inputs.has_group_effects or problem.layout.size > MOST_TO_TEMPER
    if not (is_wanted and inputs.has_groups and inputs.has_gradient and problem.prior_has_density):
        return None
    return learn_groups(inputs, index, rng, device)


def _with_runs(problem: Problem, attempt: Attempt) -> Problem:
    """The runs of a failed attempt become a table. Those that were aimed are of no use to "npe"."""
    history, problem = attempt.history, copy(problem)
    from_prior = [runs for runs in history if runs.proposal == "prior"]
    if problem.layout.size > MOST_TO_TEMPER and from_prior:
        history = from_prior
    proposal = "prior" if len(history) == len(from_prior) else "table"
    problem.table = replace(Runs.join(history), proposal=proposal)
    return problem


def _record(ensemble: Ensemble, outcome: Outcome) -> dict[str, Any]:
    validation, weights = (
        outcome.validation,
        dict(zip(ensemble.members, ensemble.weights, strict=True)),
    )
    names = list(dict.fromkeys([*validation.names, *weights]))
    scores = information(validation.tables) if validation.runs else np.empty(0)
    if not validation.runs:
        reason = "No other learner applied to this problem at this budget."
    elif weights.keys() != validation.weights.keys():
        reason = "With all the runs in, a leader's assumptions failed, and it was left out."
    else:
        who = "It" if len(weights) == 1 else "Together they"
        reason = f"{who} did best of {len(names)} learners on {validation.runs} held-out runs."
    notes = [member.notes for member in ensemble.members.values()]
    # Every leader names its model, but losses share one axis, so only the heaviest gives those.
    models = {key: text for each in notes for key, text in each.items() if isinstance(text, str)}
    return {
        **models,
        **notes[0],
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
    if size > MOST_TO_TEMPER:
        return "npe", f"With {size} parameters, drawing from a network beats sampling a likelihood."
    return None


def _hand_over(
    problem: Problem, decision: dict[str, str], options: dict[str, Any]
) -> Estimator | Draws:
    method = find_method(decision["choice"])
    answer = method.function(
        problem, **{k: v for k, v in options.items() if k in method.parameters}
    )
    if isinstance(answer, Draws):
        return replace(answer, record={**answer.record, **decision})
    return replace(answer, notes=answer.notes | decision)
