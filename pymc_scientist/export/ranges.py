"""The parameter values that a likelihood was trained on, and what happens beyond them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.backends import Backend

_TAIL = 10  # runs, whose spacing shows whether the prior ends or thins out
_MOST_NEAR = 0.03  # of a posterior, within a quarter of a standard deviation of an end


@stored("trained_range")
@dataclass(frozen=True)
class TrainedRange:
    """A box. Beyond it the log density falls as a parabola, by one half at a ``softness`` out."""

    ends: np.ndarray  # (2, parameters)
    softness: np.ndarray  # (2, parameters)

    @classmethod
    def of(cls, theta: np.ndarray) -> "TrainedRange":
        """From the runs' parameters (n, parameters)."""
        ordered, width = np.sort(theta, axis=0), np.ptp(theta, axis=0) + 1e-12
        extremes, inner = ordered[[0, -1]], ordered[[_TAIL, -1 - _TAIL]]
        # Dense runs mark a bound of the prior, which lies just past them. In a thin tail the
        # last few say too little.
        is_dense = abs(inner - extremes) < 4 * _TAIL * width / len(theta)
        dropped = min(_TAIL, len(theta) // 5000)
        ends = np.where(is_dense, 2 * extremes - inner, ordered[[dropped, -1 - dropped]])
        reach = abs(ends - np.quantile(theta, [0.1, 0.9], axis=0))
        return cls(ends, np.where(reach > 0, 0.2 * reach, 0.02 * width))

    def confine(self, xp: Backend, theta: Any) -> tuple[Any, Any]:
        """The nearest values inside, for theta (parameters, n), and the log penalty (1, n)."""
        (low, high), (below, above) = self.ends[..., None], self.softness[..., None]
        inside = xp.clip(theta, low, high)
        excess = (theta - inside) / xp.where(theta < low, below, above)
        return inside, -0.5 * (excess**2).sum(-2)[..., None, :]

    def is_outside(self, theta: np.ndarray) -> np.ndarray:
        """Which values (..., parameters) are so far out that a posterior cannot be there."""
        low, high = self.ends + 4 * self.softness * [[-1], [1]]
        return ~((theta >= low) & (theta <= high))

    def is_pressed(self, draws: np.ndarray) -> np.ndarray:
        """Which ends (2, parameters) hold back posterior draws (draws, n, parameters).

        No draw passes an end where the prior stops there too.
        """
        excess = np.stack([self.ends[0] - draws, draws - self.ends[1]])
        near = np.mean(excess > -0.25 * draws.std(0), axis=1)
        return ((near > _MOST_NEAR) & (excess > 0).any(1)).any(1)

    def describe(self, column: int) -> str:
        return f"{self.ends[0, column]:.3g} to {self.ends[1, column]:.3g}"
