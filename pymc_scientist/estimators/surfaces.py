"""Gaussian-process surrogates: what each models, and how that becomes a likelihood."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats
from scipy.special import log_ndtr

from pymc_scientist.archive import stored
from pymc_scientist.estimators.likelihood import LikelihoodEstimator
from pymc_scientist.numerics.gaussian_process import GaussianProcesses, Prediction
from pymc_scientist.numerics.ridge import Ridge
from pymc_scientist.numerics.scaling import Scaler, squash
from pymc_scientist.numerics.success import SuccessModel
from pymc_scientist.problem.problem import Problem

_CLEAR_GAIN = 4  # in held-out squared error, in units of one run's
_SCORING_STEPS = 3


@stored
@dataclass
class Inputs:
    """Parameters scaled to their prior, then the logs of the positive ones.

    Only the noise reads the logs: it is often a power of one parameter.
    """

    scaler: Scaler
    positive: np.ndarray
    log_scaler: Scaler

    @classmethod
    def of(cls, problem: Problem, focus: np.ndarray | None = None) -> "Inputs":
        """With ``focus`` (n, parameters), those set the scale, and the rest is drawn in close."""
        draws = problem.sample_prior(4096, np.random.default_rng(0))
        scaler = Scaler.fit(draws)
        if focus is not None:
            near = Scaler.fit(scaler.powered(focus), powers=False)
            scaler.centre, scaler.scale = near.centre, np.minimum(near.scale, scaler.scale)
        positive = (draws.min(0) > 0) & (scaler.power > 0)
        return cls(scaler, positive, Scaler.fit(np.log(draws[:, positive]), powers=False))

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(theta[:, self.positive], 1e-300))
        return np.hstack([self.scaler(theta), squash(self.log_scaler(logs), knee=3)])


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


@stored
@dataclass
class SummaryReading:
    """A Gaussian likelihood of the summaries, widened by the surrogate's own uncertainty."""

    observed: np.ndarray  # (k,)
    whitening: np.ndarray  # (k, k), the inverse root of the noise's correlation
    drift: np.ndarray | None = None  # (1 + inputs, k), of the log variance along each of its axes

    @classmethod
    def of(
        cls, observed: np.ndarray, inputs: np.ndarray, residuals: np.ndarray
    ) -> "SummaryReading":
        """With the correlation of standardised residuals (n, k), made at these inputs."""
        correlation = residuals.T @ residuals / len(residuals)
        # Shrink by the share of the correlations that sampling noise alone would explain.
        off = correlation[np.triu_indices(len(correlation), 1)]
        share = np.clip(np.sum((1 - off**2) ** 2) / len(residuals) / (off @ off + 1e-12), 1e-6, 1)
        shrunk = (1 - share) * correlation + share * np.eye(len(correlation))
        variances, axes = np.linalg.eigh(shrunk)
        whitening = (axes / np.sqrt(variances)).T
        return cls(observed, whitening, _drift(inputs, residuals @ whitening.T))

    def log_likelihood(self, prediction: Prediction) -> np.ndarray:
        spread = np.sqrt(prediction.noise + prediction.variance)
        white = ((self.observed - prediction.mean) / spread) @ self.whitening.T
        logs = 0.0
        if self.drift is not None:
            logs = (self.drift[0] + prediction.inputs @ self.drift[1:]).clip(-3, 3)
        return -0.5 * (white**2 / np.exp(logs) + logs).sum(1) - np.log(spread).sum(1)

    def cost(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """The squared standardised distance from the data."""
        gaps = (self.observed - prediction.mean) ** 2 / prediction.noise
        doubt = prediction.variance / prediction.noise
        return gaps.sum(1), np.sqrt((4 * gaps * doubt + 2 * doubt**2).sum(1))


def _drift(inputs: np.ndarray, white: np.ndarray) -> np.ndarray | None:
    """How the correlation changes with the inputs, as among counts that share a total.

    It is a gamma regression by Fisher scoring, kept for the axes on which it clearly predicts.
    """
    squares = white**2 / (np.mean(white**2, axis=0) + 1e-300)
    fit = Ridge.fit(inputs, squares)
    is_clear = len(white) * (squares.var(0) - fit.error) > _CLEAR_GAIN * squares.var(0)
    if not is_clear.any():
        return None
    for _ in range(_SCORING_STEPS):
        logs = (fit(inputs) - fit(inputs).mean(0)).clip(-3, 3)
        rest = squares / np.exp(logs)
        fit = Ridge.fit(inputs, logs + rest / (rest.mean(0) + 1e-300))
    slopes = fit.coefficients * is_clear
    level = np.log(np.average(np.exp(-inputs @ slopes), axis=0, weights=squares + 1e-300))
    return np.vstack([level, slopes])


@stored
@dataclass
class DiscrepancyReading:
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


@stored
@dataclass
class RatioReading:
    """The modelled quantity is the log ratio itself."""

    def log_likelihood(self, prediction: Prediction) -> np.ndarray:
        """Where the process is only guessing, its guess must not pass for a mode."""
        doubt = np.maximum(np.sqrt(prediction.variance[:, 0]) - 1, 0)
        return prediction.mean[:, 0] - 3 * doubt

    def cost(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        return -prediction.mean[:, 0], np.sqrt(prediction.variance[:, 0])


Reading = SummaryReading | DiscrepancyReading | RatioReading


@stored
@dataclass(repr=False)
class Surrogate(LikelihoodEstimator):
    """What ``train("bolfi")`` and ``train("lfire")`` return."""

    inputs: Inputs
    process: GaussianProcesses
    reading: Reading
    outputs: list[str]  # the names of the modelled quantities
    units: Scaler | None = None  # how those were scaled
    success: SuccessModel | None = None
    box: np.ndarray | None = None  # (2, parameters), outside which nothing was learned

    def surrogate(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        inputs = self.inputs(theta)
        values = self.reading.log_likelihood(self.process.predict(inputs))
        if self.success is not None:
            values = values + self.success.log_chance(inputs[:, : theta.shape[1]])
        if self.region is not None:
            values = values + self.region.log_weight(problem, theta)
        if self.box is not None:
            values[np.any((theta < self.box[0]) | (theta > self.box[1]), axis=1)] = -np.inf
        return values

    @property
    def points(self) -> xr.Dataset:
        """The evaluated points in order: their ``parameters``, and the ``round`` (0 is initial)."""
        return self.record[["parameters", "round"]]

    def predict(self, values: Any) -> xr.Dataset:
        """The predicted summaries, discrepancy or log ratio.

        Parameters
        ----------
        values : mapping of names to arrays (n, ...), or array (n, parameters)

        Returns
        -------
        xarray.Dataset
            Over (point, output): the ``mean``, its standard deviation ``sd``, and ``noise_sd``,
            the spread of one evaluation. A summary that was modelled through its root or
            logarithm is mapped back, so its ``mean`` is a median.
        """
        prediction = self.process.predict(self.inputs(self.problem.layout.as_matrix(values)))
        undo = self.units.inverse if self.units else np.asarray
        columns = {"mean": undo(prediction.mean)}
        for name, variance in (("sd", prediction.variance), ("noise_sd", prediction.noise)):
            sd = np.sqrt(variance)
            columns[name] = (undo(prediction.mean + sd) - undo(prediction.mean - sd)) / 2
        variables = {name: (("point", "output"), column) for name, column in columns.items()}
        return xr.Dataset(variables, {"output": self.outputs})
