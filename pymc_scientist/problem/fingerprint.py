"""Hashes by which stores and saved estimators know a model again."""

import hashlib
import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorConstant

from pymc_scientist.problem.batch_ops import BlackBox, Distribution
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.prior import Prior
from pymc_scientist.problem.simulator import ModelSimulator
from pymc_scientist.problem.structure import Structure
from pymc_scientist.simulation.identity import Identity


def identity_of(structure: Structure, prior: Prior, simulator: ModelSimulator) -> Identity:
    """What stores and saved estimators remember of a model."""
    count = int(np.clip(2**14 // structure.layout.size, 4, 128))
    return Identity(
        simulator,
        settings_digests(structure),
        source_digest(structure, simulator.function),
        prior.sample(count, np.random.default_rng(0)),
        prior.log_density if prior.has_density else None,
    )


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
