"""Bayesian optimisation for likelihood-free inference (Gutmann and Corander, 2016).

    p(x | theta) = N(x; mean(theta), noise(theta) + the process's own variance)

with a Gaussian process for each of the summaries x, of shape (summaries,). This is the default
form, a synthetic likelihood. The classic form models the discrepancy d(theta) instead.
"""

import numpy as np

from pymc_scientist.base.validation import number_between, one_of, whole_number
from pymc_scientist.densities.conditional import NetworkSettings
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.gaussian_process import ProcessEstimator
from pymc_scientist.learning.gaussian_process import (
    DiscrepancyLearner,
    Kernel,
    SyntheticLikelihoodLearner,
    tabulate,
)
from pymc_scientist.learning.protocols import Learner, Likelihood
from pymc_scientist.learning.vector import VectorLikelihood
from pymc_scientist.numerics.acquisition import Acquisition
from pymc_scientist.numerics.reduction import is_long
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.samplers.rejection import Distance, Metric, check_distance
from pymc_scientist.samplers.surrogate import check_sampler
from pymc_scientist.sequential.acquisition import (
    Acquiring,
    latin_hypercube,
    require_few_parameters,
    round_numbers,
)
from pymc_scientist.sequential.arrays import spec_of, total_runs
from pymc_scientist.sequential.loop import Outcome, Start, run_rounds
from pymc_scientist.simulation.engine import Runs

MOST_SIMULATIONS = 20_000
_FEWEST_FOR_A_NETWORK = 100  # runs


@register("bolfi", needs="simulator", trains=True, tables=True)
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
) -> ProcessEstimator:
    """A Gaussian-process surrogate, for very few simulations and summaries with Gaussian noise.

    Where the noise proves far from Gaussian, a network learns the likelihood from the same runs.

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
    total = whole_number("simulations", total_runs(problem, simulations), 2 + (size + 6) * repeats)
    number_between("simulations", total, 0, MOST_SIMULATIONS)
    points = (simulations - 2) // repeats
    if initial is None:
        initial = max(min(points // 5, 15 * size + 10), size + 6)
    initial = whole_number("initial", initial, 2)
    is_classic = one_of("form", form, ("summaries", "discrepancy")) == "discrepancy"
    if is_classic:
        check_distance(distance, problem.observed)
        epsilon = None if epsilon is None else number_between("epsilon", epsilon, 0)
        kernel = _checked_kernel(kernel)
    elif distance or kernel or epsilon or log_discrepancy:
        raise ValueError(
            "`distance`, `kernel`, `epsilon` and `log_discrepancy` need `form='discrepancy'`."
        )

    # Two runs at one point give away a simulator that fixes its own seed.
    history = [problem.prior_runs(2)] if simulations >= 2 else []
    known = problem.earlier_runs(4000) + ([] if problem.table is None else [problem.table])
    history += known
    missing = min(initial - sum(map(len, known)), problem.simulations_left // repeats)
    if missing > 0:
        theta = np.repeat(latin_hypercube(problem, missing, rng), repeats, axis=0)
        history.append(problem.run_round(theta, "latin hypercube"))
    learner: Learner = SyntheticLikelihoodLearner(
        needs_gaussian_noise=False, keeps_prior_scale=True
    )
    if kernel is not None:
        metric = Metric(problem, Runs.join(history), distance)
        learner = DiscrepancyLearner(metric, kernel, epsilon, log_discrepancy)
    # The classic posterior is only as sure as its kernel, so must not cut any region off.
    proposal = Acquiring("bolfi", rule, repeats, batch_size, truncates=not is_classic)
    spec = spec_of(problem, simulations)
    outcome = run_rounds(problem, spec, [learner], proposal, Start(history), rng)

    surrogate, runs = outcome.fits[learner.name], Runs.join(outcome.history)
    notes = {
        "parameters": (("point", "parameter"), runs.theta),
        "summaries": (("point", "summary"), runs.summaries),
        "round": ("point", round_numbers(outcome.history, "bolfi")),
        "likelihood": "network" if surrogate.not_gaussian else "Gaussian process",
    }
    return ProcessEstimator(
        surrogate=surrogate,
        replacement=_network(outcome, surrogate.not_gaussian, rng),
        terms=outcome.terms,
        sampler=sampler,
        notes=notes,
    )


def _checked_kernel(kernel: Kernel | None) -> Kernel:
    if not callable(kernel):
        return one_of("kernel", kernel or "threshold", ("threshold", "exp", "gaussian"))
    tabulate(kernel, np.array([0.5, 1.0]))
    return kernel


def _network(
    outcome: Outcome, not_gaussian: list[str] | None, rng: np.random.Generator
) -> Likelihood | None:
    """A likelihood of any shape, if the noise of some summaries is not Gaussian."""
    if not not_gaussian:
        return None
    data = outcome.data
    if len(data) < _FEWEST_FOR_A_NETWORK:
        raise UnsupportedModel(
            f"'bolfi' assumes Gaussian noise, but that of {not_gaussian[0]} is far from it, and "
            f"{len(data)} runs near the posterior are too few to learn its shape. Use 'auto' with "
            "more `simulations`; it reuses these runs if they are in a `store`."
        )
    network = NetworkSettings("auto", "autoregressive", curved=True)
    reduce = is_long(data.spec.length, data.spec.size)
    return VectorLikelihood.fit(data, network, rng, reduce=reduce)
