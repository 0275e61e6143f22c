"""Finding where the shape of an array depends on the values of other arrays."""

from collections.abc import Iterable, Sequence

import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError

from pymc_scientist.problem.graphs import inputs_read, variables_read


def varying_variables(outputs: Sequence[Variable], sources: Iterable[Variable]) -> set[Variable]:
    """The variables above ``outputs`` whose values change with those of ``sources``."""
    varying = set(sources)
    for node in toposort(outputs):
        if varying.intersection(inputs_read(node)):
            varying.update(node.outputs)
    return varying


def shape_setters(node: Apply) -> list[bool]:
    """For each input of a node, whether its value may change the shape of an output."""
    is_fixed = all(None not in getattr(v.type, "shape", ()) for v in node.outputs)
    if is_fixed or isinstance(node.op, Elemwise | DimShuffle | CAReduce):
        return [False] * len(node.inputs)
    node = node.clone_with_new_inputs([variable.type() for variable in node.inputs])
    input_shapes = [
        tuple(pt.lscalar() for _ in range(v.type.ndim)) if hasattr(v.type, "ndim") else None
        for v in node.inputs
    ]
    try:
        shapes = node.op.infer_shape(node, input_shapes)
    except (AttributeError, NotImplementedError, ShapeError):  # the operation cannot tell
        return [True] * len(node.inputs)
    lengths = [k for shape in shapes for k in shape or () if isinstance(k, Variable)]
    if set(node.outputs).intersection(ancestors(lengths)):  # known only once it has run
        return [True] * len(node.inputs)
    read = variables_read(lengths)
    return [variable in read for variable in node.inputs]
