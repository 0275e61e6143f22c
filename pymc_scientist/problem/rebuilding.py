"""A copy of a model with other settings or data. The user's own model is never changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import extract_obs_data
from pytensor.graph import Variable
from pytensor.graph.basic import clone_get_equiv

from pymc_scientist.base.validation import one_of


class Settings:
    """A snapshot of a model's ``pm.Data``, and of the dimension lengths that follow from them."""

    def __init__(self, model: pm.Model) -> None:
        self.data = {variable.name: variable for variable in model.data_vars}
        self.dims = {name: model.named_vars_to_dims.get(name, ()) for name in self.data}
        self.lengths = {k: v for k, v in model.dim_lengths.items() if hasattr(v, "get_value")}
        self._values = {v: v.get_value() for v in (*self.data.values(), *self.lengths.values())}
        self.variables = list(self._values)

    def under(self, design: Mapping[str, Any]) -> dict[Variable, np.ndarray]:
        """The value of each of ``variables``, where a design sets some of the data."""
        values = dict(self._values)
        for name in design:
            variable = self.data[one_of("pm.Data", name, self.data)]
            given = np.array(design[name], float, ndmin=min(variable.ndim, 1))
            if given.ndim != variable.ndim or not np.isfinite(given).all():
                raise ValueError(f"{name!r} must be finite and have {variable.ndim} dimensions.")
            if np.dtype(variable.dtype).kind != "f" and np.any(given % 1):
                raise ValueError(f"The pm.Data {name!r} holds integers; make it of floats.")
            values[variable] = given.astype(variable.dtype)
            for dim, length in zip(self.dims[name], given.shape, strict=False):
                if dim in self.lengths:
                    values[self.lengths[dim]] = np.asarray(length, self.lengths[dim].dtype)
        return values

    def changed_dims(self, values: Mapping[Variable, np.ndarray]) -> set[str]:
        """The dimensions whose labels no longer hold."""
        moved = [n for n, v in self.data.items() if not np.array_equal(values[v], self._values[v])]
        return {self.dims[name][0] for name in moved if self.dims[name]} | {
            dim for dim, v in self.lengths.items() if values[v] != self._values[v]
        }


def rebuild(model: pm.Model, design: Mapping[str, Any], observed: Mapping[str, Any]) -> pm.Model:
    """The model with some ``pm.Data`` and observed values replaced, by ones of any length."""
    settings = Settings(model)
    values, copies = settings.under(design), {}
    resized = {
        dim: length
        for name, data in observed.items()
        for dim, length in zip(model.named_vars_to_dims.get(name, ()), np.shape(data), strict=False)
    }
    with pm.Model(model=None) as new:
        for dim, variable in model.dim_lengths.items():
            length = resized.get(dim) or int(
                values[variable] if variable in values else variable.eval()
            )
            labels = model.coords[dim]
            new.add_coord(
                dim, labels if labels is not None and len(labels) == length else None, length=length
            )
            copies[variable] = new.dim_lengths[dim]
        for name, variable in model.named_vars.items():
            dims = model.named_vars_to_dims.get(name)
            if variable in values:
                copies[variable] = pm.Data(name, values[variable], dims=dims)
                continue
            copy = clone_get_equiv(list(copies), [variable], False, False, dict(copies))[variable]
            if variable in model.observed_RVs:
                data = (
                    observed[name]
                    if name in observed
                    else extract_obs_data(model.rvs_to_values[variable])
                )
                size = np.shape(data)[: np.ndim(data) - copy.owner.op.ndim_supp]
                copy = new.register_rv(change_dist_size(copy, size), name, observed=data, dims=dims)
            elif variable in model.free_RVs:
                copy = new.register_rv(
                    copy,
                    name,
                    dims=dims,
                    default_transform=model.rvs_to_transforms[variable],
                    initval=model.rvs_to_initial_values[variable],
                )
            else:
                add = pm.Potential if variable in model.potentials else pm.Deterministic
                copy = add(name, copy, dims=dims)
            copies[variable] = copy
    return new
