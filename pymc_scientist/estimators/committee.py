"""The leaders of a contest as one likelihood."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logsumexp

from pymc_scientist.estimators.candidate import Candidate
from pymc_scientist.estimators.contest import Contest
from pymc_scientist.estimators.likelihood import LikelihoodEstimator
from pymc_scientist.problem.problem import Problem
from pymc_scientist.samplers.posterior import run_tempering

_TOLERATED = 1.0  # standard deviations between the members' means


@dataclass(repr=False)
class Committee(LikelihoodEstimator):
    """The geometric mean of members that agree, in which their errors partly cancel.

    Between members that disagree about the observed data, that mean would be sure of a compromise
    which none of them believes. Then it is the mixture of their posteriors.
    """

    members: dict[str, Candidate]
    weights: np.ndarray
    disagreement: float = 0.0  # the widest gap between their means, in standard deviations
    log_evidence: np.ndarray | None = None  # of each member, on its own scale

    @classmethod
    def of(cls, problem: Problem, contest: Contest, rng: np.random.Generator) -> "Committee":
        members = contest.finalists()
        weights = np.array([contest.standings.weights.get(name, 1.0) for name in members])
        self = cls(members, weights / weights.sum(), region=contest.pool.region)
        if len(members) > 1:
            self._compare(problem, rng)
        return self

    def _compare(self, problem: Problem, rng: np.random.Generator) -> None:
        runs = [
            run_tempering(
                problem, partial(member.surrogate, problem), 1, 500, rng, self.guide, max_sweeps=12
            )
            for member in self.members.values()
        ]
        points = np.array([run.points[0] for run in runs])
        gaps = np.ptp(points.mean(1), axis=0) / (points.std(1).mean(0) + 1e-300)
        self.disagreement = float(gaps.max())
        self.log_evidence = np.array([run.log_evidence for run in runs])

    @property
    def agrees(self) -> bool:
        return self.disagreement <= _TOLERATED

    def surrogate(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        logs = np.column_stack([fit.surrogate(problem, theta) for fit in self.members.values()])
        if self.agrees:
            return logs @ self.weights
        return logsumexp(logs - self.log_evidence, axis=1, b=self.weights)
