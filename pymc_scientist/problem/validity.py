"""Checks on the parameters of a draw, for samplers that would accept invalid ones."""

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions import continuous, discrete
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import ancestors, applys_between

from pymc_scientist.problem.graphs import copy_graph, scalar_op


def is_formula(op: Op) -> bool:
    """Whether PyMC draws a distribution by arithmetic on other draws, which checks nothing."""
    return type(op).__module__ in (continuous.__name__, discrete.__name__)


def checked_inputs(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """New ``inputs`` for a draw, which assert the conditions that PyMC states for them."""
    node = node.clone_with_new_inputs(inputs, strict=False)
    rng, size, *parameters = node.inputs
    conditions = _conditions_of(node)
    if not conditions:
        return inputs
    if node.outputs[1].dtype.startswith("int"):
        conditions += [abs(parameter) < 2.0**63 for parameter in parameters]
    check = CheckParameterValue(f"The parameters of a {node.op.name} draw are invalid.")
    first = check(parameters[0], *map(pt.all, conditions))
    return [rng, size, first, *parameters[1:]]


def _conditions_of(node: Apply) -> list[Variable]:
    value = node.outputs[1].type()
    try:
        log_density = pm.logp(node.outputs[1], value, warn_rvs=False)
    except NotImplementedError:
        return []
    conditions = [
        condition
        for check in applys_between(node.inputs, [log_density])
        if isinstance(check.op, CheckParameterValue)
        for condition in check.inputs[1:]
        if value not in ancestors([condition], blockers=node.inputs)
    ]
    closed = copy_graph(conditions, _allow_equality, {v: v for v in node.inputs})
    return [pt.as_tensor(condition) for condition in closed]


def _allow_equality(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """A Normal of no spread has no density, but it can be drawn from."""
    if isinstance(scalar_op(node), ps.GT):
        return [pt.ge(*inputs)]
    if isinstance(scalar_op(node), ps.LT):
        return [pt.le(*inputs)]
    return None
