"""Estimators of a likelihood, or of its ratio to the evidence, and the samplers for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from pymc_scientist.base.validation import check_keywords, one_of
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.estimators.rounds import Region, draw_roughly
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.moves import Mover, Population
from pymc_scientist.problem.problem import Problem
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.posterior import (
    LogLikelihood,
    default_particles,
    importance_draws,
    posterior_target,
    run_tempering,
    tempered_draws,
)

_FLATTENING = 0.5  # proposals follow the likelihood to this power
_SWEEPS = 40  # bounds the moves a rung: a surrogate is dearer to evaluate than most likelihoods


@dataclass(kw_only=True, repr=False)
class LikelihoodEstimator(Estimator):
    """An estimator whose posterior is the prior times `surrogate`."""

    sampler: str = "tempered"
    region: Region | None = None  # outside which it was not trained

    def surrogate(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        """The log likelihood of ``problem.observed``, up to a constant: (n, parameters) to (n,)."""
        raise NotImplementedError

    def log_likelihood(self, values: Any, observed: Any = None) -> np.ndarray:
        """The learned log likelihood, up to a constant; for ratio methods, the log ratio.

        Parameters
        ----------
        values : mapping of names to arrays (n, ...), or array (n, parameters)
        observed : mapping, optional

        Returns
        -------
        ndarray, shape (n,)
        """
        return self.surrogate(self.problem_for(observed), self.problem.layout.as_matrix(values))

    @property
    def guide(self) -> GaussianMixture | None:
        """A density that covers the region, from which sampling takes fewer rungs."""
        return None if self.region is None else self.region.mixture.widened(1.7, share=0.3)

    def flattened(self, problem: Problem, count: int, rng: np.random.Generator) -> np.ndarray:
        """At least ``count`` unconstrained points that cover the posterior and its tails."""
        return draw_roughly(
            problem, lambda t: _FLATTENING * self.surrogate(problem, t), count, rng, self.guide
        )

    def draw(
        self, problem: Problem, draws: int, chains: int, rng: np.random.Generator, **options: Any
    ) -> Draws:
        check_keywords(self.provenance.method, options, extra=["sampler"])
        samplers = _SAMPLERS | {"tempered": partial(_tempered, guide=self.guide)}
        sampler = samplers[check_sampler(options.get("sampler", self.sampler))]
        result = sampler(problem, partial(self.surrogate, problem), draws, chains, rng)
        # The surrogate's constant is arbitrary, so its integral is not the model's evidence.
        return Draws(result.theta, result.log_weights, record=result.record)

    def log_density(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        surrogate, rng = partial(self.surrogate, problem), np.random.default_rng(0)
        pilot = run_tempering(problem, surrogate, 1, 2000, rng, max_sweeps=_SWEEPS).points[0]
        proposal = GaussianMixture.select(pilot, np.ones(len(pilot)), rng).widened(2, share=0.3)
        points = proposal.sample(20_000, rng)
        log_weights = np.add(*posterior_target(problem, surrogate)(points))
        log_total = np.logaddexp.reduce(log_weights - proposal.log_density(points))
        density = problem.log_prior(theta) - log_total + np.log(len(points))
        if (inside := np.isfinite(density)).any():
            density[inside] += surrogate(theta[inside])
        return density


def _tempered(
    problem: Problem,
    surrogate: LogLikelihood,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    guide: GaussianMixture | None = None,
) -> Draws:
    particles = default_particles(draws, chains)
    return tempered_draws(
        problem, surrogate, chains, particles, rng, guide=guide, max_sweeps=_SWEEPS
    )


def _importance(
    problem: Problem, surrogate: LogLikelihood, draws: int, chains: int, rng: np.random.Generator
) -> Draws:
    result = importance_draws(problem, surrogate, 50 * max(draws * chains, 4000), rng)
    return Draws(result.theta, result.log_weights)


def _mcmc(
    problem: Problem, surrogate: LogLikelihood, draws: int, chains: int, rng: np.random.Generator
) -> Draws:
    """Ensemble Metropolis. Each chain is some walkers' paths, one after another."""
    walkers = -(-max(400, 40 * len(problem.is_integer)) // chains) * chains
    points = run_tempering(problem, surrogate, 1, walkers, rng, max_sweeps=_SWEEPS).points[0]
    target, path = posterior_target(problem, surrogate), []
    population, mover = Population(points, *target(points)), Mover(target, rng, points.std(0))
    for _ in range(-(-draws * chains // walkers)):
        mover.mix(population, 1.0, _SWEEPS, correlation=0.1)
        path.append(problem.from_unconstrained(population.points))
    return Draws(np.swapaxes(path, 0, 1).reshape(chains, -1, problem.layout.size))


def _nested(
    problem: Problem, surrogate: LogLikelihood, draws: int, chains: int, rng: np.random.Generator
) -> Draws:
    """dynesty needs a prior on the unit cube, so a Cauchy stands in, with a correction."""
    from dynesty import NestedSampler

    quartiles = np.quantile(problem.prior_points(2000, rng), [0.25, 0.5, 0.75], axis=0)
    centre, width = quartiles[1], quartiles[2] - quartiles[0]
    target = posterior_target(problem, surrogate)

    def log_likelihood(point: np.ndarray) -> float:
        stand_in = -np.log1p(((point - centre) / width) ** 2).sum()
        return float(np.add(*target(point[None]))[0] - stand_in)

    sampler = NestedSampler(
        log_likelihood,
        lambda cube: centre + width * np.tan(np.pi * (cube - 0.5)),
        len(centre),
        nlive=300,
        rstate=rng,
    )
    sampler.run_nested(dlogz=0.1, maxcall=2_000_000, print_progress=problem.progressbar)
    order = rng.permutation(len(sampler.results.logwt))  # they come sorted by likelihood
    theta = problem.from_unconstrained(sampler.results.samples[order])
    return Draws(theta, sampler.results.logwt[order])


_SAMPLERS: dict[str, Callable[..., Draws]] = {
    "tempered": _tempered,
    "mcmc": _mcmc,
    "importance": _importance,
    "nested": _nested,
}


def check_sampler(name: str) -> str:
    """Return the name of a sampler that can run here."""
    if one_of("sampler", name, _SAMPLERS) == "nested" and find_spec("dynesty") is None:
        raise ImportError("Nested sampling needs dynesty: install the extra `nested`.")
    return name
