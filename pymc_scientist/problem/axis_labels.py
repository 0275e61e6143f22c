"""Designs and observations that come with labels, put in one order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scientist.base.labels import label_texts, matching_order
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
            if labels is None:
                continue
            dim = own[axis] if axis < len(own) else None
            dim = dim or (f"{name}_dim_{axis}" if axis else ROWS)
            # Without a name, two first axes may be unrelated, such as of rows and of features.
            may_be_new = not axis and (
                dim not in seen or (dim == ROWS and len(labels) != len(seen[dim]))
            )
            what, known = f"{name!r} along {dim!r}", seen.get(dim, coords.get(dim))
            if (order := _order(what, labels, known, may_be_new, dim in seen)) is not None:
                array = array[(slice(None),) * axis + (order,)]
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
    what: str, labels: pd.Index, known: Any, may_be_new: bool, is_settled: bool
) -> np.ndarray | slice | None:
    """The positions that put ``labels`` in the ``known`` order; None if they only count rows."""
    if known is None or (is_settled and _only_counts(known)):
        return slice(None)
    if set(label_texts(labels)) != set(label_texts(known)) or len(labels) != len(known):
        if _only_counts(labels):
            return None
        if may_be_new:
            return slice(None)
    return matching_order(labels, known, what)


def _only_counts(labels: Any) -> bool:
    return list(labels) == list(range(len(labels)))
