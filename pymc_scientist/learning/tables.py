"""Reading an output as tables of a few columns, and as images."""

import numpy as np

from pymc_scientist.densities.arrangement import Arrangement
from pymc_scientist.learning.protocols import Spec

WIDEST = 8  # columns of a table; an array with more on both axes is an image


def tables(spec: Spec) -> list[Arrangement]:
    """The output as tables and images. Variables with equally many rows are read side by side."""
    by_rows: dict[int, list[np.ndarray]] = {}
    first_axes: dict[int, int] = {}  # by the number of rows, for arrays of more than two axes
    arrangements = []
    for index in spec.columns.values():
        if index.size <= WIDEST and index.ndim <= 1 and spec.length > index.size * WIDEST:
            index = index.reshape(1, -1)  # a few values beside a long output
        if index.ndim > 2:
            first_axes[index[..., 0].size] = len(index)
        index = index.reshape(-1, index.shape[-1] if index.ndim > 1 else 1)
        if min(index.shape) > WIDEST:
            pixels, covariates = index.reshape(-1, 1), _covariates(spec, index.shape)
            arrangements.append(Arrangement(pixels, covariates, index.shape, blocks=len(index)))
        else:
            index = index.T if index.shape[1] > WIDEST else index
            by_rows.setdefault(len(index), []).append(index)
    for rows, parts in by_rows.items():
        index = np.hstack(parts)
        index = index[:, (index >= 0).any(0)]
        # Choices come before the times that depend on them: the fewer values, the earlier.
        variety = [min(len(np.unique(spec.observed[c[c >= 0]])), WIDEST) for c in index.T]
        index = index[:, np.argsort(variety, kind="stable")]
        covariates = _covariates(spec, (rows,))
        arrangements.append(Arrangement(index, covariates, blocks=first_axes.get(rows, 1)))
    return [arrangement for arrangement in arrangements if arrangement.seen.any()]


def _covariates(spec: Spec, shape: tuple[int, ...], most: int = 32) -> np.ndarray:
    """The ``pm.Data`` that have a value for each row: (rows, features)."""
    rows = int(np.prod(shape))
    found = [
        v.reshape(rows, -1) for v in spec.covariates.values() if v.shape[: len(shape)] == shape
    ]
    return np.nan_to_num(np.hstack([np.empty((rows, 0)), *found])[:, :most], posinf=0, neginf=0)
