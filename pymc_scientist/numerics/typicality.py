"""How unusual some data are among simulations.

Half of the simulations set a whitened space, and serve as neighbours. The other half show how
far a data set usually lies from its nearest neighbours there. Data that the model could have
made are exchangeable with that half, so the rank of their distance is an exact p-value.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.distance import cdist

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.scaling import Scaler

LEVEL = 0.005
FEWEST_ROWS = 20
_NEIGHBOURS = 5


def rows_wanted(width: int) -> int:
    """How many simulations of that many values are worth keeping."""
    return int(np.clip(2**21 // max(width, 1), 400, 2000))


@dataclass
class Unusualness:
    """For each of n data sets: a p-value, a verdict, and each column's miss (n, k) in sds."""

    p_value: np.ndarray
    flagged: np.ndarray
    misses: np.ndarray


@stored("typicality")
@dataclass
class Typicality:
    """A yardstick made from simulations."""

    scaler: Scaler
    neighbours: np.ndarray  # (m, k), scaled
    axes: np.ndarray  # (r, k)
    gains: np.ndarray  # (r,), along those axes, relative to all other directions
    distances: np.ndarray = field(default_factory=lambda: np.empty(0))  # sorted
    usual_miss: np.ndarray = field(default_factory=lambda: np.empty(0))  # (k,)

    @classmethod
    def of(cls, simulations: np.ndarray) -> "Typicality | None":
        """From successful runs (n, k); None if they are too few to judge by."""
        if len(simulations) < FEWEST_ROWS:
            return None
        first, second = simulations[::2], simulations[1::2]
        scaler = Scaler.fit(first)
        # An output that never varies must be matched, to within rounding.
        fixed = 1e-2 * np.maximum(abs(scaler.centre), 1e-6)
        scaler.scale = np.where(np.isfinite(scaler.scale), scaler.scale, fixed)
        scaled = scaler(first)
        _, values, axes = np.linalg.svd(scaled - scaled.mean(0), full_matrices=False)
        floor = 1e-6 + min(1.0, (first.shape[1] / len(first)) ** 4)
        self = cls(scaler, scaled, axes, np.sqrt(floor / (values**2 / len(first) + floor)))
        distances, misses = self._compare(second)
        self.distances, self.usual_miss = np.sort(distances), np.sqrt(np.mean(misses**2, 0)) + 1e-4
        return self

    def _whiten(self, scaled: np.ndarray) -> np.ndarray:
        return scaled + (scaled @ self.axes.T * (self.gains - 1)) @ self.axes

    def _compare(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled = self.scaler(data)
        gaps = cdist(self._whiten(scaled), self._whiten(self.neighbours))
        nearest = np.argpartition(gaps, _NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]
        distances = np.take_along_axis(gaps, nearest, 1).mean(1)
        return distances, scaled - self.neighbours[nearest].mean(1)

    def judge(self, data: np.ndarray) -> Unusualness:
        """Judge data sets (n, k)."""
        parts = [self._compare(part) for part in np.array_split(data, 1 + len(data) // 2000)]
        distances, misses = (np.concatenate(column) for column in zip(*parts, strict=True))
        count = len(self.distances)
        farther = count - np.searchsorted(self.distances, distances * (1 - 1e-9) - 1e-12)
        p_value = (farther + 1) / (count + 1)
        # With few runs no p-value is small enough, so the data must lie well beyond them all.
        beyond = (farther == 0) & (distances > (1 + 6 / count**0.5) * self.distances[-1])
        return Unusualness(p_value, (p_value <= LEVEL) | beyond, misses / self.usual_miss)
