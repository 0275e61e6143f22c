"""Operations that stand in for random variables, black boxes and loops in a batched graph.

Each takes a `BatchState` as its first input. That gives every one of them the batch's length,
so a random variable that no parameter feeds is still drawn afresh for each run.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pymc.logprob.utils import ParameterValueError
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise

from pymc_scientist.base.layout import as_floats
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.generators import draw
from pymc_scientist.problem.graphs import is_generator, ops_within
from pymc_scientist.problem.linking import LazyFunction
from pymc_scientist.problem.loops import mend_draws
from pymc_scientist.problem.marking import Batched
from pymc_scientist.problem.shapes import shape_setters


@dataclass
class BatchState:
    """What the operations of one batched call share."""

    rng: Any
    failed: np.ndarray  # (rows,), set where a run has no valid outcome
    error: BaseException | None = None

    def evaluate(self, op: "BatchOp", inputs: Sequence[Any]) -> list[np.ndarray]:
        """The outputs of an operation, each of shape (rows, ...)."""
        return op.compute(self, inputs)


class BatchOp(Op):
    """Computes a batch of a node's outputs. Instances are never equal, so are never merged.

    Until it is vectorised its batch is one run, and its outputs have no axis for it.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.input_ndims = [getattr(variable.type, "ndim", None) for variable in inputs]
        self.output_types = [variable.type for variable in outputs]
        self.varies = [False] * len(inputs)
        self.is_vectorised = False
        self.sets_shape = [False] * (1 + len(inputs))  # for the state, and then each input

    def make_node(self, state: Variable, *inputs: Variable) -> Apply:
        return Apply(self, [state, *inputs], [kind() for kind in self.output_types])

    def compute(self, state: BatchState, inputs: Sequence[Any]) -> list[np.ndarray]:
        raise NotImplementedError

    def select(self, inputs: Sequence[Any], rows: int | slice) -> list[Any]:
        """The inputs of some runs."""
        pairs = zip(inputs, self.varies, strict=True)
        return [value[rows, ...] if varies else value for value, varies in pairs]

    def perform(self, node: Apply, inputs: list[Any], storage: list[list[Any]]) -> None:
        state, *values = inputs
        results = None
        if state.error is None:
            try:
                results = state.evaluate(self, values)
            except BaseException as error:  # PyTensor would rewrite the user's exception
                state.error = error
        for k, kind in enumerate(self.output_types):
            if results is None:
                lengths = kind.shape[1:] if self.is_vectorised else kind.shape
                batch = np.zeros([len(state.failed), *(n or 1 for n in lengths)], kind.dtype)
            else:
                batch = _cast(results[k], kind.dtype, state)
            storage[k][0] = batch if self.is_vectorised else batch[0, ...]


@_vectorize_node.register(BatchOp)
def _add_batch_axis(op: BatchOp, node: Apply, state: Variable, *inputs: Variable) -> Apply:
    wide = copy(op)
    wide.is_vectorised = True
    wide.varies = [
        ndim is not None and variable.type.ndim > ndim
        for ndim, variable in zip(op.input_ndims, inputs, strict=True)
    ]
    wide.output_types = [kind.clone(shape=(None, *kind.shape)) for kind in op.output_types]
    return wide.make_node(state, *inputs)


def _cast(values: np.ndarray, dtype: str, state: BatchState) -> np.ndarray:
    """Integers cannot hold NaN, so a failure is marked before the cast loses it."""
    if values.dtype.kind == "f" and not dtype.startswith("float"):
        finite = np.isfinite(values)
        state.failed |= ~finite.reshape(len(values), -1).all(1)
        values = np.where(finite, values, 0)
    return values.astype(dtype, copy=False)


class Check(BatchOp):
    """An assertion. Its inputs are the value that it passes on, and then the conditions."""

    def compute(self, state: BatchState, inputs: Sequence[Any]) -> list[np.ndarray]:
        value, *conditions = inputs
        for condition in conditions:
            state.failed |= np.logical_not(condition)
        shape = value.shape if self.varies[0] else (len(state.failed), *value.shape)
        return [np.broadcast_to(value, shape).copy()]


class EachRow(BatchOp):
    """An operation of the user's. PyTensor would broadcast its outputs to the first row's shape."""

    def __init__(self, node: Apply) -> None:
        super().__init__(node.inputs, node.outputs)
        self.node = node.clone_with_new_inputs([variable.type() for variable in node.inputs])

    def compute(self, state: BatchState, inputs: Sequence[Any]) -> list[np.ndarray]:
        runs = []
        for row in range(len(state.failed)):
            storage: list[list[Any]] = [[None] for _ in self.node.outputs]
            self.node.op.perform(self.node, self.select(inputs, row), storage)
            runs.append([np.array(value) for (value,) in storage])
        return stack_runs(runs)


class RandomOp(BatchOp):
    """A random variable. Its inputs are ``size`` and then the distribution's parameters."""

    def __init__(self, node: Apply) -> None:
        super().__init__(node.inputs[1:], node.outputs[1:])
        self.label = node.outputs[1].name or node.op.name
        self.ndims_params, self.ndim_supp = node.op.ndims_params, node.op.ndim_supp
        self.sets_shape[1] = True

    def run_size(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        """The ``size`` of one run, worked out from the parameters where none was given."""
        if inputs[0] is not None:
            return tuple((inputs[0][0] if self.varies[0] else inputs[0]).tolist())
        pairs = zip(self.select(inputs, 0)[1:], self.ndims_params, strict=True)
        return np.broadcast_shapes(*(value.shape[: value.ndim - core] for value, core in pairs))


class Distribution(RandomOp):
    """One of PyTensor's or PyMC's own distributions, drawn for the whole batch at once."""

    def __init__(self, node: Apply) -> None:
        super().__init__(node)
        self.source = node.op

    def compute(self, state: BatchState, inputs: Sequence[Any]) -> list[np.ndarray]:
        size, parts = self.run_size(inputs), []
        todo = [slice(0, len(state.failed))]
        while todo:  # halves a batch until each run with invalid parameters stands alone
            rows = todo.pop()
            count, parameters = rows.stop - rows.start, self.select(inputs, rows)[1:]
            try:
                parts.append((rows, draw(self.source, state.rng, parameters, (count, *size))))
            except (ValueError, OverflowError):
                if count == 1:
                    state.failed[rows] = True
                else:
                    middle = rows.start + count // 2
                    todo += [slice(middle, rows.stop), slice(rows.start, middle)]
        if not parts:
            raise FailedRun
        first = np.asarray(parts[0][1])
        if len(first) == len(state.failed):
            return [first]
        values = np.zeros((len(state.failed), *first.shape[1:]), first.dtype)
        for rows, part in parts:
            values[rows] = part
        return [values]


class FailedRun(Exception):
    """No run of the batch has an outcome, so the rest of the graph is skipped."""


class BlackBox(RandomOp):
    """The user's function behind ``pm.Simulator`` or ``pm.CustomDist(random=...)``."""

    def __init__(self, node: Apply, function: Callable[..., Any], *, keywords: bool) -> None:
        super().__init__(node)
        self.is_batched = isinstance(function, Batched)
        self.function = function.function if isinstance(function, Batched) else function
        self.keywords = keywords

    def call(self, rng: Any, parameters: Sequence[np.ndarray], size: Any) -> np.ndarray:
        parameters = [np.array(value) for value in parameters]  # the function may write to them
        if self.keywords:
            result = self.function(*parameters, rng=rng, size=size)
        else:
            result = self.function(rng, *parameters, size)
        if result is None:
            raise TypeError(f"The simulator of {self.label!r} returned None.")
        if isinstance(result, np.ma.MaskedArray):
            result = as_floats(result)
        return np.array(result, float)

    def compute(self, state: BatchState, inputs: Sequence[Any]) -> list[np.ndarray]:
        size, count = self.run_size(inputs), len(state.failed)
        if self.is_batched:
            parameters = [
                value if varies else np.broadcast_to(value, (count, *value.shape))
                for value, varies in zip(inputs[1:], self.varies[1:], strict=True)
            ]
            size = (count, *size)
            return [self.checked(self.call(state.rng, parameters, size), size)]
        given = None if inputs[0] is None else size
        runs = [
            self.checked(self.call(state.rng, self.select(inputs, row)[1:], given), size)
            for row in range(count)
        ]
        return [np.array(runs)]

    def checked(self, values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        if values.ndim == len(size) + self.ndim_supp and values.shape[: len(size)] == size:
            return values
        if values.size == 1 and not self.is_batched and not np.isfinite(values).any():
            raise FailedRun
        if not self.ndim_supp and values.squeeze().shape == tuple(k for k in size if k != 1):
            return values.reshape(size)
        raise UnsupportedModel(
            f"The simulator of {self.label!r} returned shape {values.shape} where {size} was "
            "expected. Every run must have the shape of the data: pad or summarise inside it."
        )


class Loop(BatchOp):
    """A node that cannot be vectorised, such as a ``scan``: compiled, then run row by row."""

    def __init__(self, node: Apply) -> None:
        copies = [variable.type() for variable in node.inputs]
        generators = [variable for variable in copies if is_generator(variable)]
        inputs = [variable for variable in copies if not is_generator(variable)]
        outputs = node.clone_with_new_inputs(copies).outputs
        outputs = [variable for variable in outputs if not is_generator(variable)]
        super().__init__(inputs, outputs)
        self.generators = len(generators)
        self.function = LazyFunction([*generators, *inputs], mend_draws(outputs), loops=True)
        self.inner_ops = list(ops_within(node.op))
        self.failures = failures_of(self.inner_ops)
        setters = {v for v, sets in zip(copies, shape_setters(node), strict=True) if sets}
        self.sets_shape = [not setters.isdisjoint(generators), *(v in setters for v in inputs)]

    def compute(self, state: BatchState, inputs: Sequence[Any]) -> list[np.ndarray]:
        runs: list[list[np.ndarray] | None] = []
        for row in range(len(state.failed)):
            generators = state.rng.spawn(self.generators) if self.generators else []
            values = [
                v.copy() if isinstance(v, np.ndarray) else v for v in self.select(inputs, row)
            ]
            try:
                runs.append(self.function(*generators, *values))
            except self.failures:
                state.failed[row] = True
                runs.append(None)
        return stack_runs(runs)


def failures_of(ops: Iterable[Op]) -> tuple[type[Exception], ...]:
    """The exceptions by which these operations say that one run has no outcome."""
    raised = {op.exc_type for op in ops if isinstance(op, CheckAndRaise)}
    return (ParameterValueError, np.linalg.LinAlgError, *raised)


def stack_runs(runs: Sequence[Sequence[np.ndarray] | None]) -> list[np.ndarray]:
    """Each run's outputs as arrays of shape (runs, ...), with zeros for a run that is None."""
    finished = [run for run in runs if run is not None]
    if not finished:
        raise FailedRun
    blank = [np.zeros_like(value) for value in finished[0]]
    columns = list(zip(*(blank if run is None else run for run in runs), strict=True))
    for column in columns:
        shapes = sorted({value.shape for value in column})
        if len(shapes) > 1:
            raise UnsupportedModel(
                f"A variable of the model has shape {shapes[0]} in one draw and {shapes[1]} in "
                "another. Each named variable must keep one shape: pad it, or leave it unnamed."
            )
    return [np.array(column) for column in columns]


def is_users_code(op: Op) -> bool:
    """Whether an operation calls code of the user's, which may be slow."""
    if isinstance(op, Loop):
        return any(map(is_users_code, op.inner_ops))
    if isinstance(op, Blockwise):
        return is_users_code(op.core_op)
    return isinstance(op, BlackBox | SimulatorRV | CustomDistRV) or is_users_op(op)


def is_users_op(op: Op) -> bool:
    """Whether an operation is a wrapped function, or of a class from outside the libraries."""
    package = type(op).__module__.partition(".")[0]
    return isinstance(op, FromFunctionOp) or package not in ("pytensor", "pymc", "pymc_scientist")
