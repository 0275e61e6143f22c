"""Reading an output as series of values, on the scale where they are most nearly Gaussian."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.arrangement import Arrangement
from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.column import choose_measurement
from pymc_scientist.densities.measurement import Measurement


@stored("series_values")
@dataclass(frozen=True)
class SeriesValues:
    """Where s series of t rows and c columns lie in the output, and their scales."""

    index: np.ndarray  # (t, c, s), into the output's values; -1 where one is missing
    measurements: list[Measurement]

    @classmethod
    def fit(
        cls, table: Arrangement, theta: np.ndarray, x: np.ndarray, rng: np.random.Generator
    ) -> "SeriesValues | None":
        """From outputs x (n, k) at scaled theta (n, p). None if any has counts or point masses."""
        measurements = [choose_measurement(x[:, c[c >= 0]], theta, rng) for c in table.index.T]
        if any(m.atoms.size or m.is_count for m in measurements):
            return None
        return cls(table.apart(table.index).swapaxes(1, 2), measurements)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Outputs (n, k) on their scales, (t, c, s, n); zero where a value is missing."""
        columns = [
            measurement.standard(NUMPY, x.T[index]) * (index >= 0)[..., None]
            for measurement, index in zip(self.measurements, self.index.swapaxes(0, 1), strict=True)
        ]
        return np.stack(columns, axis=1)

    def log_slope(self, x: np.ndarray) -> np.ndarray:
        """The log Jacobian of that map, (n,)."""
        pairs = zip(self.measurements, self.index.swapaxes(0, 1), strict=True)
        return np.sum([m.log_slope(NUMPY, x[:, index[index >= 0]]).sum(1) for m, index in pairs], 0)
