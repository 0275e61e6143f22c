"""The likelihood learners that "auto" and "nle" share."""

from pymc_scientist.densities.conditional import NetworkSettings
from pymc_scientist.densities.elementwise import Training
from pymc_scientist.learning.correlated import CorrelatedLearner
from pymc_scientist.learning.curve import CurveLearner
from pymc_scientist.learning.elementwise import ElementwiseLearner
from pymc_scientist.learning.exponential_family import ExponentialFamilyLearner
from pymc_scientist.learning.protocols import Learner
from pymc_scientist.learning.recoding import RecodedLearner
from pymc_scientist.learning.regression import RegressionLearner
from pymc_scientist.learning.vector import (
    ScreeningLearner,
    SummaryLearner,
    TrialLearner,
    VectorLearner,
)
from pymc_scientist.problem.problem import Problem


def likelihood_learners(
    problem: Problem, network: NetworkSettings, iid: bool | None
) -> list[Learner]:
    """Those that the options allow, the plainest first. ``iid`` is the option of "nle"."""
    trials = problem.identical_rows(iid)
    whole = VectorLearner(network, trials, test_trials=bool(iid))
    if callable(network.estimator):  # a user's module may fit one size only
        return [whole, SummaryLearner(network)] if not iid else [whole]
    if iid:
        return [whole]
    learners: list[Learner] = [whole]
    if network.estimator == "auto":
        training = Training(steps=network.steps, device=network.device)
        learners.append(RecodedLearner(ElementwiseLearner(training)))
        if trials == 1:
            learners += map(RecodedLearner, [CurveLearner(), RegressionLearner()])
            learners += [ExponentialFamilyLearner(), RecodedLearner(CorrelatedLearner())]
    if trials == 1 and iid is None:
        learners.append(TrialLearner(network))
    return [*learners, SummaryLearner(network), ScreeningLearner(network)]
