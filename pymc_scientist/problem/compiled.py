"""The functions of a model, each built on first use and kept until the model changes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.numerics.weights import effective_size, normalise, systematic_resample
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.densities import LogDensity
from pymc_scientist.problem.experiment import Experiment
from pymc_scientist.problem.fingerprint import (
    array_digest,
    fingerprint_of,
    identity_of,
)
from pymc_scientist.problem.gaps import as_real
from pymc_scientist.problem.linearity import whitened_residuals
from pymc_scientist.problem.prior import Prior
from pymc_scientist.problem.simulator import ModelSimulator
from pymc_scientist.problem.structure import Structure, shared_inputs
from pymc_scientist.simulation.identity import Fingerprint, Identity


class Source:
    """Where runs come from, and what stores and saved estimators know it by."""

    structure: Structure

    @cached_property
    def prior(self) -> Prior:
        return Prior(self.structure)

    @cached_property
    def simulator(self) -> ModelSimulator:
        raise NotImplementedError

    def identity(self) -> Identity:
        """What stores and saved estimators remember of the model."""
        return identity_of(self.structure, self.prior, self.simulator)

    def fingerprint(self, earlier: Mapping[str, Any] | None = None) -> Fingerprint:
        """The simulator's code and settings as they are now."""
        return fingerprint_of(self.structure, earlier)


class CompiledModel(Source):
    """The prior, likelihood and simulator of one snapshot of a model."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    @cached_property
    def likelihood(self) -> LogDensity:
        self.structure.require_likelihood()
        return LogDensity(self.structure, self.structure.observed, self.structure.potentials)

    @cached_property
    def _potentials(self) -> LogDensity:
        self.structure.require_parameter_potentials()
        return LogDensity(self.structure, [], self.structure.potentials)

    def log_potential(self, theta: np.ndarray) -> np.ndarray:
        """The sum of the Potentials, which the prior leaves out: (n, parameters) to (n,)."""
        if not self.structure.potentials:
            return np.zeros(len(theta))
        return self._potentials(theta, self.structure.data)

    def sample_with_potentials(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws (count, parameters) from the prior times the Potentials, by resampling."""
        if not self.structure.potentials:
            return self.prior.sample(count, rng)
        theta = self.prior.sample(max(50 * count, 20_000), rng)
        weights = normalise(self.log_potential(theta))
        if effective_size(weights) < count / 2:
            raise UnsupportedModel(
                "The Potentials move the prior so far that its draws cannot stand for their "
                "product. Write them as part of the prior."
            )
        return theta[rng.permutation(systematic_resample(weights, count, rng))]

    @cached_property
    def whitened_residuals(self) -> BatchedFunction:
        return self.structure.function(whitened_residuals(self.structure))

    @cached_property
    def simulator(self) -> ModelSimulator:
        structure = self.structure
        structure.require_forward_model()
        drawn = structure.layout_of(structure.observed)
        for ours, theirs in zip(drawn.slots, structure.data_layout.slots, strict=True):
            if ours.shape != theirs.shape:
                raise ValueError(
                    f"The model simulates {ours.name!r} with shape {ours.shape}, "
                    f"but its data have shape {theirs.shape}."
                )
        # A black box of integers may return NaN at a gap, unless something reads that value.
        read = set(ancestors(v for rv in structure.observed for v in rv.owner.inputs))
        outputs = [
            as_real(rv) if rv in structure.incomplete and rv not in read else rv
            for rv in structure.observed
        ]
        return ModelSimulator(
            BatchedFunction(structure.parameters, outputs), structure.layout, drawn
        )

    @cached_property
    def forward_model(self) -> ModelSimulator:
        """Simulates every variable that is not a parameter, Deterministics included."""
        structure = self.structure
        structure.require_forward_model()
        # The prior draws these given the data; here they must follow the simulated data.
        given = [rv.type() if rv in structure.below_data else rv for rv in structure.parameters]
        rest = [*(v for v in structure.unobserved if v not in given), *structure.observed]
        return ModelSimulator(
            BatchedFunction(given, rest), structure.layout, structure.layout_of(rest)
        )

    @cached_property
    def experiment(self) -> Experiment:
        return Experiment(self.structure)


_COMPILED: WeakKeyDictionary[pm.Model, tuple[object, dict[object, CompiledModel]]] = (
    WeakKeyDictionary()
)


def compile_model(
    model: pm.Model, var_names: Sequence[str] | None, simulate_latents: bool
) -> CompiledModel:
    """The compiled form of the model as it is now."""
    state = (
        list(model.named_vars),
        [array_digest(data.get_value(borrow=True)) for data in shared_inputs(model)],
        dict(model.coords),
    )
    if model not in _COMPILED or _COMPILED[model][0] != state:
        _COMPILED[model] = (state, {})
    variants, key = _COMPILED[model][1], (tuple(var_names or ()), simulate_latents)
    if key not in variants:
        variants[key] = CompiledModel(Structure(model, var_names, simulate_latents))
    return variants[key]
