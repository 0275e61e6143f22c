"""What the learned likelihoods that can compete on one pool of runs have in common."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.estimators.likelihood import LikelihoodEstimator
from pymc_scientist.estimators.rounds import Region, successful
from pymc_scientist.numerics.scaling import Scaler
from pymc_scientist.numerics.success import SuccessModel
from pymc_scientist.problem.problem import Problem
from pymc_scientist.simulation.engine import Runs


@dataclass
class Pool:
    """The runs that succeeded within a region, and what all the runs there say of success."""

    runs: Runs
    scaler: Scaler  # of the parameters
    success: SuccessModel | None
    region: Region | None

    @classmethod
    def of(
        cls, problem: Problem, runs: Runs, region: Region | None, rng: np.random.Generator
    ) -> "Pool":
        if region is not None:
            runs = runs[region.near(problem, runs)]
        scaler = Scaler.fit(runs.theta)
        success = SuccessModel.fit(scaler(runs.theta), runs.ok, rng)
        return cls(successful(runs), scaler, success, region)

    @property
    def scope(self) -> dict[str, Any]:
        """The fields of a `Candidate` that learns from it."""
        return {"scaler": self.scaler, "success": self.success, "region": self.region}


@dataclass(kw_only=True, repr=False)
class Candidate(LikelihoodEstimator):
    """A likelihood learned from a `Pool`."""

    scaler: Scaler
    success: SuccessModel | None

    def table(self, problem: Problem, theta: np.ndarray, summaries: np.ndarray) -> np.ndarray:
        """Log likelihoods (n, m) of summaries (m, k) at parameters (n, p), if the run succeeds.

        Each column is known up to a constant.
        """
        raise NotImplementedError

    def surrogate(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        total = self.table(problem, theta, problem.observed[None])[:, 0]
        if self.success is not None:
            total += self.success.log_chance(self.scaler(theta))
        if self.region is not None:
            total += self.region.log_weight(problem, theta)
        return total
