"""Summaries made fit for a regression or a network."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.components import Components
from pymc_scientist.numerics.reduction import Reduction
from pymc_scientist.numerics.scaling import Scaler, independent_columns

_ROWS = 20_000  # are enough to learn scales from
Reducer = type[Reduction] | type[Components]


@stored("features")
@dataclass
class Features:
    """Maps summaries (n, k) to well-scaled columns: the independent ones, or a reduction."""

    columns: np.ndarray
    scaler: Scaler
    reduction: Reduction | Components | None = None
    reduced_scaler: Scaler | None = None

    @classmethod
    def fit(
        cls, summaries: np.ndarray, points: np.ndarray, *, reduce: bool, by: Reducer = Reduction
    ) -> tuple["Features", np.ndarray]:
        """Learn from summaries at parameter points (n, d); also returns their features."""
        if not reduce:
            columns = independent_columns(summaries[:_ROWS])
            self = cls(columns, Scaler.fit(summaries[:_ROWS, columns], given=points[:_ROWS]))
            return self, self(summaries)
        self = cls(np.arange(summaries.shape[1]), Scaler.fit(summaries[:_ROWS]))
        # One common power keeps exchangeable values comparable, which order statistics need.
        if len(set(self.scaler.power)) > 1:
            self.scaler.power[:], self.scaler.offset[:] = 1, 0
        self.reduction, reduced = by.fit(self.scaler.powered(summaries), points)
        self.reduced_scaler = Scaler.fit(reduced[:_ROWS], powers=False)
        return self, self.reduced_scaler(reduced)

    def names(self, labels: list[str]) -> list[str]:
        """A name for each feature, given those of the summaries."""
        if self.reduced_scaler is None:
            return [labels[k] for k in self.columns]
        return [f"reduced[{k}]" for k in range(len(self.reduced_scaler.centre))]

    def __call__(self, summaries: np.ndarray) -> np.ndarray:
        if self.reduction is None or self.reduced_scaler is None:
            return self.scaler(summaries[:, self.columns])
        return self.reduced_scaler(self.reduction(self.scaler.powered(summaries)))
