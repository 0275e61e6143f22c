"""Aiming a round at the data: by the tempered posterior, or by the prior cut down to it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.learning.posterior import PosteriorDensity
from pymc_scientist.learning.protocols import Likelihood, TrainingSet
from pymc_scientist.learning.truncation import Truncation
from pymc_scientist.learning.vector import SHORTEST_SHARED
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.problem import Problem
from pymc_scientist.samplers.posterior import run_tempering
from pymc_scientist.samplers.surrogate import Effort
from pymc_scientist.sequential.arrays import SideTerms, parameters_of
from pymc_scientist.sequential.loop import LAST_SHARE, Proposal
from pymc_scientist.sequential.schedule import next_round
from pymc_scientist.simulation.engine import Runs

_FEWEST_POINTS = 1000  # from which a truncation is drawn
_SURE_RUNS = 15  # for each parameter; a fit to fewer cannot be trusted with a large round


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
        problem,
        target,
        1,
        int(particles),
        rng,
        terms.cover,
        max_sweeps=effort.pilot_sweeps,
        rough=True,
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
    if factor < 1.1:
        return points
    mixture = GaussianMixture.select(points, np.ones(len(points)), rng)

    def log_ratio(theta: np.ndarray) -> np.ndarray:
        points = problem.to_unconstrained(theta)
        return (mixture.log_density(points) - problem.prior_at(points)[1]) / factor

    guide = mixture.widened(np.sqrt(factor))
    run = run_tempering(problem, log_ratio, 1, len(points), rng, guide, max_sweeps=8, rough=True)
    return run.points[0]


@dataclass
class Scheduled(Proposal):
    """Rounds that end at the running ``totals``."""

    totals: list[int]
    name: str

    def size(self, problem: Problem, history: list[Runs]) -> int:
        return next_round(problem, self.totals)


@dataclass
class TemperedPosterior(Scheduled):
    """An equal share from each leader's flattened posterior, so runs go to all their answers.

    While the posterior still narrows from one round to the next, the fits are too wide already,
    and the rounds stay small. Once it has settled, they are widened as the fits ask.
    """

    merges_rounds: bool = True  # once it has settled, as another fit would aim no better
    settled_narrowing: float = 0.35  # nats of entropy, times the root of the number of parameters
    momentum: float = 0.35  # the share of a round's narrowing that counts again in the next
    narrowing: float = 0.0  # nats, in the round before
    entropy: float | None = None  # of the flattened posterior, in the round before
    is_wide: bool = False  # whether the round before was widened much
    reserve: int = 0  # runs that it leaves to another proposal

    def size(self, problem: Problem, history: list[Runs]) -> int:
        return max(0, min(super().size(problem, history), problem.simulations_left - self.reserve))

    def __call__(
        self,
        problem: Problem,
        fits: list[Any],
        data: TrainingSet,
        terms: SideTerms,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, Truncation | None]:
        may_merge = count and self.merges_rounds and len(data) >= _SURE_RUNS * data.spec.size
        most = problem.simulations_left - self.reserve
        merged = min(self._merged_size(problem), most) if may_merge else count
        share = -(-max(merged, _FEWEST_POINTS) // len(fits))
        parts = [draw_roughly(problem, fit, terms, 0.5, share, rng) for fit in fits]
        points = rng.permutation(np.vstack(parts))
        truncation, was_settled = Truncation.around(points, rng), self.is_settled
        self._compare(problem, points, truncation.mixture)
        self.is_wide = self.is_settled and any(fit.proposal_variance > 4 for fit in fits)
        if not self.is_settled:
            return problem.from_unconstrained(points[:count]), truncation
        if any(fit.proposal_variance > 2 for fit in fits):
            pairs = zip(parts, fits, strict=True)
            wide = [_widened(problem, part, fit.proposal_variance / 2, rng) for part, fit in pairs]
            # The last round judges the fits, so needs runs where they were trained.
            is_leap = merged == problem.simulations_left and not was_settled
            points = rng.permutation(np.vstack([*wide, points[: is_leap * len(points) * 2 // 3]]))
            truncation = Truncation.around(points, rng)
        return problem.from_unconstrained(points[:merged]), truncation

    def _compare(self, problem: Problem, points: np.ndarray, mixture: GaussianMixture) -> None:
        """Only narrowing counts: a fit to narrow rounds may jump about for want of wide ones."""
        entropy = -mixture.log_density(points).mean()
        before = -problem.prior_at(points)[1].mean() if self.entropy is None else self.entropy
        size = points.shape[1]
        # Wide runs sharpen a fit, and a narrow round would only drop them from the training set.
        allowed = size * np.log(2) if self.is_wide else self.settled_narrowing * np.sqrt(size)
        # The leaders were judged on fits to a wider region. A long output's learners each suit
        # some widths better than others, so after a leap the wrong one may lead, and stall.
        is_long = len(problem.observed) >= SHORTEST_SHARED
        carried = self.momentum * max(self.narrowing, 0) if is_long else 0.0
        self.is_settled = before - entropy + carried < allowed
        self.narrowing, self.entropy = before - entropy, entropy

    def _merged_size(self, problem: Problem) -> int:
        """Of the next few rounds. A last part stays apart, since it judges all the learners."""
        budget, left = self.totals[-1], problem.simulations_left
        if left <= LAST_SHARE * budget:
            return left
        spent = budget - left
        reach = min(2.4 * spent, (1 - LAST_SHARE / 2) * budget)
        ends = [total - spent for total in self.totals if total <= reach]
        return max([next_round(problem, self.totals), *ends])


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
