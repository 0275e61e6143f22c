"""How unusual some data are among simulations.

Half of the simulations set a whitened space, and serve as neighbours. The other half show how
far a data set usually lies from its nearest neighbours there. Data that the model could have
made are exchangeable with that half, so the rank of their distance is an exact p-value.

Among many outputs, noise swamps a distance along one direction, such as that of counts that are
all too low. So a few overall features are also held against the range of the simulations.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import brentq
from scipy.spatial.distance import cdist

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.scaling import Scaler

LEVEL = 0.005
FEWEST_ROWS = 20
_NEIGHBOURS = 5
_LEADING_AXES = 3
_TAIL = 10  # extreme values, whose spacing shows how far a feature's tail goes on
_RANGE_LEVEL = 0.001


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
    limits: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))  # of each feature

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
        if first.shape[1] > 1:
            self.limits = _limits(self._features(second))
        return self

    def _features(self, data: np.ndarray) -> np.ndarray:
        """Map (n, k) to the level, the leading principal components, and the rest's size."""
        scaled = self.scaler(data) - self.neighbours.mean(0)
        axes = self.axes[: min(_LEADING_AXES, data.shape[1] - 1)]
        scores = scaled @ axes.T
        scatter = np.linalg.norm(scaled - scores @ axes, axis=1)
        return np.column_stack([scaled.mean(1), scores, scatter])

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
        if self.limits.size:
            features = self._features(data)
            outside = ((features < self.limits[0]) | (features > self.limits[1])).any(1)
            p_value, beyond = np.where(outside, 1 / (count + 1), p_value), beyond | outside
        return Unusualness(p_value, (p_value <= LEVEL) | beyond, misses / self.usual_miss)


def _limits(features: np.ndarray) -> np.ndarray:
    """Bounds (2, f) that a new row breaks with a chance near `_RANGE_LEVEL`, given rows (n, f).

    In an exponential tail, a new value passes the largest of n by m times the range of the t
    largest with the chance prod_{j < t} j / (j + m), over n + 1. Lighter tails do so less often.
    """
    limits = np.tile([[-np.inf], [np.inf]], features.shape[1])
    chance = min(0.5, _RANGE_LEVEL / limits.size * (len(features) + 1))
    for k, column in enumerate(features.T):
        values = np.unique(column.round(6))  # ties would make a tail look as if it ended
        tail = min(_TAIL, len(values) // 2)
        if tail >= 3:
            ranks = np.arange(1, tail)
            margin = brentq(lambda m, j=ranks: np.prod(j / (j + m)) - chance, 0, 1e4)
            limits[0, k] = values[0] - margin * (values[tail - 1] - values[0])
            limits[1, k] = values[-1] + margin * (values[-1] - values[-tail])
    return limits
