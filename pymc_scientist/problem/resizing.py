"""Random variables of other lengths.

PyMC pins an observed variable to the shape of its data. An experiment needs it to take the length
of its design, and a study needs it to take that of the history.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pytensor.tensor as pt
from pymc.distributions import timeseries
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.truncated import TruncatedRV
from pymc.pytensorf import resolve_shapes
from pytensor.compile import SharedVariable
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Variable, graph_replace
from pytensor.graph.basic import clone_get_equiv, equal_computations
from pytensor.graph.traversal import ancestors, walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape

from pymc_scientist.problem.linking import LazyFunction

# Which input of a time series is its number of steps.
_STEPS = {
    timeseries.RandomWalkRV: 2,
    timeseries.AutoRegressiveRV: 3,
    timeseries.GARCH11RV: 5,
    timeseries.EulerMaruyamaRV: 1,
}
_KEEPS_SHAPE = Elemwise | CumOp | ViewOp


def substitute(variable: Variable, copies: Mapping[Variable, Variable]) -> Variable:
    """A copy of a graph on other inputs, whose shapes may differ."""
    memo = clone_get_equiv(list(copies), [variable], False, False, dict(copies), strict=False)
    return memo[variable]


def resized(variable: Variable, shape: Sequence[Any], named: Collection[Variable]) -> Variable:
    """A distribution, or an expression of ``.dist()`` noise, with another shape.

    The ``named`` variables above it are left as they are.
    """
    if _is_distribution(variable):
        return _resized_distribution(variable, shape)
    copies = {v: v for v in named if v is not variable}
    for term in _terms(variable, named):
        if term not in named and _is_distribution(term):
            pairs = zip(shape, term.type.broadcastable, variable.type.broadcastable, strict=True)
            own = [1 if single and not all_single else n for n, single, all_single in pairs]
            copies[term] = _resized_distribution(term, own)
    return substitute(variable, copies)


def following_the_data(
    variables: Sequence[Variable], given: Collection[Variable] = ()
) -> dict[Variable, Variable]:
    """Copies of a model's variables, parents first, whose lengths follow its ``pm.Data``.

    An axis follows any parameter, ``shape``, ``dims`` or ``steps`` that has its length now. The
    ``given`` variables, and those that need no change, stand for themselves.
    """
    copies = {variable: variable for variable in given}
    for variable in variables:
        changed = any(copies.get(v, v) is not v for v in ancestors([variable]))
        copy = substitute(variable, copies) if changed else variable
        named = set(copies.values())
        is_drawn = any(_is_distribution(v) and v not in named for v in _terms(copy, named))
        if copy.ndim and is_drawn and _reads_data(copy):
            copy = _following(copy, named)
        copy.name = variable.name
        copies[variable] = copy
    return copies


def leading_axis_follows(variable: Variable) -> bool:
    """Whether the length of a variable's first axis depends on a ``pm.Data``."""
    return bool(variable.ndim) and _reads_data(*resolve_shapes([variable.shape[0]]))


def _following(variable: Variable, named: Collection[Variable]) -> Variable:
    found = [(axis, n) for axis, n in _implied_lengths(variable, named) if axis >= -variable.ndim]
    lengths = resolve_shapes([*variable.shape, *(length for _, length in found)])
    now = [int(length) for length in LazyFunction([], lengths)()]
    shape: list[Any] = now[: variable.ndim]
    is_pinned = False
    for k, (axis, _) in enumerate(found, variable.ndim):
        if now[k] == now[: variable.ndim][axis] and _reads_data(lengths[k]):
            shape[axis] = pt.switch(pt.neq(lengths[k], now[k]), lengths[k], shape[axis])
            is_pinned |= not equal_computations([lengths[k]], [lengths[: variable.ndim][axis]])
    return resized(variable, shape, named) if is_pinned else variable


def _implied_lengths(
    variable: Variable, named: Collection[Variable]
) -> Iterator[tuple[int, Variable]]:
    """Each length that may set an axis of a variable, with that axis counted from the end."""

    def of_input(term: Variable) -> Iterator[tuple[int, Variable]]:
        if term not in named and _is_distribution(term):
            return _implied_lengths(term, named)
        return enumerate(term.shape, -term.ndim)

    if not _is_distribution(variable):
        for term in _terms(variable, named):
            yield from of_input(term)
        return
    node, op = variable.owner, variable.owner.op
    for axis in range(-variable.ndim, -op.ndim_supp):
        yield axis, variable.shape[axis]
    for parameter, core in _parameters(node):
        for axis, length in of_input(parameter):
            if axis >= -core:
                continue
            if (own := axis + core - op.ndim_supp) >= -variable.ndim:
                yield own, length
            elif isinstance(op, timeseries.RandomWalkRV):  # innovations that vary in time
                yield -op.ndim_supp, length + 1
            # A user's function need not broadcast: times (n,) may give states (n, k).
            is_vector = sum(not single for single in parameter.type.broadcastable) == 1
            if is_vector and isinstance(op, SimulatorRV | CustomDistRV | CustomSymbolicDistRV):
                yield -variable.ndim, length
    if type(op) in _STEPS:
        for steps in _stated_steps(node.inputs[_STEPS[type(op)]]):
            yield -op.ndim_supp, steps + _initial_values(op)


def _parameters(node: Apply) -> list[tuple[Variable, int]]:
    """A distribution's parameters, each with its number of core dimensions."""
    if isinstance(node.op, TruncatedRV):
        *inputs, lower, upper = node.inputs
        return [(node.op.base_rv_op.make_node(*inputs).default_output(), 0), (lower, 0), (upper, 0)]
    if node.op.ndims_params is None:
        return []
    return list(zip(node.op.dist_params(node), node.op.ndims_params, strict=True))


def _stated_steps(steps: Variable) -> list[Variable]:
    """Where the data and the user both give the steps, PyMC asserts that they agree."""

    def checks(length: Variable) -> list[Apply]:
        nodes = [v.owner for v in ancestors([length]) if v.owner is not None]
        return [n for n in nodes if isinstance(n.op, CheckAndRaise) and "support_shape" in n.op.msg]

    equalities = [node.inputs[1].owner.inputs[0].owner for node in checks(steps)]
    stated = [side for equality in equalities for side in equality.inputs]
    return [length for length in (steps, *stated) if not checks(length)]


def _initial_values(op: SymbolicRandomVariable) -> int:
    return op.ar_order if isinstance(op, timeseries.AutoRegressiveRV) else 1


def _resized_distribution(rv: Variable, shape: Sequence[Any]) -> Variable:
    node, op = rv.owner, rv.owner.op
    size = shape[: rv.ndim - op.ndim_supp]
    if type(op) in _STEPS:
        inputs = list(node.inputs)
        inputs[_STEPS[type(op)]] = pt.cast(shape[len(size)] - _initial_values(op), "int64")
        rv = Apply(op, inputs, [output.type() for output in node.outputs]).outputs[rv.index]
    new = change_dist_size(rv, tuple(size))
    if isinstance(op, CustomSymbolicDistRV):  # PyMC goes back to the parameters it was made with
        parameters, inputs = op.dist_params(node), new.owner.inputs
        new = new.owner.op(inputs[0], *parameters, *inputs[1 + len(parameters) :])
    # A component of the old size must not be drawn just to learn the number of components.
    shapes = [
        v
        for v in ancestors([new], blockers=node.inputs)
        if v.owner is not None
        and isinstance(v.owner.op, Shape)
        and v.owner.inputs[0] in node.inputs
    ]
    return (
        graph_replace(new, dict(zip(shapes, resolve_shapes(shapes), strict=True)))
        if shapes
        else new
    )


def _terms(expression: Variable, named: Collection[Variable]) -> list[Variable]:
    """What an expression combines element by element."""

    def inputs(v: Variable) -> list[Variable]:
        is_open = v.owner is not None and (v is expression or v not in named)
        return v.owner.inputs if is_open and isinstance(v.owner.op, _KEEPS_SHAPE) else []

    return [v for v in walk([expression], inputs) if not inputs(v) and v.ndim == expression.ndim]


def _is_distribution(variable: Variable) -> bool:
    kinds = RandomVariable | SymbolicRandomVariable
    return variable.owner is not None and isinstance(variable.owner.op, kinds)


def _reads_data(variable: Variable) -> bool:
    return any(isinstance(v, SharedVariable) and hasattr(v, "dtype") for v in ancestors([variable]))
