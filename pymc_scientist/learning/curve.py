"""The likelihood of curves whose mean is smooth in the parameters, under Gaussian noise.

Solutions of differential equations that are measured with noise are of this kind. Where it holds,
`pymc_scientist.densities.curve` needs far fewer runs than a network does.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.column import choose_measurement
from pymc_scientist.densities.curve import CurveDensity
from pymc_scientist.learning.elementwise import Whitener
from pymc_scientist.learning.protocols import Learner, Likelihood, Parameters, Spec, TrainingSet
from pymc_scientist.learning.tables import tables
from pymc_scientist.numerics.ridge import Ridge, with_products
from pymc_scientist.numerics.scaling import Scaler, is_count


@stored("noise_features")
@dataclass(frozen=True)
class NoiseFeatures:
    """The scaled parameters and the logs of the positive ones, as noise is often a power of one."""

    scaler: Scaler
    positive: np.ndarray
    log_scaler: Scaler

    @classmethod
    def fit(cls, data: TrainingSet) -> "NoiseFeatures":
        positive = data.spec.prior.values.min(0) > 0
        logs = np.log(data.parameters.values[:, positive].clip(1e-300))
        return cls(data.scaler, positive, Scaler.fit(logs, powers=False))

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        logs = np.log(theta[:, self.positive].clip(1e-300))
        return np.hstack([self.scaler(theta), self.log_scaler(logs)])


@stored("curve_likelihood")
@dataclass(frozen=True, repr=False)
class CurveLikelihood(Likelihood):
    """The product of a `CurveDensity` for each column of the output."""

    whitener: Whitener
    noise_features: NoiseFeatures
    curves: list[CurveDensity]
    wanted_variance: float

    def _log_prob(self, parameters: Parameters, x: np.ndarray, resample: bool) -> np.ndarray:
        theta, features = self.whitener(parameters.values), self.noise_features(parameters.values)
        return np.sum([curve.log_prob(theta, features, x, resample) for curve in self.curves], 0)

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self._log_prob(parameters, x, resample=False)[0]

    def replicates(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self._log_prob(parameters, x, resample=True)

    @property
    def is_normalised(self) -> bool:
        return True

    @property
    def proposal_variance(self) -> float:
        return self.wanted_variance


@dataclass
class CurveLearner(Learner):
    """Fits a `CurveLikelihood`."""

    shortest: int = 10  # fewer values cannot show their own noise
    longest: int = 2500  # the errors of its axes add up over the values
    most_runs: int = 4000  # the latest; more add little to a kernel with so few centres
    widest: float = 16.0  # of its proposals, in posterior variances; more for over 160 values
    bend: float = 0.1  # of the noise's variance: how far from linear the curve may be over them
    name: str = "curve"

    def applies(self, spec: Spec) -> bool:
        shortest = max(self.shortest, 2 * spec.size)  # else every axis moves, and none is saved
        return shortest <= spec.length <= self.longest

    def is_quick(self, spec: Spec) -> bool:
        return spec.length <= 400

    def fit(
        self, data: TrainingSet, rng: np.random.Generator, *, final: bool, previous: Any
    ) -> Likelihood | None:
        runs = slice(-(self.most_runs if final else self.most_runs // 4), None)
        values, x = data.parameters.values[runs], data.x[runs]
        if is_count(x).all():  # the data may have been rounded, so only the runs can tell
            return None
        parts = tables(data.spec)
        columns = [column[column >= 0] for table in parts for column in table.index.T]
        measurements = [choose_measurement(x[:, c], data.scaler(values), rng) for c in columns]
        if any(m.atoms.size or m.is_count for m in measurements):
            return None
        pairs = list(zip(columns, measurements, strict=True))
        z = np.hstack([m.standard(NUMPY, x[:, column]) for column, m in pairs])
        whitener, noise_features = _smoothest(data, values, z), NoiseFeatures.fit(data)
        theta, features = whitener(values), noise_features(values)
        curves = [CurveDensity.fit(column, m, theta, features, x, rng) for column, m in pairs]
        noise = np.hstack([curve.noise_variances(features) for curve in curves])
        variance = self._proposal_variance(theta, z, noise)
        return CurveLikelihood(whitener, noise_features, curves, variance)

    def _proposal_variance(self, theta: np.ndarray, z: np.ndarray, noise: np.ndarray) -> float:
        """Far-off runs show slopes best, but only as far out as the curve stays nearly linear."""
        line = Ridge.fit(theta, z)
        present = np.sum((line(theta) - z.mean(0)) ** 2 / noise) / theta.size
        bend = np.mean((z - line.held_out) ** 2 * (1 - line.leverage) / noise) - 1
        # The bend grows as the square of the variance, and chance hides a very small one.
        wanted = present * np.sqrt(self.bend / max(bend, self.bend / 40))
        return float(np.clip(wanted, 2, max(self.widest, z.shape[1] / 10)))


def _smoothest(data: TrainingSet, values: np.ndarray, z: np.ndarray) -> Whitener:
    """Of the parameters' own units and their logs, those in which a quadratic fits z better."""
    positive = data.spec.prior.values.min(0) > 0
    logs = Scaler.fit(np.where(positive, np.log(values.clip(1e-300)), values), powers=False)
    options = [Whitener.fit(data), Whitener.fit(data, replace(logs, power=1.0 - positive))]
    errors = [Ridge.fit(with_products(option(values)), z).error for option in options]
    return options[np.argmin(np.log(np.array(errors) + 1e-300).sum(1))]
