"""A model written with ``pymc.dims``, as one of plain tensors."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import Transform
from pymc.pytensorf import extract_obs_data
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Variable, graph_replace, rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.xtensor import as_xtensor
from pytensor.xtensor.random.type import XRandomGeneratorType, rng_to_xrng
from pytensor.xtensor.type import XTensorType

from pymc_scientist.problem.graphs import copy_graph


def has_named_dims(variable: Variable) -> bool:
    return isinstance(variable.type, XTensorType)


def tensor_model(model: pm.Model) -> pm.Model:
    """The model itself if its variables are plain tensors, and otherwise such a copy."""
    if not any(map(has_named_dims, ancestors(model.named_vars.values()))):
        return model
    copies: dict[Variable, Variable] = {}
    with pm.Model(model=None, check_bounds=model.check_bounds) as new:
        for dim, length in model.dim_lengths.items():
            new.add_coord(dim, model.coords[dim], length=int(length.eval(mode="FAST_COMPILE")))
            copies[length] = new.dim_lengths[dim]
        for name, variable in model.named_vars.items():
            dims = model.named_vars_to_dims.get(name)
            if variable in model.data_vars:
                copies[variable] = pm.Data(name, extract_obs_data(variable), dims=dims)
                continue
            copy = _as_tensor(variable, copies)
            if variable in model.observed_RVs:
                data = _as_tensor(model.rvs_to_values[variable], copies)
                copy = new.register_rv(copy, name, observed=data, dims=dims)
            elif variable in model.free_RVs:
                transform = _tensor_transform(model.rvs_to_transforms[variable], variable, copy)
                copy = new.register_rv(copy, name, dims=dims, default_transform=transform)
            else:
                add = pm.Potential if variable in model.potentials else pm.Deterministic
                copy = add(name, copy, dims=dims)
            copies[variable] = copy
    return new


def _as_tensor(variable: Variable, copies: dict[Variable, Variable]) -> Variable:
    """A variable in terms of the tensor ``copies`` of those above it."""
    inputs = {old: new.type() for old, new in copies.items()}
    given = {old: _named_as(old, new) for old, new in inputs.items()}
    for root in graph_inputs([variable], blockers=list(copies)):
        if isinstance(root.type, XRandomGeneratorType):
            given[root] = rng_to_xrng(pt.random.shared_rng(seed=None))
    (copy,) = copy_graph([variable], _inline, given)
    copy = rewrite_graph(_values(copy), include=("lower_xtensor",), clone=False)
    return graph_replace(copy, {inputs[old]: new for old, new in copies.items()}, strict=False)


def _inline(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """See through the wrappers that PyTensor's own lowering would leave in place."""
    if not any(map(has_named_dims, node.outputs)):
        return None
    if isinstance(node.op, ViewOp):
        return inputs
    if not isinstance(node.op, OpFromGraph):
        return None
    graph = node.op.fgraph.unfreeze()
    return copy_graph(graph.outputs, _inline, dict(zip(graph.inputs, inputs, strict=True)))


def _values(variable: Variable) -> Variable:
    return variable.values if has_named_dims(variable) else variable


def _named_as(template: Variable, tensor: Variable) -> Variable:
    if not has_named_dims(template):
        return tensor
    return as_xtensor(tensor, dims=template.type.dims)


def _tensor_transform(
    transform: Transform | None, variable: Variable, copy: Variable
) -> Transform | None:
    if transform is None or not has_named_dims(variable):
        return transform
    default = _default_transform(copy.owner.op, copy)
    if default is not None and default.name == transform.name:
        return default
    return NamedTransform(transform, variable)


class NamedTransform(Transform):
    """A transform of ``pymc.dims``, for a plain tensor."""

    def __init__(self, transform: Transform, template: Variable) -> None:
        self.transform, self.template, self.name = transform, template, transform.name

    def _apply(self, method: Any, value: Variable) -> Variable:
        result = method(_named_as(self.template, value))
        result = result.transpose(*self.template.type.dims, missing_dims="ignore")
        placeholder = value.type()
        lowered = graph_replace(result.values, {value: placeholder}, strict=False)
        lowered = rewrite_graph(lowered, include=("lower_xtensor",), clone=False)
        return graph_replace(lowered, {placeholder: value}, strict=False)

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._apply(self.transform.forward, value)

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._apply(self.transform.backward, value)

    def log_jac_det(self, value: Variable, *inputs: Variable) -> Variable:
        return self._apply(self.transform.log_jac_det, value)
