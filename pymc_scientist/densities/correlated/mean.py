"""The mean of series, as a few patterns whose amounts are polynomials in the parameters.

This is a regression of reduced rank. Series are arrays (t, c, s, n), as in `moments`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from pymc_scientist.densities.correlated.moments import run_sizes
from pymc_scientist.numerics.ridge import Ridge

_MOST_PATTERNS = 12
_MOST_DAMPED = 32  # directions of the residuals
_STANDS_OUT = 1.15  # times the strongest pattern that chance gave

type Whitening = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class MeanFit:
    """A regression of series on features (n, f), of the least rank that the runs ask for."""

    patterns: np.ndarray  # (t, c, s, r), in the `units`, and of about unit size
    slopes: np.ndarray  # (r, f), of each pattern's amount
    residuals: np.ndarray  # (t, c, s, n)
    units: np.ndarray  # (c, 1, 1), the usual size of each column's residuals
    log_size: np.ndarray  # (f,), a regression of each run's log size, in those units
    bend: float  # the squared distance of the means from linear ones, in units of the noise

    @classmethod
    def of(
        cls,
        series: np.ndarray,
        seen: np.ndarray,
        known: np.ndarray,
        features: np.ndarray,
        degrees: np.ndarray,
        rng: np.random.Generator,
    ) -> "MeanFit":
        """With the ``known`` patterns (t, c, s, k), and any others that stand out from chance."""
        sizes = run_sizes(_Regression(features, np.ones(len(features))).residuals(series), seen)
        units = np.median(sizes, axis=2, keepdims=True)
        weights = 1 / np.sqrt(np.mean((sizes / units) ** 2, axis=(0, 1)) + 0.05)
        regression = _Regression(features, weights)
        residuals = regression.residuals(series)
        whitened = _whitening(residuals * weights, seen, units, rng)
        found = _clear_patterns(series, residuals, known, regression.projector, whitened, rng)
        patterns = _orthogonal(np.concatenate([known, found], axis=-1), whitened)
        patterns /= np.sqrt(np.mean((patterns / units) ** 2, axis=(0, 1, 2)))
        amounts = np.linalg.lstsq(whitened(patterns), whitened(series))[0]
        slopes = _best_polynomials(features, degrees, amounts.T, weights**2)
        residuals = series - patterns @ slopes @ features.T
        size = Ridge.fit(features[:, 1:], np.log(run_sizes(residuals, seen) / units).mean(0).T)
        log_size = np.append(size.intercept, size.coefficients)
        means = features @ slopes.T
        curved = means - Ridge.fit(features[:, degrees == 1], means).held_out
        noise = np.square(whitened(residuals)).mean(0)
        bend = np.square(whitened(patterns) @ curved.T).sum(0) / noise
        return cls(patterns / units, slopes, residuals, units, log_size, float(bend.mean()))


def _whitening(
    residuals: np.ndarray, seen: np.ndarray, units: np.ndarray, rng: np.random.Generator
) -> Whitening:
    """A map from (t, c, s, ...) to (t c s, ...) that leaves such residuals roughly white.

    It is an autoregression of the first order, after which any strong directions are damped.
    """
    from sklearn.utils.extmath import randomized_svd

    scaled = residuals / units
    tie = np.vdot(scaled[1:], scaled[:-1]) / (np.vdot(scaled, scaled) + 1e-300)
    tie = np.clip(tie, -0.95, 0.95)

    def filtered(values: np.ndarray) -> np.ndarray:
        before = np.concatenate([values[:1], values[:-1]]) * seen[..., None]
        return ((values - tie * before) / units).reshape(seen.size, -1)

    rest = filtered(residuals)
    count, seed = min(_MOST_DAMPED, min(rest.shape) // 2), int(rng.integers(2**32))
    axes, sizes, _ = randomized_svd(rest, count, n_iter=3, random_state=seed)
    # The directions in which chance made these runs largest must be left as they are.
    damping = axes * (1 - 2 * sizes[-1] / (sizes + 1e-300)).clip(0)
    return lambda values: filtered(values) - damping @ (axes.T @ filtered(values))


def _clear_patterns(
    series: np.ndarray,
    residuals: np.ndarray,
    known: np.ndarray,
    projector: np.ndarray,
    whitened: Whitening,
    rng: np.random.Generator,
) -> np.ndarray:
    """The features' effects (t, c, s, r) that the known patterns do not explain, nor chance."""
    # With the runs' signs flipped at random, only what chance gives is left.
    flipped = [residuals * flips for flips in rng.choice([-1, 1], (3, len(projector)))]
    effects, span = [each @ projector for each in (series, *flipped)], linalg.orth(whitened(known))
    real, *by_chance = (part - span @ (span.T @ part) for part in map(whitened, effects))
    _, strengths, axes = np.linalg.svd(real, full_matrices=False)
    limit = _STANDS_OUT * max(np.linalg.norm(part, 2) for part in by_chance)
    return effects[0] @ axes[strengths > limit][:_MOST_PATTERNS].T


def _best_polynomials(
    features: np.ndarray, degrees: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Coefficients (r, f) for targets (n, r), each up to the degree that predicts it best."""
    options, errors = np.zeros((degrees.max(), targets.shape[1], len(degrees))), []
    for highest, option in enumerate(options, 1):
        is_used = (degrees > 0) & (degrees <= highest)
        fit = Ridge.fit(features[:, is_used], targets, weights)
        option[:, 0], option[:, is_used] = fit.intercept, fit.coefficients.T
        errors.append(fit.error)
    return options[np.argmin(errors, axis=0), np.arange(targets.shape[1])]


def _orthogonal(patterns: np.ndarray, whitened: Whitening) -> np.ndarray:
    """The fewest patterns with the same span."""
    patterns = patterns / (np.linalg.norm(whitened(patterns), axis=0) + 1e-300)
    _, sizes, axes = np.linalg.svd(whitened(patterns), full_matrices=False)
    return patterns @ axes[sizes > 1e-7].T


class _Regression:
    """Least squares on features (n, f), for runs whose noise is one over their weight (n,)."""

    def __init__(self, features: np.ndarray, weights: np.ndarray) -> None:
        left, sizes, right = np.linalg.svd(weights[:, None] * features, full_matrices=False)
        kept = sizes > 1e-3 * sizes[0]  # a parameter and its log may be nearly the same
        self.features, self.leverages = features, np.square(left[:, kept]).sum(1)
        self.projector = weights[:, None] * left[:, kept]  # to effects with independent errors
        self.solver = self.projector / sizes[kept] @ right[kept]  # to coefficients

    def residuals(self, series: np.ndarray) -> np.ndarray:
        """Enlarged, so that those of outlying runs too are as large as their noise."""
        fitted = series @ self.solver @ self.features.T
        return (series - fitted) / np.sqrt(1 - self.leverages.clip(max=0.999))
