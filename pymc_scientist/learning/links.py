"""How a Gaussian process's prediction becomes a likelihood, for each thing that it can model."""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import log_ndtr

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.gaussian_process import GaussianProcesses, Prediction
from pymc_scientist.numerics.ridge import Ridge

_CLEAR_GAIN = 6  # in held-out squared error, in units of one run's
_SCORING_STEPS = 6
_OUTLYING = 9.0  # a squared standardised residual; a larger one would throw a step far off
_LARGEST_LOG = 3.0  # of a factor on a variance


def noise_near(
    process: GaussianProcesses, inputs: np.ndarray, y: np.ndarray, observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and standardised held-out residuals (n, k), without the runs far from the data."""
    prediction = process.predict(inputs)
    gaps = np.square((prediction.mean - observed) / prediction.noise.mean(0) ** 0.5).sum(1)
    near = gaps <= max(np.quantile(gaps, 0.85), gaps.min() + 3**2)
    residuals = process.held_out_residuals(inputs, y)[near]
    return inputs[near], residuals / (np.sqrt(np.mean(residuals**2, axis=0)) + 1e-300)


def far_from_gaussian(residuals: np.ndarray) -> list[int]:
    """The columns of (n, k) whose shape departs from a bell's, both clearly and by much."""
    tests = map(stats.shapiro, residuals[-5000:].T)
    return [k for k, test in enumerate(tests) if test.statistic < 0.93 and test.pvalue < 1e-4]


@stored("synthetic_link")
@dataclass
class SyntheticLink:
    """A Gaussian likelihood of the summaries, widened by the surrogate's own uncertainty."""

    observed: np.ndarray  # (k,)
    whitening: np.ndarray  # (k, k), the inverse root of the noise's correlation
    variance_slopes: np.ndarray | None = None  # (1 + inputs, k), of each axis's log variance
    log_range: np.ndarray | None = None  # (2, k), the least and the most of those at the runs

    @classmethod
    def of(cls, observed: np.ndarray, inputs: np.ndarray, residuals: np.ndarray) -> "SyntheticLink":
        """With the correlation of standardised residuals (n, k), made at these inputs."""
        correlation = residuals.T @ residuals / len(residuals)
        # Shrink by the share of the correlations that sampling noise alone would explain.
        off = correlation[np.triu_indices(len(correlation), 1)]
        share = np.clip(np.sum((1 - off**2) ** 2) / len(residuals) / (off @ off + 1e-12), 1e-6, 1)
        shrunk = (1 - share) * correlation + share * np.eye(len(correlation))
        variances, axes = np.linalg.eigh(shrunk)
        whitening = (axes / np.sqrt(variances)).T
        slopes = _variance_slopes(inputs, residuals @ whitening.T)
        if slopes is None:
            return cls(observed, whitening)
        # A trend that went on beyond the runs would make far parameters fit any data.
        log_range = np.quantile(slopes[0] + inputs @ slopes[1:], [0.02, 0.98], axis=0)
        return cls(observed, whitening, slopes, log_range)

    def log_likelihood(self, prediction: Prediction) -> np.ndarray:
        spread = np.sqrt(prediction.noise + prediction.variance)
        white = ((self.observed - prediction.mean) / spread) @ self.whitening.T
        logs = 0.0
        if self.variance_slopes is not None:
            logs = self.variance_slopes[0] + prediction.inputs @ self.variance_slopes[1:]
            logs = logs if self.log_range is None else np.clip(logs, *self.log_range)
            logs = np.clip(logs, -_LARGEST_LOG, _LARGEST_LOG)
        return -0.5 * (white**2 / np.exp(logs) + logs).sum(1) - np.log(spread).sum(1)

    def cost(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """The squared standardised distance from the data."""
        gaps = (self.observed - prediction.mean) ** 2 / prediction.noise
        doubt = prediction.variance / prediction.noise
        return gaps.sum(1), np.sqrt((4 * gaps * doubt + 2 * doubt**2).sum(1))


def _variance_slopes(inputs: np.ndarray, white: np.ndarray) -> np.ndarray | None:
    """How the correlation changes with the inputs, as among counts that share a total.

    It is a gamma regression by Fisher scoring, kept for the axes on which it clearly predicts.
    """
    squares = white**2
    held_in = squares.clip(max=_OUTLYING * squares.mean(0))
    gain = held_in.var(0) - Ridge.fit(inputs, held_in).error
    is_clear = len(white) * gain > _CLEAR_GAIN * held_in.var(0)
    if not is_clear.any():
        return None
    logs = np.zeros_like(squares)
    for _ in range(_SCORING_STEPS):
        fit = Ridge.fit(inputs, logs + np.minimum(squares / np.exp(logs), _OUTLYING) - 1)
        logs = fit(inputs).clip(-_LARGEST_LOG, _LARGEST_LOG)
    return np.vstack([fit.intercept, fit.coefficients]) * is_clear


@stored("discrepancy_link")
@dataclass
class DiscrepancyLink:
    """A kernel of the predicted discrepancy, or the chance of falling under a threshold.

    A kernel is held as a table, so that a user's function survives saving.
    """

    threshold: float
    table: np.ndarray | None  # (2, n): values of the modelled quantity, and their log likelihood

    def log_likelihood(self, prediction: Prediction) -> np.ndarray:
        mean, spread = prediction.mean[:, 0], np.sqrt(prediction.noise + prediction.variance)[:, 0]
        if self.table is None:
            return log_ndtr((self.threshold - mean) / spread)
        return np.interp(mean, self.table[0], self.table[1])

    def cost(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        return prediction.mean[:, 0], np.sqrt(prediction.variance[:, 0])


@stored("ratio_link")
@dataclass
class RatioLink:
    """The modelled quantity is the log ratio itself."""

    def log_likelihood(self, prediction: Prediction) -> np.ndarray:
        """Where the process is only guessing, its guess must not pass for a mode."""
        doubt = np.maximum(np.sqrt(prediction.variance[:, 0]) - 1, 0)
        return prediction.mean[:, 0] - 3 * doubt

    def cost(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        return -prediction.mean[:, 0], np.sqrt(prediction.variance[:, 0])


Link = SyntheticLink | DiscrepancyLink | RatioLink
