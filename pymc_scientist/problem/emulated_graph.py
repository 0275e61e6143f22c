"""A model's graph with emulators in place of its solvers."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import simulator as pymc_simulator
from pymc.distributions.simulator import SimulatorRV
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.traversal import ancestors

from pymc_scientist.base.layout import Layout
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.graphs import copy_graph
from pymc_scientist.problem.solvers import Solver
from pymc_scientist.problem.structure import Structure

_ERRORS = {pymc_simulator.gaussian: pm.Normal, pymc_simulator.laplace: pm.Laplace}


class Slots:
    """The emulators that a graph calls, one for each solver. Until there are any, it gets ones."""

    emulators: Sequence[Callable[[np.ndarray], np.ndarray]] = ()


class Emulated(Op):
    """Maps a solver's inputs (..., d) to each of its outputs (..., *shape)."""

    def __init__(self, slots: Slots, index: int, layout: Layout) -> None:
        self.slots, self.index, self.layout = slots, index, layout

    def make_node(self, x: Variable) -> Apply:
        batch = x.type.shape[:-1]
        outputs = [pt.tensor(dtype=s.dtype, shape=(*batch, *s.shape)) for s in self.layout.slots]
        return Apply(self, [x], outputs)

    def infer_shape(self, *arguments: Any) -> list[tuple[Any, ...]]:
        (shape,) = arguments[-1]
        return [(*shape[:-1], *slot.shape) for slot in self.layout.slots]

    def do_constant_folding(self, *_: Any) -> bool:
        return False

    def perform(self, node: Apply, inputs: list[np.ndarray], storage: list[list[Any]]) -> None:
        (x,) = inputs
        rows = x.reshape(-1, x.shape[-1])
        values = np.ones((len(rows), self.layout.size))
        if self.slots.emulators:
            values = self.slots.emulators[self.index](rows)
        arrays = self.layout.unpack(values.reshape(*x.shape[:-1], -1)).values()
        for cell, array in zip(storage, arrays, strict=True):
            cell[0] = array


@_vectorize_node.register(Emulated)
def _add_batch_axis(op: Emulated, node: Apply, x: Variable) -> Apply:
    return op.make_node(x)


@dataclass(frozen=True)
class EmulatedGraph:
    """A model's structure with `Emulated` operations in place of its solvers."""

    structure: Structure
    inputs: list[Variable]  # a vector for each solver
    outputs: list[Variable]
    with_density: list[Variable]  # the observed variables, but for those read through a distance
    is_normalised: bool  # whether the likelihood is a density of the data

    @classmethod
    def of(
        cls, structure: Structure, solvers: list[Solver], layout: Layout, slots: Slots
    ) -> "EmulatedGraph":
        by_node = {solver.node: k for k, solver in enumerate(solvers)}
        copies: dict[Variable, Variable] = {}
        outputs: dict[Variable, Variable] = {}
        inputs = [pt.zeros(1)] * len(solvers)

        def rule(node: Apply, new_inputs: list[Variable]) -> list[Variable] | None:
            copies.update(zip(node.inputs, new_inputs, strict=True))
            if node not in by_node:
                return None
            k = by_node[node]
            if solvers[k].inputs:
                inputs[k] = pt.concatenate([copies[v].ravel() for v in solvers[k].inputs])
                inputs[k] = inputs[k].astype("float64")
            own = Layout([slot for slot in layout.slots if slot.name in solvers[k].outputs])
            values = Emulated(slots, k, own).make_node(inputs[k]).outputs
            outputs.update(zip(solvers[k].outputs.values(), values, strict=True))
            if isinstance(node.op, SimulatorRV):
                return [node.outputs[0], _with_error(node.op, values[0])]
            return [outputs.get(output, output) for output in node.outputs]

        named = [*structure.unobserved, *structure.observed, *structure.potentials]
        new = structure.with_variables(dict(zip(named, copy_graph(named, rule), strict=True)))
        with_density, is_normalised = [], True
        for old, rv in zip(structure.observed, new.observed, strict=True):
            if not isinstance(old.owner.op, SimulatorRV):
                with_density.append(rv)
                continue
            is_normalised &= _has_error_distribution(old.owner.op)
            seen = ~np.isnan(structure.data[rv.name])
            new.potentials.append(_distance_term(old.owner.op, rv, outputs[old], seen))
        new.parameters = _without_predictions(new, list(outputs.values()))
        ordered = [outputs[output] for solver in solvers for output in solver.outputs.values()]
        return cls(new, inputs, ordered, with_density, is_normalised)


def _has_error_distribution(op: SimulatorRV) -> bool:
    return type(op)._distance in _ERRORS and type(op)._sum_stat is pymc_simulator.identity


def _with_error(op: SimulatorRV, mean: Variable) -> Variable:
    """The data of a Simulator without noise, as its ``distance`` and ``epsilon`` describe them."""
    if not _has_error_distribution(op):
        return pm.Normal.dist(mean, 1)  # only ever stands for the data
    return _ERRORS[type(op)._distance].dist(mean, op.epsilon)


def _distance_term(op: SimulatorRV, data: Variable, mean: Variable, seen: np.ndarray) -> Variable:
    """The log likelihood that ``pm.sample_smc`` gives a Simulator, normalised where it can be."""
    if _has_error_distribution(op):
        return pt.where(seen, pm.logp(_with_error(op, mean), data, warn_rvs=False), 0).sum()
    if not seen.all():
        raise UnsupportedModel(
            f"{data.name!r} has missing values, which its `sum_stat` or `distance` cannot leave "
            "out. Write the error as a distribution around a `pytensor.wrap_py` solver."
        )
    return op.distance(op.epsilon, op.sum_stat(data), op.sum_stat(mean)).sum()


def _without_predictions(structure: Structure, outputs: list[Variable]) -> list[Variable]:
    """The free variables, but for those below a solver that no data inform, such as gaps.

    Those are drawn afterwards, given the rest.
    """
    informed = set(ancestors([*structure.observed, *structure.potentials]))
    informed.update(output for rv in structure.observed for output in rv.owner.outputs)
    informed.update(ancestors(outputs))
    solved = set(outputs)
    return [rv for rv in structure.free if rv in informed or solved.isdisjoint(ancestors([rv]))]


def solver_structure(structure: Structure, solvers: list[Solver], layout: Layout) -> Structure:
    """The graph from the parameters of that ``layout`` to the solvers' outputs."""
    part = copy(structure)
    part.parameters = [rv for rv in structure.free if rv.name in layout.names]
    part.layout = layout
    part.observed = [output for solver in solvers for output in solver.outputs.values()]
    return part
