"""Coordinate labels: in a form that files can hold, and as a guide to the order of users' data."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd


def plain_labels(labels: Any) -> np.ndarray:
    """Labels (n,) as numbers, times or text, which netCDF can hold.

    Times with a zone become UTC, and the levels of a MultiIndex are joined by ``", "``.
    """
    items = list(labels)
    if items and all(isinstance(item, tuple | np.ndarray) for item in items):
        return np.array([", ".join(map(str, row)) for row in np.array(items)])
    index = pd.Index(items, tupleize_cols=False)
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "biufmM":
        return index.to_numpy()
    return np.array([str(item) for item in items])


def label_texts(labels: Any) -> list[str]:
    """Labels as text that is the same however they were held."""
    return list(pd.Index(plain_labels(labels)).astype(str))


def free_name(name: str, taken: Collection[str]) -> str:
    """The name of a dimension of ours, with underscores added until it is not the model's."""
    while name in taken:
        name += "_"
    return name


def matching_order(given: pd.Index, wanted: Any, what: str) -> np.ndarray | slice:
    """The positions in ``given`` of each wanted label, of which there are as many.

    An index that only counts from 0 is taken in order. Any other mismatch is refused.
    """
    wanted = wanted if isinstance(wanted, pd.Index) else pd.Index(plain_labels(wanted))
    if given.equals(wanted):
        return slice(None)
    ours, theirs = pd.Index(label_texts(wanted)), pd.Index(label_texts(given))
    if theirs.equals(ours):
        return slice(None)
    only_counts = given.equals(pd.RangeIndex(len(given)))
    if theirs.is_unique and set(theirs) == set(ours):
        if only_counts and given.name is None:
            raise ValueError(
                f"The labels of {what} are 0, 1, 2, ..., which may be positions, or may stand for "
                f"{list(ours[:5])}. Name the index to match by label, or pass a plain array."
            )
        return theirs.get_indexer(ours)
    if only_counts:
        return slice(None)
    raise ValueError(
        f"The labels of {what} do not match: expected each of {list(ours[:5])} once, and found "
        f"{list(theirs[:5])} (the first five of each). Relabel them, or pass a plain array to "
        "take the values in order."
    )
