"""Designs and observations that come with labels, put in one order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scientist.base.layout import as_floats

ROWS = "rows"  # stands for a first axis that the model does not name


def by_name(values: Any, what: str) -> dict[str, Any]:
    """A mapping, Dataset, DataFrame or one row of a DataFrame as a dict."""
    if not hasattr(values, "keys"):
        raise TypeError(f"{what} must map names to values, and cannot be {values!r}.")
    return {name: values[name] for name in values.keys()}  # noqa: SIM118  (a Series has no such loop)


def align(
    values: Mapping[str, Any],
    dims: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, Any],
) -> tuple[dict[str, np.ndarray], dict[str, pd.Index]]:
    """Float arrays whose axes are in the order of the model's ``dims`` and ``coords``.

    A first axis may list new units, whose order is then that of the first value to label it.
    Returns the arrays, and the labels that came in, by dimension.
    """
    arrays, seen = {}, dict[str, pd.Index]()
    for name, value in values.items():
        own = list(dims.get(name, ()))
        if isinstance(value, xr.DataArray):
            value = _transposed(name, value, own)
        try:
            array = as_floats(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name!r} must hold numbers, not {value!r}.") from error
        if own and len(own) != array.ndim:  # one row, without its axis
            own = own[-array.ndim :]
        for axis, labels in enumerate(_labels(value)):
            dim = own[axis] if axis < len(own) else None
            dim = dim or (f"{name}_dim_{axis}" if axis else ROWS)
            order = _order(name, dim, labels, seen.get(dim, coords.get(dim)), not axis, dim in seen)
            if order is not None:
                array = array.take(order, axis)
                seen.setdefault(dim, labels[order])
        arrays[name] = array
    return arrays, seen


def _labels(value: Any) -> list[Any]:
    if isinstance(value, xr.DataArray):
        return [value.indexes.get(dim) for dim in value.dims]
    return value.axes if isinstance(value, pd.Series | pd.DataFrame) else []


def _transposed(name: str, value: xr.DataArray, dims: list[str | None]) -> xr.DataArray:
    if set(value.dims) == set(dims):
        return value.transpose(*dims)
    if value.ndim == len(dims) and any(
        dim in dims and dim != dims[axis] for axis, dim in enumerate(value.dims)
    ):
        raise ValueError(f"{name!r} has the dims {value.dims}, and the model has {tuple(dims)}.")
    return value


def _order(
    name: str, dim: str, labels: pd.Index | None, known: Any, is_first: bool, is_settled: bool
) -> np.ndarray | None:
    """The positions that put ``labels`` in the ``known`` order; None if they say nothing."""
    if labels is None:
        return None
    in_place, is_default = np.arange(len(labels)), labels.equals(pd.RangeIndex(len(labels)))
    if known is None:
        return in_place
    known = pd.Index(list(known))
    if list(labels) == list(known):
        return in_place
    if len(labels) == len(known) and labels.is_unique and known.is_unique:
        order = labels.get_indexer(known)
        if order.min() >= 0:
            return order
    if is_default or (is_settled and known.equals(pd.RangeIndex(len(known)))):
        return None
    # Without a name, two first axes may be unrelated, such as of rows and of features.
    if is_first and (not is_settled or (dim == ROWS and len(labels) != len(known))):
        return in_place
    raise ValueError(
        f"The labels of {name!r} along {dim!r} are {list(labels[:8])}, which do not match "
        f"{list(known[:8])}. Give the same labels, or plain arrays in the right order."
    )
