"""Standardisation that heavy tails, counts and constant columns do not upset."""

import numpy as np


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


def squash(values: np.ndarray, knee: float = 4.0) -> np.ndarray:
    """The identity up to ``knee``, and logarithmic beyond, with a continuous slope."""
    excess = np.maximum(abs(values) - knee, 0)
    return np.clip(values, -knee, knee) + np.sign(values) * np.log1p(excess)
