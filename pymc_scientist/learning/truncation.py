"""The terms beside a learned likelihood: where it was trained, and how often runs succeed."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.scaling import Scaler
from pymc_scientist.numerics.success import SuccessModel


@stored("truncation")
@dataclass(frozen=True)
class Truncation:
    """Where a posterior may have mass: a level set of a mixture, in the unconstrained space."""

    mixture: GaussianMixture
    level: float
    steepness: float = 3.0  # outside, the weight falls as this power of the mixture's density

    @classmethod
    def around(cls, points: np.ndarray, rng: np.random.Generator) -> "Truncation":
        """A region that holds all but a thousandth of points (n, d), and two nats more."""
        mixture = GaussianMixture.select(points, np.ones(len(points)), rng)
        return cls(mixture, float(np.quantile(mixture.log_density(points), 0.001) - 2))

    def log_weight(self, points: np.ndarray) -> np.ndarray:
        """Zero inside, and falling steeply outside: (n, d) to (n,)."""
        return self.steepness * np.minimum(self.mixture.log_density(points) - self.level, 0)

    def near(self, points: np.ndarray, ok: np.ndarray, fewest: int) -> np.ndarray:
        """Which runs to learn from, shape (n,): those far outside only spend a fit's precision.

        Where the region holds fewer than ``fewest`` that succeeded, it reaches out to the nearest.
        """
        logs = self.log_weight(points)
        return logs >= np.sort(logs[ok])[-fewest:].min(initial=-2 * self.steepness)

    @property
    def cover(self) -> GaussianMixture:
        """A density that covers the region, from which tempering needs fewer stages."""
        return self.mixture.widened(1.7, share=0.3)


@stored("success_chance")
@dataclass(frozen=True)
class SuccessChance:
    """The data came from a run that succeeded, so this chance is a factor of the likelihood."""

    scaler: Scaler
    model: SuccessModel

    @classmethod
    def fit(
        cls, theta: np.ndarray, ok: np.ndarray, rng: np.random.Generator
    ) -> "SuccessChance | None":
        """From outcomes (n,) at parameter values (n, p); None if no run failed."""
        if ok.all():
            return None
        scaler = Scaler.fit(theta)
        model = SuccessModel.fit(scaler(theta), ok, rng)
        return None if model is None else cls(scaler, model)

    def log_chance(self, theta: np.ndarray) -> np.ndarray:
        """Map (n, p) to (n,)."""
        return self.model.log_chance(self.scaler(theta))
