"""The model's own graph as a simulator."""

import hashlib
import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorConstant

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.layout import Layout
from pymc_scientist.problem.batch_ops import BlackBox, Distribution
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.structure import Structure


class ModelSimulator:
    """Draws outputs given the parameters. It is all that a worker receives.

    ``settings`` are the values of the function's fixed inputs, if it has any.
    """

    def __init__(
        self,
        function: BatchedFunction,
        parameters: Layout,
        outputs: Layout,
        settings: Sequence[np.ndarray] = (),
    ) -> None:
        self.function, self._settings = function, settings
        self.parameters, self.outputs = parameters, outputs
        self.has_black_box, self.runs_singly = function.has_black_box, function.runs_singly

    def __call__(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Map parameters (n, parameters) to raw outputs (n, outputs)."""
        values, failed = self.function.draw(
            rng, len(theta), *self.parameters.unpack(theta).values(), *self._settings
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


def source_digest(structure: Structure, function: BatchedFunction) -> str:
    """A hash of a simulator's distributions and constants, and of its black boxes' source."""
    above = ancestors(structure.observed, blockers=structure.parameters)
    parts = sorted({array_digest(v.data) for v in above if isinstance(v, TensorConstant)})
    parts += sorted(op.source.name for op in function.ops if isinstance(op, Distribution))
    for op in function.ops:
        if isinstance(op, BlackBox):
            parts += _describe(op.function)
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _describe(function: Any) -> list[str]:
    """A function's source text, and the numbers that it closes over or was given by `partial`."""
    values: list[Any] = []
    if isinstance(function, partial):
        values, function = [*function.args, *function.keywords.values()], function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    parts = []
    with suppress(OSError, TypeError):  # built-ins have no closure, nor typed-in code a source
        closed = inspect.getclosurevars(function)
        values += [
            *closed.nonlocals.values(),
            *closed.globals.values(),
            *(function.__defaults__ or ()),
        ]
        values += function.__code__.co_consts
        parts.append(inspect.getsource(function))
    numbers = [v for v in values if isinstance(v, int | float | np.number | np.ndarray)]
    return parts + [array_digest(v) for v in numbers if np.asarray(v).dtype.kind in "biuf"]


def settings_digests(structure: Structure) -> dict[str, str]:
    """A hash of each ``pm.Data`` that the prior or the simulator reads, by name."""
    read = {v.name for v in ancestors(structure.observed) if isinstance(v, SharedVariable)}
    return {
        name: array_digest(value) for name, value in structure.constant_data.items() if name in read
    }


def array_digest(values: Any) -> str:
    """A hash of an array's shape and values that ignores its dtype."""
    values = np.asarray(values, "<f8") + 0.0
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()
