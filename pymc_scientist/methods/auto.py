"""Choosing a likelihood-free method from the budget and the problem's size.

The rest of the choice is made by held-out loss inside the chosen method, which weighs a network
against the closed-form linear-Gaussian fit in every round.
"""

import numpy as np

from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import find_method, register
from pymc_scientist.results import Draws

_FEWEST_FOR_A_NETWORK = 200
_MOST_FOR_A_PROCESS = 10
_MOST_TO_TEMPER = 30


@register("auto", needs="simulator")
def auto(
    problem: Problem, *, rng: np.random.Generator, simulations: int = 5000
) -> Estimator | Draws:
    """Picks the likelihood-free method; its record has the ``choice`` and the ``reason``.

    Parameters
    ----------
    simulations : int
    """
    choice, reason = _choose(problem, simulations)
    method = find_method(choice)
    supplied = {"rng": rng} if "rng" in method.parameters else {}
    answer = method.function(problem, simulations=simulations, **supplied)
    decision = {"choice": choice, "reason": reason}
    if isinstance(answer, Draws):
        answer.record = {**answer.record, **decision}
    else:
        answer.notes |= decision
    return answer


def _choose(problem: Problem, simulations: int) -> tuple[str, str]:
    size = problem.layout.size
    if not problem.compiled.prior.has_density:
        return "abc", "The prior has no density, and only rejection needs none."
    if simulations < _FEWEST_FOR_A_NETWORK and size <= _MOST_FOR_A_PROCESS:
        return (
            "bolfi",
            f"{simulations} runs are too few for a network, but serve a Gaussian process.",
        )
    if size > _MOST_TO_TEMPER:
        return "npe", f"With {size} parameters, drawing from a network beats sampling a likelihood."
    return "nle", "A likelihood is learned from any proposal, so every round can focus on the data."
