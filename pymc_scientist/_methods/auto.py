"""Likelihood-free inference that chooses for itself.

The problem's size and the budget decide which estimators enter. They learn from one pool of runs,
held-out runs weigh them, and their agreement about the data decides how the best are combined.
"""

from typing import Any

import numpy as np

from pymc_scientist.estimators.committee import Committee
from pymc_scientist.estimators.contest import Contest, Standings
from pymc_scientist.estimators.entrants import Entrants
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.estimators.rounds import default_rounds, round_totals
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.numerics.stacking import information
from pymc_scientist.problem.problem import Problem
from pymc_scientist.problem.trials import independent_trials
from pymc_scientist.registry import find_method, register
from pymc_scientist.results.datatree import Draws

_FEWEST_FOR_A_CONTEST = 75
_MOST_FOR_A_PROCESS = 200
_FEWEST_FOR_A_POSTERIOR = 500
_PARAMETERS_FOR_A_PROCESS = 10
_PARAMETERS_TO_TEMPER = 30


@register("auto", needs="simulator")
def auto(
    problem: Problem, *, rng: np.random.Generator, simulations: int = 5000
) -> Estimator | Draws:
    """Lets held-out runs choose among estimators; its record has the ``choice`` and ``reason``.

    Parameters
    ----------
    simulations : int
    """
    if (forced := _only_method(problem, simulations)) is not None:
        return _hand_over(problem, simulations, rng, *forced)
    trials = independent_trials(problem.structure, problem.summary.is_raw, None)
    makers = Entrants(problem, Recipe("auto", "autoregressive", curved=True), trials, rng)
    entrants = makers.likelihoods()
    if simulations >= _FEWEST_FOR_A_POSTERIOR:
        entrants["posterior"] = makers.posterior
    if simulations <= _MOST_FOR_A_PROCESS and problem.layout.size <= _PARAMETERS_FOR_A_PROCESS:
        entrants["process"] = makers.process
    totals = round_totals(problem, simulations, default_rounds(simulations))
    contest = Contest.hold(problem, entrants, totals, rng, "auto")
    committee = Committee.of(problem, contest, rng)
    committee.notes = _record(committee, contest.standings)
    return committee


def _record(committee: Committee, standings: Standings) -> dict[str, Any]:
    names, chosen = standings.names, list(committee.members)
    weights = dict(zip(chosen, committee.weights, strict=True))
    return {
        "choice": " + ".join(chosen),
        "reason": _reason(committee, standings),
        "candidate": ("candidate", names),
        "weight": ("candidate", [weights.get(name, 0.0) for name in names]),
        "information": (
            "candidate",
            information(standings.tables) if standings.runs else np.full(len(names), np.nan),
        ),
        "disagreement": committee.disagreement,
    }


def _reason(committee: Committee, standings: Standings) -> str:
    if not standings.runs:
        return "No rival applied to this problem at this budget."
    if committee.members.keys() != standings.weights.keys():
        return "With all the runs in, a leader's assumptions failed, and it was left out."
    verdict = f"did best of {len(standings.names)} candidates on {standings.runs} held-out runs"
    if len(committee.members) == 1:
        return f"It {verdict}."
    gap = f"Their means lie {committee.disagreement:.2f} standard deviations apart"
    pooling = "likelihoods are averaged" if committee.agrees else "posteriors are mixed"
    return f"Together they {verdict}. {gap}, so their {pooling}."


def _only_method(problem: Problem, simulations: int) -> tuple[str, str] | None:
    """The method and the reason, where there can be no contest."""
    size = problem.layout.size
    if not problem.compiled.prior.has_density:
        return "abc", "The prior has no density, and only rejection needs none."
    if simulations < _FEWEST_FOR_A_CONTEST and size <= _PARAMETERS_FOR_A_PROCESS:
        return "bolfi", f"{simulations} runs are too few to judge on, but serve a Gaussian process."
    if size > _PARAMETERS_TO_TEMPER:
        return "npe", f"With {size} parameters, drawing from a network beats sampling a likelihood."
    return None


def _hand_over(
    problem: Problem, simulations: int, rng: np.random.Generator, choice: str, reason: str
) -> Estimator | Draws:
    method = find_method(choice)
    supplied = {"rng": rng} if "rng" in method.parameters else {}
    answer = method.function(problem, simulations=simulations, **supplied)
    decision = {"choice": choice, "reason": reason}
    if isinstance(answer, Draws):
        answer.record = {**answer.record, **decision}
    else:
        answer.notes |= decision
    return answer
