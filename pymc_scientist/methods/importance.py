"""Importance sampling from the prior: each draw is weighted by its likelihood."""

import numpy as np

from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.results import Draws
from pymc_scientist.sampling import importance_draws
from pymc_scientist.validation import whole_number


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
