"""Draws and density of the prior."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from pymc.distributions.continuous import FlatRV, HalfFlatRV

from pymc_scientist.base.validation import require_memory
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.densities import LogDensity
from pymc_scientist.problem.gaps import working_priors
from pymc_scientist.problem.graphs import copy_graph
from pymc_scientist.problem.structure import Structure
from pymc_scientist.problem.transforms import UnconstrainedSpace, is_constraining
from pymc_scientist.problem.variables import has_point_mass, require_draws

_LEAST_MASS = 1e-3  # of the forward draws, that must meet the model's constraints


class Prior:
    """The joint prior of the parameters.

    Forward draws ignore constraining transforms such as ``ordered``. Those that break one are
    rejected here, and the density is that of the prior restricted and normalised to match.
    """

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        if not structure.parameters:
            raise ValueError("The model has no free variable to infer.")
        self.constrained = [
            rv for rv in structure.free if is_constraining(rv, structure.transforms[rv])
        ]
        for rv in structure.free:
            if isinstance(rv.owner.op, FlatRV | HalfFlatRV):
                raise UnsupportedModel(
                    f"{rv.name!r} has an improper prior, which cannot be drawn from. "
                    "Give it a proper one, or use 'nuts'."
                )
            if rv in self.constrained and rv not in structure.parameters:
                raise UnsupportedModel(
                    f"Forward simulation cannot see the transform of {rv.name!r}. "
                    "Add it to `var_names`, or use 'nuts'."
                )
        require_draws(structure.parameters)
        drawn = structure.parameters
        if replaced := working_priors(drawn, structure.data):
            drawn = copy_graph(drawn, given=replaced | {rv: rv for rv in structure.observed})
        self._draw = BatchedFunction([], drawn, fixed=structure.observed)
        named = [*structure.free, *structure.observed]
        self.has_density = not any(
            structure.lacks_density(rv) or has_point_mass(rv, named) for rv in structure.parameters
        )

    @cached_property
    def space(self) -> UnconstrainedSpace:
        return UnconstrainedSpace(self._structure)

    def _attempt(self, count: int, rng: np.random.Generator) -> np.ndarray:
        layout = self._structure.layout
        values, failed = self._draw.draw(rng, count, *self._structure.data.values())
        if values is None:
            return np.empty((0, layout.size))
        theta = layout.pack(values, count)
        theta = theta[~failed & np.isfinite(theta).all(1)]
        return theta[self._meets_constraints(theta)]

    def _meets_constraints(self, theta: np.ndarray) -> np.ndarray:
        if not self.constrained or not len(theta):
            return np.ones(len(theta), bool)
        restored, _ = self.space.backward(self.space.forward(theta))
        return np.isclose(restored, theta).all(1)

    def blocks(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """An endless stream of draws in growing blocks, the same however much of it is used."""
        count, tried, kept = 1 if self._draw.runs_singly else 256, 0, 0
        largest = max(1, min(2**16, 2**22 // self._structure.layout.size))
        while kept + 10 > _LEAST_MASS * tried:
            block = self._attempt(count, rng)
            tried, kept, count = tried + count, kept + len(block), min(2 * count, largest)
            yield block
        names = [rv.name for rv in self.constrained or self._structure.parameters]
        raise UnsupportedModel(
            f"Only {kept} of {tried} prior draws of {names} were valid and met the constraints of "
            "their transforms. Build the constraint in, say by a cumulative sum, or use 'nuts'."
        )

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of shape (count, parameters). A larger count only adds draws at the end."""
        require_memory(2 * count * self._structure.layout.size, f"{count:,} prior draws")
        theta, filled = np.empty((count, self._structure.layout.size)), 0
        stream = self.blocks(np.random.default_rng(rng.integers(2**63)))
        while filled < count:
            block = next(stream)[: count - filled]
            theta[filled : filled + len(block)] = block
            filled += len(block)
        return theta

    def require_density(self) -> None:
        """Refuse a prior that can only be drawn from."""
        if self.has_density:
            return
        self._structure.require_no_point_mass()
        for rv in self._structure.parameters:
            if self._structure.lacks_density(rv):
                raise UnsupportedModel(
                    f"The prior of {rv.name!r} has no density. Give it a `logp`, or use 'abc'."
                )

    @cached_property
    def _densities(self) -> list[LogDensity]:
        """Each integer comes first and alone: outside its support it may not be a valid index."""
        self.require_density()
        parameters = self._structure.parameters
        integers = [rv for rv in parameters if np.dtype(rv.dtype).kind != "f"]
        stages = [[rv] for rv in integers] + [[rv for rv in parameters if rv not in integers]]
        return [LogDensity(self._structure, stage) for stage in stages if stage]

    @cached_property
    def _log_mass(self) -> float:
        """The share of forward draws that is kept: exactly 1 for most models."""
        rng = np.random.default_rng(0)
        if not self.constrained and len(self._attempt(1024, rng)) == 1024:
            return 0.0
        return float(np.log(sum(len(self._attempt(2**14, rng)) for _ in range(16)) / 2**18))

    def log_density(self, theta: np.ndarray) -> np.ndarray:
        """Map (n, parameters) to (n,)."""
        density, rows = np.full(len(theta), -np.inf), np.arange(len(theta))
        total = np.full(len(theta), -self._log_mass)
        for stage in self._densities:
            total = total + stage(theta[rows], self._structure.data)
            rows, total = rows[np.isfinite(total)], total[np.isfinite(total)]
        density[rows] = np.where(self._meets_constraints(theta[rows]), total, -np.inf)
        return density


class PriorStream:
    """The parameters of a call's, or a store's, prior runs: a fixed sequence, read forwards.

    With ``repeat_first`` the second draw repeats the first. Both runs are valid prior runs, and
    a simulator that fixes its own seed gives itself away at no extra cost.
    """

    def __init__(self, prior: Prior, seed: int, repeat_first: bool) -> None:
        self._blocks = prior.blocks(np.random.default_rng([seed, 1]))
        self._repeat_first = repeat_first
        self._buffer, self._position = next(self._blocks), 0

    def __call__(self, start: int, count: int) -> np.ndarray:
        parts = []
        while (end := self._position + len(self._buffer)) < start + count:
            parts.append(self._buffer[max(0, start - self._position) :])
            self._buffer, self._position = next(self._blocks), end
        parts.append(self._buffer[max(0, start - self._position) : start + count - self._position])
        theta = np.concatenate(parts)
        if self._repeat_first and start == 0 and count > 1:
            theta[1] = theta[0]
        return theta
