"""Finding the outputs that depend on the parameters, among others that are only noise."""

import numpy as np
from scipy import stats

from pymc_scientist.numerics.ridge import with_products

_ROWS = 4000
_FALSE_ALARMS = 0.02  # expected among all the columns


def informative_columns(outputs: np.ndarray, x: np.ndarray, most: int) -> np.ndarray:
    """The columns of outputs (n, k) whose level or spread follows x (n, c).

    A column that shares noise with one of those says something through it, and is kept too, as
    long as that makes no more than ``most``.
    """
    outputs, x = outputs[-_ROWS:], x[-_ROWS:]
    levels = _normal_scores(outputs)
    sizes = _normal_scores(abs(outputs - np.median(outputs, axis=0)))
    moments, alarm = np.stack([levels, sizes]), _FALSE_ALARMS / outputs.shape[1] / 4
    kept = _follows(moments, with_products(_normal_scores(x), most=6), alarm)
    if 0 < kept.sum() < len(x) / 10:
        wider = kept | _follows(moments, np.hstack([levels[:, kept], sizes[:, kept]]), alarm)
        kept = wider if wider.sum() <= most else kept
    return np.flatnonzero(kept)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    return stats.norm.ppf(stats.rankdata(values, axis=0) / (len(values) + 1))


def _follows(moments: np.ndarray, terms: np.ndarray, alarm: float) -> np.ndarray:
    """For each column, whether either moment (2, n, k) correlates with any of the terms."""
    moments, terms = moments - moments.mean(1, keepdims=True), terms - terms.mean(0)
    scales = np.linalg.norm(terms, axis=0)[:, None] * np.linalg.norm(moments, axis=1)[:, None]
    scores = np.sqrt(len(terms)) * (terms.T @ moments) / (scales + 1e-300)
    return abs(scores).max((0, 1)) > stats.norm.isf(alarm / terms.shape[1] / 2)
