"""A model as a method sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pymc as pm

from pymc_scientist.base.layout import Layout
from pymc_scientist.base.progress import Advance, progress_bar
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.compiled import Source, compile_model
from pymc_scientist.problem.fingerprint import array_digest
from pymc_scientist.problem.forward_start import require_forward_start
from pymc_scientist.problem.prior import PriorStream
from pymc_scientist.problem.reach import require_data_in_reach
from pymc_scientist.problem.rebuilding import rebuild
from pymc_scientist.problem.sensitivity import require_sensitive_summary
from pymc_scientist.problem.summaries import Summary
from pymc_scientist.problem.table import read_table
from pymc_scientist.problem.trials import independent_trials
from pymc_scientist.simulation.engine import Engine, Runs
from pymc_scientist.simulation.identity import Fingerprint
from pymc_scientist.simulation.seeds import WatchedRun, check_randomness
from pymc_scientist.simulation.setup import Call, EngineOptions, open_engine

Needs = Literal["likelihood", "simulator", "solver"]
_FAIR_TRIAL = 20  # prior runs, after which a method cannot go on if all have failed
_ALL_ALIKE = 100  # prior runs, after which it cannot go on if all have one summary


class Problem:
    """A PyMC model as functions of arrays. `pymc_scientist.sample` makes one for the method.

    Parameters travel as a float matrix ``theta`` of shape (n, parameters), in the model's own
    units; `layout` says which columns belong to which variable.

    Parameters
    ----------
    model : pm.Model
    needs : {"likelihood", "simulator"}
        The one route to the data that this problem opens.
    var_names : sequence of str, optional
    summary : callable, optional
    progressbar : bool
    table : optional
        Runs made elsewhere, in any form that `pymc_scientist.sample` takes.

    Attributes
    ----------
    data : dict of str to ndarray
        The observed data, by variable, with NaN where a value is missing.
    var_names : list of str
    progressbar : bool
    table : Runs or None
        The table's runs, for a method registered with ``tables=True``. Their ``proposal`` is
        ``"prior"`` if they follow it, and otherwise ``"table"``, whose density is unknown.
    """

    def __init__(
        self,
        model: pm.Model,
        *,
        needs: Needs = "simulator",
        var_names: Sequence[str] | None = None,
        summary: Callable[..., Any] | None = None,
        progressbar: bool = False,
        table: Any = None,
    ) -> None:
        self.users_model, self.needs, self.progressbar = model, needs, progressbar
        self.var_names = [var_names] if isinstance(var_names, str) else list(var_names or ())
        self.compiled = compile_model(model, self.var_names, needs == "simulator")
        self.source: Source = self.compiled
        self.structure = self.compiled.structure
        self.data = self.structure.data
        if not self.data and not self.structure.potentials:
            raise ValueError(
                "The model has no observed variable, so there is no posterior to find. "
                "Pass `observed=` to one, or draw from the prior with `pms.simulate`."
            )
        if needs == "likelihood":
            self.structure.require_likelihood()
        else:
            self.structure.require_forward_model()
            self.summary = Summary(self.structure, summary)
        self.table: Runs | None = None
        if table is not None:
            self.table = read_table(table, model, self.compiled, self.summary)
        self._engine: Engine | None = None
        self.fingerprint: Fingerprint | None = None  # of the simulator, when it was last opened

    def with_data(self, observed: Mapping[str, Any]) -> "Problem":
        """The same problem for one other data set of the same shape."""
        layout, other = self.structure.data_layout, copy(self)
        matrix = self.structure.data_matrix(observed)
        if len(matrix) != 1:
            raise ValueError(f"Expected one data set, of shapes {layout.describe()}.")
        other.data = layout.unpack(matrix[0])
        for stale in ("observed", "model"):
            other.__dict__.pop(stale, None)
        return other

    @cached_property
    def model(self) -> pm.Model:
        """The PyMC model, observing this problem's data."""
        if self.data is self.structure.data:
            return self.users_model
        return rebuild(self.users_model, {}, self.data)

    @property
    def layout(self) -> Layout:
        """The parameters' ``names``, ``labels``, ``columns``, ``size`` and ``unpack``."""
        return self.structure.layout

    def progress(self, description: str, total: float | None) -> AbstractContextManager[Advance]:
        """A progress bar, if the user wants one; it yields a function that advances it."""
        return progress_bar(description, total, self.progressbar, transient=True)

    # The prior

    def sample_prior(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Independent prior draws, shape (n, parameters)."""
        return self.compiled.prior.sample(n, rng)

    def log_prior(self, theta: np.ndarray) -> np.ndarray:
        """Map (n, parameters) to (n,); minus infinity outside the support."""
        return self.compiled.prior.log_density(self.layout.as_matrix(theta))

    @property
    def prior_has_density(self) -> bool:
        """Whether `log_prior` exists. A black box has none, and nor has a point mass."""
        return self.compiled.prior.has_density

    def require_prior_density(self) -> None:
        """Refuse a prior that can only be drawn from."""
        self.compiled.prior.require_density()

    def log_potential(self, theta: np.ndarray) -> np.ndarray:
        """The sum of the model's Potentials, which the prior and the simulator leave out: (n,).

        The library weights a likelihood-free method's `Draws` by it, unless they say that they
        include it.
        """
        return self.compiled.log_potential(self.layout.as_matrix(theta))

    # The unconstrained space

    @property
    def is_integer(self) -> np.ndarray:
        """Which unconstrained coordinates are rounded on the way back, shape (dimensions,)."""
        return self.compiled.prior.space.is_integer

    def to_unconstrained(
        self, theta: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Map (n, parameters) to (n, dimensions).

        With ``rng``, integers are spread evenly over the unit interval that rounds to them.
        """
        points = self.compiled.prior.space.forward(self.layout.as_matrix(theta))
        if rng is not None:
            points[:, self.is_integer] += rng.random((len(points), self.is_integer.sum())) - 0.5
        return points

    def from_unconstrained(self, points: np.ndarray) -> np.ndarray:
        """Map (n, dimensions) to (n, parameters)."""
        return self.compiled.prior.space.backward(points)[0]

    def log_jacobian(self, points: np.ndarray) -> np.ndarray:
        """Of `from_unconstrained`: (n, dimensions) to (n,)."""
        return self.compiled.prior.space.backward(points)[1]

    def prior_points(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Prior draws in the unconstrained space, shape (n, dimensions)."""
        return self.to_unconstrained(self.sample_prior(n, rng), rng)

    def prior_at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The parameters at unconstrained points, and the log prior density of the points (n,)."""
        theta, log_jacobian = self.compiled.prior.space.backward(points)
        with np.errstate(invalid="ignore"):
            log_density = self.log_prior(theta) + log_jacobian
        return theta, np.where(np.isfinite(log_density), log_density, -np.inf)

    # The likelihood

    def log_likelihood(self, theta: np.ndarray) -> np.ndarray:
        """Map (n, parameters) to (n,). Potentials count as part of the likelihood."""
        if self.needs != "likelihood":
            raise RuntimeError("A method registered with needs='simulator' has no likelihood.")
        return self.compiled.likelihood(self.layout.as_matrix(theta), self.data)

    def linear_residuals(self, theta: np.ndarray) -> np.ndarray:
        """Each variable's distance from its mean in standard deviations: (n, parameters) to (n, r).

        Refuses unless the model is linear-Gaussian, so that these are affine in the parameters.
        """
        if self.needs != "likelihood":
            raise RuntimeError("A method registered with needs='simulator' has no likelihood.")
        values = [*self.layout.unpack(theta).values(), *self.data.values()]
        parts = self.compiled.whitened_residuals(len(theta), *values)
        return np.hstack([part.reshape(len(theta), -1) for part in parts])

    def require_pymc_sampler(self, *, from_prior_draws: bool) -> None:
        """Refuse a model that PyMC's samplers, or those that start from prior draws, get wrong."""
        self.structure.require_no_point_mass()
        if from_prior_draws:
            require_forward_start(self.compiled)

    # The simulator

    @cached_property
    def observed(self) -> np.ndarray:
        """The summaries of the observed data, shape (summaries,)."""
        return self.summary.of_data(self.data)[0]

    @property
    def summary_labels(self) -> list[str]:
        """A name for each of the summaries."""
        return self.summary.labels

    @property
    def is_raw(self) -> bool:
        """Whether the summaries are simply the observed values themselves."""
        return self.summary.is_raw

    @property
    def summary_columns(self) -> dict[str, np.ndarray]:
        """For each observed variable, in its shape, the summary that holds each entry.

        A missing entry has -1. Summaries that are not raw count as one variable, ``"summary"``.
        """
        if not self.is_raw:
            return {"summary": np.arange(len(self.observed))}
        layout, missing = self.structure.data_layout, self.structure.missing
        index = np.where(missing, -1, np.cumsum(~missing) - 1)
        return {
            slot.name: index[layout.columns[slot.name]].reshape(slot.shape) for slot in layout.slots
        }

    @property
    def covariates(self) -> dict[str, np.ndarray]:
        """The model's ``pm.Data``, other than its observed values."""
        return dict(self.structure.constant_data)

    def identical_rows(self, declared: bool | None = None) -> int:
        """How many independent, identically distributed rows the data have; 1 if none are known.

        The graph decides, unless the user has ``declared`` it.
        """
        return independent_trials(self.structure, self.is_raw, declared)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("Only a running method with needs='simulator' can simulate.")
        return self._engine

    @property
    def simulations_left(self) -> int:
        """How many more runs the budget allows."""
        return self.engine.remaining

    @property
    def workers(self) -> int:
        """How many runs can be made at once."""
        return self.engine.workers

    def table_from_prior(self, method: str) -> Runs | None:
        """`table`, for a method that needs prior draws; refuses a table from elsewhere."""
        if self.table is not None and self.table.proposal != "prior":
            raise UnsupportedModel(
                f"{method!r} needs runs from the prior, and the table's parameters do not follow "
                "it. Use 'auto' or 'nle', which learn the likelihood from runs of any origin."
            )
        return self.table

    def simulate(self, theta: np.ndarray) -> np.ndarray:
        """Run the simulator once at each row: (n, parameters) to (n, summaries).

        The row of a failed run is NaN.
        """
        theta = self._admit(theta)
        return self.engine.fulfil(self.engine.ledger.given(theta)).summaries

    def prior_runs(self, n: int) -> Runs:
        """The next ``n`` runs from the prior. A store shares these between all methods."""
        self.engine.admit(n)
        runs = self.engine.fulfil(self.engine.ledger.prior(n, self._prior_stream))
        if self.engine.tally.seen >= _FAIR_TRIAL:
            self.engine.require_success()
        self._require_variation(_ALL_ALIKE)
        return runs

    def _require_variation(self, enough: int) -> None:
        """Refuse summaries that were the same in all runs, once there are ``enough`` of them."""
        tally = self.engine.tally
        successes = tally.seen - tally.failed
        failures_inform = tally.failed > 0 and self.summary.is_raw
        if successes >= enough and not tally.varies and not failures_inform:
            raise UnsupportedModel(
                f"All {successes:,} runs have the same summary, so they say nothing of the "
                "parameters. Check the `summary` and the simulator; if other outcomes are only "
                "rare, raise `simulations` or narrow the prior."
            )

    def run_round(
        self, theta: np.ndarray, proposal: str, log_proposal: np.ndarray | None = None
    ) -> Runs:
        """Simulate one round of a sequential method.

        Parameters
        ----------
        theta : ndarray, shape (n, parameters)
        proposal : str
            A name for where they came from.
        log_proposal : ndarray, shape (n,), optional
            The log of the proposal's density over the prior's, up to a constant.

        Returns
        -------
        Runs
            Use its ``theta``: a call that resumes gets the stored round back.
        """
        theta = self._admit(theta)
        density = np.full(len(theta), np.nan) if log_proposal is None else log_proposal
        return self.engine.fulfil(self.engine.ledger.round(theta, proposal, density))

    def earlier_runs(
        self,
        limit: int,
        *,
        with_density: bool = False,
        same_data: bool = False,
        proposals: Sequence[str] | None = None,
    ) -> list[Runs]:
        """Up to ``limit`` runs that earlier calls left in the store. Ask once, after `prior_runs`.

        Rounds that were aimed at the same data count towards the budget, so a larger budget
        adds to them. ``with_density`` keeps to rounds whose ``log_proposal`` is known,
        ``same_data`` to those aimed at these data, and ``proposals`` to those of some names.
        """
        runs = []
        for request in self.engine.ledger.earlier(limit, proposals):
            unknown = request.proposal != "prior" and np.isnan(request.log_proposal).any()
            affordable = request.finished.all() or len(request.runs) <= self.simulations_left
            if affordable and not (with_density and unknown) and (request.charged or not same_data):
                runs.append(self.engine.fulfil(request))
        return runs

    def _admit(self, theta: np.ndarray) -> np.ndarray:
        theta = self.layout.as_matrix(theta)
        if not np.isfinite(theta).all():
            raise ValueError("Parameters to simulate must be finite.")
        self.engine.admit(len(theta))
        return theta

    @contextmanager
    def simulating(
        self, options: EngineOptions, *, seed: int, budget: int | None, method: str, key: str
    ) -> Iterator[Engine]:
        """Open the simulator for the length of one call of a method."""
        prior, simulator, call = self.source.prior, self.source.simulator, None
        key += array_digest(self.observed)
        if self.table is not None:
            key += array_digest(self.table.theta) + array_digest(
                np.nan_to_num(self.table.summaries)
            )
        require_sensitive_summary(self.summary, self.structure.data_layout, self.data)
        self.fingerprint = self.source.fingerprint()
        if options.store is not None:
            data = array_digest(self.structure.data_matrix(self.data))
            call = Call(self.source.identity(), key, method, data)
        with open_engine(
            simulator,
            self._summarise,
            options,
            seed=seed,
            budget=budget,
            progressbar=self.progressbar,
            call=call,
            fingerprint=self.fingerprint,
            check_watched=self._check_watched,
        ) as self._engine:
            self._prior_stream = PriorStream(
                prior, self._engine.ledger.seed, simulator.has_black_box
            )
            try:
                if self.table is not None:
                    self._engine.count(self.table, charged=False)
                    self._engine.require_success()
                self._prepare(self._engine)
                yield self._engine
                self._engine.require_success()
                self._require_variation(_FAIR_TRIAL)
            finally:
                self._engine = None

    def _summarise(self, outputs: np.ndarray) -> np.ndarray:
        return self.summary(outputs)

    def _check_watched(self, first: WatchedRun, second: WatchedRun) -> None:
        check_randomness(first, second)

    def _prepare(self, engine: Engine) -> None:
        engine.missing = self.structure.missing
        if self.table is not None and engine.budget == 0:
            self._require_variation(_FAIR_TRIAL)
            require_data_in_reach(self.table, self.observed)
