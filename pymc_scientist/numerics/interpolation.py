"""The Gaussian process of a function without noise, in GPyTorch.

    y_k(x) = a * (constant + linear trend + rational quadratic term) + nugget

All k outputs share one kernel, so a fit costs little more than that of one. The nugget of each
point grows as a learned power of its remoteness: a function that is smooth everywhere learns from
all points, and one that is wild far away learns from the near ones.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored


@stored("interpolator")
@dataclass(frozen=True)
class Interpolator:
    """Targets (n, k) at points (n, d). Variances are relative to the kernel's amplitude."""

    points: np.ndarray
    targets: np.ndarray
    remoteness: np.ndarray  # (n,), zero for the points that must be matched
    hyperparameters: dict[str, np.ndarray]

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        targets: np.ndarray,
        remoteness: np.ndarray,
        lengths: np.ndarray,
        rows: np.ndarray,
        iterations: int,
    ) -> "Interpolator":
        """Learn the hyperparameters from some ``rows``, starting from typical ``lengths`` (d,)."""
        from pymc_scientist.numerics.interpolation_gp import learn

        learned = learn(points[rows], targets[rows], remoteness[rows], lengths, iterations)
        return cls(points, targets, remoteness, learned)

    @cached_property
    def _posterior(self) -> Any:
        from pymc_scientist.numerics.interpolation_gp import Posterior

        return Posterior(self.points, self.targets, self.remoteness, self.hyperparameters)

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean (m, k) and standard deviation (m,) at x (m, d)."""
        return self._posterior.predict(x)

    def held_out(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The leave-one-out errors of any targets (n, j), and their standard deviation (n,)."""
        precision = self._posterior.precision()
        own = np.diag(precision)
        return precision @ targets / own[:, None], own**-0.5
