"""Importance weights and resampling."""

import numpy as np


def normalise(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to one, shape (n,). NaN counts as zero weight."""
    log_weights = np.where(np.isnan(log_weights), -np.inf, log_weights)
    if not np.isfinite(top := log_weights.max()):
        raise ValueError(
            "No draw has a finite, positive weight: none of them can have produced the data."
        )
    weights = np.exp(log_weights - top)
    return weights / weights.sum()


def effective_size(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def merge_copies(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of (n, d) in their first order, and the total weight of each."""
    rows = np.ascontiguousarray(points, float).view(f"V{8 * points.shape[1]}").ravel()
    _, first, group = np.unique(rows, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return points[first[order]], np.bincount(group, weights)[order]


def systematic_resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """``count`` indices in rising order, each drawn within one of its expected number of times."""
    totals = np.cumsum(weights)
    positions = (np.arange(count) + rng.random()) * (totals[-1] / count)
    return np.minimum(np.searchsorted(totals, positions, side="right"), len(weights) - 1)
