"""Summaries made fit for a regression or a network."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.components import Components
from pymc_scientist.numerics.reduction import Reduction
from pymc_scientist.numerics.scaling import Scaler, independent_columns

_ROWS = 20_000  # are enough to learn scales from


@stored("features")
@dataclass(frozen=True)
class Features:
    """Maps summaries (n, k) to well-scaled columns: the independent ones, or a reduction."""

    columns: np.ndarray
    scaler: Scaler
    reduction: Reduction | Components | None = None
    reduced_scaler: Scaler | None = None

    @classmethod
    def fit(
        cls, summaries: np.ndarray, points: np.ndarray, *, reduce: bool
    ) -> tuple["Features", np.ndarray]:
        """Learn from summaries at parameter points (n, d); also returns their features."""
        every = np.arange(summaries.shape[1])
        if not reduce:
            columns = independent_columns(summaries[:_ROWS])
            self = cls(columns, Scaler.fit(summaries[:_ROWS, columns], given=points[:_ROWS]))
            return self, self(summaries)
        scaler = Scaler.fit(summaries[:_ROWS])
        # One common power keeps exchangeable values comparable, which order statistics need.
        if len(set(scaler.power)) > 1:
            scaler = replace(scaler, power=np.ones(len(every)), offset=np.zeros(len(every)))
        reduction, reduced = Reduction.fit(scaler.powered(summaries), points)
        reduced_scaler = Scaler.fit(reduced[:_ROWS], powers=False)
        return cls(every, scaler, reduction, reduced_scaler), reduced_scaler(reduced)

    @property
    def last_scaler(self) -> Scaler:
        """The scaler that gives the features their units."""
        return self.reduced_scaler or self.scaler

    def names(self, labels: list[str]) -> list[str]:
        """A name for each feature, given those of the summaries."""
        if self.reduced_scaler is None:
            return [labels[k] for k in self.columns]
        return [f"reduced[{k}]" for k in range(len(self.reduced_scaler.centre))]

    def __call__(self, summaries: np.ndarray) -> np.ndarray:
        if self.reduction is None or self.reduced_scaler is None:
            return self.scaler(summaries[:, self.columns])
        return self.reduced_scaler(self.reduction(self.scaler.powered(summaries)))
