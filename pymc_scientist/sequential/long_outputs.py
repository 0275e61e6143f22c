"""The first half of the budget of a very long output, which finds its score statistics.

Near the posterior, the parameters move one element too little for a network to learn how. So these
rounds are aimed by a few hundred of the elements, whose posterior is far wider.
"""

from dataclasses import replace

import numpy as np

from pymc_scientist.densities.conditional import NetworkSettings
from pymc_scientist.learning.elementwise import ElementwiseLearner
from pymc_scientist.learning.protocols import Learner, Spec
from pymc_scientist.learning.recoding import RecodedLearner
from pymc_scientist.learning.score import ScoreLearner
from pymc_scientist.problem.problem import Problem
from pymc_scientist.sequential.loop import Start, run_rounds
from pymc_scientist.sequential.proposals import TemperedPosterior

_LONGEST_PRODUCT = 2500  # values; the errors of more add up, and sampling them all is slow
_AIMING_TERMS = 120  # for each parameter


def with_scores(
    problem: Problem,
    spec: Spec,
    learners: list[Learner],
    network: NetworkSettings,
    proposal: TemperedPosterior,
    start: Start,
    rng: np.random.Generator,
) -> tuple[list[Learner], Start]:
    """The learners and the start for the rest of the budget; as they are, for a shorter output."""
    inner = (each.learner for each in learners if isinstance(each, RecodedLearner))
    product = next((each for each in inner if isinstance(each, ElementwiseLearner)), None)
    if product is None or spec.length <= _LONGEST_PRODUCT:
        return learners, start
    thinned = replace(product, members=1, share=_AIMING_TERMS * spec.size / spec.length)
    early = replace(proposal, reserve=proposal.totals[-1] // 2)
    outcome = run_rounds(problem, spec, [thinned], early, start, rng)
    score = ScoreLearner(outcome.fits[product.name], network)
    start = Start(outcome.history, truncation=outcome.terms.truncation)
    others = [each for each in learners if each.name != product.name]
    return [score, *others], start if problem.simulations_left else start.holding_out(2)
