"""Likelihood-free inference by ratio estimation (Thomas and others, 2022).

    log p(x | theta) / p(x) = the log odds that x came from theta, and not from the prior predictive

At each parameter value a logistic regression on the summaries x, of shape (summaries,), gives
those odds. A Gaussian process smooths these values.

Only the prior predictive near the data matters, so after a pilot from the prior it is drawn by
importance sampling, which puts many more of its runs there.
"""

from dataclasses import replace

import numpy as np

from pymc_scientist.base.validation import one_of, require_memory, whole_number
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.gaussian_process import ProcessEstimator
from pymc_scientist.learning.gaussian_process import Inputs, ProcessLikelihood
from pymc_scientist.learning.ratio import FEWEST_RUNS, RatioLearner
from pymc_scientist.numerics.acquisition import Acquisition
from pymc_scientist.numerics.features import Features
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.reduction import is_long
from pymc_scientist.numerics.weights import normalise
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.samplers.rejection import Metric, adjusted, propose
from pymc_scientist.samplers.surrogate import check_sampler
from pymc_scientist.sequential.acquisition import (
    Acquiring,
    latin_hypercube,
    require_few_parameters,
    round_numbers,
)
from pymc_scientist.sequential.arrays import spec_of
from pymc_scientist.sequential.loop import Start, run_rounds
from pymc_scientist.simulation.engine import Runs

_MOST_SUMMARIES = 16  # beyond which their products would be too many features
_MARGINAL = "lfire marginal"


@register("lfire", needs="simulator", trains=True)
def lfire(
    problem: Problem,
    *,
    rng: np.random.Generator,
    simulations: int = 10_000,
    mode: str = "surrogate",
    n_theta: int | None = None,
    n_marginal: int | None = None,
    degree: int = 2,
    acquisition: str = "uncertainty",
    kappa: float = 1.96,
    xi: float = 0.01,
    batch_size: int | None = None,
    sampler: str = "tempered",
) -> ProcessEstimator:
    """Likelihood ratios from sparse logistic regressions, which also pick the useful summaries.

    Parameters
    ----------
    simulations : int
    mode : {"surrogate", "grid"}
        Acquire the parameter values in rounds, or take them from a grid over the region that
        the pilot finds. A grid takes one or two parameters.
    n_theta : int, optional
        Runs at each parameter value. By default about the root of the budget.
    n_marginal : int, optional
        Runs from the prior predictive, pilot included. By default 40% of the budget.
    degree : {1, 2}
        Whether products of the summaries are features too.
    acquisition, kappa, xi, batch_size, sampler
        As for ``bolfi``.
    """
    rule, size = Acquisition(acquisition, kappa, xi), problem.layout.size
    check_sampler(sampler)
    require_few_parameters(problem, "lfire")
    if one_of("mode", mode, ("surrogate", "grid")) == "grid" and size > 2:
        raise UnsupportedModel(
            f"A grid takes one or two parameters, and {problem.layout.names} make {size}. "
            "Use `mode='surrogate'`."
        )
    if degree not in (1, 2):
        raise ValueError(f"`degree` must be 1 or 2, not {degree!r}.")
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    if n_marginal is None:
        n_marginal = max(100, int(0.4 * simulations))
    if n_theta is None:
        n_theta = max(20, int(np.sqrt(2 * simulations / size)))
    n_marginal = whole_number("n_marginal", n_marginal, 50)
    n_theta = whole_number("n_theta", n_theta, FEWEST_RUNS)
    whole_number("simulations", simulations, n_marginal + (3 * size + 5) * n_theta)
    require_memory(6 * simulations * (size + len(problem.observed)), f"{simulations:,} runs")

    pilot = problem.prior_runs(int(0.4 * n_marginal))
    earlier = problem.earlier_runs(
        10 * simulations, same_data=True, proposals=(_MARGINAL, "lfire", "lfire start")
    )
    marginal = [runs for runs in earlier if runs.proposal == _MARGINAL]
    history = [runs for runs in earlier if runs.proposal != _MARGINAL]
    rough = _rough_posterior(problem, pilot, rng)
    missing = n_marginal - len(pilot) - sum(map(len, marginal))
    if (missing := min(missing, problem.simulations_left)) > 0:
        theta, log_proposal = propose(problem, rough.widened(2.2), missing, 0.15, rng)
        marginal.append(problem.run_round(theta, _MARGINAL, log_proposal))
    spec = spec_of(problem, simulations)
    inputs = Inputs.of(spec.prior.values, propose(problem, rough.widened(2), 1000, 1e-9, rng)[0])
    learner = _learner_against(problem, marginal or [pilot], inputs, degree)

    points, box = problem.simulations_left // n_theta, None
    if mode == "grid" and points >= 2**size:
        start, box = _grid(problem, rough, points, rng)
    elif not history:
        count = max(points // 3, min(points, 3 * size + 5))
        near = propose(problem, rough.widened(1.5), count - count // 4, 1e-9, rng)[0]
        start = np.vstack([latin_hypercube(problem, count // 4, rng), near])
    else:
        start = np.empty((0, size))
    if len(start):
        history.append(problem.run_round(np.repeat(start, n_theta, axis=0), "lfire start"))
    each = n_theta if mode == "surrogate" else simulations  # a grid leaves nothing to acquire
    proposal = Acquiring("lfire", rule, each, batch_size, truncates=False)
    outcome = run_rounds(problem, spec, [learner], proposal, Start(history), rng)

    surrogate, notes = outcome.fits[learner.name], learner.notes(spec.labels)
    _check_scatter(surrogate, notes["parameters"][1])
    rounds = round_numbers(outcome.history, "lfire")[Runs.join(outcome.history).ok]
    notes["round"] = ("point", rounds[list(learner.estimates)])
    terms = replace(outcome.terms, box=box)
    return ProcessEstimator(surrogate=surrogate, terms=terms, sampler=sampler, notes=notes)


def _check_scatter(surrogate: ProcessLikelihood, theta: np.ndarray) -> None:
    """Near the peak, the classifiers should agree with the smooth surface through them."""
    prediction = surrogate.process.predict(surrogate.inputs(theta))
    peak = np.argsort(prediction.mean[:, 0])[-max(3, len(theta) // 4) :]
    if (scatter := np.sqrt(np.median(prediction.noise[peak]))) > 1.5:
        raise UnsupportedModel(
            f"The log ratios of 'lfire' scatter by {scatter:.1f} near their peak, too much to fix "
            "the posterior. Raise `simulations`, give fewer summaries, or use 'nle'."
        )


def _rough_posterior(problem: Problem, pilot: Runs, rng: np.random.Generator) -> GaussianMixture:
    """Rejection ABC on the pilot, as a mixture in the unconstrained space."""
    metric = Metric(problem, pilot, None)
    count = min(max(len(pilot) // 12, 15 * problem.layout.size), pilot.ok.sum())
    near = pilot[np.argsort(metric(pilot.summaries))[:count]]
    if len(near) < 2 * problem.layout.size + 5:
        return GaussianMixture.select(problem.prior_points(500, rng), np.ones(500), rng)
    theta, log_weights = adjusted(problem, near.theta, metric.gaps(near.summaries), np.ones(count))
    inside = theta[np.isfinite(log_weights)]
    return GaussianMixture.select(problem.to_unconstrained(inside, rng), np.ones(len(inside)), rng)


def _grid(
    problem: Problem, rough: GaussianMixture, points: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The grid's points inside the support, and the box that its cells cover."""
    draws = propose(problem, rough.widened(1.5), 4000, 1e-9, rng)[0]
    box = np.quantile(draws, [0.001, 0.999], axis=0)
    lines = int(points ** (1 / problem.layout.size) + 1e-9)
    axes = box[0] + np.outer((np.arange(lines) + 0.5) / lines, box[1] - box[0])
    theta = np.column_stack([axis.ravel() for axis in np.meshgrid(*axes.T, indexing="ij")])
    theta = np.where(problem.layout.is_integer, theta.round(), theta)
    return theta[np.isfinite(problem.log_prior(theta))], box


def _learner_against(
    problem: Problem, marginal: list[Runs], inputs: Inputs, degree: int
) -> RatioLearner:
    """With the weighted runs of the prior predictive as its reference."""
    runs = Runs.join(marginal)
    weights = np.concatenate([len(part) * normalise(-part.log_proposal) for part in marginal])
    if runs.ok.sum() < 2 * FEWEST_RUNS:
        raise UnsupportedModel("Too few runs succeeded for 'lfire'. Raise `simulations`.")
    reduce = is_long(len(problem.observed), problem.layout.size, _MOST_SUMMARIES)
    ok, kept = runs[runs.ok], weights[runs.ok]
    features, reference = Features.fit(ok.summaries, inputs.scaler(ok.theta), reduce=reduce)
    log_success = float(np.log(kept.sum() / weights.sum()))
    return RatioLearner(features, reference, kept / kept.sum(), log_success, inputs, degree)
