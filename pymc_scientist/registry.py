"""The methods that `pymc_scientist.sample` can run, built in or from other packages."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from importlib.metadata import EntryPoint, entry_points
from typing import Any, get_args

import pandas as pd

from pymc_scientist.base.validation import check_keywords, one_of, true_or_false
from pymc_scientist.errors import warn
from pymc_scientist.problem.problem import Needs
from pymc_scientist.simulation.setup import EngineOptions

ENTRY_POINT_GROUP = "pymc_scientist.methods"
ENGINE_OPTIONS = tuple(option.name for option in fields(EngineOptions))
_SUPPLIED = ("draws", "chains", "rng")
_SWITCHES = (bool | None, "bool | None")
_RESERVED = (
    "posterior",
    "prior",
    "sample_stats",
    "observed_data",
    "constant_data",
    "failed_runs",
    "misspecification",
    "approximation_error",
)


@dataclass(frozen=True)
class Method:
    """A registered function, and what it needs and gives."""

    name: str
    function: Callable[..., Any]
    needs: Needs
    evidence: bool
    trains: bool
    tables: bool = False

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.function).parameters.items())[1:])

    @property
    def defaults(self) -> dict[str, Any]:
        """The method's own options."""
        return {
            name: parameter.default
            for name, parameter in self.parameters.items()
            if name not in _SUPPLIED and parameter.kind is not parameter.VAR_KEYWORD
        }

    @property
    def passes_options_on(self) -> bool:
        return any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())

    @property
    def known_options(self) -> set[str]:
        """Its own options, and the shared ones that apply to it."""
        running = ("simulations", "table", *ENGINE_OPTIONS)
        shared = {"likelihood": (), "simulator": ("summary", *running), "solver": running}
        return {*self.defaults, "var_names", *shared[self.needs]}

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse an unknown or missing option, and a switch that is not True or False."""
        if options.get("table") is not None and not self.tables:
            able = ", ".join(repr(name) for name, m in sorted(_METHODS.items()) if m.tables)
            raise ValueError(f"{self.name!r} cannot use a `table` of runs. These can: {able}.")
        if not self.passes_options_on:
            known = self.known_options | {"model", "draws", "chains", "random_seed", "progressbar"}
            check_keywords(self.name, options, extra=known)
        for name, default in self.defaults.items():
            if default is inspect.Parameter.empty and name not in options:
                raise TypeError(f"{self.name!r} needs the option {name!r}.")
            is_switch = isinstance(default, bool) or self.parameters[name].annotation in _SWITCHES
            if is_switch and options.get(name, default) is not default:
                true_or_false(name, options[name])


_METHODS: dict[str, Method] = {}


def register[F: Callable[..., Any]](
    name: str, *, needs: Needs, evidence: bool = False, trains: bool = False, tables: bool = False
) -> Callable[[F], F]:
    """Add a method to the registry, as a decorator.

    The function takes a `Problem`, then by keyword any of ``draws``, ``chains`` and ``rng``,
    and its own options. It returns `Draws`.

    Parameters
    ----------
    name : str
        What users pass to `sample`.
    needs : {"likelihood", "simulator", "solver"}
        The last is the route of ``emulate``, on which runs give a deterministic solver's outputs.
    evidence : bool
        Whether its `Draws` carry the log evidence.
    trains : bool
        Whether it returns an `Estimator` in place of draws, and so works with `train`.
    tables : bool
        Whether it reads ``problem.table``, and so takes ``table=``, also with ``simulations=0``.
    """
    if tables and needs == "likelihood":
        raise ValueError("Only a method with needs='simulator' can use tables of runs.")
    one_of("need", needs, get_args(Needs))
    if not isinstance(name, str) or not name or "/" in name or name in _RESERVED:
        raise ValueError(f"{name!r} cannot name a method, as it must also name a result's group.")

    def add(function: F) -> F:
        # A module may replace its own method, as a notebook cell that is run again does.
        if name in _METHODS and _METHODS[name].function.__module__ != function.__module__:
            raise ValueError(
                f"The method {name!r} is already registered by "
                f"{_METHODS[name].function.__module__}. Choose another name."
            )
        _METHODS[name] = Method(name, function, needs, evidence, trains, tables)
        return function

    return add


def _unloaded() -> dict[str, EntryPoint]:
    return {e.name: e for e in entry_points(group=ENTRY_POINT_GROUP) if e.name not in _METHODS}


def _load(entry: EntryPoint) -> None:
    try:
        entry.load()
    except (Exception, SystemExit) as error:
        raise ImportError(
            f"The plugin {entry.name!r} ({entry.value}) is broken: {error!r}"
        ) from error
    if entry.name not in _METHODS:
        raise ImportError(f"The plugin {entry.value} does not register a method {entry.name!r}.")


def find_method(name: str) -> Method:
    """The method of that name. Only its own plugin is imported."""
    if not isinstance(name, str) or name not in _METHODS:
        plugins = _unloaded()
        _load(plugins[one_of("method", name, {*_METHODS, *plugins})])
    return _METHODS[name]


def methods() -> pd.DataFrame:
    """The registered methods, those of installed plugins included.

    Returns
    -------
    pandas.DataFrame
        Indexed by name: what each ``needs``, whether it gives ``evidence``, ``trains`` an
        estimator and takes ``tables`` of runs, a ``description``, its ``options`` with their
        defaults, and its ``function``, on which ``help`` explains the options.
    """
    for entry in _unloaded().values():
        try:
            _load(entry)
        except ImportError as error:
            warn(str(error))
    rows = {
        name: {
            "needs": method.needs,
            "evidence": method.evidence,
            "trains": method.trains,
            "tables": method.tables,
            "description": (inspect.getdoc(method.function) or "").partition("\n")[0],
            "options": method.defaults,
            "function": method.function,
        }
        for name, method in sorted(_METHODS.items())
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def describe_methods() -> str:
    """The docstrings of the methods registered so far, for ``help(sample)``."""
    return "".join(
        f"\n\nMethod {name!r}: {inspect.getdoc(method.function)}"
        for name, method in sorted(_METHODS.items())
    )
