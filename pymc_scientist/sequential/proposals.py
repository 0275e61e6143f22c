"""Aiming a round at the data: by the tempered posterior, or by the prior cut down to it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.learning.posterior import PosteriorDensity
from pymc_scientist.learning.protocols import Likelihood, TrainingSet
from pymc_scientist.learning.truncation import Truncation
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.problem import Problem
from pymc_scientist.samplers.posterior import run_tempering
from pymc_scientist.samplers.surrogate import Effort
from pymc_scientist.sequential.arrays import SideTerms, parameters_of
from pymc_scientist.sequential.schedule import next_round
from pymc_scientist.simulation.engine import Runs

_FEWEST_POINTS = 1000  # from which a truncation is drawn


def draw_roughly(
    problem: Problem,
    likelihood: Likelihood,
    terms: SideTerms,
    power: float,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """At least ``count`` unconstrained points from the prior times a power of a likelihood."""
    effort, target = Effort.of(likelihood.terms), terms.target(problem, likelihood, power)
    particles = min(max(count, 500), effort.pilot_particles or np.inf)
    run = run_tempering(
        problem, target, 1, int(particles), rng, terms.cover, max_sweeps=effort.pilot_sweeps
    )
    points = run.points[0]
    if len(points) < count:  # a mixture stands in for a likelihood that is slow to evaluate
        more = GaussianMixture.select(points, np.ones(len(points)), rng).sample(4 * count, rng)
        more = more[np.isfinite(problem.prior_at(more)[1])]
        points = np.vstack([more, np.resize(points, (count, points.shape[1]))])[:count]
    return rng.permutation(points)


def _widened(
    problem: Problem, points: np.ndarray, factor: float, rng: np.random.Generator
) -> np.ndarray:
    """As many points with ``factor`` times the variance, but no wider than the prior.

    A lower power of the likelihood would do this too, but at some power the vast rest of the
    prior takes over. A mixture that is fitted to the points has no such far field.
    """
    mixture = GaussianMixture.select(points, np.ones(len(points)), rng)

    def log_ratio(theta: np.ndarray) -> np.ndarray:
        points = problem.to_unconstrained(theta)
        return (mixture.log_density(points) - problem.prior_at(points)[1]) / factor

    guide = mixture.widened(np.sqrt(factor))
    run = run_tempering(problem, log_ratio, 1, len(points), rng, guide, max_sweeps=8)
    return run.points[0]


@dataclass
class Scheduled:
    """Rounds that end at the running ``totals``."""

    totals: list[int]
    name: str

    def size(self, problem: Problem, history: list[Runs]) -> int:
        return next_round(problem, self.totals)


@dataclass
class TemperedPosterior(Scheduled):
    """An equal share from each leader's flattened posterior, so runs go to all their answers."""

    ripe_share: float = 0.45  # of the budget, after which fits are about as sharp as they will be

    def __call__(
        self,
        problem: Problem,
        fits: list[Any],
        data: TrainingSet,
        terms: SideTerms,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, Truncation | None]:
        share = -(-max(count, _FEWEST_POINTS) // len(fits))
        # Early fits are too wide already, so any further widening comes in by degrees.
        spent = 1 - problem.simulations_left / data.spec.simulations
        ripeness, parts = min(1.0, spent / self.ripe_share) ** 2, []
        for fit in fits:
            factor = (fit.proposal_variance / 2) ** ripeness
            points = draw_roughly(problem, fit, terms, 0.5, share, rng)
            parts.append(points if factor < 1.1 else _widened(problem, points, factor, rng))
        points = rng.permutation(np.vstack(parts))
        return problem.from_unconstrained(points)[:count], Truncation.around(points, rng)


@dataclass
class TruncatedPrior(Scheduled):
    """The prior in a region around a `PosteriorDensity`, whose loss then needs no correction."""

    def __call__(
        self,
        problem: Problem,
        fits: list[PosteriorDensity],
        data: TrainingSet,
        terms: SideTerms,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, Truncation | None]:
        points = fits[0].sample(problem.observed[None], 4 * _FEWEST_POINTS, rng)[0]
        inside = np.isfinite(problem.prior_at(points)[1])
        truncation = Truncation.around(points[inside] if inside.mean() > 0.1 else points, rng)

        def log_weight(theta: np.ndarray) -> np.ndarray:
            return truncation.log_weight(parameters_of(problem, theta).unconstrained)

        run = run_tempering(problem, log_weight, 1, max(count, 500), rng, max_sweeps=12)
        return problem.from_unconstrained(rng.permutation(run.points[0]))[:count], truncation


@dataclass
class Amortised(Scheduled):
    """No aim at all: replayed rounds only serve to validate, and any data can be answered."""

    def __call__(
        self,
        problem: Problem,
        fits: list[Any],
        data: TrainingSet,
        terms: SideTerms,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, Truncation | None]:
        return problem.sample_prior(count, rng), terms.truncation
