"""Runs that were made elsewhere, read from the forms in which users hold them."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_scientist.base.layout import Layout
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.numerics.two_samples import compare_samples
from pymc_scientist.problem.compiled import CompiledModel, compile_model
from pymc_scientist.problem.structure import has_density
from pymc_scientist.problem.summaries import Summary
from pymc_scientist.simulation.engine import Runs
from pymc_scientist.simulation.store import Store

FALSE_ALARMS = 0.001  # about the chance that draws from the prior are taken for others
_ROWS_TESTED = 100_000
_VALUES_TESTED = 2**21


def read_table(table: Any, model: pm.Model, compiled: CompiledModel, summary: Summary) -> Runs:
    """A table's runs inside the prior's support, shuffled, with where they came from."""
    structure, values = compiled.structure, by_name(table)
    if structure.below_data:
        raise UnsupportedModel(
            f"The prior of {structure.below_data[0].name!r} depends on the observed data, which a "
            "table's runs did not hold fixed. Leave it out of `var_names`."
        )
    matrix = table_matrix(values, structure.layout, structure.data_layout)
    theta, outputs = np.hsplit(matrix, [structure.layout.size])
    possible = np.isfinite(theta).all(1)
    if np.any(theta[possible][:, structure.layout.is_integer] % 1):
        raise ValueError("The table has fractions for a parameter that is an integer.")
    if compiled.prior.has_density and possible.any():
        possible[possible] = np.isfinite(compiled.prior.log_density(theta[possible]))
    if not possible.any():
        raise ValueError(f"None of the table's {len(theta):,} rows is inside the prior's support.")
    # A table may be sorted, and methods split their runs by position.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(possible))
    theta, summaries = theta[rows], summary(outputs[rows])
    follows = _departure(theta, compiled) is None
    _require_prior_latents(values, rows, model, compiled, follows)
    gaps = outputs[np.ix_(rows, structure.missing)]
    if follows:
        return Runs(theta, summaries, "prior", np.zeros(len(theta)), gaps)
    return Runs(theta, summaries, "table", np.full(len(theta), np.nan), gaps)


def by_name(table: Any) -> Any:
    """Something with the variables' names as keys, without a store's pending runs."""
    if isinstance(table, Store):
        table = table.to_xarray()
    if isinstance(table, xr.DataTree):
        for groups in (("prior", "prior_predictive"), ("parameters", "outputs")):
            if set(groups) <= table.children.keys():
                values = xr.merge(
                    [table[group].to_dataset() for group in groups], join="exact", compat="equals"
                )
                if "runs" in table.children:
                    status = table["runs"]["status"]
                    values = values.isel({status.dims[0]: status.values != "pending"})
                return values
        raise ValueError(
            "A tree that serves as `table` needs the groups 'prior' and 'prior_predictive', or "
            f"'parameters' and 'outputs'. This one has {list(table.children)}."
        )
    if isinstance(table, pd.DataFrame):
        status = table.get("status_of_run", table.get("status"))
        return (
            table if status is None else table[(status != "pending").to_numpy(bool, na_value=True)]
        )
    if isinstance(table, np.ndarray) and table.dtype.names:
        return {name: table[name] for name in table.dtype.names}
    if not hasattr(table, "keys"):
        raise TypeError(
            "`table` must be a mapping from the model's variables to arrays, a DataFrame, or what "
            f"`pms.simulate` returns, not {type(table).__name__}."
        )
    return table


def table_matrix(values: Any, *layouts: Layout) -> np.ndarray:
    """The columns of some layouts side by side, with a row for each run."""
    slots = [slot for layout in layouts for slot in layout.slots]
    layout = Layout(slots, layouts[0].dims, layouts[0].coords)
    if not isinstance(values, pd.DataFrame | xr.Dataset):
        values = {name: _with_own_axes(values[name], name, layout) for name in values}
    try:
        arrays = layout.rows_by_variable(values)
    except ValueError as error:
        raise ValueError(f"The table does not fit the model. {error}") from error
    lengths = dict(zip(layout.names, map(len, arrays), strict=True))
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The table's variables have unequal numbers of runs: {lengths}.")
    return np.hstack(arrays)


def _with_own_axes(value: Any, name: str, layout: Layout) -> Any:
    """A variable of one element may come as a plain column."""
    for slot in layout.slots:
        if slot.name == name and slot.shape and slot.size == 1 and np.ndim(value) == 1:
            column = value.to_series() if isinstance(value, xr.DataArray) else pd.Series(value)
            array = column.to_numpy(float).reshape(-1, *slot.shape)
            return xr.DataArray(array, {"dim_0": column.index.to_numpy()})
    return value


def _departure(theta: np.ndarray, compiled: CompiledModel) -> str | None:
    """The labels of the columns that do not follow the prior, or None if all do."""
    room = max(1000, _VALUES_TESTED // theta.shape[1])
    theta = theta[: min(_ROWS_TESTED, room)]
    rng = np.random.default_rng(0x7AB1E)  # the verdict is the table's, whatever the call's seed
    reference = compiled.prior.sample(min(max(10_000, 2 * len(theta)), room), rng)
    p_value, worst = compare_samples(theta, reference, rng)
    labels = compiled.structure.layout.labels
    return " and ".join(labels[k] for k in worst) if p_value < FALSE_ALARMS else None


def _require_prior_latents(
    values: Any, rows: np.ndarray, model: pm.Model, compiled: CompiledModel, follows: bool
) -> None:
    """Variables left out by ``var_names`` are averaged over as the table drew them."""
    structure = compiled.structure
    given = {str(key).partition("[")[0] for key in values}
    latents = [
        rv
        for rv in structure.free
        if rv not in structure.parameters
        and set(structure.observed).isdisjoint(ancestors([rv]))
        and all(has_density(v) and v.name in given for v in structure.free_above([rv]))
        # Below parameters from elsewhere, a latent's own prior is no longer its marginal.
        and (follows or set(structure.free_above([rv])).isdisjoint(structure.parameters))
    ]
    if not latents:
        return
    names = [rv.name for rv in (*latents, *(structure.parameters if follows else ()))]
    wider = compile_model(model, names, simulate_latents=True)
    # The parameters come first only so that the rows are in the same order as before.
    theta = table_matrix(values, structure.layout, wider.structure.layout)[
        rows, structure.layout.size :
    ]
    if culprit := _departure(theta, wider):
        raise ValueError(
            f"In the table, {culprit} did not come from the prior, so the variables that "
            "`var_names` leaves out cannot be averaged over. Add them to `var_names`."
        )
