"""Reading a result's draws as a matrix."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scientist.base.validation import one_of


def scalar_columns(dataset: xr.Dataset, leading: Sequence[str]) -> pd.DataFrame:
    """A row for each entry of the leading dims, and a column for each scalar, as ``b[north]``."""
    columns = {}
    for name, variable in dataset.items():
        values = variable.transpose(*leading, ...)
        labels = [values[dim].to_numpy() for dim in values.dims[len(leading) :]]
        array = values.to_numpy()
        for index in np.ndindex(values.shape[len(leading) :]):
            where = ", ".join(str(axis[k]) for axis, k in zip(labels, index, strict=True))
            columns[f"{name}[{where}]" if index else name] = array[(..., *index)].ravel()
    return pd.DataFrame(columns)


def posterior_table(result: xr.DataTree, var_names: Sequence[str] | None = None) -> pd.DataFrame:
    """The `scalar_columns` of a posterior, chain after chain."""
    posterior = result["posterior"].to_dataset()
    present = [str(name) for name in posterior]
    names = [var_names] if isinstance(var_names, str) else var_names or present
    return scalar_columns(
        posterior[[one_of("variable", k, present) for k in names]], ("chain", "draw")
    )


def shared_variables(results: Sequence[xr.DataTree]) -> list[str]:
    """The posterior variables that all results have, in the order of the first."""
    names = [
        str(k)
        for k in results[0]["posterior"].data_vars
        if all(k in r["posterior"] for r in results)
    ]
    if not names:
        raise ValueError("The results have no variable in common.")
    return names
