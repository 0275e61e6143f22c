"""Drawing from a learned likelihood's posterior for each of many data sets.

Nearly all the time goes into evaluating the network, and SMC evaluates it about a hundred times
for each draw. Adaptive importance sampling needs a few. Where its weights show that it has not
found the posterior's shape, SMC takes over.
"""

import numpy as np

from pymc_scientist.estimators.pooling import Pooled
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.weights import effective_size, normalise, systematic_resample
from pymc_scientist.problem.problem import Problem
from pymc_scientist.samplers.posterior import LogLikelihood, posterior_target, run_tempering
from pymc_scientist.samplers.surrogate import Effort

PARTICLES = 600  # the fewest, in a stage of either sampler
_STAGES = 12
_MOST_POINTS = 10_000  # in a stage
_KEPT_SHARE = 0.25  # of the effective sample size, at the power that a stage reaches
_ENOUGH_POWER = 0.7  # a guide may as well be a little wide
_POWERS = np.geomspace(1, 1e-8, 60)
_SPARE = 2  # times as many effective points as draws, so that the draws are nearly independent
_LEAST_EFFICIENCY = 0.015  # below which SMC is quicker


def adapted_guide(
    problem: Problem, log_factor: LogLikelihood, rng: np.random.Generator
) -> GaussianMixture | None:
    """A mixture that covers the prior times a factor; None if a few stages do not find one.

    Each stage weighs points from the last mixture by the highest power of the factor that leaves
    enough of them, and fits the next mixture to those. Where the power stalls, a mixture suits
    the shape poorly, and more points make up for that.
    """
    count = fewest = max(PARTICLES, 100 * problem.layout.size)
    enough, reached = _KEPT_SHARE * count, 0.0
    target, guide = posterior_target(problem, log_factor), None
    for _ in range(_STAGES):
        points = problem.prior_points(count, rng) if guide is None else guide.sample(count, rng)
        log_prior, logs = target(points)
        if not np.isfinite(logs).any():
            return None
        log_base = 0.0 if guide is None else log_prior - guide.log_density(points)
        for power in _POWERS:
            weights = normalise(log_base + power * logs)
            if effective_size(weights) >= enough:
                break
        else:
            return None
        if count == fewest:
            guide = GaussianMixture.select(points, weights, rng)
        else:  # such a shape needs every component, so fewer are not tried
            guide = GaussianMixture.fit(points, weights, 8, rng, iterations=10)
        guide = guide.widened(1.8, share=0.2)
        if power >= _ENOUGH_POWER:
            return guide
        count, reached = min(count * (2 if power < 3 * reached else 1), _MOST_POINTS), power
    return None


def quick_draws(
    problem: Problem, pooled: Pooled, effort: Effort, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draws (count, parameters) for ``problem.observed``, by SMC where weights are too uneven."""
    target, guide = posterior_target(problem, pooled.log_factor), pooled.guide
    points, log_weights = np.empty((0, guide.means.shape[1])), np.empty(0)
    wanted, more = _SPARE * count, max(_SPARE * count, PARTICLES)
    while True:
        new = guide.sample(more, rng)
        points = np.vstack([points, new])
        log_weights = np.r_[log_weights, np.add(*target(new)) - guide.log_density(new)]
        weights = normalise(log_weights)
        size = effective_size(weights)
        if size >= wanted:
            return problem.from_unconstrained(points[systematic_resample(weights, count, rng)])
        if size < _LEAST_EFFICIENCY * len(points):
            break
        more = int(len(points) * min(1.1 * wanted / size - 1, 5)) + 1
    particles = max(count, PARTICLES)
    run = run_tempering(
        problem, pooled.log_factor, 1, particles, rng, guide, max_sweeps=effort.sweeps
    )
    return problem.from_unconstrained(rng.permutation(run.points[0])[:count])
