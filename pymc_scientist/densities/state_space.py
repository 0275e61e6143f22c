"""Series under a linear Gaussian state-space model that changes smoothly with the parameters.

    s[t] = A s[t - 1] + Normal(0, Q),    z[t] = patterns[t] b + s[t, :c] + Normal(0, diag(R))

The entries of A, Q, R, b and of the first state's distribution are its natural parameters, and
each is a polynomial in theta. Random walks, autoregressions, moving averages, random effects and
most Gaussian processes in time are of this kind, each with or without noise. At uneven times, the
state follows a linear stochastic differential equation, over intervals that are learned.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.measurement import Measurement
from pymc_scientist.numerics.kalman import State, Step, System, continuous_steps, product

_VALUES_AT_ONCE = 2**21
_BATCH = 2**13  # systems that are filtered together; more do not fit in the cache
_LARGEST_LOG = 12.0
_IMPOSSIBLE = -1e30


@stored("state_space_structure")
@dataclass(frozen=True)
class Structure:
    """All of the model that does not depend on the parameters, for s series of t rows."""

    seen: np.ndarray  # (t, c, s)
    patterns: np.ndarray  # (t, c, s, r), of which the mean is a sum
    states: int  # at least c
    intervals: np.ndarray | None = None  # (t - 1,), into `kalman.INTERVALS`; None for even times

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The groups of natural parameters, in order.

        The amplitude and the speed are redundant. With them, a parameter that scales the state or
        the time needs only one term.
        """
        states, columns = self.states, self.seen.shape[1]
        return {
            "mean": (self.patterns.shape[-1],),
            "log_noise": (columns,),
            "log_amplitude": (1,),
            "log_speed": (int(self.intervals is not None),),
            "transition": (states, states),
            "disturbance": (states * (states + 1) // 2,),
            "start_mean": (states,),
            "start_covariance": (states * (states + 1) // 2,),
        }

    @property
    def size(self) -> int:
        """The number of natural parameters, k."""
        return int(sum(map(np.prod, self.shapes.values())))

    def split(self, natural: np.ndarray) -> dict[str, np.ndarray]:
        """Natural parameters (k, ...) by group, as views."""
        ends = np.cumsum([np.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(natural, ends[:-1]), strict=True)
        return {name: part.reshape(*shape, *natural.shape[1:]) for (name, shape), part in parts}

    def system(self, natural: np.ndarray) -> System:
        """For natural parameters (k, a, n). Its batch axes are (1, a, n)."""
        parts = self.split(natural[:, None])
        amplitude = _exp(2 * parts["log_amplitude"][0])
        disturbance, first = (
            amplitude * _covariance(parts[name], self.states)
            for name in ("disturbance", "start_covariance")
        )
        steps = [Step(parts["transition"], disturbance)]
        if self.intervals is not None:
            speed = _exp(parts["log_speed"][0])
            steps = continuous_steps(speed * _stable(parts["transition"]), speed * disturbance)
        noise = _exp(2 * parts["log_noise"])
        return System(State(parts["start_mean"], first), steps, noise)

    def deviations(self, natural: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Values z (t, c, s, a, n) less their patterns. Axes of length one broadcast."""
        return z - np.tensordot(self.patterns, self.split(natural)["mean"], 1)

    def innovations(
        self, natural: np.ndarray, z: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of t c places, the errors and variances (s, a, n) of its forecasts."""
        kinds = np.zeros(len(z), int) if self.intervals is None else self.intervals
        seen = self.seen[..., None, None]
        return self.system(natural).innovations(self.deviations(natural, z), seen, kinds)

    def batches(self, count: int, each: int) -> list[np.ndarray]:
        """Groups of ``count`` items to filter together, if each has that many sets of series."""
        size = min(_BATCH // self.seen.shape[2], _VALUES_AT_ONCE // self.seen.size) // each
        return np.array_split(np.arange(count), max(1, -(-count // max(1, size))))


def _exp(logs: np.ndarray) -> np.ndarray:
    return np.exp(logs.clip(-2 * _LARGEST_LOG, 2 * _LARGEST_LOG))


def _covariance(entries: np.ndarray, size: int) -> np.ndarray:
    """From the rows of a unit triangular root, whose diagonal holds the log of each row's scale."""
    root, diagonal = np.zeros((size, size, *entries.shape[1:])), np.diag_indices(size)
    root[np.tril_indices(size)] = entries
    scales, root[diagonal] = _exp(root[diagonal]), 1
    root *= scales[:, None]
    return product(root, root.swapaxes(0, 1))


def _stable(entries: np.ndarray) -> np.ndarray:
    """A drift under which no state grows: a rotation less a positive definite matrix."""
    size = len(entries)
    upper = np.zeros_like(entries)
    upper[np.triu_indices(size, 1)] = entries[np.triu_indices(size, 1)]
    return upper - upper.swapaxes(0, 1) - _covariance(entries[np.tril_indices(size)], size)


@stored("series_values")
@dataclass(frozen=True)
class SeriesValues:
    """Where s series of t rows and c columns lie in the output, and their scales."""

    index: np.ndarray  # (t, c, s), into the output's values; -1 where one is missing
    measurements: list[Measurement]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Outputs (n, k) on their scales, (t, c, s, n); zero where a value is missing."""
        columns = [
            measurement.standard(NUMPY, x.T[index]) * (index >= 0)[..., None]
            for measurement, index in zip(self.measurements, self.index.swapaxes(0, 1), strict=True)
        ]
        return np.stack(columns, axis=1)

    def log_slope(self, x: np.ndarray) -> np.ndarray:
        """The log Jacobian of that map, (n,)."""
        pairs = zip(self.measurements, self.index.swapaxes(0, 1), strict=True)
        return np.sum([m.log_slope(NUMPY, x[:, index[index >= 0]]).sum(1) for m, index in pairs], 0)


@stored("state_space_density")
@dataclass(frozen=True)
class StateSpaceDensity:
    """The density of the series in an output, given polynomial features of the parameters."""

    values: SeriesValues
    units: np.ndarray  # (c,), the usual size of each column's departures from its mean
    structure: Structure
    weights: np.ndarray  # (1 + replicates, natural parameters, features)

    def log_prob(self, features: np.ndarray, x: np.ndarray, resample: bool) -> np.ndarray:
        """The log density of outputs x (m, k) at features (n, f): (1 or replicates, n, m)."""
        weights = self.weights[1:] if resample else self.weights[:1]
        natural, z = np.hstack(weights @ features.T), self._scaled(x)[..., None]
        batches = self.structure.batches(natural.shape[1], len(x))
        logs = np.hstack([self._filtered(natural[:, batch], z) for batch in batches])
        return logs.T.reshape(len(weights), len(features), len(x)) + self.values.log_slope(x)

    def paired_log_prob(self, features: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The log density (n,) of each output (n, k) at its own features (n, f)."""
        logs = self._filtered(self.weights[0] @ features.T, self._scaled(x)[..., None, :])
        return logs[0] + self.values.log_slope(x)

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return self.values(x) / self.units[:, None, None]

    def _filtered(self, natural: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The log density (a, n) of values z (t, c, s, a, n) at natural parameters (k, n)."""
        seen, total = self.structure.seen, np.zeros(1)
        with np.errstate(all="ignore"):  # far from the runs, a system may explode
            places = self.structure.innovations(natural[:, None], z)
            for is_seen, (errors, variances) in zip(
                seen.reshape(-1, seen.shape[2]), places, strict=True
            ):
                total = total + (errors**2 / variances + np.log(variances))[is_seen].sum(0)
        constant = seen.sum((0, 2)) @ np.log(np.sqrt(2 * np.pi) * self.units)
        return np.nan_to_num(-total / 2, nan=_IMPOSSIBLE).clip(_IMPOSSIBLE) - constant
