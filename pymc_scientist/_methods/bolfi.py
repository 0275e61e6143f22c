"""Bayesian optimisation for likelihood-free inference (Gutmann and Corander, 2016).

The classic form models the discrepancy d(theta) with a Gaussian process. The default form
models each summary, with its noise, and uses the Gaussian likelihood
N(observed; mean(theta), noise(theta) + the process's own variance): it keeps the direction of
each miss, which a discrepancy throws away.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_scientist.base.validation import number_between, one_of, whole_number
from pymc_scientist.errors import warn
from pymc_scientist.estimators.likelihood import check_sampler
from pymc_scientist.estimators.readings import (
    DiscrepancyReading,
    SummaryReading,
    far_from_gaussian,
    noise_near,
)
from pymc_scientist.estimators.rounds import Region
from pymc_scientist.estimators.search import latin_hypercube, require_few_parameters, search
from pymc_scientist.estimators.surfaces import Inputs, Surrogate
from pymc_scientist.numerics.acquisition import Acquisition
from pymc_scientist.numerics.features import Features
from pymc_scientist.numerics.reduction import is_long
from pymc_scientist.numerics.success import SuccessModel
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.samplers.rejection import Distance, Metric, check_distance
from pymc_scientist.simulation.engine import Runs

MOST_SIMULATIONS = 20_000
_SPECK = 0.03  # of the prior's mass
Kernel = str | Callable[[np.ndarray], np.ndarray]


@register("bolfi", needs="simulator", trains=True)
def bolfi(
    problem: Problem,
    *,
    rng: np.random.Generator,
    simulations: int = 200,
    form: str = "summaries",
    initial: int | None = None,
    acquisition: str = "uncertainty",
    kappa: float = 1.96,
    xi: float = 0.01,
    batch_size: int | None = None,
    repeats: int = 1,
    distance: Distance | None = None,
    kernel: Kernel | None = None,
    epsilon: float | None = None,
    log_discrepancy: bool = False,
    sampler: str = "tempered",
) -> Surrogate:
    """A Gaussian-process surrogate, for very few simulations and summaries with bell-shaped noise.

    Parameters
    ----------
    simulations : int
        At most 20,000.
    form : {"summaries", "discrepancy"}
    initial : int, optional
        Points in the Latin-hypercube start. By default up to a fifth of all.
    acquisition : {"uncertainty", "lcb", "ei", "pi"}
        The first targets the posterior's uncertainty; the others seek the optimum.
    kappa, xi : float
        The weight on exploring, for "lcb" and for "ei" and "pi".
    batch_size : int, optional
        Points a round, simulated in parallel. By default about a third of those so far.
    repeats : int
        Simulations at each point, which the process averages.
    distance : callable, optional
        As for ``abc``. This and the next three are for the form "discrepancy".
    kernel : {"threshold", "exp", "gaussian"} or callable
        From discrepancy to log likelihood: the log chance of falling under ``epsilon`` (the
        default), ``-d / 2``, ``-(d / epsilon) ** 2 / 2``, or a function of an array.
    epsilon : float, optional
        By default the least predicted discrepancy.
    log_discrepancy : bool
        Model the discrepancy's logarithm.
    sampler : {"tempered", "mcmc", "importance", "nested"}
    """
    rule, size = Acquisition(acquisition, kappa, xi), problem.layout.size
    check_sampler(sampler)
    require_few_parameters(problem, "bolfi")
    repeats = whole_number("repeats", repeats)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    whole_number("simulations", simulations, 2 + (size + 6) * repeats)
    number_between("simulations", simulations, 0, MOST_SIMULATIONS)
    points = (simulations - 2) // repeats
    initial = (
        max(min(points // 5, 15 * size + 10), size + 6)
        if initial is None
        else whole_number("initial", initial, 2)
    )
    fitter = _Fitter(problem, Inputs.of(problem), rng)
    if one_of("form", form, ("summaries", "discrepancy")) == "discrepancy":
        check_distance(distance, problem.observed)
        if epsilon is not None:
            epsilon = number_between("epsilon", epsilon, 0)
        if callable(kernel):
            _tabulate(kernel, np.array([0.5, 1.0]))
        else:
            kernel = one_of("kernel", kernel or "threshold", ("threshold", "exp", "gaussian"))
        fitter.discrepancy = _Discrepancy(distance, kernel, epsilon, log_discrepancy)
    elif distance or kernel or epsilon or log_discrepancy:
        raise ValueError(
            "`distance`, `kernel`, `epsilon` and `log_discrepancy` need `form='discrepancy'`."
        )

    history = [problem.prior_runs(2), *problem.earlier_runs(4000)]
    if (
        missing := min(initial - sum(map(len, history[1:])), problem.simulations_left // repeats)
    ) > 0:
        start = np.repeat(latin_hypercube(problem, missing, rng), repeats, axis=0)
        history.append(problem.run_round(start, "latin hypercube"))
    surrogate = search(
        problem,
        history,
        fitter,
        rule,
        rng,
        name="bolfi",
        runs_a_point=repeats,
        batch_size=batch_size,
    )
    runs, acquired = Runs.join(history), [part.proposal == "bolfi" for part in history]
    surrogate.sampler = sampler
    surrogate.notes = {
        "parameters": (("point", "parameter"), runs.theta),
        "summaries": (("point", "summary"), runs.summaries),
        "round": ("point", np.repeat(np.cumsum(acquired) * acquired, list(map(len, history)))),
    }
    return surrogate


@dataclass
class _Discrepancy:
    distance: Distance | None
    kernel: Kernel
    epsilon: float | None
    log: bool

    def reading(self, predicted: np.ndarray) -> DiscrepancyReading:
        """The likelihood, given the modelled quantity at the evaluated points."""
        undo = np.exp if self.log else np.asarray
        least, reach = predicted.min(), np.ptp(predicted) + 1e-300
        if self.kernel == "threshold":
            given = self.epsilon and (np.log(self.epsilon) if self.log else self.epsilon)
            return DiscrepancyReading(least if given is None else given, None)
        width = self.epsilon or max(float(undo(least)), 1e-3 * float(np.median(undo(predicted))))
        kernels = {"exp": lambda d: -d / 2, "gaussian": lambda d: -((d.clip(0) / width) ** 2) / 2}
        function = self.kernel if callable(self.kernel) else kernels[self.kernel]
        knots = least + 1e-5 * reach * np.sinh(np.linspace(-12, 13, 4001))
        values = undo(knots) if function is kernels["exp"] else undo(knots).clip(1e-300)
        return DiscrepancyReading(0.0, np.array([knots, _tabulate(function, values)]))


def _tabulate(kernel: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        table = np.array([kernel(value) for value in values], float).reshape(len(values))
    return np.nan_to_num(table, nan=-1e300, neginf=-1e300)


@dataclass
class _Fitter:
    """Turns the runs so far into a surrogate."""

    problem: Problem
    inputs: Inputs
    rng: np.random.Generator
    discrepancy: _Discrepancy | None = None
    features: Features | None = None
    metric: Metric | None = None

    def __call__(
        self, history: list[Runs], previous: Surrogate | None, region: Region | None
    ) -> Surrogate | None:
        from pymc_scientist.numerics.gp_fitting import fit_gaussian_processes

        runs, size = Runs.join(history), self.problem.layout.size
        if runs.ok.sum() < size + 4:
            return None
        if self.discrepancy is not None:  # its posterior is only as sure as its kernel
            region = None
        elif previous is not None:
            region = previous.region
        if region is not None and self._needs_focus(region):
            runs = runs[region.near(self.problem, runs)]
            if previous is None:
                self.inputs = Inputs.of(self.problem, focus=runs.theta)
        y = self._targets(runs[runs.ok], relearn=previous is None)
        ok = runs.ok.copy()
        ok[ok] = np.isfinite(y).all(1)
        inputs, y = self.inputs(runs.theta), y[np.isfinite(y).all(1)]
        if len(y) < size + 4 or not y.size:
            return None
        if previous is not None:
            return replace(previous, process=previous.process.conditioned(inputs[ok], y))
        iterations = 25 if self.problem.simulations_left else 80
        process = fit_gaussian_processes(inputs[ok], size, y, self.rng, iterations=iterations)
        success = SuccessModel.fit(inputs[:, :size], ok, self.rng)
        if self.discrepancy is not None:
            reading = self.discrepancy.reading(process.predict(inputs[ok]).mean[:, 0])
            name = "log discrepancy" if self.discrepancy.log else "discrepancy"
            return Surrogate(self.inputs, process, reading, [name], None, success)
        features = self.features
        assert features is not None
        observed = features(self.problem.observed[None])[0]
        names = features.names(self.problem.summary.labels)
        near, residuals = noise_near(process, inputs[ok], y, observed)
        if not self.problem.simulations_left and (odd := far_from_gaussian(residuals)):
            warn(
                f"The noise in {names[odd[0]]} is far from Gaussian, as 'bolfi' assumes, so the "
                "posterior may have the wrong shape. Use 'auto', which can reuse these runs from "
                "a `store`."
            )
        summary = SummaryReading.of(observed, near, residuals)
        units = features.reduced_scaler or features.scaler
        return Surrogate(self.inputs, process, summary, names, units, success, region=region)

    def _needs_focus(self, region: Region) -> bool:
        """A fit across the whole prior cannot resolve a speck of it, or learn sharp summaries."""
        prior = self.problem.sample_prior(2000, np.random.default_rng(0))
        is_speck = np.mean(region.log_weight(self.problem, prior) == 0) < _SPECK
        return is_speck or is_long(len(self.problem.observed), self.problem.layout.size)

    def _targets(self, runs: Runs, relearn: bool) -> np.ndarray:
        if self.discrepancy is not None:
            self.metric = self.metric or Metric(self.problem, runs, self.discrepancy.distance)
            values = self.metric(runs.summaries)[:, None]
            if not self.discrepancy.log:
                return values
            return np.log(np.maximum(values, values[values > 0].min(initial=1.0) / 2))
        if not relearn and self.features is not None:
            return self.features(runs.summaries)
        long = is_long(len(self.problem.observed), self.problem.layout.size)
        points = self.inputs.scaler(runs.theta)
        self.features, y = Features.fit(runs.summaries, points, reduce=long)
        return y
