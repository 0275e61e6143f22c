"""A smooth curve under independent Gaussian noise, by Bayesian kernel regression in closed form.

    z[t] ~ Normal(mean_t(theta), (size_t sigma(theta))^2)

The curve is rotated onto the axes along which it moves, which leaves the noise as it is. The
regression's own variance is added to the noise, which widens the likelihood where runs are few.
Where it exceeds that at nearly all the runs, the likelihood is cut down: the axes that were flat
among the runs need not stay so, and the vast space out there would otherwise hold the posterior.
"""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.curve_axes import moving_axes, place_errors
from pymc_scientist.densities.measurement import Measurement
from pymc_scientist.numerics.kernel_regression import KernelRegression, regress, stretched
from pymc_scientist.numerics.replicates import REPLICATES, replicate_shocks
from pymc_scientist.numerics.ridge import Ridge

_REACHED_SHARE = 0.99  # of the runs; a smaller one trims the tails of the posterior
_STEEPNESS = 3.0  # of the cut, as in a truncation
_PASSES = 4
_MOST_CENTRES = 400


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
    place_errors: tuple[float, float] = (0.0, 0.0)  # of the centre at one place, and of a slope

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
            points = theta @ metric
            rotation = moving_axes(white, theta, points[:, -1], weights, rng)
            rotated = white @ rotation
            regressions, residuals = regress(points, centres, rotated, weights)
            squares = ((white + (residuals - rotated) @ rotation.T) * sizes) ** 2
            if step < _PASSES - 1:
                metric = stretched(metric, regressions, points[centres])
        # The sizes are now part of the fit, so only the common factor is learned again.
        _, slopes = _noise(squares, noise_features, sizes, slopes, keep_sizes=True)
        doubts = [fit.variance(fit.features(points)) for fit in regressions]
        reach = float(np.quantile(_uncertainty(doubts, len(points)), _REACHED_SHARE))
        errors = place_errors(white, theta, weights)
        return cls(
            index, measurement, centre, sizes, rotation, metric, regressions, slopes, reach, errors
        )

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
        logs = constant - 0.5 * (squares + rest + flat) - _STEEPNESS * beyond[:, None]
        return logs + self._tilts(theta, white, shocks) / noise if resample else logs

    def _tilts(self, theta: np.ndarray, white: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What errors of the centre and of the axes themselves may add: (replicates, n, m).

        Each is small, but meets the noise of the outputs (m, t) at every place.
        """
        moving = self.rotation[:, [axis for fit in self.regressions for axis in fit.axes]]
        of_centre, of_slope = self.place_errors
        terms = np.column_stack([np.full(len(theta), of_centre), of_slope * theta])
        shocks = replicate_shocks((terms.shape[1], len(moving)), rng)
        shocks -= shocks @ moving @ moving.T
        squares = np.sum(terms @ (shocks @ shocks.mT) * terms, axis=2, keepdims=True)
        return terms @ (shocks @ white.T) - squares / 2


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
