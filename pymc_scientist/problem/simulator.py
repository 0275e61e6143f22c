"""The model's own graph as a simulator."""

import hashlib
import inspect
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorConstant

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.layout import Layout
from pymc_scientist.problem.batch_ops import BlackBox
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.structure import Structure


class ModelSimulator:
    """Draws ``outputs`` given the parameters. It is all that a worker receives."""

    def __init__(self, structure: Structure, outputs: Sequence[Variable], layout: Layout) -> None:
        self.parameters, self.outputs = structure.layout, layout
        self._function = BatchedFunction(structure.parameters, outputs)
        self.has_black_box = self._function.has_black_box
        self.runs_singly = self._function.runs_singly
        above = ancestors(outputs, blockers=structure.parameters)
        self._constants = sorted(
            {array_digest(v.data) for v in above if isinstance(v, TensorConstant)}
        )

    def __call__(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Map parameters (n, parameters) to raw outputs (n, outputs)."""
        values, failed = self._function.draw(
            rng, len(theta), *self.parameters.unpack(theta).values()
        )
        if values is None:
            return np.full((len(theta), self.outputs.size), np.nan)
        for slot, value in zip(self.outputs.slots, values, strict=True):
            if value.shape[1:] != slot.shape:
                raise UnsupportedModel(
                    f"The model simulates {slot.name!r} with shape {value.shape[1:]}, "
                    f"but its data have shape {slot.shape}."
                )
        outputs = self.outputs.pack(values, len(theta))
        outputs[failed] = np.nan
        return outputs

    def source_digest(self) -> str:
        """A hash of the black boxes' source text, and of the numbers that reach them."""
        parts = list(self._constants)
        for op in self._function.ops:
            if isinstance(op, BlackBox):
                with suppress(OSError, TypeError):  # built-ins and callable objects have none
                    parts.append(inspect.getsource(op.function))
                    closed = inspect.getclosurevars(op.function)
                    values = (*closed.nonlocals.values(), *closed.globals.values())
                    parts += [repr(value) for value in values if isinstance(value, int | float)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def settings_digests(structure: Structure) -> dict[str, str]:
    """A hash of each ``pm.Data`` that the prior or the simulator reads, by name."""
    read = {v.name for v in ancestors(structure.observed) if isinstance(v, SharedVariable)}
    return {
        name: array_digest(value) for name, value in structure.constant_data.items() if name in read
    }


def array_digest(values: np.ndarray) -> str:
    """A hash of an array's shape and values that ignores its dtype."""
    values = np.asarray(values, "<f8") + 0.0
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()
