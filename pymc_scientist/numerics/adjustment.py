"""Regression adjustment of accepted draws (Beaumont, Zhang and Balding, 2002).

With point = m(gap) + s(gap) * noise among the accepted runs, each is moved to
m(0) + s(0) * noise, where it would lie had its summaries matched the data exactly.
"""

import numpy as np

from pymc_scientist.numerics.ridge import Ridge, with_products
from pymc_scientist.numerics.scaling import squash
from pymc_scientist.numerics.weights import effective_size


def adjust(points: np.ndarray, gaps: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Adjust points (n, d), whose summaries differ from the observed ones by gaps (n, k).

    Also returns the mean log density of the points under the regression, up to a constant.
    """
    weights = weights / weights.sum()
    centre = weights @ gaps
    spread = np.sqrt(weights @ (gaps - centre) ** 2)
    varies = spread > 1e-9 * abs(gaps).max(0)
    if not varies.any() or effective_size(weights) < 10:
        return points, 0.0
    # The last row stands for the observed data.
    rows = (np.vstack([gaps, 0 * centre]) - centre)[:, varies] / spread[varies]
    linear = Ridge.fit(rows[:-1], points, weights)
    fitted, leverage = linear(rows), linear.leverage
    if abs(rows[-1]).max() < 3:  # a parabola cannot be trusted outside the accepted runs
        # Scaling up the linear terms leaves the penalty to the curved ones.
        features = with_products(rows)
        features[:, : rows.shape[1]] *= 30
        curved = Ridge.fit(features[:-1], points, weights)
        better = curved.error < (1 + 2 / effective_size(weights)) * linear.error
        fitted = np.where(better, curved(features), fitted)
        leverage = np.where(better, curved.leverage, leverage)
    residuals = (points - fitted[:-1]) / np.sqrt(1 - leverage)

    squares = residuals**2
    log_squares = np.log(squares + 0.05 * (weights @ squares) + 1e-300)
    bounded = with_products(squash(rows, knee=2.0), most=0)
    log_variance = Ridge.fit(bounded[:-1], log_squares, weights)(bounded)
    moved = fitted[-1] + residuals * np.exp((log_variance[-1] - log_variance[:-1]) / 2)
    # A regression says nothing of values far beyond those that it has seen.
    low, lower, upper, high = np.quantile(points, [0, 0.1, 0.9, 1], axis=0)
    size = np.log(weights @ (squares / np.exp(log_variance[:-1])) + 1e-300)
    fit = -0.5 * np.sum(weights @ log_variance[:-1] + size)
    return moved.clip(low - 3 * (lower - low), high + 3 * (high - upper)), float(fit)
