"""The axes along which noisy curves move with the parameters.

Curves are arrays (n, t) at whitened theta (n, p), and ``weights`` (n,) are their noise's
precisions. Principal axes miss any move that is smaller than the noise, though it still tilts a
likelihood. A regression shows far smaller ones, so its axes come first.
"""

import numpy as np
from scipy import stats

from pymc_scientist.densities.context import denoised, passed_shares
from pymc_scientist.numerics.ridge import with_products

_MOST_AXES = 64
_WAVES = 8


def moving_axes(
    curves: np.ndarray,
    theta: np.ndarray,
    leading: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Orthonormal axes (t, r); the smooth ones are rid of their noise.

    They are those of the slopes, of the bends, and of waves along the ``leading`` coordinate (n,),
    which show a kink or a peak that travels with it. Principal axes take up the rest.
    """
    from sklearn.utils.extmath import randomized_svd

    ranks = (stats.rankdata(leading) - 0.5) / len(leading)
    waves = np.cos(np.pi * np.outer(ranks, 1 + np.arange(_WAVES)))
    fitted = np.empty((curves.shape[1], 0))
    for terms in (theta, with_products(theta), waves):
        effects = _effects(curves, terms, weights)
        _, sizes, axes = np.linalg.svd(effects, full_matrices=False)
        moves = sizes > np.sqrt(effects.shape).sum()  # more than chance gives
        fitted = np.linalg.qr(np.hstack([fitted, denoised(axes[moves] * sizes[moves, None]).T]))[0]
        curves = curves - curves @ fitted @ fitted.T

    z = np.sqrt(weights)[:, None] * curves
    count, seed = min(*z.shape, _MOST_AXES), int(rng.integers(2**32))
    _, sizes, axes = randomized_svd(z, count, n_iter=3, random_state=seed)
    variances = sizes**2 / len(z)
    moves = variances > 1.1 * (1 + np.sqrt(z.shape[1] / len(z))) ** 2
    errors = np.sqrt(variances[moves] / len(z)) / (variances[moves] - 1)
    axes[moves] = denoised(axes[moves] / errors[:, None])
    # The rest of an incomplete basis is where these runs' noise chanced to be largest.
    kept = count if count == z.shape[1] else max(1, fitted.shape[1] + moves.sum())
    return np.linalg.qr(np.hstack([fitted, axes.T])[:, :kept])[0]


def _effects(curves: np.ndarray, terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A regression (f, t) of curves (n, t) on terms (n, f), rotated to independent unit errors."""
    roots = np.sqrt(weights)[:, None]
    basis = np.linalg.qr(roots * (terms - np.average(terms, axis=0, weights=weights)))[0]
    return basis.T @ (roots * curves)


def place_errors(curves: np.ndarray, theta: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The standard errors of the centre at one place, and of a slope there once it is denoised."""
    error, passed = weights.sum() ** -0.5, passed_shares(_effects(curves, theta, weights))
    return float(error), float(error * np.sqrt(np.mean(passed**2)))
