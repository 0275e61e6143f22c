"""Importance sampling from the prior: each draw is weighted by its likelihood."""

import numpy as np

from pymc_scientist.base.validation import whole_number
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.posterior import importance_draws


@register("importance", needs="likelihood", evidence=True)
def importance(problem: Problem, *, rng: np.random.Generator, particles: int = 200_000) -> Draws:
    """Prior draws weighted by the likelihood. Simple, but wasteful when the data say much.

    Parameters
    ----------
    particles : int
        The number of prior draws.
    """
    particles = whole_number("particles", particles)
    return importance_draws(problem, problem.log_likelihood, particles, rng)
