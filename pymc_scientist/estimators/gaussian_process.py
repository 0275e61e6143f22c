"""The estimator of the methods that fit a Gaussian process."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pymc_scientist.base.archive import stored
from pymc_scientist.estimators.likelihood import SurrogateEstimator
from pymc_scientist.learning.gaussian_process import ProcessLikelihood
from pymc_scientist.learning.protocols import Likelihood
from pymc_scientist.problem.problem import Problem
from pymc_scientist.sequential.arrays import parameters_of


@stored("gp_estimator")
@dataclass(kw_only=True, repr=False)
class ProcessEstimator(SurrogateEstimator):
    """What ``train("bolfi")`` and ``train("lfire")`` return."""

    surrogate: ProcessLikelihood
    replacement: Likelihood | None = None  # gives the posterior where the noise is not Gaussian

    def learned(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        likelihood = self.replacement or self.surrogate
        return likelihood.log_prob(parameters_of(problem, theta), problem.observed[None])[:, 0]

    def restore_network(self, **modules: Any) -> None:
        if self.replacement is not None:
            self.replacement.with_modules(**modules)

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
        fit = self.surrogate
        prediction = fit.process.predict(fit.inputs(self.problem.layout.as_matrix(values)))
        undo = fit.units.inverse if fit.units else np.asarray
        columns = {"mean": undo(prediction.mean)}
        for name, variance in (("sd", prediction.variance), ("noise_sd", prediction.noise)):
            sd = np.sqrt(variance)
            columns[name] = (undo(prediction.mean + sd) - undo(prediction.mean - sd)) / 2
        variables = {name: (("point", "output"), column) for name, column in columns.items()}
        return xr.Dataset(variables, {"output": fit.outputs})
