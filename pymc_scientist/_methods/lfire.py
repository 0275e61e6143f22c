"""Likelihood-free inference by ratio estimation (Thomas and others, 2022).

At each parameter value, a logistic regression between runs at that value and runs from the
prior predictive gives log p(data | theta) / p(data). A Gaussian process smooths these values.

Only the prior predictive near the data matters, so after a pilot from the prior it is drawn by
importance sampling, which puts many more of its runs there.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pymc_scientist.base.validation import one_of, require_memory, whole_number
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.likelihood import check_sampler
from pymc_scientist.estimators.readings import RatioReading
from pymc_scientist.estimators.rounds import Region
from pymc_scientist.estimators.search import latin_hypercube, require_few_parameters, search
from pymc_scientist.estimators.surfaces import Inputs, Surrogate
from pymc_scientist.numerics.acquisition import Acquisition
from pymc_scientist.numerics.features import Features
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.success import SuccessModel
from pymc_scientist.numerics.weights import normalise
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.samplers.rejection import Metric, adjusted, propose
from pymc_scientist.simulation.engine import Runs

_FEWEST_RUNS = 10  # that succeed at a point, for a classifier
_MOST_SUMMARIES = 16  # beyond which they are reduced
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
) -> Surrogate:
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
    n_theta = whole_number("n_theta", n_theta, _FEWEST_RUNS)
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
    inputs = Inputs.of(problem, focus=propose(problem, rough.widened(2), 1000, 1e-9, rng)[0])
    fitter = _Fitter.against(problem, marginal or [pilot], inputs, degree, rng)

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
    surrogate = search(
        problem, history, fitter, rule, rng, name="lfire", runs_a_point=each, batch_size=batch_size
    )
    surrogate.sampler, surrogate.box, surrogate.notes = sampler, box, fitter.notes()
    _check_scatter(surrogate, np.array([estimate[0] for estimate in fitter.estimates]))
    return surrogate


def _check_scatter(surrogate: Surrogate, theta: np.ndarray) -> None:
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


@dataclass
class _Fitter:
    """Estimates the log ratio at each new point, and fits the surrogate to all of them."""

    problem: Problem
    features: Features
    reference: np.ndarray
    weights: np.ndarray
    degree: int
    rng: np.random.Generator
    inputs: Inputs
    log_success: float  # of the prior predictive
    penalty: float | None = None
    rounds_seen: int = 0
    # For each point: parameters, round, log ratio, accuracy, surviving features.
    estimates: list[tuple[np.ndarray, int, float, float, np.ndarray]] = field(default_factory=list)

    @classmethod
    def against(
        cls,
        problem: Problem,
        marginal: list[Runs],
        inputs: Inputs,
        degree: int,
        rng: np.random.Generator,
    ) -> "_Fitter":
        runs = Runs.join(marginal)
        weights = np.concatenate([len(r) * normalise(-r.log_proposal) for r in marginal])
        if runs.ok.sum() < 2 * _FEWEST_RUNS:
            raise UnsupportedModel("Too few runs succeeded for 'lfire'. Raise `simulations`.")
        long = len(problem.observed) > max(_MOST_SUMMARIES, 2 * problem.layout.size)
        ok, kept = runs[runs.ok], weights[runs.ok]
        features, reference = Features.fit(ok.summaries, inputs.scaler(ok.theta), reduce=long)
        log_success = float(np.log(kept.sum() / weights.sum()))
        return cls(
            problem, features, reference, kept / kept.sum(), degree, rng, inputs, log_success
        )

    def _estimate(self, runs: Runs, round_: int) -> None:
        from pymc_scientist.numerics.logistic_ratio import Contrast, cross_validate

        observed, contrasts = self.features(self.problem.observed[None])[0], []
        changes = np.flatnonzero(np.any(runs.theta[1:] != runs.theta[:-1], axis=1)) + 1
        for rows in np.split(np.arange(len(runs)), changes):
            if len(rows := rows[runs.ok[rows]]) >= _FEWEST_RUNS:
                own = self.features(runs.summaries[rows])
                contrast = Contrast.between(
                    own, self.reference, self.weights, observed, self.degree
                )
                contrasts.append((runs.theta[rows[0]], contrast))
        if contrasts and self.penalty is None:
            nearest = sorted((c for _, c in contrasts), key=lambda c: abs(c.observed).sum())
            self.penalty = cross_validate(nearest[:3])
        for theta, contrast in contrasts:
            self.estimates.append((theta, round_, *contrast.estimate(self.penalty or 0)))

    def __call__(
        self, history: list[Runs], previous: Surrogate | None, region: Region | None
    ) -> Surrogate | None:
        """The ``region`` is not needed, as the pilot has already set the focus."""
        from pymc_scientist.numerics.gp_fitting import fit_gaussian_processes

        for k in range(self.rounds_seen, len(history)):
            acquired = [runs.proposal == "lfire" for runs in history[: k + 1]]
            self._estimate(history[k], sum(acquired) * acquired[-1])
        self.rounds_seen, size = len(history), self.problem.layout.size
        if len(self.estimates) < size + 3:
            return None
        theta, _, log_ratio, *_ = map(np.array, zip(*self.estimates, strict=True))
        # Far below the peak, a classifier is extrapolating: all it knows is that the ratio is low.
        depth = np.maximum(np.quantile(log_ratio, 0.9) - log_ratio - 5 - size, 0)
        eased = 15 * np.log1p(depth / 15)
        y = (log_ratio + depth - eased - self.log_success)[:, None]
        inputs, doubt = self.inputs(theta), 1 + eased**2 / 2
        if previous is not None:
            return replace(previous, process=previous.process.conditioned(inputs, y, doubt))
        iterations = 25 if self.problem.simulations_left > len(history[-1]) / 4 else 80
        process = fit_gaussian_processes(
            inputs, size, y, self.rng, noise_factor=doubt, iterations=iterations
        )
        runs = Runs.join(history)
        success = SuccessModel.fit(self.inputs.scaler(runs.theta), runs.ok, self.rng)
        return Surrogate(self.inputs, process, RatioReading(), ["log ratio"], None, success)

    def notes(self) -> dict[str, object]:
        from pymc_scientist.numerics.logistic_ratio import feature_names

        theta, rounds, log_ratio, accuracy, kept = map(np.array, zip(*self.estimates, strict=True))
        names = feature_names(self.features.names(self.problem.summary.labels), self.degree)
        return {
            "parameters": (("point", "parameter"), theta),
            "round": ("point", rounds),
            "log_ratio": ("point", log_ratio),
            "accuracy": ("point", accuracy),
            "feature": ("feature", names),
            "survival": ("feature", kept.mean(0)),
            "penalty": self.penalty,
        }
