"""Which variables of a model are parameters, which are data, and what shapes they have."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants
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
from pymc_scientist.problem.gaps import rejoin, split_variables
from pymc_scientist.problem.graphs import variables_read
from pymc_scientist.problem.linking import LazyFunction
from pymc_scientist.problem.loops import require_explicit_inputs
from pymc_scientist.problem.named_dims import tensor_model
from pymc_scientist.problem.rebuilding import Settings
from pymc_scientist.problem.reuse import data_read_by
from pymc_scientist.problem.variables import (
    can_draw,
    has_density,
    has_point_mass,
    log_density_graph,
    require_draws,
    unnamed_draws,
)

__all__ = ["Structure", "can_draw", "has_density", "require_draws", "shared_inputs"]

LIKELIHOOD_FREE = "Use a likelihood-free method, such as 'npe', 'bolfi' or 'smc_abc'."
_LISTS_OF_VARIABLES = (
    "free",
    "observed",
    "potentials",
    "unobserved",
    "incomplete",
    "parameters",
    "reported",
)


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
        If True, a variable with missing values is observed whole, with NaN in its ``data``;
        ``incomplete`` lists such variables.
    """

    def __init__(
        self, model: pm.Model, var_names: Sequence[str] | None, simulate_latents: bool
    ) -> None:
        model = tensor_model(model)
        require_explicit_inputs(model)
        # A black box cannot be called for a part of its output.
        splits = [
            s for s in split_variables(model) if simulate_latents or _is_simulator(s.observed)
        ]
        copies, with_gaps = rejoin(model, splits)
        free = {rv: copies[rv] for rv in model.free_RVs if rv in copies}
        observed = {rv: copies[rv] for rv in model.observed_RVs}
        self.free, self.observed = list(free.values()), list(observed.values())
        self.potentials = [copies[potential] for potential in model.potentials]
        self.unobserved = [*self.free, *(copies[v] for v in model.deterministics if v in copies)]
        self.transforms = {ours: model.rvs_to_transforms[rv] for rv, ours in free.items()}
        self.coords, self.dims = coords_and_dims_for_inferencedata(model)
        self.constant_data, self.settings = find_constants(model), Settings(model)
        self.data = {ours.name: _observed_values(model, rv) for rv, ours in observed.items()}
        self.data |= {observed[rv].name: values for rv, values in with_gaps.items()}
        self._observations = {ours: model.rvs_to_values[rv] for rv, ours in observed.items()}
        self.incomplete = [observed[rv] for rv in with_gaps]

        by_name = {variable.name: variable for variable in self.unobserved}
        chosen = [by_name[one_of("variable", name, by_name)] for name in var_names or ()]
        self.parameters = self._choose_parameters(chosen) if simulate_latents else self.free
        self.reported = chosen or [v for v in self.unobserved if self._follows_from_parameters(v)]
        for variable in chosen:
            if not self._follows_from_parameters(variable):
                raise UnsupportedModel(
                    f"{variable.name!r} depends on missing values or unnamed noise, which are "
                    "simulated and not inferred. Leave it out of `var_names`."
                )

    def with_variables(self, copies: Mapping[Variable, Variable]) -> "Structure":
        """The same structure over a copy of the graph."""
        new = copy(self)
        for name, value in vars(Structure).items():
            if isinstance(value, cached_property):
                vars(new).pop(name, None)
        for old, variable in copies.items():
            variable.name = old.name
        for name in _LISTS_OF_VARIABLES:
            setattr(new, name, [copies[variable] for variable in getattr(self, name)])
        new.transforms = {copies[rv]: value for rv, value in self.transforms.items()}
        new._observations = {copies[rv]: value for rv, value in self._observations.items()}
        return new

    def free_above(self, variables: Iterable[Variable]) -> list[Variable]:
        """The free variables among ``variables`` and their ancestors, in the model's order."""
        above = set(ancestors(variables, blockers=self.observed))
        return [rv for rv in self.free if rv in above]

    def _choose_parameters(self, chosen: Sequence[Variable]) -> list[Variable]:
        """The free variables to infer. There is no prior for one that depends on missing values."""
        candidates = [rv for rv in self.free if not self._reads_gaps(rv)]
        if chosen:
            needed = self.free_above([*chosen, *self.potentials])
            return [rv for rv in candidates if rv in needed]
        hidden = {rv for rv in self.free if self._is_simulated_state(rv)}
        return [rv for rv in candidates if hidden.isdisjoint(self.free_above([rv]))]

    def _reads_gaps(self, variable: Variable) -> bool:
        return any(rv in variables_read([variable], self.observed) for rv in self.incomplete)

    def _is_simulated_state(self, rv: Variable) -> bool:
        return not has_density(rv) and len(self.free_above([rv])) > 1

    def _follows_from_parameters(self, variable: Variable) -> bool:
        """Whether a variable's posterior follows from theirs, with any noise of its own."""
        named = [*self.free, *self.observed]
        noise = unnamed_draws([variable], named)
        if noise and noise & unnamed_draws([v for rv in named for v in rv.owner.inputs], named):
            return False
        is_given = set(self.free_above([variable])) <= set(self.parameters)
        return is_given and not self._reads_gaps(variable)

    @cached_property
    def below_data(self) -> list[Variable]:
        """The parameters whose prior depends on an observed variable."""
        observed = set(self.observed)
        above = variables_read(self.parameters) & observed
        return [rv for rv in self.parameters if above and above & variables_read([rv])]

    @cached_property
    def _built_in_data(self) -> list[str]:
        """The observed variables whose values are part of the prior, or serve as covariates."""
        in_prior = variables_read(self.parameters, self.observed)
        return [
            rv.name
            for rv, values in self._observations.items()
            if rv in in_prior
            or any(data_read_by(v, values, self.parameters) for v in self.observed)
        ]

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

    @cached_property
    def missing(self) -> np.ndarray:
        """Which columns of `data_layout` were not observed, shape (outputs,)."""
        gaps = [np.isnan(values).ravel() for values in self.data.values()]
        return np.concatenate(gaps) if gaps else np.zeros(0, bool)

    def with_gaps(self, outputs: np.ndarray) -> np.ndarray:
        """Raw outputs (n, outputs) as they would be observed, with NaN at the data's gaps."""
        return np.where(self.missing, np.nan, outputs) if self.incomplete else outputs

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
        if not self.observed and not observed:  # Potentials hold the data
            return np.empty((1, 0))
        for name in observed:
            one_of("observed variable", name, layout.names)
        matrix = layout.as_matrix(observed)
        self._require_same_gaps(matrix)
        if np.any(matrix[:, layout.is_integer & ~self.missing] % 1):
            raise ValueError("The model's data are integers, and the observed data are not.")
        for name in self._built_in_data:
            if np.any(matrix[:, layout.columns[name]] != self.data[name].ravel()):
                raise UnsupportedModel(
                    f"The data of {name!r} also enter a prior or serve as a covariate, so what "
                    "was set up for them does not hold for other data. Fit a model that observes "
                    "the new data, or leave the parameters below them out of `var_names`."
                )
        return matrix

    def _require_same_gaps(self, matrix: np.ndarray) -> None:
        invalid = ~np.isfinite(matrix).all(0) & ~self.missing
        if invalid.any():
            raise ValueError(
                "The observed data hold NaN, inf or masked values where the model's own data have "
                f"no gap, as at {self.data_layout.labels[invalid.argmax()]}."
            )
        filled = ~np.isnan(matrix).all(0) & self.missing
        if filled.any():
            raise ValueError(
                f"The model's own data have a gap at {self.data_layout.labels[filled.argmax()]}, "
                "so a value there would be ignored. Set it to NaN, or fit a model without the gap."
            )

    def function(self, outputs: Sequence[Variable]) -> BatchedFunction:
        """``outputs`` as a function of a batch of each parameter and then of the data."""
        return BatchedFunction(self.parameters, outputs, fixed=self.observed)

    @cached_property
    def reporter(self) -> BatchedFunction:
        """The variables that a posterior shows."""
        return self.function(self.reported)

    def lacks_density(self, rv: Variable) -> bool:
        """Whether a variable has no density given the model's other variables."""
        if not has_density(rv):
            return True
        named = [*self.free, *self.observed]
        if not unnamed_draws(rv.owner.inputs, named):
            return False
        # The components of a mixture leave no draw in its density; noise in a parameter does.
        try:
            total, _ = log_density_graph(named, [rv])
        except (NotImplementedError, RuntimeError):
            return True
        return bool(unnamed_draws([total], ()))

    def require_likelihood(self) -> None:
        """Refuse a model whose density cannot be evaluated."""
        named = [*self.observed, *self.free]
        for rv in named:
            if self.lacks_density(rv):
                raise UnsupportedModel(
                    f"{rv.name!r} can be simulated but has no likelihood: it is a black box, or "
                    f"depends on noise that is not a variable of the model. {LIKELIHOOD_FREE}"
                )
        for potential in self.potentials:
            if unnamed_draws([potential], named):
                raise UnsupportedModel(
                    f"The Potential {potential.name!r} depends on noise that is not a variable "
                    "of the model. Give that noise a name."
                )

    def require_no_point_mass(self) -> None:
        """Refuse a prior with a point mass, which a sampler that moves by a density never hits."""
        for rv in self.parameters:
            if has_point_mass(rv, [*self.free, *self.observed]):
                raise UnsupportedModel(
                    f"The prior of {rv.name!r} has a point mass, and so no density. Use 'abc' or "
                    "'importance', or write it as a Deterministic of variables that have none."
                )

    def require_forward_model(self) -> None:
        """Refuse a model that forward simulation would misrepresent."""
        self.require_parameter_potentials()
        require_draws([*self.free, *self.observed])
        self._require_private_noise()
        for rv in self.observed:
            self._require_no_lags(rv)

    def require_parameter_potentials(self) -> None:
        """Refuse a Potential that is anything but a factor of the parameters' prior."""
        for potential in self.potentials:
            read = variables_read([potential], self.parameters)
            simulated = [rv for rv in self.free if self._is_simulated_state(rv)]
            simulated += [rv for rv in self.free if rv not in self.parameters]
            names = [rv.name for rv in (*self.observed, *simulated) if rv in read]
            if not self.observed:
                cause = "stands in for the likelihood, as no variable is observed"
            elif names:
                cause = f"reads {names[0]!r}, which is simulated"
            elif unnamed_draws([potential], self.parameters):
                cause = "reads noise that is not a variable of the model"
            else:
                continue
            raise UnsupportedModel(
                f"The Potential {potential.name!r} {cause}. Write it as a distribution, or use a "
                "method with a likelihood: 'nuts' or 'tempered'."
            )

    def _require_private_noise(self) -> None:
        """Parameters are drawn apart from the rest, so cannot share unnamed noise with it."""
        named = [*self.free, *self.observed]
        rest = [v for v in (*self.unobserved, *self.observed) if v not in self.parameters]
        later = unnamed_draws([v for variable in rest for v in variable.owner.inputs], named)
        for rv in self.parameters:
            if later & unnamed_draws(rv.owner.inputs, named):
                raise UnsupportedModel(
                    f"{rv.name!r} shares noise that is not a variable of the model with another "
                    "variable. Give that noise a name."
                )

    def _require_no_lags(self, rv: Variable) -> None:
        others = [other for other in self.observed if other is not rv]
        sources = data_read_by(rv, self._observations[rv], [*self.parameters, *others])
        if sources:
            raise UnsupportedModel(
                f"The distribution of {rv.name!r} reads its own data from {sources[0].name!r}, "
                "which a simulation would hold fixed. Write the dependence with `pm.AR` or a "
                "`scan`, or use a method with a likelihood: 'nuts' or 'tempered'."
            )


def _is_simulator(rv: Variable) -> bool:
    return isinstance(rv.owner.op, SimulatorRV)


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
