"""Which variables of a model are parameters, which are data, and what shapes they have."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.simulator import SimulatorRV
from pymc.pytensorf import extract_obs_data
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.base.validation import one_of
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.linking import LazyFunction
from pymc_scientist.problem.rebuilding import Settings

LIKELIHOOD_FREE = "Use a likelihood-free method, such as 'npe', 'bolfi' or 'smc_abc'."


class Structure:
    """A snapshot of a model's variables, data and coordinates.

    Parameters
    ----------
    model : pm.Model
    var_names : sequence of str, optional
        The variables of interest. The variables that their priors depend on are parameters
        too, since there is no prior density without them; all other latents are simulated.
    simulate_latents : bool
        If False, every free variable is a parameter, and ``var_names`` only limits the result.
    """

    def __init__(
        self, model: pm.Model, var_names: Sequence[str] | None, simulate_latents: bool
    ) -> None:
        self.free, self.observed = list(model.free_RVs), list(model.observed_RVs)
        self.potentials = list(model.potentials)
        self.transforms = {rv: model.rvs_to_transforms[rv] for rv in self.free}
        self.coords, self.dims = coords_and_dims_for_inferencedata(model)
        self.constant_data, self.settings = find_constants(model), Settings(model)
        self.data = {rv.name: _observed_values(model, rv) for rv in self.observed}
        self.unobserved = [*self.free, *model.deterministics]
        by_name = {variable.name: variable for variable in self.unobserved}
        chosen = [by_name[one_of("variable", name, by_name)] for name in var_names or ()]

        if not simulate_latents:
            self.parameters = self.free
        elif chosen:
            self.parameters = self.free_above(chosen)
        else:
            hidden = {rv for rv in self.free if self._is_simulated_state(rv)}
            self.parameters = [rv for rv in self.free if hidden.isdisjoint(self.free_above([rv]))]
        self.reported = chosen or [v for v in self.unobserved if self._follows_from_parameters(v)]

    def free_above(self, variables: Iterable[Variable]) -> list[Variable]:
        """The free variables among ``variables`` and their ancestors, in the model's order."""
        above = set(ancestors(variables, blockers=self.observed))
        return [rv for rv in self.free if rv in above]

    def _is_simulated_state(self, rv: Variable) -> bool:
        return not has_density(rv) and len(self.free_above([rv])) > 1

    def _follows_from_parameters(self, variable: Variable) -> bool:
        return set(self.free_above([variable])) <= set(self.parameters)

    def layout_of(self, variables: Sequence[Variable]) -> Layout:
        """The layout of some variables, found without drawing them."""
        shapes = LazyFunction([], [variable.shape for variable in variables])()
        pairs = zip(variables, shapes, strict=True)
        slots = [Slot(v.name, tuple(shape.tolist()), v.dtype) for v, shape in pairs]
        return Layout(slots, self.dims, self.coords)

    @cached_property
    def layout(self) -> Layout:
        """The columns of a parameter matrix."""
        return self.layout_of(self.parameters)

    @cached_property
    def data_layout(self) -> Layout:
        """The columns of a matrix of raw simulator outputs."""
        slots = [Slot(rv.name, self.data[rv.name].shape, rv.dtype) for rv in self.observed]
        return Layout(slots, self.dims, self.coords)

    def _by_name(self, observed: Any) -> Any:
        named = hasattr(observed, "keys") and not isinstance(observed, pd.Series)
        return observed if named else {self.data_layout.names[0]: observed}

    def is_batch(self, observed: Any) -> bool:
        """Whether the data have a leading axis of data sets."""
        observed, slots = self._by_name(observed), self.data_layout.slots
        return any(np.ndim(observed[s.name]) > len(s.shape) for s in slots if s.name in observed)

    def data_matrix(self, observed: Any) -> np.ndarray:
        """Data sets, given by name or as the one observed array, as a matrix (n, outputs)."""
        layout, observed = self.data_layout, self._by_name(observed)
        for name in observed:
            one_of("observed variable", name, layout.names)
        matrix = layout.as_matrix(observed)
        if not np.isfinite(matrix).all():
            raise ValueError("The observed data hold NaN, inf or masked values.")
        if np.any(matrix[:, layout.is_integer] % 1):
            raise ValueError("The model's data are integers, and the observed data are not.")
        return matrix

    def function(self, outputs: Sequence[Variable]) -> BatchedFunction:
        """``outputs`` as a function of a batch of each parameter and then of the data."""
        return BatchedFunction(self.parameters, outputs, fixed=self.observed)

    @cached_property
    def reporter(self) -> BatchedFunction:
        """The variables that a posterior shows."""
        return self.function(self.reported)

    def require_likelihood(self) -> None:
        """Refuse a model whose density cannot be evaluated."""
        for rv in (*self.observed, *self.free):
            if not has_density(rv):
                raise UnsupportedModel(
                    f"{rv.name!r} can be simulated but has no likelihood. {LIKELIHOOD_FREE}"
                )

    def require_forward_model(self) -> None:
        """Refuse a model that forward simulation would misrepresent."""
        for potential in self.potentials:
            raise UnsupportedModel(
                f"Forward simulation cannot see the Potential {potential.name!r}. Write it as a "
                "distribution, or use a method with a likelihood: 'nuts' or 'tempered'."
            )
        require_draws([*self.free, *self.observed])
        for rv in self.free:
            if rv.name.removesuffix("unobserved") + "observed" in self.data:
                raise UnsupportedModel(
                    f"The data of {rv.name.removesuffix('_unobserved')!r} have missing (NaN or "
                    "masked) values. Leave them out of the data and of the simulator's output, "
                    "or use 'nuts' or 'tempered', which impute them."
                )


def has_density(rv: Variable) -> bool:
    """Whether PyMC knows a true density; that of ``pm.Simulator`` is only a stand-in."""
    if isinstance(rv.owner.op, CustomDistRV | CustomSymbolicDistRV):
        try:
            pm.logp(rv, rv.type(), warn_rvs=False)
        except (NotImplementedError, RuntimeError):
            return False
    return not isinstance(rv.owner.op, SimulatorRV)


def can_draw(rv: Variable) -> bool:
    """False for a ``pm.CustomDist`` that was given only a density."""
    random = getattr(rv.owner.op, "_random_fn", None)
    return not getattr(random, "__qualname__", "").startswith("default_not_implemented")


def require_draws(variables: Iterable[Variable]) -> None:
    """Refuse variables that cannot be drawn from."""
    for rv in variables:
        if not can_draw(rv):
            raise UnsupportedModel(
                f"{rv.name!r} cannot be drawn from. Give it `random`, or use 'nuts'."
            )


def shared_inputs(model: pm.Model) -> list[SharedVariable]:
    """The arrays that can change under a model: its ``pm.Data`` and dimension lengths."""
    roots = [*model.named_vars.values(), *map(model.rvs_to_values.get, model.observed_RVs)]
    return [v for v in ancestors(roots) if isinstance(v, SharedVariable) and hasattr(v, "dtype")]


def _observed_values(model: pm.Model, rv: Variable) -> np.ndarray:
    if isinstance(rv.owner.op, MinibatchRandomVariable):
        raise UnsupportedModel(f"{rv.name!r} is observed in minibatches. Give it all its data.")
    values = np.ma.asarray(extract_obs_data(model.rvs_to_values[rv]))
    if np.ma.is_masked(values) or not np.isfinite(values.data).all():
        raise ValueError(f"The observed data of {rv.name!r} hold NaN, inf or masked values.")
    return np.array(values.data, rv.dtype)
