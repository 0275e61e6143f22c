"""A graph written for one draw, run for a batch of draws."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Variable, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.link.c.type import generic
from pytensor.scalar import ScalarType
from pytensor.tensor import TensorType

from pymc_scientist.problem.batch_ops import (
    BatchOp,
    BatchState,
    BlackBox,
    Distribution,
    FailedRun,
    Loop,
    failures_of,
    is_users_code,
    is_users_op,
    stack_runs,
)
from pymc_scientist.problem.linking import LazyFunction
from pymc_scientist.problem.lowering import is_check_of_a_run, lower, ready_to_vectorise
from pymc_scientist.problem.rehearsal import rows_are_independent
from pymc_scientist.problem.shapes import shape_setters, varying_variables

# A sampler asks for many batches of this size, which repays the seconds that numba takes.
_ROWS_WORTH_COMPILING = 200


class BatchedFunction:
    """Outputs of a graph as a function of some of its variables, over a leading batch axis.

    The graph is copied with the present values of its ``pm.Data``, so the model is not changed
    and later changes to it do not reach this function. It is vectorised where that keeps its
    meaning, and is otherwise run row by row.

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
        state = generic()
        copies = {variable: variable.type() for variable in (*inputs, *fixed)}
        arguments = [state, *copies.values()]
        single = lower(outputs, copies, state)
        nodes = list(toposort(single))
        varying = varying_variables(single, arguments[: 1 + len(inputs)])

        self.ops = [node.op for node in nodes]
        self._batches, self._dtypes = len(inputs), [variable.dtype for variable in copies]
        self._ndims = [variable.ndim for variable in outputs]
        self._failures = failures_of(node.op for node in nodes if is_check_of_a_run(node, varying))
        self._draws = any(isinstance(op, Distribution | BlackBox | Loop) for op in self.ops)
        self._by_row = LazyFunction(arguments, single)
        self._compiled_by_row = None
        if all(map(_suits_numba, nodes)):
            self._compiled_by_row = LazyFunction(arguments[1:], single, loops=True)
        self._vectorised = None
        self.varies = [variable in varying for variable in single]
        if not any(_needs_single_rows(node, varying) for node in nodes):
            with suppress(NotImplementedError, TypeError, ValueError):  # PyTensor cannot do it
                ready = ready_to_vectorise(single, varying, state)
                self._vectorised = _vectorise(arguments, len(inputs), ready)
                pairs = zip(self._vectorised.outputs, outputs, strict=True)
                self.varies = [wide.ndim > own.ndim for wide, own in pairs]
        # Only a BlackBox can be stood in for; other code of the user's would have to be called.
        self._to_rehearse = not any(
            is_users_code(op) for op in self.ops if not isinstance(op, BlackBox)
        )

    @property
    def has_black_box(self) -> bool:
        """Whether the graph calls code of the user's, which may be slow."""
        return any(map(is_users_code, self.ops))

    @property
    def runs_singly(self) -> bool:
        """Whether some of that code takes one run at a time."""
        return any(
            not op.is_batched if isinstance(op, BlackBox) else is_users_code(op) for op in self.ops
        )

    @property
    def is_vectorised(self) -> bool:
        """False where the graph is run row by row."""
        return self._vectorised is not None

    def compile(self) -> None:
        """Compile now what the first call would."""
        (self._vectorised or self._by_row).compile()

    def __call__(self, rows: int, *values: Any) -> list[np.ndarray]:
        """Each output, of shape (rows, ...), with NaN in a row that fails one of its checks.

        Any noise in the graph is seeded by the values.
        """
        rng = None
        if self._draws:
            rng = np.random.default_rng([zlib.crc32(np.asarray(v).tobytes()) for v in values])
        outputs, failed = self.draw(rng, rows, *values)
        if outputs is None:
            return [np.full((rows, *[1] * ndim), np.nan) for ndim in self._ndims]
        if failed.any():
            outputs = [np.where(failed, np.nan, output.T).T for output in outputs]
        return outputs

    def draw(self, rng: Any, rows: int, *values: Any) -> tuple[list[np.ndarray] | None, np.ndarray]:
        """Return the outputs, or None if no row has any, and which rows failed, shape (rows,)."""
        with np.errstate(invalid="ignore"):  # integer data hold NaN at gaps, which nothing reads
            arrays = list(map(np.asarray, values, self._dtypes))
        batches, fixed = arrays[: self._batches], arrays[self._batches :]
        if self.is_vectorised and self._to_rehearse and rows > 1:
            if not rows_are_independent(self._run_vectorised, batches, fixed):
                self._vectorised = None
            self._to_rehearse = False
        try:
            return self._run(rng, rows, batches, fixed)
        except FailedRun:
            return None, np.ones(rows, bool)

    def _run(
        self, rng: Any, rows: int, batches: list[np.ndarray], fixed: list[np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        if self.is_vectorised:
            state = BatchState(rng, np.zeros(rows, bool))
            try:
                return self._run_vectorised(state, *batches, *fixed), state.failed
            except Exception as error:
                # One bad row may have stopped the rest, but the user's code is never run twice.
                if self.has_black_box or isinstance(error, FailedRun):
                    raise
        compiled = self._compiled_by_row if rows >= _ROWS_WORTH_COMPILING else None
        runs = [
            self._run_row(compiled, rng, [*(batch[row, ...] for batch in batches), *fixed])
            for row in range(rows)
        ]
        return stack_runs(runs), np.array([run is None for run in runs])

    def _run_vectorised(self, state: BatchState, *values: np.ndarray) -> list[np.ndarray]:
        assert self._vectorised is not None
        outputs, rows = _evaluate(self._vectorised, state, values), len(state.failed)
        for k, ndim in enumerate(self._ndims):
            if outputs[k].ndim == ndim or len(outputs[k]) != rows:
                shape = outputs[k].shape[outputs[k].ndim - ndim :]
                outputs[k] = np.broadcast_to(outputs[k], (rows, *shape))
        return outputs

    def _run_row(
        self, compiled: LazyFunction | None, rng: Any, values: list[np.ndarray]
    ) -> list[np.ndarray] | None:
        state = BatchState(rng, np.zeros(1, bool))
        try:
            if compiled is not None:
                return compiled(*map(np.array, values))  # numba takes no read-only views
            outputs = _evaluate(self._by_row, state, values)
        except FailedRun:
            return None
        except self._failures:
            if state.error is not None:  # the user's own exception
                raise
            return None
        return None if state.failed[0] else outputs


def _evaluate(function: LazyFunction, state: BatchState, values: Sequence[Any]) -> list[np.ndarray]:
    try:
        outputs = function(state, *values)
    except Exception:
        if state.error is None:
            raise
    if state.error is not None:
        raise state.error
    return outputs


def _needs_single_rows(node: Apply, varying: set[Variable]) -> bool:
    """Whether the shape of a node's output, or the branch that it takes, differs between runs."""
    if isinstance(node.op, IfElse):
        return node.outputs[0] in varying
    if varying.isdisjoint(node.inputs) or is_users_op(node.op):
        return False
    setters = node.op.sets_shape if isinstance(node.op, BatchOp) else shape_setters(node)
    return any(sets and v in varying for v, sets in zip(node.inputs, setters, strict=True))


def _vectorise(arguments: list[Variable], batches: int, outputs: list[Variable]) -> LazyFunction:
    state, *values = arguments
    wide = {v: v.type.clone(shape=(None, *v.type.shape))() for v in values[:batches]}
    wide = {state: generic(), **wide}
    return LazyFunction([*wide.values(), *values[batches:]], vectorize_graph(outputs, wide))


def _suits_numba(node: Apply) -> bool:
    """Whether a node is plain arithmetic on dense arrays."""
    is_dense = all(type(v.type) in (TensorType, ScalarType) for v in node.outputs)
    return is_dense and not isinstance(node.op, BatchOp) and not is_users_code(node.op)
