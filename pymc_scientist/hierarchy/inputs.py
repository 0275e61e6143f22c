"""What a model hands to its simulator: the last quantities that follow from the parameters alone.

Centred or not, indexed or with a regression in it, a hierarchy reaches the simulator as a few
arrays. A likelihood of those need not learn what the model's graph already says.
"""

from functools import cached_property

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

from pymc_scientist.base.layout import Slot
from pymc_scientist.learning.groups import FEWEST_GROUPS
from pymc_scientist.problem.batch_ops import is_users_code
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.graphs import is_draw, scalar_op
from pymc_scientist.problem.problem import Problem


class SimulatorInputs:
    """Finds those ``variables`` in a problem's graph, and evaluates them."""

    def __init__(self, problem: Problem) -> None:
        self.problem, structure = problem, problem.structure
        self._nodes = list(toposort(structure.observed, blockers=structure.parameters))
        following = set(structure.parameters)
        simulated: set[Variable] = set()
        found: dict[Variable, None] = {}
        fixed: dict[Variable, None] = {}
        for node in self._nodes:
            if isinstance(node.op, Shape | Shape_i):
                continue
            is_opaque = is_users_code(node.op) or isinstance(node.op, HasInnerGraph)
            if is_opaque or any(map(is_draw, node.outputs)) or simulated & set(node.inputs):
                simulated.update(node.outputs)
                found |= dict.fromkeys(v for v in node.inputs if v in following)
                if isinstance(node.op, RandomVariable):
                    known = following | simulated
                    fixed |= dict.fromkeys(v for v in node.op.dist_params(node) if v not in known)
            elif following & set(node.inputs):
                following.update(node.outputs)
        self._varying, self._fixed = list(found), list(fixed)

    @cached_property
    def variables(self) -> list[Variable]:
        """Those that follow from the parameters, and then any covariates of the output's rows."""
        structure = self.problem.structure
        output = structure.data_layout.slots[0]
        covariates = [
            variable
            for variable, slot in zip(self._fixed, self._slots(self._fixed), strict=True)
            if slot.size > 1 and (slot.size == output.size or slot.shape[:1] == output.shape[:1])
        ]
        return [*self._varying, *covariates]

    def _slots(self, variables: list[Variable]) -> tuple[Slot, ...]:
        return self.problem.structure.layout_of(variables).slots if variables else ()

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [slot.shape for slot in self._slots(self.variables)]

    @cached_property
    def _function(self) -> BatchedFunction:
        return self.problem.structure.function(self.variables)

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """Map (n, parameters) to the flattened inputs side by side, (n, entries)."""
        values = [*self.problem.layout.unpack(theta).values(), *self.problem.data.values()]
        parts = self._function(len(theta), *values)
        return np.hstack([part.reshape(len(theta), -1) for part in parts], dtype=float)

    def name_of(self, entry: int) -> str:
        """Words for the input that holds one of the flattened entries."""
        ends = np.cumsum([np.prod(shape) for shape in self.shapes])
        variable, parameters = (
            self.variables[np.sum(ends <= entry)],
            self.problem.structure.parameters,
        )
        names = [repr(v.name) for v in ancestors([variable], parameters) if v in parameters]
        return names[0] if len(names) == 1 else f"the input made from {', '.join(names)}"

    @property
    def has_groups(self) -> bool:
        """Whether any input has enough entries to give groups their own."""
        return any(slot.size >= FEWEST_GROUPS for slot in self._slots(self._varying))

    @property
    def has_gradient(self) -> bool:
        """Whether NUTS could move the parameters, given a density of these inputs."""
        structure = self.problem.structure
        variables = [*structure.parameters, *self._varying]
        return not structure.below_data and all(v.dtype.startswith("float") for v in variables)

    @property
    def has_group_effects(self) -> bool:
        """Whether a vector of parameters has a prior, or a scale, that is itself a parameter."""
        structure = self.problem.structure
        sizes = {slot.name: slot.size for slot in structure.layout.slots}
        vectors = {rv for rv in structure.parameters if sizes[rv.name] >= FEWEST_GROUPS}
        if any(len(structure.free_above([rv])) > 1 for rv in vectors):
            return True
        for node in self._nodes:
            if isinstance(scalar_op(node), ps.Mul):
                factors = [set(ancestors([v])) & set(structure.parameters) for v in node.inputs]
                if any(own & vectors for own in factors) and sum(map(bool, factors)) > 1:
                    return True
        return False
