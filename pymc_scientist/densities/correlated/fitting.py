"""Fitting the natural parameters of a `Structure` to many runs, as polynomials in theta.

Derivatives are finite differences, which one batched pass gives for all the runs.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_scientist.densities.correlated.mean import MeanFit
from pymc_scientist.densities.correlated.structure import Structure
from pymc_scientist.numerics.varying_coefficients import VaryingCoefficients

_DIFFERENCE = 1e-6
_OUTLYING = 3.0  # a run's mean squared standardised error, beyond which it counts for less


@dataclass(frozen=True)
class GaussianRuns:
    """The values z (t, c, s, n) of n runs under one `Structure`, as a `Model` to fit."""

    structure: Structure
    z: np.ndarray

    def _forecasts(self, natural: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Errors and log variances (seen values, a, runs), at natural parameters (k, a, runs)."""
        places = self.structure.innovations(natural, self.z[..., None, runs])
        errors, variances = np.empty((2, self.z[..., 0].size, *natural.shape[1:]))
        series, seen = self.z.shape[2], self.structure.seen.ravel()
        for start, place in zip(range(0, len(errors), series), places, strict=True):
            errors[start : start + series], variances[start : start + series] = place
        return errors[seen], np.log(variances[seen])

    def _each_run(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, (seen values, n), with each run at its own natural parameters (k, n)."""
        batches = self.structure.batches(natural.shape[1], 1)
        parts = [self._forecasts(natural[:, None, runs], runs) for runs in batches]
        errors, logs = np.concatenate(parts, axis=-1)[:, :, 0]
        return errors, logs

    def residuals(self, natural: np.ndarray) -> np.ndarray:
        """The standardised forecast errors (t, c, s, n)."""
        (errors, logs), residuals = self._each_run(natural), np.zeros(self.z.shape)
        residuals[self.structure.seen] = errors * np.exp(-logs / 2)
        return residuals

    def loss(self, natural: np.ndarray) -> float:
        """An outlying run is taken to be noisier by a factor, so that it cannot bend the fit."""
        errors, logs = self._each_run(natural)
        squares = np.mean(errors**2 * np.exp(-logs), axis=0)
        factors = np.maximum(squares / _OUTLYING, 1)
        each = squares / factors + _OUTLYING * np.log(factors)
        return float(logs.sum() + len(logs) * each.sum()) / 2

    def derivatives(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run's gradient (n, k) and Fisher information (n, k, k)."""
        size, count = natural.shape
        shifted = natural[:, None] + _DIFFERENCE * np.eye(size, size + 1, 1)[..., None]
        gradient, information = np.empty((count, size)), np.empty((count, size, size))
        for runs in self.structure.batches(count, size + 1):
            errors, logs = (part.T for part in self._forecasts(shifted[..., runs], runs))
            spreads = np.exp(logs[:, :1] / 2)
            factors = np.mean((errors[:, :1] / spreads) ** 2, axis=2, keepdims=True) / _OUTLYING
            spreads *= np.sqrt(factors.clip(1))
            white = errors[:, :1] / spreads
            of_errors = (errors[:, 1:] - errors[:, :1]) / (_DIFFERENCE * spreads)
            of_logs = (logs[:, 1:] - logs[:, :1]) / _DIFFERENCE
            gradient[runs] = np.vecdot(of_errors, white) + np.vecdot(of_logs, (1 - white**2) / 2)
            information[runs] = of_errors @ of_errors.mT + of_logs @ of_logs.mT / 2
        return gradient, information


@dataclass(frozen=True)
class Fit:
    """A model of some runs, and the coefficients of its natural parameters on their features."""

    structure: Structure
    z: np.ndarray  # (t, c, s, n)
    features: np.ndarray  # (n, f)
    coefficients: VaryingCoefficients

    @classmethod
    def guess(
        cls,
        structure: Structure,
        z: np.ndarray,
        features: np.ndarray,
        degrees: np.ndarray,
        mean: MeanFit,
    ) -> "Fit":
        """The structure's usual values, about that mean and at the size of its residuals."""
        centre = np.zeros((structure.size, len(degrees)))
        parts = structure.split(centre)
        parts["mean"][: len(mean.slopes)] = mean.slopes
        for name, values in structure.usual.items():
            parts[name][..., 0] = values
        weights = centre.copy()
        for name in ("log_noise", "log_amplitude"):
            structure.split(weights)[name] += mean.log_size
        return cls(structure, z, features, VaryingCoefficients.guess(weights, centre, degrees))

    @property
    def natural(self) -> np.ndarray:
        """Of each run, (k, n)."""
        return self.coefficients.weights @ self.features.T

    @cached_property
    def residuals(self) -> np.ndarray:
        """The standardised forecast errors (t, c, s, n)."""
        return GaussianRuns(self.structure, self.z).residuals(self.natural)

    def gain_over(self, other: "Fit") -> float:
        """In log evidence, for each of the runs that both were fitted to."""
        gain = self.coefficients.log_evidence - other.coefficients.log_evidence
        return gain / len(self.features)

    def fitted(self) -> "Fit":
        """At the mode."""
        runs = GaussianRuns(self.structure, self.z)
        return replace(self, coefficients=self.coefficients.fitted(runs, self.features))
