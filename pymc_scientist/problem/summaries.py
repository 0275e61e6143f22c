"""From raw simulator outputs to the vectors that methods compare."""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.simulator import SimulatorRV

from pymc_scientist.problem.linking import LazyFunction
from pymc_scientist.problem.marking import Batched
from pymc_scientist.problem.structure import Structure


class Summary:
    """The user's summary, or else each ``pm.Simulator``'s ``sum_stat``, or else the raw values.

    Where the data have gaps, a function sees NaN at the same places of each simulated data set,
    and the raw values are those that were observed.
    """

    def __init__(self, structure: Structure, function: Callable[..., Any] | None) -> None:
        if function is not None and not callable(function):
            raise TypeError(f"`summary` must be a function of one data set, not {function!r}.")
        self._structure, self._layout = structure, structure.data_layout
        self._function = function or _default_summary(structure)
        self.is_users = function is not None
        self.is_raw = self._function is None
        self.size = self._apply(structure.data_matrix(structure.data)).shape[1]
        if self._function is None:
            self.labels = list(compress(self._layout.labels, ~structure.missing))
        else:
            self.labels = [f"summary[{k}]" for k in range(self.size)]

    def of_data(self, data: Mapping[str, Any]) -> np.ndarray:
        """Summaries (n, size) of observed data sets, which must be finite."""
        summaries = self(self._structure.data_matrix(data))
        if np.isnan(summaries).any() and self._structure.incomplete:
            raise ValueError(
                "The summary of the observed data is not finite. The data have missing values, "
                "which a `summary` or `sum_stat` gets as NaN: use np.nanmean or the like."
            )
        if np.isnan(summaries).any() or not self.size:
            raise ValueError("The observed data or their summary are empty, or hold NaN or inf.")
        return summaries

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        """Map (n, outputs) to (n, size).

        A run with NaN or inf in its summary, or at an observed place, becomes a NaN row.
        """
        summaries = np.full((len(outputs), self.size), np.nan)
        finite = (np.isfinite(outputs) | self._structure.missing).all(1)
        if finite.any():
            values = self._apply(outputs[finite])
            if values.shape[1] != self.size:
                raise _changed_length({values.shape[1], self.size})
            summaries[finite] = values
        summaries[~np.isfinite(summaries).all(1)] = np.nan
        return summaries

    def _apply(self, outputs: np.ndarray) -> np.ndarray:
        if self._function is None:
            return outputs[:, ~self._structure.missing] if self._structure.incomplete else outputs
        named = self._layout.unpack(self._structure.with_gaps(outputs))
        single = next(iter(named.values())) if len(named) == 1 else None
        if isinstance(self._function, Batched):
            result = np.asarray(self._function.function(named if single is None else single), float)
            if result.shape[:1] != (len(outputs),):
                raise ValueError(
                    f"A batched summary of {len(outputs)} data sets returned shape "
                    f"{result.shape}; the batch axis must come first."
                )
            return result.reshape(len(outputs), -1)
        rows = [
            _vector(
                self._function(
                    {name: v[k, ...] for name, v in named.items()}
                    if single is None
                    else single[k, ...]
                )
            )
            for k in range(len(outputs))
        ]
        if len(lengths := set(map(len, rows))) > 1:
            raise _changed_length(lengths)
        return np.array(rows)


def _vector(values: Any) -> np.ndarray:
    return np.asarray(values, float).ravel()


def _changed_length(lengths: set[int]) -> ValueError:
    return ValueError(
        f"The summary's shape changes between data sets: it gave {sorted(lengths)} values. "
        "It must return a vector of one fixed length."
    )


def _default_summary(structure: Structure) -> Callable[..., np.ndarray] | None:
    data = {
        rv.name: rv.type.clone(dtype="float64")() if rv in structure.incomplete else rv.type()
        for rv in structure.observed
    }
    statistics = [
        rv.owner.op.sum_stat(value) if isinstance(rv.owner.op, SimulatorRV) else value
        for rv, value in zip(structure.observed, data.values(), strict=True)
    ]
    if statistics == list(data.values()):
        return None
    for k, rv in enumerate(structure.observed):
        if rv in structure.incomplete and statistics[k] is data[rv.name]:
            statistics[k] = statistics[k][~np.isnan(structure.data[rv.name])]
    function = LazyFunction(list(data.values()), [pt.as_tensor(s) for s in statistics])

    def summary(values: Any) -> np.ndarray:
        given = values.values() if isinstance(values, dict) else [values]
        arrays = map(np.asarray, given, (variable.dtype for variable in data.values()))
        return np.concatenate([_vector(part) for part in function(*arrays)])

    return summary
