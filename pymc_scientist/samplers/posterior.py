"""Sampling the prior times any likelihood, be it the model's own or a learned one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pymc_scientist.base.validation import require_memory
from pymc_scientist.errors import warn
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.moves import Target
from pymc_scientist.numerics.tempering import Tempered, temper
from pymc_scientist.numerics.weights import effective_size, normalise
from pymc_scientist.problem.problem import Problem
from pymc_scientist.results.datatree import Draws

LogLikelihood = Callable[[np.ndarray], np.ndarray]  # (n, parameters) to (n,)


def posterior_target(problem: Problem, log_likelihood: LogLikelihood) -> Target:
    """The log prior and log likelihood of unconstrained points."""

    def target(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        theta, log_prior = problem.prior_at(points)
        values, inside = np.full(len(points), -np.inf), np.isfinite(log_prior)
        if inside.any():
            values[inside] = log_likelihood(theta[inside])
        return log_prior, values

    return target


def run_tempering(
    problem: Problem,
    log_likelihood: LogLikelihood,
    populations: int,
    particles: int,
    rng: np.random.Generator,
    guide: GaussianMixture | None = None,
    **options: Any,
) -> Tempered:
    """`temper` in the unconstrained space.

    It starts from the prior, or from a ``guide`` that covers the posterior and so saves stages.
    """
    total = populations * particles
    require_memory(30 * total * (problem.layout.size + 4), f"{total:,} particles")
    target = posterior_target(problem, log_likelihood)
    if guide is None:
        start = problem.prior_points(total, rng)
    else:
        start, target = guide.sample(total, rng), partial(_relative_to, guide, target)
    return temper(target, start.reshape(populations, particles, -1), rng, **options)


def _relative_to(
    guide: GaussianMixture, target: Target, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    base = guide.log_density(points)
    return base, np.add(*target(points)) - base


def tempered_draws(
    problem: Problem,
    log_likelihood: LogLikelihood,
    chains: int,
    particles: int,
    rng: np.random.Generator,
    **options: Any,
) -> Draws:
    """One population for each chain, with the evidence and the record of the stages."""
    with problem.progress("Tempering", 1) as advance:
        run = run_tempering(
            problem, log_likelihood, chains, particles, rng, advance=advance, **options
        )
    if run.correlation[-1] > 0.7:
        warn(
            "Poor mixing in the final SMC stage: the posterior has far-apart modes or "
            "is hard to explore. Check R-hat, and raise `particles` or `moves` if it is high."
        )

    def to_theta(points: np.ndarray) -> np.ndarray:
        theta = problem.from_unconstrained(points.reshape(-1, points.shape[-1]))
        return theta.reshape(*points.shape[:-1], -1)

    record: dict[str, Any] = {
        name: ("rung", getattr(run, name)) for name in ("beta", "ess", "acceptance", "correlation")
    }
    record["likelihood_evaluations"] = run.evaluations
    if run.history:
        history = to_theta(np.array(run.history))
        record["particles"] = (("rung", "population", "particle", "parameter"), history)
    return Draws(to_theta(run.points), None, run.log_evidence, run.log_evidence_se, record)


def default_particles(draws: int, chains: int) -> int:
    """A population size that is not too small to find modes, however few draws are wanted."""
    return max(draws, 4000 // chains, 100)


def importance_draws(
    problem: Problem, log_likelihood: LogLikelihood, particles: int, rng: np.random.Generator
) -> Draws:
    """Prior draws weighted by the likelihood, with the evidence."""
    require_memory(6 * particles * (problem.layout.size + 2), f"{particles:,} particles")
    theta, parts = problem.sample_prior(particles, rng), []
    with problem.progress("Weighting", particles) as advance:
        for part in np.array_split(theta, 1 + particles // 20_000):
            parts.append(log_likelihood(part))
            advance(len(part))
    log_weights = np.concatenate(parts)
    weights = normalise(log_weights)
    ess = effective_size(weights)
    record = {
        "particles": (("particle", "parameter"), theta),
        "log_likelihood": ("particle", log_weights),
        "weights": ("particle", weights),
        "ess": ess,
    }
    log_evidence = log_weights[weights.argmax()] - np.log(weights.max() * particles)
    error = np.sqrt(max(0.0, 1 / ess - 1 / particles))
    return Draws(theta, log_weights, log_evidence, error, record)
