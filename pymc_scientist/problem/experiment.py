"""A model's outcomes at any setting of its ``pm.Data``, compiled once for all settings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable, graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, toposort, truncated_graph_inputs, walk
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.special import LogSumExp

from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.densities import log_density_graph
from pymc_scientist.problem.graphs import copy_graph
from pymc_scientist.problem.linking import LazyFunction
from pymc_scientist.problem.resizing import (
    following_the_data,
    leading_axis_follows,
    resized,
    substitute,
)
from pymc_scientist.problem.simulator import ModelSimulator
from pymc_scientist.problem.structure import Structure

Design = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
_VALUES_AT_ONCE = 2**16


class Experiment:
    """The observed variables as outcomes of a design, given some of the free variables.

    Those ``parameters`` are by default the structure's own. The others are drawn for each run.
    With ``ndims``, each outcome has so many axes, whose lengths are given with the design.
    """

    def __init__(
        self,
        structure: Structure,
        parameters: Sequence[Variable] | None = None,
        ndims: Sequence[int] = (),
    ) -> None:
        self.structure, self.settings = structure, structure.settings
        self.parameters = list(structure.parameters if parameters is None else parameters)
        self.parameter_layout = structure.layout_of(self.parameters)
        above = set(ancestors(structure.observed, blockers=self.parameters))
        hidden = above.intersection(structure.free).difference(self.parameters)
        self.has_likelihood = not hidden and not any(
            map(structure.lacks_density, structure.observed)
        )
        self._read = {name for name, data in self.settings.data.items() if data in above}
        self._lengths = [[pt.lscalar() for _ in range(ndim)] for ndim in ndims]
        self._inputs = [*self.settings.variables, *(n for shape in self._lengths for n in shape)]
        self._variants: dict[object, Experiment] = {}

    def _following(self, given: Sequence[Variable]) -> dict[Variable, Variable]:
        random = [*self.structure.free, *self.structure.observed]
        in_order = [v for node in toposort(random) for v in node.outputs if v in random]
        return following_the_data([v for v in in_order if v not in given], given)

    @cached_property
    def outcomes(self) -> list[Variable]:
        copies = self._following(self.parameters)
        outcomes = [copies[rv] for rv in self.structure.observed]
        if not self._lengths:
            return outcomes
        stretched = {v: v for v in copies.values() if v not in outcomes}
        for rv, shape in zip(outcomes, self._lengths, strict=True):
            stretched[rv] = resized(substitute(rv, stretched), shape, set(stretched.values()))
        return [stretched[rv] for rv in outcomes]

    @cached_property
    def has_own_length(self) -> bool:
        """Whether the number of outcomes follows from the design."""
        return any(map(leading_axis_follows, self.outcomes))

    @cached_property
    def function(self) -> BatchedFunction:
        return BatchedFunction(self.parameters, self.outcomes, self._inputs)

    @property
    def has_black_box(self) -> bool:
        return self.function.has_black_box

    def _shapes_of(self, variables: Sequence[Variable]) -> LazyFunction:
        inputs = {variable: variable.type() for variable in self._inputs}
        shapes = graph_replace([variable.shape for variable in variables], inputs, strict=False)
        return LazyFunction(list(inputs.values()), shapes)

    @cached_property
    def _shapes(self) -> LazyFunction:
        return self._shapes_of([*self.outcomes, *self.parameters])

    @cached_property
    def _free_shapes(self) -> LazyFunction:
        copies = self._following([])
        return self._shapes_of(
            [copies[v] for v in (*self.structure.free, *self.structure.observed)]
        )

    def holding(self, names: Collection[str]) -> "Experiment":
        """The experiment whose parameters are these free variables."""
        if (key := frozenset(names)) not in self._variants:
            held = [rv for rv in self.structure.free if rv.name in key]
            is_same = held == self.parameters
            self._variants[key] = self if is_same else Experiment(self.structure, held)
        return self._variants[key]

    def lasting(self, designs: Sequence[Design], redraw: Collection[str] = ()) -> list[str]:
        """The parameters that new experiments share with the old ones.

        A variable is drawn anew if its distribution reads the design, an outcome or another
        such variable, or if it has an entry for each row of the design.
        """
        names = {name for design in designs for name in design}
        renewed = {self.settings.data[name] for name in names} | set(self.structure.observed)
        renewed |= {rv for rv in self.structure.free if rv.name in redraw}
        renewed |= self._one_for_each_row(designs, names)
        return [rv.name for rv in self.parameters if renewed.isdisjoint(_values_read(rv))]

    def _one_for_each_row(self, designs: Sequence[Design], names: set[str]) -> set[Variable]:
        """Found by adding a row. A named dimension keeps its units unless a design changes them."""
        settings, free = self.settings, self.structure.free
        longer = dict(settings.present)
        for name in names:
            if (variable := settings.data[name]).ndim:
                longer[variable] = np.concatenate([longer[variable], longer[variable][:1]])
        for design in designs:
            values, relabelled = settings.under(design), self._new_units(design)
            for dim in {dim for name in design for dim in settings.dims[name][:1]}:
                length = settings.lengths.get(dim)
                if length is not None and (
                    dim in relabelled or values[length] != settings.present[length]
                ):
                    longer[length] = np.asarray(settings.present[length] + 1, length.dtype)
        moved = {v for v in longer if longer[v] is not settings.present[v]}
        if moved.isdisjoint(ancestors(free)):
            return set()
        before, after = (self._free_shapes(*v.values()) for v in (settings.present, longer))
        grows = [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]
        if not any(grows[len(free) :]):  # the first axis of the design is not that of the outcome
            return set()
        return {rv for rv, has_grown in zip(free, grows, strict=False) if has_grown}

    def _new_units(self, design: Design) -> set[str]:
        """The dimensions that a design labels anew; refused if it mixes in units already fitted."""
        settings, relabelled = self.settings, self.settings.relabelled(design)
        for dim in relabelled:
            along = {name for name, dims in self.structure.dims.items() if dim in dims}
            kept = along & (self.structure.constant_data.keys() - design.keys())
            if set(settings.aligned(design)[1][dim]) & set(settings.coords[dim]):
                kept |= along & {rv.name for rv in self.structure.free}
            if kept:
                raise ValueError(
                    f"The design's labels along {dim!r} are not the model's, which {sorted(kept)} "
                    "keep. Give a value for each of the model's labels."
                )
        return relabelled

    def evaluate(self, names: Sequence[str], theta: np.ndarray) -> np.ndarray:
        """Some parameters or Deterministics of them, side by side, shape (n, columns)."""
        variables = [v for v in self.structure.unobserved if v.name in names]
        if local := set(self.structure.free_above(variables)).difference(self.parameters):
            raise ValueError(
                f"{sorted(rv.name for rv in local)} are new in each experiment, so cannot be aims."
            )
        values = []
        if variables:
            function = BatchedFunction(self.parameters, variables)
            values = function(len(theta), *self.parameter_layout.unpack(theta).values())
        return np.hstack([theta[:, :0], *(value.reshape(len(theta), -1) for value in values)])

    def at(self, design: Design, shapes: Shapes | None = None) -> "Setup":
        """The experiment at a design. Outcomes that the design does not size take ``shapes``."""
        given = self.settings.under(design)
        values, own = (
            list(given.values()),
            {k: given[self.settings.data[k]] for k in sorted(design.keys())},
        )
        setup = self._setup(own, values)
        if shapes is None or setup.shapes == shapes:
            return setup
        if self.has_own_length or not self._read.isdisjoint(design.keys()):
            raise ValueError(f"This design gives outcomes of shapes {setup.shapes}, not {shapes}.")
        wanted = [shapes[rv.name] for rv in self.structure.observed]
        if (ndims := tuple(map(len, wanted))) not in self._variants:
            self._variants[ndims] = Experiment(self.structure, self.parameters, ndims)
        lengths = [np.asarray(length, "int64") for shape in wanted for length in shape]
        return self._variants[ndims]._setup(own, [*values, *lengths])

    def _setup(self, design: dict[str, np.ndarray], values: list[np.ndarray]) -> "Setup":
        shapes = [tuple(shape.tolist()) for shape in self._shapes(*values)]
        observed = self.structure.observed
        for slot, shape in zip(self.parameter_layout.slots, shapes[len(observed) :], strict=True):
            if shape != slot.shape:
                raise ValueError(
                    f"This design changes the shape of the parameter {slot.name!r}, from "
                    f"{slot.shape} to {shape}, so its posterior does not apply."
                )
        slots = [Slot(rv.name, s, rv.dtype) for rv, s in zip(observed, shapes, strict=False)]
        return Setup(self, design, values, Layout(slots))

    @cached_property
    def likelihood(self) -> tuple[BatchedFunction, LazyFunction, LazyFunction]:
        """What depends on the parameters alone; then the rest, row by row and for all pairs."""
        total, values = log_density_graph([*self.parameters, *self.outcomes], self.outcomes)
        (total,) = copy_graph([total], _write_out_log_sum)
        data = [values[rv] for rv in self.outcomes]
        parts = [
            v
            for v in truncated_graph_inputs([total], data)
            if v not in data and not isinstance(v, Constant)
        ]
        first = BatchedFunction([values[rv] for rv in self.parameters], parts, self._inputs)

        def rest(of_parts: tuple[int | None, ...], of_data: tuple[int | None, ...]) -> LazyFunction:
            leading = [of_parts if varies else () for varies in first.varies]
            pairs = zip((*parts, *data), leading + [of_data] * len(data), strict=True)
            wide = {v: v.type.clone(shape=(*axes, *v.type.shape))() for v, axes in pairs}
            return LazyFunction(list(wide.values()), [vectorize_graph(total, wide)])

        return first, rest((None,), (None,)), rest((1, None), (None, 1))


@dataclass
class Setup:
    """An experiment at one design: the values of all its inputs, and its outcomes' layout."""

    experiment: Experiment
    design: dict[str, np.ndarray]
    values: list[np.ndarray]
    layout: Layout

    @property
    def shapes(self) -> Shapes:
        return {slot.name: slot.shape for slot in self.layout.slots}

    @property
    def simulator(self) -> ModelSimulator:
        experiment = self.experiment
        return ModelSimulator(
            experiment.function, experiment.parameter_layout, self.layout, self.values
        )

    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One run in this process for each row: (n, parameters) to (n, outputs)."""
        return self.simulator(theta, rng)

    def log_likelihood(
        self, theta: np.ndarray, outcomes: np.ndarray, paired: bool = False
    ) -> np.ndarray:
        """For parameters (m, ...) and outcomes (n, ...): all pairs (n, m), or row by row (n,)."""
        first, by_row, by_pair = self.experiment.likelihood
        parameters = self.experiment.parameter_layout.unpack(theta).values()
        computed, lead = first(len(theta), *parameters, *self.values), () if paired else (None,)
        parts = [
            p[lead] if varies else p[0, ...]
            for p, varies in zip(computed, first.varies, strict=True)
        ]
        if paired:
            logs = by_row(*parts, *self.layout.unpack(outcomes).values())[0]
        else:
            copies: Any = slice(None)
            if len(outcomes) > 1 and all(slot.is_integer for slot in self.layout.slots):
                outcomes, copies = np.unique(outcomes, axis=0, return_inverse=True)
            step = max(1, _VALUES_AT_ONCE // (len(theta) * self.layout.size))
            chunks = (outcomes[k : k + step, None] for k in range(0, len(outcomes), step))
            logs = np.vstack(
                [by_pair(*parts, *self.layout.unpack(chunk).values())[0] for chunk in chunks]
            )
            logs = np.broadcast_to(logs, (len(outcomes), len(theta)))[copies]
        return np.fmax(logs, -np.inf)  # an undefined density counts as zero


def _write_out_log_sum(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """PyTensor would run the density of a mixture one pair at a time."""
    return node.op.build_inner_graph(*inputs) if isinstance(node.op, LogSumExp) else None


def _values_read(variable: Variable) -> set[Variable]:
    """A variable and those above it, except any of which it reads only the shape."""

    def inputs(v: Variable) -> list[Variable]:
        return [] if v.owner is None or isinstance(v.owner.op, Shape | Shape_i) else v.owner.inputs

    return set(walk([variable], inputs))
