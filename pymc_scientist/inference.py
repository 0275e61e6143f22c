"""The front door: find a method, check its options, run it."""

import hashlib
import inspect
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_scientist.base.validation import Seed, require_memory, resolve_seed, whole_number
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import ENGINE_OPTIONS, Method, describe_methods, find_method, methods
from pymc_scientist.results.datatree import (
    Draws,
    Spending,
    annotate,
    rehearse_result,
    require_free_names,
    to_datatree,
    with_plain_coords,
)
from pymc_scientist.simulation.setup import EngineOptions


def sample(
    method: str,
    *,
    model: pm.Model | None = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
    progressbar: bool = True,
    **options: Any,
) -> xr.DataTree:
    """Draw from a model's posterior with any registered method.

    Parameters
    ----------
    method : str
        A name from `methods`.
    model : pm.Model, optional
        By default the model in context. It is never changed.
    draws, chains : int
        The shape of the result.
    random_seed : int or numpy.random.Generator, optional
        The same seed gives the same draws, on any number of workers.
    progressbar : bool
    **options
        The method's own options, listed below, and these shared ones.

    Other Parameters
    ----------------
    var_names : sequence of str
        The variables of interest. Likelihood-free methods simulate the other latent variables
        and do not infer them.
    simulations : int
        A hard cap on simulator runs. This and the next options are for likelihood-free methods.
    summary : callable
        Maps one data set (the array, or a dict by name where several variables are observed)
        to a vector. By default a ``pm.Simulator``'s ``sum_stat``, or the raw values.
    table : mapping, DataFrame, or what `simulate` returns
        Runs made elsewhere, by the model's variable names with the run axis first. Then
        ``simulations`` counts new runs on top, and with 0 the simulator is never called.
    cores : int
        Simulate in this many local processes.
    executor : concurrent.futures.Executor, distributed.Client or "external"
        Simulate there. With ``"external"`` the runs are listed in the store for you to make.
    store : str or Path
        A folder in which runs are saved as they finish, and from which they are reused.
    timeout : float
        Seconds after which a run counts as lost and is tried again.
    failures : exception type, or several
        Exceptions that mean a failed outcome of the model, as a NaN output does.

    Returns
    -------
    xarray.DataTree
        ArviZ data. Each variable of ``posterior`` has shape (chains, draws, ...).
    """
    draws, chains = whole_number("draws", draws), whole_number("chains", chains)
    return Fit(method, model, random_seed, progressbar, options).sample(draws, chains)


def train(
    method: str,
    *,
    model: pm.Model | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
    **options: Any,
) -> Estimator:
    """Fit a method's estimator, to be sampled, inspected or saved at no more simulations.

    Parameters
    ----------
    method : str
        A name from `methods` whose ``trains`` is true.
    model, random_seed, progressbar, **options
        As for `sample`.

    Returns
    -------
    Estimator
    """
    if not find_method(method).trains:
        table = methods()
        raise ValueError(
            f"{method!r} has no estimator to train; use `pms.sample`. "
            f"These have one: {', '.join(table.index[table['trains']])}."
        )
    return Fit(method, model, random_seed, progressbar, options).run()


class Fit:
    """One call of a method on a model, with its options checked."""

    def __init__(
        self,
        method: str,
        model: pm.Model | None,
        random_seed: Seed,
        progressbar: bool,
        options: Mapping[str, Any],
        observed: Mapping[str, Any] | None = None,
    ) -> None:
        self.started = time.perf_counter()
        self.method: Method = find_method(method)
        self.method.check_options(options)
        self.options, self.engine_options = dict(options), EngineOptions()
        shared = {name: self.options.pop(name, None) for name in ("var_names", "table")}
        if self.method.needs == "simulator":
            shared["summary"] = self.options.pop("summary", None)
            given = {name: self.options.pop(name) for name in ENGINE_OPTIONS if name in options}
            self.engine_options = EngineOptions(**given)
        if random_seed is None:
            random_seed = self.engine_options.stored_seed()
        self.seed = resolve_seed(random_seed)
        self.rng = np.random.default_rng(self.seed)
        self.problem = Problem(
            pm.modelcontext(model), needs=self.method.needs, progressbar=progressbar, **shared
        )
        if observed is not None:
            self.problem = self.problem.with_data(observed)
        require_free_names(self.problem.structure)
        self.spending = Spending()

    def run(self, **supplied: Any) -> Any:
        """Call the method's function, with the simulator open if it needs one."""
        method, options = self.method, dict(self.options)
        supplied = {
            k: v for k, v in {**supplied, "rng": self.rng}.items() if k in method.parameters
        }
        if method.needs == "likelihood":
            return method.function(self.problem, **supplied, **options)
        budget = options.pop("simulations", method.defaults.get("simulations"))
        if budget is not None or method.defaults.get("simulations") is not None:
            budget = whole_number("simulations", budget, 1 if self.problem.table is None else 0)
        if "simulations" in method.defaults:
            options["simulations"] = budget
        rehearse_result(self.problem)
        with self.problem.simulating(
            self.engine_options,
            seed=self.seed,
            budget=budget,
            method=method.name,
            key=self._key({**method.defaults, **options}),
        ) as engine:
            result = method.function(self.problem, **supplied, **options)
        self.spending = Spending.of(engine, self.problem.summary.labels, self.problem.table)
        if isinstance(result, Estimator):
            result.bind(
                self.problem, method.name, time.perf_counter() - self.started, self.spending
            )
        return result

    def _key(self, options: Mapping[str, Any]) -> str:
        """Equal in every process for calls that would ask for the same runs."""
        described = {
            name: getattr(value, "__qualname__", type(value).__name__) if callable(value) else value
            for name, value in sorted(options.items())
        }
        return hashlib.sha256(repr((self.method.name, self.seed, described)).encode()).hexdigest()

    def sample(self, draws: int, chains: int) -> xr.DataTree:
        """Run the method, and return its answer as ArviZ data."""
        name, problem = self.method.name, self.problem
        require_memory(8 * draws * chains * problem.layout.size, f"{draws * chains:,} draws")
        result = self.run(draws=draws, chains=chains)
        if isinstance(result, Estimator):
            result = result.answer(problem, draws, chains, self.rng)
        if isinstance(result, Draws):
            result = to_datatree(problem, result, name, draws, chains, self.rng)
        elif isinstance(result, xr.DataTree):
            result = with_plain_coords(result)
        else:
            raise TypeError(f"The method {name!r} must return pms.Draws, not {type(result)}.")
        seconds = time.perf_counter() - self.started
        return annotate(result, problem, name, self.seed, seconds, self.spending)


def document_methods() -> None:
    """Let ``help(sample)`` explain the options of each built-in method."""
    sample.__doc__ = (inspect.getdoc(sample) or "") + describe_methods()
