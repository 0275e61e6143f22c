"""A graph written for one draw, run for a batch of draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Apply, Op, Variable, vectorize_graph
from pytensor.graph.traversal import applys_between, toposort
from pytensor.link.c.type import generic
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable

from pymc_scientist.problem.batch_ops import (
    BatchOp,
    BatchState,
    BlackBox,
    Distribution,
    FailedRun,
    Loop,
    is_generator,
)
from pymc_scientist.problem.linking import LazyFunction


class BatchedFunction:
    """Outputs of a graph as a function of some of its variables, over a leading batch axis.

    The graph is copied with the present values of its ``pm.Data``, so the model is not changed
    and later changes to it do not reach this function.

    Parameters
    ----------
    inputs : sequence of Variable
        Variables whose values are given for each row. Random variables above the outputs that
        are not among these are drawn.
    outputs : sequence of Variable
    fixed : sequence of Variable
        Variables whose value is given once for the whole batch.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        fixed: Sequence[Variable] = (),
    ) -> None:
        state, batch_state = generic(), generic()
        copies = {variable: variable.type() for variable in (*inputs, *fixed)}
        single = _lower(outputs, copies, state)
        wide = {copies[v]: v.type.clone(shape=(None, *v.type.shape))() for v in inputs}
        batch = vectorize_graph(single, {state: batch_state, **wide})
        self.ops = [node.op for node in toposort(single)]
        self._dtypes = [variable.dtype for variable in (*inputs, *fixed)]
        self.varies = [wide.ndim > own.ndim for wide, own in zip(batch, outputs, strict=True)]
        self._ndims = [variable.ndim for variable in outputs]
        self._function = LazyFunction(
            [batch_state, *wide.values(), *(copies[v] for v in fixed)], batch
        )

    @property
    def has_black_box(self) -> bool:
        """Whether the graph calls code of the user's, which may be slow."""
        return any(isinstance(op, BlackBox) or _is_foreign(op) for op in self.ops)

    @property
    def runs_singly(self) -> bool:
        """Whether some of that code takes one run at a time."""
        return any(
            not op.is_batched if isinstance(op, BlackBox) else _is_foreign(op) for op in self.ops
        )

    def __call__(self, rows: int, *values: Any) -> list[np.ndarray]:
        """Evaluate a graph without randomness; each output has shape (rows, ...)."""
        outputs, _ = self.draw(None, rows, *values)
        assert outputs is not None
        return outputs

    def draw(self, rng: Any, rows: int, *values: Any) -> tuple[list[np.ndarray] | None, np.ndarray]:
        """Return the outputs, or None if no row has any, and which rows failed, shape (rows,)."""
        state = BatchState(rng, np.zeros(rows, bool))
        try:
            outputs = self._function(state, *map(np.asarray, values, self._dtypes))
        except Exception:
            if state.error is None:
                raise
        if isinstance(state.error, FailedRun):
            return None, np.ones(rows, bool)
        if state.error is not None:
            raise state.error
        for k, ndim in enumerate(self._ndims):
            if outputs[k].ndim == ndim or len(outputs[k]) != rows:
                shape = outputs[k].shape[outputs[k].ndim - ndim :]
                outputs[k] = np.broadcast_to(outputs[k], (rows, *shape))
        return outputs, state.failed


def _is_foreign(op: Op) -> bool:
    package = type(op).__module__.partition(".")[0]
    return isinstance(op, FromFunctionOp) or package not in ("pytensor", "pymc", "pymc_scientist")


def _lower(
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
        if isinstance(node.op, OpFromGraph) and not _loops(node.op):
            graph = node.op.fgraph.unfreeze()
            inner = [variable for variable in graph.outputs if not is_generator(variable)]
            lowered = _lower(inner, dict(zip(graph.inputs, inputs, strict=True)), state)
        elif (op := _batch_op(node)) is not None:
            lowered = op.make_node(state, *(v for v in inputs if not is_generator(v))).outputs
        else:
            lowered = node.clone_with_new_inputs(inputs, strict=False).outputs
        for old, new in zip(results, lowered, strict=True):
            copies.setdefault(old, new)
    return [copy_of(variable) for variable in outputs]


def _loops(op: Op) -> bool:
    if isinstance(op, OpFromGraph):
        return any(_loops(node.op) for node in toposort(op.inner_outputs))
    return isinstance(op, Scan)


def _batch_op(node: Apply) -> BatchOp | None:
    if isinstance(node.op, SimulatorRV):
        return BlackBox(node, type(node.op).fn, keywords=False)
    if isinstance(node.op, CustomDistRV):
        return BlackBox(node, type(node.op)._random_fn, keywords=True)
    if isinstance(node.op, RandomVariable):
        return Distribution(node)
    if _loops(node.op) or any(map(is_generator, node.inputs)):
        return Loop(node)
    return None
