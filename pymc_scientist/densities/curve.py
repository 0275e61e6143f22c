"""A smooth curve under independent Gaussian noise, by Bayesian kernel regression in closed form.

    z[t] ~ Normal(mean_t(theta), (size_t sigma(theta))^2)

The curve is rotated onto the axes along which it moves, which leaves the noise as it is. Each gets
its own length scale and amplitude by marginal likelihood, so that axes of pure noise stay flat. The
regression's own variance is added to the noise, which widens the likelihood where runs are few.
Where it exceeds that at nearly all the runs, the likelihood is cut down: the axes that were flat
among the runs need not stay so, and the vast space out there would otherwise hold the posterior.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.context import denoised
from pymc_scientist.densities.measurement import Measurement
from pymc_scientist.numerics.replicates import REPLICATES, replicate_shocks
from pymc_scientist.numerics.ridge import Ridge

_LENGTHS = (
    0.08,
    0.17,
    0.35,
    0.7,
    1.4,
    2.8,
    6.0,
)  # the runs lie about 1 from their centre
_AMPLITUDES = np.r_[0, 10.0 ** np.arange(-3, 7, 0.25)]  # variances, in units of the noise's
_REACHED_SHARE = 0.99  # of the runs; a smaller one trims the tails of the posterior
_STEEPNESS = 3.0  # of the cut, as in a truncation
_MOST_AXES = 64
_PASSES = 4
_MOST_CENTRES = 400


@stored("kernel_regression")
@dataclass(frozen=True)
class KernelRegression:
    """The posterior of some axes' means under one Gaussian kernel, carried by its centres."""

    axes: np.ndarray  # (r,), which of the curve's axes
    centres: np.ndarray  # (m, p)
    length: float
    basis: np.ndarray  # (m, f), to features whose weights are independent, a priori and after
    weights: np.ndarray  # (f, r)
    variances: np.ndarray  # (f, r), of those weights
    amplitudes: np.ndarray  # (r,)

    def features(self, points: np.ndarray) -> np.ndarray:
        return _kernel(points, self.centres, self.length) @ self.basis

    def variance(self, features: np.ndarray) -> np.ndarray:
        """Far from the centres, the prior variance that they cannot carry remains."""
        uncarried = (1 - np.square(features).sum(1, keepdims=True)).clip(0)
        return features**2 @ self.variances + uncarried * self.amplitudes

    def gradient_products(self, points: np.ndarray) -> np.ndarray:
        """The mean outer product (p, p) of the gradients of the means at points (n, p).

        Each axis counts in units of its amplitude: a small one may be all that shows a direction.
        """
        kernel, weights = _kernel(points, self.centres, self.length), self.basis @ self.weights
        slopes = [
            (kernel * (c - x[:, None])) @ weights
            for c, x in zip(self.centres.T, points.T, strict=True)
        ]
        flat = np.reshape(slopes / self.amplitudes**0.5, (points.shape[1], -1)) / self.length**2
        return flat @ flat.T / len(points)


def _kernel(points: np.ndarray, centres: np.ndarray, length: float) -> np.ndarray:
    return np.exp(-0.5 * cdist(points, centres, "sqeuclidean") / length**2)


@stored("curve_density")
@dataclass(frozen=True)
class CurveDensity:
    """The density of one column of an output, given scaled parameters."""

    index: np.ndarray  # (t,), into the output's values
    measurement: Measurement
    centre: np.ndarray  # (t,)
    sizes: np.ndarray  # (t,), of the noise at each place
    rotation: np.ndarray  # (t, r), onto the leading axes; along the others the curve is flat
    metric: np.ndarray  # (p, p), which stretches the directions that move the curve
    regressions: list[KernelRegression]
    noise_slopes: np.ndarray  # (1 + noise features,), of the log variance
    reach: float  # the `_uncertainty` that nearly all the runs are within

    @classmethod
    def fit(
        cls,
        index: np.ndarray,
        measurement: Measurement,
        theta: np.ndarray,
        noise_features: np.ndarray,
        x: np.ndarray,
        rng: np.random.Generator,
    ) -> "CurveDensity":
        """Fit outputs x (n, k) at whitened theta (n, p). The noise reads features (n, f)."""
        z, size = measurement.standard(NUMPY, x[:, index]), theta.shape[1]
        centres = rng.permutation(len(z))[: min(_MOST_CENTRES, 40 * size + 40)]
        squares = (z - Ridge.fit(theta, z).held_out) ** 2
        metric, sizes = (
            np.eye(size) / np.sqrt(size),
            np.full(len(index), squares.mean() ** 0.5 + 1e-12),
        )
        slopes = np.zeros(1 + noise_features.shape[1])
        for step in range(_PASSES):
            sizes, slopes = _noise(squares, noise_features, sizes, slopes)
            variances = _variances(noise_features, slopes)
            # A run that is far off the curve, as where it changes abruptly, must not bend it.
            weights = 1 / np.maximum(variances, np.mean(squares / sizes**2, axis=1) / 3)
            centre = np.average(z, axis=0, weights=weights)
            white = (z - centre) / sizes
            roots = np.sqrt(weights)[:, None]
            rotation = _axes(roots * white, roots * (theta - weights @ theta / weights.sum()), rng)
            points = theta @ metric
            rotated = white @ rotation
            regressions, residuals = _regress(points, centres, rotated, weights)
            squares = ((white + (residuals - rotated) @ rotation.T) * sizes) ** 2
            if step < _PASSES - 1:
                metric = _stretched(metric, regressions, points[centres])
        # The sizes are now part of the fit, so only the common factor is learned again.
        _, slopes = _noise(squares, noise_features, sizes, slopes, keep_sizes=True)
        doubts = [fit.variance(fit.features(points)) for fit in regressions]
        reach = float(np.quantile(_uncertainty(doubts, len(points)), _REACHED_SHARE))
        return cls(index, measurement, centre, sizes, rotation, metric, regressions, slopes, reach)

    def noise_variances(self, noise_features: np.ndarray) -> np.ndarray:
        """On the measurement's scale, for features (n, f): shape (n, t)."""
        return np.outer(_variances(noise_features, self.noise_slopes), self.sizes**2)

    def log_prob(
        self, theta: np.ndarray, noise_features: np.ndarray, x: np.ndarray, resample: bool
    ) -> np.ndarray:
        """The log density of outputs x (m, k) at each theta (n, p): (1 or replicates, n, m)."""
        values = x[:, self.index]
        white = (self.measurement.standard(NUMPY, values) - self.centre) / self.sizes
        z, (length, axes) = white @ self.rotation, self.rotation.shape
        constant = self.measurement.log_slope(NUMPY, values).sum(1) - np.log(self.sizes).sum()
        shocks = np.random.default_rng(0)
        means = np.zeros((REPLICATES if resample else 1, len(theta), axes))
        noise = _variances(noise_features, self.noise_slopes)[:, None]
        variances, doubts = np.tile(noise, axes), []
        for fit in self.regressions:
            features, weights = fit.features(theta @ self.metric), fit.weights[None]
            if resample:
                weights = weights + replicate_shocks(fit.weights.shape, shocks) * fit.variances**0.5
            means[..., fit.axes] = features @ weights
            doubts.append(fit.variance(features))
            variances[:, fit.axes] += doubts[-1]
        squares = (1 / variances) @ (z**2).T - 2 * (means / variances) @ z.T
        rest = (means**2 / variances + np.log(2 * np.pi * variances)).sum(2, keepdims=True)
        flat = np.square(white - z @ self.rotation.T).sum(1) / noise
        flat += (length - axes) * np.log(2 * np.pi * noise)
        beyond = (_uncertainty(doubts, len(theta)) - self.reach).clip(0)
        return constant - 0.5 * (squares + rest + flat) - _STEEPNESS * beyond[:, None]


def _axes(z: np.ndarray, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Orthonormal axes (t, r) along which curves (n, t) under unit noise move with theta (n, p).

    The slopes' axes come first, as they show moves far too small for principal axes to find.
    Smooth axes are rid of their noise.
    """
    from sklearn.utils.extmath import randomized_svd

    slopes = np.linalg.qr(theta)[0].T @ z
    _, sizes, axes = np.linalg.svd(slopes, full_matrices=False)
    moves = sizes > np.sqrt(slopes.shape).sum()  # more than chance gives
    linear = np.linalg.qr(denoised(axes[moves] * sizes[moves, None]).T)[0]

    count, seed = min(*z.shape, _MOST_AXES), int(rng.integers(2**32))
    _, sizes, axes = randomized_svd(z - z @ linear @ linear.T, count, n_iter=3, random_state=seed)
    variances = sizes**2 / len(z)
    moves = variances > 1.1 * (1 + np.sqrt(z.shape[1] / len(z))) ** 2
    errors = np.sqrt(variances[moves] / len(z)) / (variances[moves] - 1)
    axes[moves] = denoised(axes[moves] / errors[:, None])
    # The rest of an incomplete basis is where these runs' noise chanced to be largest.
    kept = count if count == z.shape[1] else max(1, linear.shape[1] + moves.sum())
    return np.linalg.qr(np.hstack([linear, axes.T])[:, :kept])[0]


def _uncertainty(variances: list[np.ndarray], count: int) -> np.ndarray:
    """The regressions' variances (n, axes), in units of the usual noise's, as one number (n,)."""
    return sum((np.log1p(part).sum(1) for part in variances), np.zeros(count))


def _variances(features: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    return np.exp((slopes[0] + features @ slopes[1:]).clip(-25, 25))


def _noise(
    squares: np.ndarray,
    features: np.ndarray,
    sizes: np.ndarray,
    slopes: np.ndarray,
    keep_sizes: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The size at each place, and a regression of the runs' log variance, from squares (n, t)."""
    if not keep_sizes:
        levels = np.mean(squares / _variances(features, slopes)[:, None], axis=0)
        logs = np.log(levels + 1e-24)
        # Differences between places are shrunk by the share that chance would explain.
        share = max(0.0, 1 - 4 / len(squares) / (logs.var() + 1e-300))
        sizes = np.exp((logs.mean() + share * (logs - logs.mean())) / 2)
    each = np.mean(squares / sizes**2, axis=1) + 1e-12
    working = np.log(each)
    for _ in range(3):  # Fisher scoring of a gamma regression, with outlying runs held in
        fit = Ridge.fit(features, working[:, None])
        logs = fit(features)[:, 0]
        working = logs + np.minimum(each / np.exp(logs), 4) - 1
    return sizes, np.r_[fit.intercept, fit.coefficients[:, 0]]


def _regress(
    points: np.ndarray, centres: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[list[KernelRegression], np.ndarray]:
    """Regress each column of y (n, t); also returns residuals whose spread is the noise's."""
    gaps = cdist(points[centres], points[centres]) + np.diag(np.full(len(centres), np.inf))
    # A kernel too short to link neighbouring centres would only take up the noise.
    shortest, options = min(1.5 * np.median(gaps.min(1)), _LENGTHS[-1]), []
    # Twice the log evidence by which an axis must be shown to move, as one among so many.
    clear_gain = 2 * np.log(max(y.shape[1], 8))
    for length in (length for length in _LENGTHS if length >= shortest):
        values, vectors = np.linalg.eigh(_kernel(points[centres], points[centres], length))
        kept = values > 1e-11 * values[-1]
        basis = vectors[:, kept] / np.sqrt(values[kept])
        features = _kernel(points, points[centres], length) @ basis
        precisions, turn = np.linalg.eigh(features.T @ (weights[:, None] * features))
        features, precisions = features @ turn, precisions.clip(0)
        pulls = features.T @ (weights[:, None] * y)
        variances = _AMPLITUDES[:, None] / (1 + _AMPLITUDES[:, None] * precisions)
        uncarried = weights @ (1 - np.square(features).sum(1)).clip(0)
        costs = np.log1p(_AMPLITUDES[:, None] * precisions).sum(1) + _AMPLITUDES * uncarried
        evidence = variances @ pulls**2 - (costs + clear_gain * (_AMPLITUDES > 0))[:, None]
        options.append((length, basis @ turn, features, pulls, variances, evidence))
    choice = np.argmax([option[-1].max(0) for option in options], axis=0)
    regressions, residuals = [], y.copy()
    for k, (length, basis, features, pulls, variances, evidence) in enumerate(options):
        best = evidence.argmax(0)
        axes = np.flatnonzero((choice == k) & (best > 0))
        if axes.size:
            own, amplitudes = variances[best[axes]].T, _AMPLITUDES[best[axes]]
            means = own * pulls[:, axes]
            regressions.append(
                KernelRegression(axes, points[centres], length, basis, means, own, amplitudes)
            )
            leverage = (weights[:, None] * (features**2 @ own)).clip(max=0.95)
            residuals[:, axes] = (y[:, axes] - features @ means) / np.sqrt(1 - leverage)
    return regressions, residuals


def _stretched(
    metric: np.ndarray, regressions: list[KernelRegression], points: np.ndarray
) -> np.ndarray:
    """The metric, with each direction weighed by how much the curve changes along it."""
    if not regressions:
        return metric
    products = metric @ sum(fit.gradient_products(points) for fit in regressions) @ metric.T
    values, vectors = np.linalg.eigh(products)
    scales = values.clip(1e-12 * values[-1]) ** 0.25
    return vectors * scales / np.linalg.norm(scales)
