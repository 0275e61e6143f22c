"""A model's outcomes at any setting of its ``pm.Data``, compiled once for all settings."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph import Constant, Variable, graph_replace, vectorize_graph
from pytensor.graph.traversal import ancestors, truncated_graph_inputs
from pytensor.tensor.random.op import RandomVariable

from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.densities import log_density_graph
from pymc_scientist.problem.linking import LazyFunction
from pymc_scientist.problem.simulator import ModelSimulator
from pymc_scientist.problem.structure import Structure, has_density

Design = Mapping[str, Any]
_VALUES_AT_ONCE = 2**16


class Experiment:
    """The observed variables as outcomes of a design, given the parameters of ``structure``."""

    def __init__(self, structure: Structure) -> None:
        self.structure, self.settings = structure, structure.settings
        self.outcomes = [self._following_the_settings(rv) for rv in structure.observed]
        self._function = BatchedFunction(
            structure.parameters, self.outcomes, self.settings.variables
        )
        self.has_black_box = self._function.has_black_box
        hidden = set(structure.free).intersection(ancestors(self.outcomes)) - set(
            structure.parameters
        )
        self.has_likelihood = not hidden and all(map(has_density, structure.observed))
        self._shapes = self._of_settings(
            [rv.shape for rv in (*self.outcomes, *structure.parameters)]
        )

    def _of_settings(self, outputs: list[Variable]) -> LazyFunction:
        inputs = {variable: variable.type() for variable in self.settings.variables}
        return LazyFunction(list(inputs.values()), graph_replace(outputs, inputs, strict=False))

    def _following_the_settings(self, rv: Variable) -> Variable:
        """PyMC pins a variable to its data's shape; free it if its parameters imply that."""
        op = rv.owner.op
        others = [other for other in self.structure.observed if other is not rv]
        if (
            not isinstance(op, RandomVariable)
            or rv in ancestors(others)
            or not op.dist_params(rv.owner)
        ):
            return rv
        ndim = op.batch_ndim(rv.owner)
        shapes = [parameter.shape[:ndim] for parameter in op.dist_params(rv.owner)]
        now = np.array(LazyFunction([], shapes)())
        size = self.structure.data[rv.name].shape[:ndim]
        if not ndim or np.any(now.max(0) != size) or np.any((now != 1) & (now != size)):
            return rv
        free = change_dist_size(rv, pt.specify_shape(pt.max(pt.stack(shapes), axis=0), ndim))
        free.name = rv.name
        return free

    def _values(self, design: Design) -> list[np.ndarray]:
        return list(self.settings.under(design).values())

    def layout(self, design: Design) -> Layout:
        """The shapes of the outcomes of a design."""
        shapes = [tuple(shape.tolist()) for shape in self._shapes(*self._values(design))]
        for slot, shape in zip(
            self.structure.layout.slots, shapes[len(self.outcomes) :], strict=True
        ):
            if shape != slot.shape:
                raise ValueError(
                    f"The shape of the parameter {slot.name!r} changes with the design. Leave it "
                    "out with `var_names`, so that it is simulated."
                )
        return Layout(
            [Slot(rv.name, s, rv.dtype) for rv, s in zip(self.outcomes, shapes, strict=False)]
        )

    def simulator(self, design: Design) -> ModelSimulator:
        """Maps parameters to outcomes at that design."""
        return ModelSimulator(
            self._function, self.structure.layout, self.layout(design), self._values(design)
        )

    @cached_property
    def _likelihood(self) -> tuple[BatchedFunction, LazyFunction, LazyFunction]:
        """What depends on the parameters alone; then the rest, row by row and for all pairs."""
        structure = self.structure
        total, values = log_density_graph([*structure.parameters, *self.outcomes], self.outcomes)
        data = [values[rv] for rv in self.outcomes]
        parts = [
            v
            for v in truncated_graph_inputs([total], data)
            if v not in data and not isinstance(v, Constant)
        ]
        first = BatchedFunction(
            [values[rv] for rv in structure.parameters], parts, self.settings.variables
        )

        def rest(of_parts: tuple[int | None, ...], of_data: tuple[int | None, ...]) -> LazyFunction:
            leading = [of_parts if varies else () for varies in first.varies] + [of_data] * len(
                data
            )
            pairs = zip((*parts, *data), leading, strict=True)
            wide = {v: v.type.clone(shape=(*axes, *v.type.shape))() for v, axes in pairs}
            return LazyFunction(list(wide.values()), [vectorize_graph(total, wide)])

        return first, rest((None,), (None,)), rest((1, None), (None, 1))

    def log_likelihood(
        self, design: Design, theta: np.ndarray, outcomes: np.ndarray, *, paired: bool
    ) -> np.ndarray:
        """For parameters (m, ...) and outcomes (n, ...): all pairs (n, m), or row by row (n,)."""
        first, by_row, by_pair = self._likelihood
        computed = first(
            len(theta), *self.structure.layout.unpack(theta).values(), *self._values(design)
        )
        layout, lead = self.layout(design), () if paired else (None,)
        parts = [
            p[lead] if varies else p[0, ...]
            for p, varies in zip(computed, first.varies, strict=True)
        ]
        if paired:
            logs = by_row(*parts, *layout.unpack(outcomes).values())[0]
        else:
            step = max(1, _VALUES_AT_ONCE // (len(theta) * layout.size))
            chunks = (outcomes[k : k + step, None] for k in range(0, len(outcomes), step))
            logs = np.vstack(
                [by_pair(*parts, *layout.unpack(chunk).values())[0] for chunk in chunks]
            )
            logs = np.broadcast_to(logs, (len(outcomes), len(theta)))
        return np.where(np.isnan(logs), -np.inf, logs)
