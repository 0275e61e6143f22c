"""Polynomial regression with correlated Gaussian noise, without the terms that only fit noise.

Each output is regressed on powers of the inputs and on the outputs before it. So pruning makes
the mean and the noise's precision sparse together, and weighs each error by the noise that is
left in its direction. Cross-validation picks the degree, and whether to prune at all.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb

import numpy as np

_THRESHOLDS = (0.0, 3.0, 9.0)  # the squared t statistic that a term needs in order to stay
_FOLDS = 5
_MOST_TERMS = 70
_ROWS_A_TERM = 4
_JITTER = 1e-11


def monomials(x: np.ndarray, degree: int) -> np.ndarray:
    """The products of one to ``degree`` columns: (..., c) to (..., terms)."""
    columns = range(x.shape[-1])
    products = [
        x[..., np.array(list(combinations_with_replacement(columns, order)))].prod(-1)
        for order in range(2, degree + 1)
    ]
    return np.concatenate([x, *products], axis=-1)


def affordable_degrees(rows: int, columns: int) -> list[int]:
    """The degrees, from 1 up, whose terms are few enough to fit."""
    most = min(_MOST_TERMS, rows / _ROWS_A_TERM)
    return [k for k in (1, 2, 3) if k == 1 or comb(columns + k, k) <= most]


@dataclass
class SparsePolynomial:
    """y ~ Normal(intercept + monomials(x, degree) @ coefficients, root @ root.T)."""

    coefficients: np.ndarray  # (terms, d)
    intercept: np.ndarray  # (d,)
    root: np.ndarray  # (d, d), lower triangular
    degree: int

    @classmethod
    def fit(cls, x: np.ndarray, y: np.ndarray) -> "SparsePolynomial":
        """Fit y (n, d) given x (n, c). The noise is the held-out one, so covers the fit's error."""
        fits = [fit for degree in affordable_degrees(*x.shape) for fit in cls._fits(x, y, degree)]
        # A higher degree strays faster outside the data, so it must earn its place.
        price = np.log(len(x)) / (2 * len(x))
        return min(fits, key=lambda fit: np.log(np.diag(fit.root)).sum() + price * fit.degree)

    @classmethod
    def _fits(cls, x: np.ndarray, y: np.ndarray, degree: int) -> list["SparsePolynomial"]:
        """One for each threshold."""
        table, outputs = np.column_stack([np.ones(len(x)), monomials(x, degree), y]), y.shape[1]
        gram = table.T @ table
        # Sized by all the rows, as a rare output may be zero in the whole of a fold's share.
        gram += np.diag(_JITTER * np.diag(gram) + 1e-200)
        folds = [table[fold::_FOLDS] for fold in range(_FOLDS)]
        grams = np.array([gram, *(gram - held.T @ held for held in folds)])
        rows = len(x) - np.array([0, *map(len, folds)])
        maps, *held_out_maps = _residual_maps(grams, rows, outputs)
        pairs = zip(folds, held_out_maps, strict=True)
        errors = sum(np.square(held @ own).sum(1) for held, own in pairs)
        spreads, fits = np.sqrt(errors / len(x) + _JITTER * np.mean(y**2, axis=0) + 1e-200), []
        for residual, spread in zip(maps, spreads, strict=True):
            mixing = np.tril(np.linalg.inv(residual[-outputs:]).T)
            mean = -residual[:-outputs] @ mixing.T
            fits.append(cls(mean[1:], mean[0], mixing * spread, degree))
        return fits


def _residual_maps(grams: np.ndarray, rows: np.ndarray, outputs: int) -> np.ndarray:
    """Maps from a row of the table to each output's residual, for Gram matrices of ``rows`` (g,).

    Their shape is (g, thresholds, columns, outputs).
    """
    columns = grams.shape[1]
    maps = np.zeros((len(grams), len(_THRESHOLDS), columns, outputs))
    for output, k in enumerate(range(columns - outputs, columns)):
        maps[..., k, output] = 1
        maps[..., :k, output] = -_pruned(grams[:, : k + 1, : k + 1], rows)
    return maps


def _pruned(grams: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Coefficients (g, thresholds, terms) of the last column on the rest, by backward elimination.

    The first column is the constant, and stays.
    """
    inverse = np.linalg.inv(grams[:, :-1, :-1])
    products, total = grams[:, :-1, -1], grams[:, -1, -1]
    slopes = np.matvec(inverse, products)
    error = np.maximum(total - np.vecdot(slopes, products), _JITTER * total)
    is_optional = np.broadcast_to(np.arange(slopes.shape[1]) > 0, slopes.shape).copy()
    each, fits = np.arange(len(grams)), []
    for threshold in _THRESHOLDS:
        for _ in range(slopes.shape[1]):
            costs = np.full(slopes.shape, np.inf)
            np.divide(slopes**2, inverse.diagonal(0, 1, 2), out=costs, where=is_optional)
            weakest, cost = costs.argmin(1), costs.min(1)
            statistic = cost * (rows - is_optional.sum(1) - 1)
            drops = (statistic >= 0) & (statistic < threshold * error)
            if not drops.any():
                break
            row = inverse[each, weakest]
            pivot = np.where(drops, row[each, weakest], np.inf)  # the others are left as they are
            column = inverse[each, :, weakest] / pivot[:, None]
            slopes = slopes - column * slopes[each, weakest, None]
            inverse -= column[:, :, None] * row[:, None]
            error[drops] += cost[drops]
            is_optional[each[drops], weakest[drops]] = False
        fits.append(slopes)
    return np.stack(fits, axis=1)
