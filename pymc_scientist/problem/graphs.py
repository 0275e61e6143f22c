"""Walking and copying PyTensor graphs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import pytensor.scalar as ps
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

Rule = Callable[[Apply, list[Variable]], Sequence[Variable] | None]


def is_generator(variable: Variable) -> bool:
    return isinstance(variable.type, RandomType)


def scalar_op(node: Apply) -> Op | None:
    """What an elementwise node does to each element."""
    return getattr(node.op, "scalar_op", None)


def ops_within(op: Op) -> Iterator[Op]:
    """An operation, and those of its inner graph at any depth."""
    yield op
    if isinstance(op, HasInnerGraph):
        for node in toposort(op.inner_outputs):
            yield from ops_within(node.op)


def is_draw(variable: Variable) -> bool:
    """Whether the node that makes a variable draws random numbers."""
    node = variable.owner
    return node is not None and any(isinstance(op, RandomVariable) for op in ops_within(node.op))


def inputs_read(node: Apply) -> list[Variable]:
    """The inputs whose values matter to a node, and not only their shapes."""
    if isinstance(node.op, Shape | Shape_i):
        return []
    if isinstance(scalar_op(node), ps.Second):  # as in zeros_like
        return node.inputs[1:]
    return [variable for variable in node.inputs if not is_generator(variable)]


def variables_read(outputs: Iterable[Variable], blockers: Iterable[Variable] = ()) -> set[Variable]:
    """The outputs, and every variable whose value they depend on, up to the ``blockers``."""
    blockers = set(blockers)

    def parents(variable: Variable) -> list[Variable]:
        return [] if variable.owner is None or variable in blockers else inputs_read(variable.owner)

    return set(walk(outputs, parents))


def copy_graph(
    outputs: Sequence[Variable],
    rule: Rule = lambda node, inputs: None,
    given: Mapping[Variable, Variable] | None = None,
) -> list[Variable]:
    """A copy of the graph between ``given`` and ``outputs``.

    ``rule(node, inputs)`` returns what replaces a node's outputs, or None to keep its operation.
    """
    copies = dict(given or {})
    for node in toposort(outputs, blockers=list(copies)):
        inputs = [copies.get(variable, variable) for variable in node.inputs]
        results = rule(node, inputs) or node.clone_with_new_inputs(inputs, strict=False).outputs
        for old, new in zip(node.outputs, results, strict=True):
            copies.setdefault(old, new)
    return [copies.get(variable, variable) for variable in outputs]
