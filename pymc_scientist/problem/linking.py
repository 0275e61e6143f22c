"""Turning graphs into callables.

A batched graph spends its time inside NumPy, so the Python linker runs it nearly as fast as
numba and saves seconds of compiling. Only loops, over steps or over rows, are worth numba.
"""

import threading
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, FunctionGraph, Variable, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise

_MOST_OPERANDS = 30
_COMPILING = threading.RLock()  # PyTensor changes its global config while it compiles


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, x)


def log1mexp(x: np.ndarray) -> np.ndarray:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def clip(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Unlike NumPy's, the lower limit wins; ``pm.Censored`` relies on that."""
    return np.where(x < low, low, np.minimum(x, high))


def second(first: np.ndarray, value: np.ndarray) -> np.ndarray:
    return np.broadcast_arrays(first, value)[1]


_NUMPY_FORMS = {
    ps.clip: f"{__name__}.clip",
    ps.identity: "numpy.copy",
    ps.second: f"{__name__}.second",
    ps.softplus: f"{__name__}.softplus",
    ps.log1mexp: f"{__name__}.log1mexp",
}


@node_rewriter([Elemwise])
def _use_numpy(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The Python linker would refuse a long sum, and run the others one element at a time."""
    if isinstance(node.op.scalar_op, ps.Add | ps.Mul) and len(node.inputs) > _MOST_OPERANDS:
        return [reduce(node.op, node.inputs).astype(node.outputs[0].dtype)]
    name = _NUMPY_FORMS.get(node.op.scalar_op)
    if name is None or node.op.nfunc_spec is not None:
        return None
    return [Elemwise(node.op.scalar_op, nfunc_spec=(name, len(node.inputs), 1))(*node.inputs)]


PYTHON_MODE = (
    Mode("py", "fast_run")
    .excluding("fusion", "inplace", "cxx_only", "BlasOpt")
    # These take minutes on a recurrence that is written out step by step.
    .excluding("local_greedy_distributor", "local_add_canonizer", "local_mul_canonizer")
    .register((in2out(_use_numpy), 200))
)


class LazyFunction:
    """A graph that compiles on its first call in each thread, and pickles as the graph."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], *, loops: bool = False
    ) -> None:
        self.inputs, self.outputs, self.loops = list(inputs), list(outputs), loops
        self._thread = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        # Pickling the nodes from the top down keeps a deep graph within the recursion limit.
        return {"_nodes": list(toposort(self.outputs)), **self.__dict__, "_thread": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _thread=threading.local())

    def __call__(self, *values: Any) -> list[Any]:
        """Evaluate the outputs. The values must have the inputs' exact dtypes."""
        self.compile()
        return self._thread.function(*values)

    def compile(self) -> None:
        """Compile the graph for this thread, unless that has been done."""
        if not hasattr(self._thread, "function"):
            with _COMPILING:
                self._thread.function = pytensor.function(
                    self.inputs,
                    self.outputs,
                    mode="NUMBA" if self.loops else PYTHON_MODE,
                    on_unused_input="ignore",
                    trust_input=True,
                )
