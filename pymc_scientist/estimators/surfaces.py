"""The Gaussian-process surrogate of "bolfi" and "lfire", and its inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pymc_scientist.base.archive import stored
from pymc_scientist.estimators.likelihood import LikelihoodEstimator
from pymc_scientist.estimators.readings import Reading
from pymc_scientist.numerics.gaussian_process import GaussianProcesses
from pymc_scientist.numerics.scaling import Scaler, squash
from pymc_scientist.numerics.success import SuccessModel
from pymc_scientist.problem.problem import Problem


@stored("inputs")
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


@stored("surrogate")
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
