"""What the moments of many runs' series show, before any model of them is fitted.

Series are arrays (t, c, s, n): t rows of c columns, for s series in each of n runs. They are zero
where ``seen`` (t, c, s) is false.
"""

import numpy as np
from scipy.spatial import KDTree

from pymc_scientist.numerics.kalman import INTERVALS

_LAGS = 8
_CLEAR = 4.0  # standard errors
_UNEVEN = 0.02  # the variance between rows of the log of their mean squared change
_MEDIAN_SQUARE = 0.91  # of the difference of two standard normal values


def run_sizes(series: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The root mean square of each column in each run, (c, 1, n)."""
    return np.sqrt(np.square(series).sum((0, 2)) / seen.sum((0, 2))[:, None] + 1e-24)[:, None]


def serial_dependence(residuals: np.ndarray, seen: np.ndarray) -> float:
    """About how many nats a run would gain by reading its earlier rows; 0 if that is not clear.

    The correlations that the runs share show in their mean. Those that differ between runs, even
    in sign, show in the product of the estimates from each run's two halves.
    """
    scaled = (residuals / run_sizes(residuals, seen)).clip(-5, 5)
    halves, count = [], residuals.shape[-1]
    for lag in range(1, min(_LAGS, len(seen) // 2) + 1):
        products = np.einsum("tisn,tjsn->tijn", scaled[lag:], scaled[:-lag])
        halves.append([part.sum(0).reshape(-1, count) for part in np.array_split(products, 2)])
    first, second = np.concatenate(halves, axis=1) / np.sqrt(seen.sum() / seen.shape[1])
    shared = _clear_mean(first + second)
    return float(max(shared @ shared / 2, _clear_mean(2 * np.sum(first * second, axis=0))))


def pooled_dependence(residuals: np.ndarray) -> float:
    """About how many nats a run of values (m, n) would gain by their correlations; 0 if not clear.

    The product of the estimates from two halves of the runs is free of bias.
    """
    halves = np.corrcoef(residuals[:, ::2].clip(-5, 5)), np.corrcoef(residuals[:, 1::2].clip(-5, 5))
    products = np.nan_to_num(np.prod(halves, axis=0))[np.triu_indices(len(residuals), 1)]
    return float(_clear_mean(products) * len(products) / 2)


def unexplained_mean(residuals: np.ndarray, seen: np.ndarray, theta: np.ndarray) -> float:
    """The share of the residuals that recurs in the run with the nearest theta (n, p), if clear."""
    scaled = residuals / run_sizes(residuals, seen)
    nearest = KDTree(theta).query(theta, 2)[1]
    others = np.where(nearest[:, 1] == np.arange(len(theta)), nearest[:, 0], nearest[:, 1])
    return float(_clear_mean(np.sum(scaled * scaled[..., others], axis=(0, 1, 2)) / seen.sum()))


def _clear_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis of values (..., n), or 0 where chance could explain it."""
    mean, error = values.mean(-1), values.std(-1) / np.sqrt(values.shape[-1])
    return mean * (abs(mean) > _CLEAR * error)


def guessed_intervals(residuals: np.ndarray, seen: np.ndarray) -> np.ndarray | None:
    """Which of the `INTERVALS` (t - 1,) lie between the rows, or None if they seem even."""
    scaled, both = residuals / run_sizes(residuals, seen), (seen[1:] & seen[:-1])[..., None]
    is_known = both.any((1, 2, 3))
    changes = np.sum(np.diff(scaled, axis=0) ** 2 * both, axis=(1, 2)) / both.sum((1, 2)).clip(1)
    if is_known.sum() < 4:
        return None
    changes = changes[is_known] / (changes[is_known].mean(0) + 1e-24) + 1e-12
    logs = np.log(changes.mean(1))
    chance = np.mean(changes.var(1) / changes.mean(1) ** 2) / changes.shape[1]
    # Neighbours are compared, since a series that settles down also changes less and less.
    roughness = np.median(np.diff(logs) ** 2) / _MEDIAN_SQUARE
    if roughness < _UNEVEN + 3 * chance:
        return None
    guess = np.zeros(len(is_known))
    guess[is_known] = logs
    return abs(np.log(INTERVALS) - guess[:, None]).argmin(1)
