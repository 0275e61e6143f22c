"""A model's graph, with the operations of `batch_ops` in place of its draws and loops."""

from collections.abc import Mapping, Sequence

import pytensor
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import applys_between, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.random.op import RandomVariable

from pymc_scientist.problem.batch_ops import (
    BatchOp,
    BlackBox,
    Check,
    Distribution,
    EachRow,
    Loop,
    is_users_op,
)
from pymc_scientist.problem.graphs import copy_graph, is_generator, ops_within
from pymc_scientist.problem.validity import checked_inputs, is_formula


def lower(
    outputs: Sequence[Variable], given: Mapping[Variable, Variable], state: Variable
) -> list[Variable]:
    """Copy a graph, with a `BatchOp` for each node that draws or loops."""
    copies = dict(given)

    def copy_of(variable: Variable) -> Variable:
        is_data = isinstance(variable, SharedVariable) and not is_generator(variable)
        if is_data and variable not in copies:
            copies[variable] = pytensor.shared(variable.get_value(), shape=variable.type.shape)
        return copies.get(variable, variable)

    # Generators are blockers too: a chain of them would pull in draws that nothing needs.
    needed = applys_between(list(given), outputs)
    generators = [v for node in needed for v in node.inputs if is_generator(v)]
    for node in toposort(outputs, blockers=[*given, *generators]):
        inputs = [copy_of(variable) for variable in node.inputs]
        results = [variable for variable in node.outputs if not is_generator(variable)]
        if isinstance(node.op, OpFromGraph) and not _loops(node):
            inputs = checked_inputs(node, inputs) if is_formula(node.op) else inputs
            graph = node.op.fgraph.unfreeze()
            inner = [variable for variable in graph.outputs if not is_generator(variable)]
            lowered = lower(inner, dict(zip(graph.inputs, inputs, strict=True)), state)
        elif isinstance(node.op, AllocEmpty):  # so that two evaluations can be compared
            lowered = [pt.zeros(inputs, node.op.dtype)]
        elif (op := _batch_op(node)) is not None:
            lowered = op.make_node(state, *(v for v in inputs if not is_generator(v))).outputs
        else:
            lowered = node.clone_with_new_inputs(inputs, strict=False).outputs
        for old, new in zip(results, lowered, strict=True):
            copies.setdefault(old, new)
    return [copy_of(variable) for variable in outputs]


def _loops(node: Apply) -> bool:
    return any(isinstance(op, Scan) for op in ops_within(node.op))


def _batch_op(node: Apply) -> BatchOp | None:
    if isinstance(node.op, SimulatorRV):
        return BlackBox(node, type(node.op).fn, keywords=False)
    if isinstance(node.op, CustomDistRV):
        return BlackBox(node, type(node.op)._random_fn, keywords=True)
    if isinstance(node.op, RandomVariable):
        return Distribution(node)
    if _loops(node) or any(map(is_generator, node.inputs)):
        return Loop(node)
    return None


def is_check_of_a_run(node: Apply, varying: set[Variable]) -> bool:
    """Whether a node is an assertion that may hold for one run and fail for another."""
    return isinstance(node.op, CheckAndRaise) and not varying.isdisjoint(node.inputs[1:])


def ready_to_vectorise(
    outputs: list[Variable], varying: set[Variable], state: Variable
) -> list[Variable]:
    """A graph in which an assertion fails only its own run, and the user's code sees one row."""

    def rule(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        if is_check_of_a_run(node, varying) and isinstance(inputs[0].type, pt.TensorType):
            inputs = [pt.as_tensor(variable) for variable in inputs]
            return Check(inputs, node.outputs).make_node(state, *inputs).outputs
        if is_users_op(node.op) and varying.intersection(node.inputs):
            return EachRow(node).make_node(state, *inputs).outputs
        return None

    return copy_graph(outputs, rule)
