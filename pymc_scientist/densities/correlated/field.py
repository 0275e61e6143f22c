"""Values whose covariance falls with the distance between their places.

    Sigma[i, j] = amplitude^2 k(speed distance[i, j]) + (i = j) (noise sizes[i])^2

The kernel k blends a rough, a smoother and a very smooth one. With distances on a line or a map
this is a Gaussian process, and with those of a tree it gives the random effects of groups.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.correlated.structure import Structure, bounded_exp

_ENTRIES_AT_ONCE = 2**19
_JITTER = 1e-9  # relative to the field's variance
_FARTHEST = 30.0  # in length scales; beyond it, the exponential is slow and its value is nothing


def correlation(xp: Any, distance: Any, log_odds: Any) -> Any:
    """The Matern kernels of order 1/2, 3/2 and infinity, with log odds (2, ...) against the last.

    ``xp`` is NumPy or torch.
    """
    near, odds = distance.clip(max=_FARTHEST), xp.exp(log_odds.clip(-30, 30))
    smoother = (1 + 3**0.5 * near) * xp.exp(-(3**0.5) * near)
    return (odds[0] * xp.exp(-near) + odds[1] * smoother + xp.exp(-(near**2) / 2)) / (
        1 + odds.sum(0)
    )


@stored("field")
@dataclass(frozen=True)
class Field(Structure):
    """One field over all the m values that were seen."""

    geometry: str
    distances: np.ndarray  # (m, m), in the usual length scale
    noise_sizes: np.ndarray  # (m,), the usual standard deviations
    usual_log_odds: np.ndarray  # (2,)

    def __str__(self) -> str:
        return self.geometry

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        scales = dict.fromkeys(["log_noise", "log_amplitude", "log_speed"], (1,))
        return {"mean": (self.patterns.shape[-1],), **scales, "log_odds": (2,)}

    @property
    def usual(self) -> dict[str, np.ndarray | float]:
        return {"log_odds": self.usual_log_odds}

    @property
    def at_once(self) -> int:
        return _ENTRIES_AT_ONCE // self.distances.size

    @property
    def cost(self) -> int:
        return self.distances.size // 30

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct distances, and which of them each pair has (m, m)."""
        return np.unique(self.distances, return_inverse=True)

    def covariance(self, natural: np.ndarray) -> np.ndarray:
        """At natural parameters (k, a, n), shape (a, n, m, m)."""
        parts, (distances, pairs) = self.split(natural[..., None]), self._distinct
        variance, noise = (
            bounded_exp(2 * parts[name][0]) for name in ("log_amplitude", "log_noise")
        )
        scaled = bounded_exp(parts["log_speed"][0]) * distances
        covariance = (variance * correlation(np, scaled, parts["log_odds"])).take(pairs, axis=-1)
        covariance[..., *np.diag_indices(len(pairs))] += (
            noise * self.noise_sizes**2 + _JITTER * variance
        )
        return covariance

    def innovations(
        self, natural: np.ndarray, z: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        root = np.linalg.cholesky(self.covariance(natural))
        spreads, deviations = np.linalg.diagonal(root), self.deviations(natural, z)
        white = np.moveaxis(deviations[self.seen], 0, -1).copy()
        for k in range(white.shape[-1]):
            white[..., k] -= np.vecdot(root[..., k, :k], white[..., :k])
            white[..., k] /= spreads[..., k]
        errors, variances = np.zeros_like(deviations), np.ones_like(deviations)
        errors[self.seen] = np.moveaxis(white * spreads, -1, 0)
        variances[self.seen] = np.moveaxis(spreads**2, -1, 0)
        by_place = (part.reshape(-1, *part.shape[2:]) for part in (errors, variances))
        return zip(*by_place, strict=True)
