"""Series that each have a few hidden effects of their own.

    z = patterns b + loadings u + Normal(0, diag(noise sizes)^2),    u ~ Normal(0, Q)

To first order, this holds for any curve with random parameters: the subjects of a nonlinear mixed
model, or a simulator that draws its own nuisance parameters.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.correlated.structure import Structure, bounded_exp, covariance_of
from pymc_scientist.numerics.kalman import State

_MOST_FACTORS = 4
_STANDS_OUT = 1.25  # times the largest variance that chance gives a direction
_PASSES = 20


@stored("factors")
@dataclass(frozen=True)
class Factors(Structure):
    """Independent series of t c values, with the same loadings."""

    loadings: np.ndarray  # (t c, d), for effects that usually have unit variance
    noise_sizes: np.ndarray  # (t c,), the usual standard deviations

    def __str__(self) -> str:
        count = self.loadings.shape[1]
        return "one factor" if count == 1 else f"{count} factors"

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        count = self.loadings.shape[1]
        return {
            "mean": (self.patterns.shape[-1],),
            "log_noise": (self.seen.shape[1],),
            "log_amplitude": (1,),
            "effects": (count * (count + 1) // 2,),
        }

    @property
    def cost(self) -> int:
        return self.seen.size * self.loadings.shape[1] // 10

    def innovations(
        self, natural: np.ndarray, z: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        parts, (_, columns, series) = self.split(natural[:, None]), self.seen.shape
        covariance = covariance_of(parts["effects"], self.loadings.shape[1])
        covariance *= bounded_exp(2 * parts["log_amplitude"][0])
        noise = bounded_exp(2 * parts["log_noise"])
        effects = State(np.zeros_like(covariance[0]), covariance)
        values = self.deviations(natural, z)
        values, seen = values.reshape(-1, *values.shape[2:]), self.seen.reshape(-1, series, 1, 1)
        for k, loading in enumerate(self.loadings):
            shared = np.tensordot(loading, effects.covariance, 1)
            own = noise[k % columns] * self.noise_sizes[k] ** 2
            variances = abs(np.tensordot(loading, shared, 1)) + own
            errors = values[k] - np.tensordot(loading, effects.mean, 1)
            yield errors, variances
            effects = effects.given(errors, variances, shared, seen[k])


def factor_analysis(pooled: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Loadings (m, d) and noise sizes (m,), from the covariance (m, m) of that many series.

    It is Lawley's iteration for the maximum likelihood, with the factors that stand out.
    """
    size, total = len(pooled), np.diag(pooled) + 1e-12
    limit, noise = _STANDS_OUT * (1 + np.sqrt(size / count)) ** 2, np.sqrt(total)
    largest = [max(1, size - _MOST_FACTORS), size - 1]
    for _ in range(_PASSES):
        values, axes = linalg.eigh(pooled / noise / noise[:, None], subset_by_index=largest)
        kept = values > limit
        loadings = noise[:, None] * axes[:, kept] * np.sqrt(values[kept] - 1)
        noise = np.sqrt(np.maximum(total - np.square(loadings).sum(1), 1e-4 * total))
    return loadings[:, ::-1], noise
