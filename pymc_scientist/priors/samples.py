"""Samples as users hold them, checked and made ready for training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats

from pymc_scientist.base.layout import Layout, Slot, as_floats
from pymc_scientist.base.validation import one_of
from pymc_scientist.numerics.scaling import independent_columns
from pymc_scientist.numerics.weights import merge_copies
from pymc_scientist.priors.supports import Box, Support

FEWEST_SAMPLES = 20
MOST_COLUMNS = 200


@dataclass
class Samples:
    """Arrays by name, draw axis first, with any dims and coords that came with them."""

    arrays: dict[str, np.ndarray]
    dims: dict[str, list[str]]
    coords: dict[str, np.ndarray]

    @classmethod
    def read(cls, source: Any, names: Sequence[str] | None = None) -> "Samples":
        """From a mapping, a DataFrame, a Dataset, or ArviZ data (its posterior, else its prior)."""
        if isinstance(source, xr.DataTree):
            group = next((name for name in ("posterior", "prior") if name in source.children), ".")
            source = source[group].to_dataset()
        if not hasattr(source, "keys") or not len(present := list(source.keys())):
            raise TypeError("Samples must be named arrays, a DataFrame or ArviZ data.")
        if len(set(present)) < len(present) or not all(isinstance(k, str) for k in present):
            raise ValueError(f"The samples' names must be distinct strings, not {present}.")
        self = cls({}, {}, {})
        for name in present if names is None else [one_of("variable", k, present) for k in names]:
            self._add(name, source[name])
        lengths = {name: len(array) for name, array in self.arrays.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The samples have unequal lengths: {lengths}.")
        return self

    def _add(self, name: str, values: Any) -> None:
        if isinstance(values, xr.DataArray) and values.ndim:
            leading = [dim for dim in ("chain", "draw", "sample") if dim in values.dims]
            values = values.transpose(*leading, ...)
            own = values.dims[max(1, len(leading)) :]
            self.dims[name] = [str(dim) for dim in own]
            for dim in own:
                labels = values[dim].to_numpy()
                self.coords[str(dim)] = labels.astype(str) if labels.dtype.kind in "OT" else labels
            values = values.to_numpy().reshape(-1, *values.shape[values.ndim - len(own) :])
        try:
            array = as_floats(values)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The samples of {name!r} are not an array of numbers: {error}"
            ) from None
        if not array.ndim or not np.isfinite(array).all():
            raise ValueError(f"The samples of {name!r} must be an array without NaN or inf.")
        self.arrays[name] = array

    @property
    def layout(self) -> Layout:
        return Layout([Slot(name, array.shape[1:]) for name, array in self.arrays.items()])

    def points(self, supports: Mapping[str, Support], rng: np.random.Generator) -> np.ndarray:
        """The samples on the unbounded scale, shape (n, dimensions)."""
        parts = []
        for name, support in supports.items():
            values = self.arrays[name]
            if values.shape[1:] != support.shape:
                raise ValueError(
                    f"The samples of {name!r} must have the shape (n, *{support.shape})."
                )
            within = not isinstance(support, Box) or np.all(
                (values >= support.lower) & (values <= support.upper)
            )
            if isinstance(support, Box) and within:
                values = _spread_over_rounding(values, support, rng)
            with np.errstate(all="ignore"):
                points = support.forward(np, values)[0]
            if not within or np.isnan(points).any():
                raise ValueError(f"Some samples of {name!r} lie outside its bounds.")
            # A sample on a bound is moved in, to where the nearest other sample is.
            finite = np.where(np.isfinite(points), points, 0)
            parts.append(
                np.where(np.isfinite(points), points, points.clip(finite.min(0), finite.max(0)))
            )
        return np.hstack(parts)

    def require_variety(self, points: np.ndarray, supports: Mapping[str, Support]) -> None:
        """Refuse too few samples, and columns that have no density of their own."""
        layout = self.layout
        matrix = layout.as_matrix(self.arrays)[:20_000]
        needed, distinct = max(FEWEST_SAMPLES, 3 * points.shape[1]), len(np.unique(points, axis=0))
        if len(matrix) >= needed:
            for label in np.array(layout.labels)[
                np.ptp(layout.as_matrix(self.arrays), axis=0) == 0
            ]:
                raise ValueError(f"The samples of {label!s} are constant, so have no density.")
        if distinct < needed:
            raise ValueError(
                f"{layout.names} need at least {needed} distinct samples, not {distinct}."
            )
        columns: list[int] = []
        for name, support in supports.items():
            own = np.arange(layout.size)[layout.columns[name]].reshape(support.shape)
            columns += list((own if isinstance(support, Box) else own[..., :-1]).ravel())
        labels = [layout.labels[k] for k in columns]
        for view in (
            matrix[:, columns],
            points[:20_000],
            stats.rankdata(matrix[:, columns], axis=0),
        ):
            for k in np.setdiff1d(np.arange(len(labels)), independent_columns(view)):
                raise ValueError(
                    f"The samples of {labels[k]} duplicate or follow from other columns, so "
                    "have no joint density. Leave them out with `var_names`, or mark a 'simplex'."
                )


def _spread_over_rounding(values: np.ndarray, box: Box, rng: np.random.Generator) -> np.ndarray:
    """Spread values that were rounded to a step over that step, or a density would grow spikes."""
    steps = []
    for column in values.reshape(len(values), -1).T:
        gaps = np.diff(np.unique(column))
        tied = 1 <= len(gaps) < len(column) / 2
        even = tied and np.allclose(gaps / gaps.min(), np.round(gaps / gaps.min()), atol=1e-2)
        steps.append(gaps.min() if even and np.median(gaps) < 3 * gaps.min() else 0.0)
    if not any(steps):
        return values
    half = np.reshape(steps, box.shape) / 2
    return rng.uniform(np.maximum(values - half, box.lower), np.minimum(values + half, box.upper))


def merge_repeats(
    points: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Distinct points in their first order, their total weights, and groups for validation.

    A repeated draw, or its neighbour in a Markov chain, must not be both learned and held out.
    """
    points, weights = merge_copies(points, weights)
    points, weights = points[weights > 0], weights[weights > 0]
    steps = np.diff(points, axis=0)
    is_sorted = np.any((steps >= 0).all(0) | (steps <= 0).all(0))
    is_chain = np.any(steps.var(0) < 1.6 * points.var(0)) and not is_sorted
    return points, weights, np.arange(len(points)) // (max(1, len(points) // 60) if is_chain else 1)
