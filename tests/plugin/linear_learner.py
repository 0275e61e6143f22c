from dataclasses import dataclass

import numpy as np

import pymc_scientist as pms


@pms.stored("kernel_abc.laplace_likelihood")
@dataclass
class LaplaceLikelihood(pms.Likelihood):
    coefficients: np.ndarray
    scale: np.ndarray

    def log_prob(self, parameters, x):
        mean = np.c_[np.ones(len(parameters)), parameters.values] @ self.coefficients
        return -(abs(x - mean[:, None]) / self.scale).sum(2)


class LaplaceLearner(pms.Learner):
    """Outputs that are linear in the parameters, under Laplace noise."""

    name = "laplace"

    def fit(self, data, rng, *, final, previous):
        design = np.c_[np.ones(len(data)), data.parameters.values]
        coefficients = np.linalg.lstsq(design, data.x)[0]
        return LaplaceLikelihood(coefficients, abs(data.x - design @ coefficients).mean(0))
