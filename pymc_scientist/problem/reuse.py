"""Finding where a model reads its own observed data as if they were a setting."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_scientist.problem.graphs import (
    inputs_read,
    is_draw,
    scalar_op,
    variables_read,
)
from pymc_scientist.problem.linking import LazyFunction

_SELECTING = (Subtensor, AdvancedSubtensor, DimShuffle, Reshape, SpecifyShape, ViewOp, DeepCopyOp)


def data_read_by(
    variable: Variable, observations: Variable, blockers: Sequence[Variable]
) -> list[Variable]:
    """The ``pm.Data`` behind ``observations``, if ``variable`` reads the observed elements too.

    Other columns of the same table do not count, nor a covariate by which the data were scaled.
    """
    observed, read = variables_read([observations]), variables_read([variable], blockers)
    sources = [v for v in observed if isinstance(v, SharedVariable)]
    is_reused = all(
        source in read
        and not _elements(source, observed, observations).isdisjoint(
            _elements(source, read, variable)
        )
        for source in sources
    )
    return sources if is_reused else []


def _elements(source: SharedVariable, graph: set[Variable], output: Variable) -> set[float]:
    """The flat positions in ``source`` that reach some calculation in the graph."""
    used = {output}
    for variable in graph:
        if variable.owner is not None:
            inputs = inputs_read(variable.owner)
            used.update(inputs[1:] if _is_selection(variable, source) else inputs)
    selections = [variable for variable in used if _is_selection(variable, source)]
    shape = source.get_value(borrow=True).shape
    positions = pt.constant(np.arange(np.prod(shape), dtype=float).reshape(shape))
    chosen = LazyFunction([], [_select(positions, variable, source) for variable in selections])()
    return {position for array in chosen for position in array.ravel().tolist()}


def _is_selection(variable: Variable, source: Variable) -> bool:
    """Whether a variable is some fixed elements of ``source``, perhaps rearranged."""
    node = variable.owner
    if node is None:
        return variable is source
    selects = isinstance(node.op, _SELECTING) or isinstance(scalar_op(node), ps.Cast | ps.Identity)
    return (
        selects
        and _is_selection(node.inputs[0], source)
        and not any(map(is_draw, variables_read(node.inputs[1:])))
    )


def _select(positions: Variable, selection: Variable, source: Variable) -> Variable:
    if selection is source:
        return positions
    node = selection.owner
    whole = _select(positions, node.inputs[0], source)
    return node.op(whole, *node.inputs[1:]) if isinstance(node.op, _SELECTING) else whole
