"""A copy of a model with other settings or data. The user's own model is never changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.pytensorf import extract_obs_data
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_scientist.base.labels import label_texts
from pymc_scientist.base.validation import one_of
from pymc_scientist.problem.axis_labels import align, by_name
from pymc_scientist.problem.named_dims import tensor_model
from pymc_scientist.problem.resizing import following_the_data, resized, substitute


class Settings:
    """A snapshot of a model's ``pm.Data``, and of the dimension lengths that follow from them."""

    def __init__(self, model: pm.Model) -> None:
        self.data = {variable.name: variable for variable in model.data_vars}
        self.dims = {name: model.named_vars_to_dims.get(name, ()) for name in self.data}
        self.coords = dict(model.coords)
        self.lengths = {k: v for k, v in model.dim_lengths.items() if hasattr(v, "get_value")}
        self.present = {v: v.get_value() for v in (*self.data.values(), *self.lengths.values())}
        self.variables = list(self.present)

    def aligned(self, design: Any) -> tuple[dict[str, np.ndarray], dict[str, pd.Index]]:
        """A design as arrays in the model's order, and the labels that it came with."""
        design = by_name(design, "A design")
        for name in design:
            one_of("pm.Data", name, self.data)
        return align(design, self.dims, self.coords)

    def under(self, design: Mapping[str, Any]) -> dict[Variable, np.ndarray]:
        """The value of each of ``variables``, where a design sets some of the data."""
        values = dict(self.present)
        for name, given in self.aligned(design)[0].items():
            variable = self.data[name]
            given = np.array(given, ndmin=min(variable.ndim, 1))
            if given.ndim != variable.ndim or not np.isfinite(given).all():
                raise ValueError(f"{name!r} must be finite and have {variable.ndim} dimensions.")
            if np.dtype(variable.dtype).kind != "f" and np.any(given % 1):
                raise ValueError(f"The pm.Data {name!r} holds integers; make it of floats.")
            values[variable] = given.astype(variable.dtype)
            for dim, length in zip(self.dims[name], given.shape, strict=False):
                if dim in self.lengths:
                    values[self.lengths[dim]] = np.asarray(length, self.lengths[dim].dtype)
        return values

    def changed(self, design: Mapping[str, Any]) -> list[str]:
        """The names to which a design gives other values than the model holds."""
        values = self.under(design)
        return [k for k, v in self.data.items() if not np.array_equal(values[v], self.present[v])]

    def relabelled(self, design: Mapping[str, Any]) -> set[str]:
        """The dimensions along which a design's labels name other units than the model's."""
        return {
            dim
            for dim, labels in self.aligned(design)[1].items()
            if self.coords.get(dim) is not None
            and label_texts(labels) != label_texts(self.coords[dim])
        }


def rebuild(model: pm.Model, design: Mapping[str, Any], observed: Mapping[str, Any]) -> pm.Model:
    """The model with some ``pm.Data`` and observed values replaced, by ones of any length."""
    model = tensor_model(model)
    settings = Settings(model)
    values, data = settings.under(design), {}
    for rv in model.observed_RVs:
        old = extract_obs_data(model.rvs_to_values[rv])
        data[rv.name] = observed.get(rv.name, old)
        for source in settings.present.keys() & ancestors([model.rvs_to_values[rv]]):
            if rv.name in observed and np.array_equal(settings.present[source], old):
                values[source] = np.asarray(data[rv.name], source.dtype)  # observed=pm.Data(...)
    lengths = {
        dim: length
        for name in observed
        for dim, length in zip(
            model.named_vars_to_dims.get(name, ()), np.shape(data[name]), strict=False
        )
    }
    flexible = following_the_data(
        [variable for variable in model.named_vars.values() if variable not in values], values
    )
    copies: dict[Variable, Variable] = {}
    with pm.Model(model=None) as new:
        for dim, variable in model.dim_lengths.items():
            length = lengths.get(dim) or int(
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
            copy = substitute(flexible[variable], copies)
            if variable in model.observed_RVs:
                copy = resized(copy, np.shape(data[name]), set(copies.values()))
                copy = new.register_rv(copy, name, observed=data[name], dims=dims)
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
            copies[flexible[variable]] = copy
    return new
