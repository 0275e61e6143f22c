"""What the moments of many runs' series show, before any model of them is fitted.

Series are arrays (t, c, s, n): t rows of c columns, for s series in each of n runs. They are zero
where ``seen`` (t, c, s) is false.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.spatial import KDTree

from pymc_scientist.numerics.kalman import INTERVALS
from pymc_scientist.numerics.ridge import Ridge

_LAGS = 8
_MOST_PATTERNS = 12
_MOST_DAMPED = 32  # directions of the residuals
_STANDS_OUT = 1.15  # times the strongest pattern that chance gave
_CLEAR = 4.0  # standard errors
_UNEVEN = 0.02  # the variance between rows of the log of their mean squared change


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
    roughness = np.median(np.diff(logs) ** 2) / 0.91
    if roughness < _UNEVEN + 3 * chance:
        return None
    guess = np.zeros(len(is_known))
    guess[is_known] = logs
    return abs(np.log(INTERVALS) - guess[:, None]).argmin(1)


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
        # With the runs' signs flipped at random, only what chance gives is left.
        flipped = [residuals * flips for flips in rng.choice([-1, 1], (3, len(features)))]
        effects = [each @ regression.projector for each in (series, *flipped)]
        span = linalg.orth(whitened(known))
        real, *by_chance = (part - span @ (span.T @ part) for part in map(whitened, effects))
        _, strengths, axes = np.linalg.svd(real, full_matrices=False)
        limit = _STANDS_OUT * max(np.linalg.norm(part, 2) for part in by_chance)
        found = effects[0] @ axes[strengths > limit][:_MOST_PATTERNS].T
        patterns = _orthogonal(np.concatenate([known, found], axis=-1), whitened)
        patterns /= np.sqrt(np.mean((patterns / units) ** 2, axis=(0, 1, 2)))
        amounts = np.linalg.lstsq(whitened(patterns), whitened(series))[0]
        slopes = _best_polynomials(features, degrees, amounts.T, weights**2)
        residuals = series - patterns @ slopes @ features.T
        size = Ridge.fit(features[:, 1:], np.log(run_sizes(residuals, seen) / units).mean(0).T)
        log_size = np.append(size.intercept, size.coefficients)
        means = features @ slopes.T
        curved = means - Ridge.fit(features[:, degrees == 1], means).held_out
        bend = np.square(whitened(patterns) @ curved.T).sum(0) / np.square(
            whitened(residuals)
        ).mean(0)
        return cls(patterns / units, slopes, residuals, units, log_size, float(bend.mean()))


def _whitening(
    residuals: np.ndarray, seen: np.ndarray, units: np.ndarray, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """A map from (t, c, s, ...) to (t c s, ...) that leaves such residuals roughly white.

    It is an autoregression of the first order, after which any strong directions are damped.
    """
    from sklearn.utils.extmath import randomized_svd

    scaled = residuals / units
    tie = np.clip(
        np.vdot(scaled[1:], scaled[:-1]) / (np.vdot(scaled, scaled) + 1e-300), -0.95, 0.95
    )

    def filtered(values: np.ndarray) -> np.ndarray:
        before = np.concatenate([values[:1], values[:-1]]) * seen[..., None]
        return ((values - tie * before) / units).reshape(seen.size, -1)

    rest = filtered(residuals)
    count, seed = min(_MOST_DAMPED, min(rest.shape) // 2), int(rng.integers(2**32))
    axes, sizes, _ = randomized_svd(rest, count, n_iter=3, random_state=seed)
    # The directions in which chance made these runs largest must be left as they are.
    damping = axes * (1 - 2 * sizes[-1] / (sizes + 1e-300)).clip(0)
    return lambda values: filtered(values) - damping @ (axes.T @ filtered(values))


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


def _orthogonal(patterns: np.ndarray, whitened: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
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
