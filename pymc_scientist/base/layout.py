"""Named arrays as the columns of one matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scientist.base.labels import label_texts, matching_order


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
    def from_description(cls, description: Sequence[Sequence[Any]], **axes: Any) -> "Layout":
        """From what `describe` gave, and perhaps `describe_axes`."""
        return cls([Slot(name, tuple(shape), dtype) for name, shape, dtype in description], **axes)

    def describe_axes(self) -> dict[str, Any]:
        """The variables' ``dims``, and their ``coords`` as text, for JSON."""
        dims = {name: list(self.dims[name]) for name in self.names if name in self.dims}
        used = {dim for names in dims.values() for dim in names}
        coords = {dim: label_texts(labels) for dim, labels in self.coords.items() if dim in used}
        return {"dims": dims, "coords": coords}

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

    def axes(self, slot: Slot) -> list[tuple[str, Any]]:
        """The name of each axis of a variable, as ArviZ gives it, and its labels or None."""
        names = [*self.dims.get(slot.name, ()), *[None] * len(slot.shape)]
        unnamed, axes = count(), []
        for name, length in zip(names, slot.shape, strict=False):
            labels = None if name is None else self.coords.get(name)
            labels = labels if labels is not None and len(labels) == length else None
            axes.append((name or f"{slot.name}_dim_{next(unnamed)}", labels))
        return axes

    def as_matrix(self, values: Any) -> np.ndarray:
        """Users' values as a matrix (rows, size).

        Takes a mapping, DataFrame or Dataset by name, with or without leading axes, or the
        matrix itself. Labelled values are put in the order of the model's dims and coords, and
        their rows in that of the first variable; labels that do not match are refused.
        """
        if isinstance(values, xr.DataArray) and len(self.slots) == 1:
            values = {self.names[0]: values}
        if not hasattr(values, "keys"):
            matrix = np.atleast_2d(np.asarray(values, float))
            if matrix.ndim != 2 or matrix.shape[1] != self.size:
                raise ValueError(f"Expected shape (n, {self.size}), not {np.shape(values)}.")
            return matrix
        arrays = self.rows_by_variable(values)
        rows = max(len(array) for array in arrays)
        if any(len(array) not in (1, rows) for array in arrays):
            lengths = dict(zip(self.names, map(len, arrays), strict=True))
            raise ValueError(f"The variables have unequal lengths: {lengths}.")
        return np.hstack([np.broadcast_to(array, (rows, array.shape[1])) for array in arrays])

    def rows_by_variable(self, values: Any) -> list[np.ndarray]:
        """From values by name, an aligned matrix (rows, slot size) for each variable."""
        arrays: list[np.ndarray] = []
        first_rows: list[_Axis] = []
        for slot in self.slots:
            array, axes = self._aligned(slot, self._find(slot, values))
            rows = axes[: array.ndim - len(slot.shape)]
            if first_rows and rows:
                array = _in_order_of(first_rows, array, rows, slot.name)
            first_rows = first_rows or rows
            arrays.append(array.reshape(-1, slot.size))
        return arrays

    def _find(self, slot: Slot, values: Any) -> Any:
        """A variable's values: under its name, or in a column for each of its elements."""
        if slot.name in values:
            found = values[slot.name]
            in_cells = isinstance(found, pd.Series) and found.dtype == object and len(found)
            if in_cells and np.ndim(found.iloc[0]):
                return _with_rows(np.stack(found.tolist()), found.index)
            if isinstance(values, pd.DataFrame) and found.ndim == 1 and slot.size == 1:
                return _with_rows(as_floats(found).reshape(-1, *slot.shape), found.index)
            return found
        positions = [list(map(str, range(length))) for length in slot.shape]
        labelled = [
            numbers if labels is None else label_texts(labels)
            for numbers, (_, labels) in zip(positions, self.axes(slot), strict=True)
        ]
        for texts, comma in product((positions, labelled), (", ", ",")):
            columns = [f"{slot.name}[{comma.join(index)}]" for index in product(*texts)]
            if all(column in values for column in columns):
                array = np.stack([as_floats(values[column]) for column in columns], -1)
                array = array.reshape(array.shape[:-1] + slot.shape)
                is_frame = isinstance(values, pd.DataFrame)
                return _with_rows(array, values.index) if is_frame else array
        raise ValueError(f"No values were given for {slot.name!r}.")

    def _aligned(self, slot: Slot, value: Any) -> tuple[np.ndarray, list["_Axis"]]:
        """An array that ends in the variable's axes, in the model's order; and its own axes."""
        array, axes, wanted = as_floats(value), _axes_of(value), self.axes(slot)
        leading = array.ndim - len(slot.shape)
        if axes and leading >= 0:
            names = [name for name, _ in axes]
            moved = {names.index(n): leading + k for k, (n, _) in enumerate(wanted) if n in names}
            order = [k for k in range(array.ndim) if k not in moved]
            for source in sorted(moved, key=moved.__getitem__):
                order.insert(moved[source], source)
            if len({name for name, _ in wanted}) == len(wanted):  # names tell the axes apart
                array, axes = array.transpose(order), [axes[k] for k in order]
        if array.shape[max(leading, 0) :] != slot.shape:
            raise ValueError(
                f"{slot.name!r} must end in the shape {slot.shape}, but has shape {array.shape}."
            )
        for k, (name, labels) in enumerate(wanted if axes else (), leading):
            given_name, given = axes[k]
            if labels is None and given_name == name:  # ArviZ numbers an axis without labels
                numbered = given is not None and set(given) == set(range(len(given)))
                labels = range(array.shape[k]) if numbered else None
            if labels is not None and given is not None:
                places = matching_order(given, labels, f"{slot.name!r} along {name!r}")
                array = array[(slice(None),) * k + (places,)]
        return array, axes


_Axis = tuple[Any, pd.Index | None]  # a name and labels


def as_floats(values: Any) -> np.ndarray:
    """A float array, with NaN for any masked value."""
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.to_numpy(float, na_value=np.nan)
    return np.asarray(np.ma.filled(np.ma.asarray(values, float), np.nan))


def _axes_of(value: Any) -> list[_Axis]:
    """The axes of a labelled array; none for a plain one."""
    if isinstance(value, xr.DataArray):
        return [(dim, value.indexes.get(dim)) for dim in value.dims]
    if isinstance(value, pd.Series | pd.DataFrame):
        return [(index.name, index) for index in value.axes]
    return []


def _with_rows(array: np.ndarray, index: pd.Index) -> xr.DataArray:
    return xr.DataArray(array, {"dim_0": index.to_flat_index().rename("dim_0")})


def _in_order_of(first: list[_Axis], array: np.ndarray, rows: list[_Axis], name: str) -> np.ndarray:
    """Put the leading axes of an array in the order, and under the labels, of the first's."""
    if len(rows) != len(first):
        return array
    names = [dim for dim, _ in rows]
    if len(set(names)) > 1 and set(names) == {dim for dim, _ in first}:
        order = [names.index(dim) for dim, _ in first]
        array, rows = np.moveaxis(array, order, range(len(order))), [rows[k] for k in order]
    for k, ((_, given), (_, wanted)) in enumerate(zip(rows, first, strict=True)):
        if given is not None and wanted is not None and len(given) == len(wanted):
            places = matching_order(
                given.to_flat_index().rename("row"), wanted, f"the rows of {name!r}"
            )
            array = array[(slice(None),) * k + (places,)]
    return array
