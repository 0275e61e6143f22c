"""What all the models of correlated Gaussian values share.

    z ~ Normal(patterns b, Sigma)

b and a few numbers that describe Sigma are the natural parameters. A model gives the density as
the error and the variance of each value's forecast from those before it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_scientist.numerics.kalman import product

_VALUES_AT_ONCE = 2**21
_BATCH = 2**13  # series that are filtered together; more do not fit in the cache
_LARGEST_LOG = 24.0


def bounded_exp(logs: np.ndarray) -> np.ndarray:
    """The exponential, kept far from zero and from overflow."""
    return np.exp(logs.clip(-_LARGEST_LOG, _LARGEST_LOG))


def covariance_of(entries: np.ndarray, size: int) -> np.ndarray:
    """From the rows of a unit triangular root, whose diagonal holds the log of each row's scale."""
    root, diagonal = np.zeros((size, size, *entries.shape[1:])), np.diag_indices(size)
    root[np.tril_indices(size)] = entries
    scales, root[diagonal] = bounded_exp(root[diagonal]), 1
    root *= scales[:, None]
    return product(root, root.swapaxes(0, 1))


@dataclass(frozen=True)
class Structure(ABC):
    """All of a model that does not depend on the parameters, for s series of t rows."""

    seen: np.ndarray  # (t, c, s)
    patterns: np.ndarray  # (t, c, s, r), of which the mean is a sum

    @property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The groups of natural parameters. All models have a mean, a noise and an amplitude."""

    @property
    def usual(self) -> dict[str, np.ndarray | float]:
        """A guess of each group that is not about zero, for values of unit size."""
        return {}

    @abstractmethod
    def innovations(
        self, natural: np.ndarray, z: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of t c places, the errors and variances (s, a, n) of its forecasts.

        The natural parameters are (k, a, n), and the values z (t, c, s, a, n). The last two axes
        broadcast.
        """

    @property
    def at_once(self) -> int:
        """How many sets of natural parameters are best evaluated together."""
        return min(_BATCH // self.seen.shape[2], _VALUES_AT_ONCE // self.seen.size)

    @property
    @abstractmethod
    def cost(self) -> int:
        """Of one evaluation, in those of a small network."""

    @property
    def size(self) -> int:
        """The number of natural parameters, k."""
        return int(sum(map(np.prod, self.shapes.values())))

    def split(self, natural: np.ndarray) -> dict[str, np.ndarray]:
        """Natural parameters (k, ...) by group, as views."""
        ends = np.cumsum([np.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(natural, ends[:-1]), strict=True)
        return {name: part.reshape(*shape, *natural.shape[1:]) for (name, shape), part in parts}

    def deviations(self, natural: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Values z (t, c, s, a, n) less their patterns. Axes of length one broadcast."""
        return z - np.tensordot(self.patterns, self.split(natural)["mean"], 1)

    def batches(self, count: int, each: int) -> list[np.ndarray]:
        """Groups of ``count`` items to evaluate together, if each takes that many evaluations."""
        return np.array_split(np.arange(count), max(1, -(-count // max(1, self.at_once // each))))
