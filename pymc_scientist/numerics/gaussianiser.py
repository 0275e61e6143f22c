"""A smooth map of each column to nearly a standard normal (Jones and Pewsey, 2009)."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from scipy import optimize, special

from pymc_scientist.base.archive import stored

_SCORES = np.linspace(-2.75, 2.75, 23)
_ALREADY_NORMAL = 0.025


@stored("gaussianiser")
@dataclass
class Gaussianiser:
    """z = (sinh(tail * asinh((u - centre) / scale) - skew) - shift) / spread, each (d,)."""

    centre: np.ndarray
    scale: np.ndarray
    tail: np.ndarray
    skew: np.ndarray
    shift: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, keep_affine: np.ndarray) -> "Gaussianiser":
        """Fit to draws (n, d). Normal columns, and those in ``keep_affine``, are only scaled."""
        quantiles = np.quantile(points, special.ndtr(_SCORES), axis=0).T
        tolerance = _ALREADY_NORMAL + 2 / np.sqrt(len(points))  # for the quantiles' own noise
        limits = np.where(keep_affine, np.inf, tolerance)
        return cls(*np.array(list(map(_fit_column, quantiles, limits))).T)

    def __getitem__(self, columns: slice) -> "Gaussianiser":
        return Gaussianiser(*(values[columns] for values in astuple(self)))

    def __call__(self, points: Any, xp: Any = np) -> Any:
        return (xp.sinh(self._angle(points, xp)) - self.shift) / self.spread

    def _angle(self, points: Any, xp: Any) -> Any:
        return self.tail * xp.arcsinh((points - self.centre) / self.scale) - self.skew

    def inverse(self, z: np.ndarray) -> np.ndarray:
        angle = (np.arcsinh(z * self.spread + self.shift) + self.skew) / self.tail
        return self.centre + self.scale * np.sinh(angle.clip(-600, 600))

    def log_jacobian(self, points: Any, xp: Any = np) -> Any:
        """Of the map to z: (..., d) to (...)."""
        reach = self.scale * xp.sqrt(1 + ((points - self.centre) / self.scale) ** 2)
        return xp.log(self.tail * xp.cosh(self._angle(points, xp)) / (reach * self.spread)).sum(-1)


def _fit_column(quantiles: np.ndarray, tolerance: float) -> list[float]:
    slope, centre = np.polyfit(_SCORES, quantiles, 1)
    if slope <= 0 or np.std(quantiles - slope * _SCORES) < tolerance * slope:
        return [centre, slope if slope > 0 else 1.0, 1, 0, 0, 1]
    centre, width = np.median(quantiles), quantiles[15] - quantiles[7] or slope

    def unpack(free: np.ndarray) -> list[float]:
        shape = [centre + width * free[0], width * np.exp(free[1]), np.exp(free[2]), free[3]]
        spread, shift = np.polyfit(_SCORES, Gaussianiser(*np.array([*shape, 0, 1]))(quantiles), 1)
        return [*shape, shift, spread]

    def misfit(free: np.ndarray) -> np.ndarray:
        return np.r_[Gaussianiser(*np.array(unpack(free)))(quantiles) - _SCORES, 0.03 * free]

    return unpack(optimize.least_squares(misfit, np.zeros(4), bounds=(-4, 2), max_nfev=30).x)
