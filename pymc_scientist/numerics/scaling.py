"""Standardisation that heavy tails, counts and constant columns do not upset."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.ridge import Ridge, with_products

KNEE = 4.0


def robust_scale(values: np.ndarray) -> np.ndarray:
    """The spread of each column of (n, k): the standard deviation, for Gaussian columns.

    It is the median absolute deviation, or the mean one where most values coincide, and
    infinite where a column never varies, so that dividing by it drops the column.
    """
    deviations = abs(values - np.median(values, axis=0))
    rounding = 1e-13 * np.median(abs(values), axis=0)
    scale = 1.4826 * np.median(deviations, axis=0)
    scale = np.where(scale > rounding, scale, 1.2533 * deviations.mean(0))
    return np.where(scale > rounding, scale, np.inf)


def squash(values: np.ndarray, knee: float = KNEE) -> np.ndarray:
    """The identity up to ``knee``, and logarithmic beyond, with a continuous slope."""
    excess = np.maximum(abs(values) - knee, 0)
    return np.clip(values, -knee, knee) + np.sign(values) * np.log1p(excess)


@stored("scaler")
@dataclass
class Scaler:
    """A monotone map of each column to about unit spread, the same in any units.

    A column that is never negative and is strongly skewed first gets a root or a logarithm.
    """

    power: np.ndarray  # 1, 0.5, or 0 for the logarithm
    offset: np.ndarray  # keeps zeros within reach of the logarithm
    centre: np.ndarray
    scale: np.ndarray
    knee: float = KNEE

    @classmethod
    def fit(
        cls, values: np.ndarray, *, powers: bool = True, given: np.ndarray | None = None
    ) -> "Scaler":
        """Fit to values (n, k).

        With points ``given`` (n, d), a power is chosen to make the noise about them Gaussian,
        rather than the column itself.
        """
        width = values.shape[1]
        self = cls(np.ones(width), np.zeros(width), np.zeros(width), np.ones(width))
        positive = powers & (values.min(0) >= 0) & (np.ptp(values, axis=0) > 0)
        for k in np.flatnonzero(positive):
            column = values[:, k]
            offset = 0.0 if column.min() > 0 else column[column > 0].min()
            shifted = column + offset
            power = (
                _symmetrising_power(shifted) if given is None else _likeliest_power(shifted, given)
            )
            self.power[k], self.offset[k] = power, offset * (power < 1)
        powered = self.powered(values)
        self.centre = np.median(powered, axis=0)
        # The second term keeps apart the values of a column that mostly sits near one of them.
        reach = np.quantile(abs(powered - self.centre), 0.95, axis=0) / 3
        self.scale = np.maximum(robust_scale(powered), reach)
        return self

    def powered(self, values: np.ndarray) -> np.ndarray:
        powered = np.array(values, float)
        for power, function in ((0.5, np.sqrt), (0.0, np.log)):
            if (chosen := self.power == power).any():
                shifted = np.maximum(powered[..., chosen] + self.offset[chosen], 1e-300)
                powered[..., chosen] = function(shifted)
        return powered

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return squash((self.powered(values) - self.centre) / self.scale, self.knee)

    def log_slope(self, values: np.ndarray) -> np.ndarray:
        """The log derivative of the map at each value."""
        excess = np.maximum(abs(self.powered(values) - self.centre) / self.scale - self.knee, 0)
        logs = np.log(np.maximum(np.where(self.power < 1, values + self.offset, 1), 1e-300))
        of_power = (self.power - 1) * logs + np.log(np.where(self.power > 0, self.power, 1))
        return of_power - np.log(self.scale) - np.log1p(excess)

    def inverse(self, scaled: np.ndarray) -> np.ndarray:
        excess = np.clip(abs(scaled) - self.knee, 0, 300)
        standard = np.clip(scaled, -self.knee, self.knee) + np.sign(scaled) * np.expm1(excess)
        values = self.centre + self.scale * standard
        rooted, logged = self.power == 0.5, self.power == 0
        values[..., rooted] = values[..., rooted].clip(0) ** 2
        values[..., logged] = np.exp(values[..., logged].clip(max=700))
        return values - self.offset


def _symmetrising_power(column: np.ndarray) -> float:
    quantiles = np.quantile(column, [0.04, 0.5, 0.96])

    def skew(function: np.ufunc) -> float:
        low, middle, high = function(quantiles)
        return (high + low - 2 * middle) / (high - low)

    if not np.ptp(quantiles) or skew(np.positive) < 0.25 + 1.5 / np.sqrt(len(column)):
        return 1.0
    return 0.5 if abs(skew(np.sqrt)) < abs(skew(np.log)) else 0.0


def _likeliest_power(column: np.ndarray, points: np.ndarray) -> float:
    """The Box-Cox choice, under a quadratic regression whose noise may vary."""
    column, features = column[-2000:] / np.median(column), with_products(points[-2000:], most=6)
    options = np.column_stack([column, 2 * np.sqrt(column), np.log(column)])
    squares = (options - Ridge.fit(features, options).held_out) ** 2 + 1e-300
    logs = Ridge.fit(features, np.log(squares + 0.02 * np.median(squares, axis=0))).held_out
    logs += np.log(np.mean(squares / np.exp(logs), axis=0))
    fit = -logs.mean(0) / 2 - np.array([0, 0.5, 1]) * np.log(column).mean()
    # A power must earn its place: it bends a mean that may well be linear.
    return (1.0, 0.5, 0.0)[np.argmax(fit - np.array([0, 1, 2]) * (0.03 + 3 / len(column)))]


def independent_columns(values: np.ndarray) -> np.ndarray:
    """The indices of the columns of (n, k) that are not constant or sums of earlier ones."""
    standard = (values - np.median(values, axis=0)) / robust_scale(values)
    # Rows are scaled, which keeps exact relations, so that outliers cannot hide a column.
    rows = np.column_stack([np.ones(len(values)), standard])
    rows /= abs(rows).max(1, keepdims=True)
    basis, kept = linalg.orth(rows[:, :1]), []
    for k, column in enumerate(rows.T[1:]):
        rest = column - basis @ (basis.T @ column)
        if np.linalg.norm(rest) > 1e-7 * np.linalg.norm(column):
            kept.append(k)
            basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
    return np.array(kept, int)


def is_count(values: np.ndarray) -> np.ndarray:
    """Which columns of (n, ...) hold whole numbers only."""
    return np.all(values % 1 == 0, axis=0)
