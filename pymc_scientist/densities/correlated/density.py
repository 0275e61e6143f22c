"""The density of an output under a fitted `Structure`, whose natural parameters are polynomials."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.correlated.structure import Structure
from pymc_scientist.densities.correlated.values import SeriesValues

_IMPOSSIBLE = -1e30
# Replicates are linear in their errors. A whole step would leave the curved ridges of the fit.
_STEP = 0.01
_LARGEST_CHANGE = 10.0  # nats; far from the runs a slope is vast, and must not make a mode


@stored("correlated_density")
@dataclass(frozen=True)
class CorrelatedDensity:
    """The density of an output, given polynomial features of the parameters."""

    values: SeriesValues
    units: np.ndarray  # (c,), the usual size of each column's departures from its mean
    structure: Structure
    weights: np.ndarray  # (natural parameters, features)
    errors: np.ndarray  # (replicates, natural parameters, features), which sum to zero

    def log_prob(self, features: np.ndarray, x: np.ndarray, resample: bool) -> np.ndarray:
        """The log density of outputs x (m, k) at features (n, f): (1 or replicates, n, m)."""
        weights = self.weights + _STEP * self.errors if resample else self.weights[None]
        natural, z = np.hstack(weights @ features.T), self._scaled(x)[..., None]
        batches = self.structure.batches(natural.shape[1], len(x))
        logs = np.hstack([self._log_density(natural[:, batch], z) for batch in batches])
        logs = logs.T.reshape(len(weights), len(features), len(x)) + self.values.log_slope(x)
        changes = (logs - logs.mean(0)) / _STEP
        return logs.mean(0) + changes.clip(-_LARGEST_CHANGE, _LARGEST_CHANGE)

    def paired_log_prob(self, features: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The log density (n,) of each output (n, k) at its own features (n, f)."""
        logs = self._log_density(self.weights @ features.T, self._scaled(x)[..., None, :])
        return logs[0] + self.values.log_slope(x)

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return self.values(x) / self.units[:, None, None]

    def _log_density(self, natural: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The log density (a, n) of values z (t, c, s, a, n) at natural parameters (k, n)."""
        seen, total = self.structure.seen, np.zeros(1)
        by_place = seen.reshape(-1, seen.shape[2])
        with np.errstate(all="ignore"):  # far from the runs, a system may explode
            places = self.structure.innovations(natural[:, None], z)
            for is_seen, (errors, variances) in zip(by_place, places, strict=True):
                total = total + (errors**2 / variances + np.log(variances))[is_seen].sum(0)
        constant = seen.sum((0, 2)) @ np.log(np.sqrt(2 * np.pi) * self.units)
        return np.nan_to_num(-total / 2, nan=_IMPOSSIBLE).clip(_IMPOSSIBLE) - constant
