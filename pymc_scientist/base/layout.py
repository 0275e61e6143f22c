"""Named arrays as the columns of one matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Slot:
    """The name, shape and dtype of one variable."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float64"

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind in "iub"


class Layout:
    """Variables in a fixed order, each flattened in C order into adjacent columns."""

    def __init__(
        self,
        slots: Sequence[Slot],
        dims: Mapping[str, Sequence[str | None]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> None:
        self.dims, self.coords = dict(dims or {}), dict(coords or {})
        self.slots = tuple(slots)
        self.names = [slot.name for slot in slots]
        self.columns: dict[str, slice] = {}
        self.size = 0
        for slot in slots:
            self.columns[slot.name] = slice(self.size, self.size + slot.size)
            self.size += slot.size

    @classmethod
    def from_description(cls, description: Sequence[Sequence[Any]]) -> "Layout":
        return cls([Slot(name, tuple(shape), dtype) for name, shape, dtype in description])

    def describe(self) -> list[list[Any]]:
        """The layout in a form that survives JSON unchanged."""
        return [[slot.name, list(slot.shape), slot.dtype] for slot in self.slots]

    @property
    def labels(self) -> list[str]:
        """A name for each column, such as ``theta[1]``."""
        return [
            f"{slot.name}{list(index) if index else ''}"
            for slot in self.slots
            for index in np.ndindex(slot.shape)
        ]

    @property
    def is_integer(self) -> np.ndarray:
        """Which columns hold integers, shape (size,)."""
        return np.array([slot.is_integer for slot in self.slots for _ in range(slot.size)], bool)

    def pack(self, arrays: Sequence[np.ndarray], rows: int) -> np.ndarray:
        """Arrays of shape (rows, *shape), in order, as one float matrix (rows, size)."""
        matrix = np.empty((rows, self.size))
        for slot, array in zip(self.slots, arrays, strict=True):
            matrix[:, self.columns[slot.name]] = array.reshape(rows, slot.size)
        return matrix

    def unpack(self, matrix: np.ndarray) -> dict[str, np.ndarray]:
        """A matrix (..., size) as arrays (..., *shape). Integers that hold NaN stay floats."""
        arrays, leading = {}, matrix.shape[:-1]
        for slot in self.slots:
            array = matrix[..., self.columns[slot.name]].reshape(leading + slot.shape)
            if not slot.is_integer:
                array = array.astype(slot.dtype)
            elif np.isfinite(array).all():
                array = np.rint(array).astype(slot.dtype)
            arrays[slot.name] = array
        return arrays

    def as_matrix(self, values: Any) -> np.ndarray:
        """Users' values as a matrix (rows, size).

        Takes a mapping, DataFrame or Dataset by name, with or without leading axes, or the
        matrix itself.
        """
        if not hasattr(values, "keys"):
            matrix = np.atleast_2d(np.asarray(values, float))
            if matrix.ndim != 2 or matrix.shape[1] != self.size:
                raise ValueError(f"Expected shape (n, {self.size}), not {np.shape(values)}.")
            return matrix
        arrays = [_rows_of(slot, values) for slot in self.slots]
        rows = max(len(array) for array in arrays)
        if any(len(array) not in (1, rows) for array in arrays):
            lengths = dict(zip(self.names, map(len, arrays), strict=True))
            raise ValueError(f"The variables have unequal lengths: {lengths}.")
        return np.hstack([np.broadcast_to(array, (rows, array.shape[1])) for array in arrays])


def as_floats(values: Any) -> np.ndarray:
    """A float array, with NaN for any masked value."""
    return np.asarray(np.ma.filled(np.ma.asarray(values, float), np.nan))


def _rows_of(slot: Slot, values: Mapping[str, Any]) -> np.ndarray:
    if slot.name not in values:
        raise ValueError(f"No values were given for {slot.name!r}.")
    array = as_floats(values[slot.name])
    if array.shape[max(array.ndim - len(slot.shape), 0) :] != slot.shape:
        raise ValueError(
            f"{slot.name!r} must end in the shape {slot.shape}, but has shape {array.shape}."
        )
    return np.asarray(array).reshape(-1, slot.size)
