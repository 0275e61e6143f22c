"""Tempered sequential Monte Carlo on the model's own likelihood."""

from collections.abc import Sequence

import numpy as np

from pymc_scientist.base.validation import whole_number
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.posterior import default_particles, tempered_draws


@register("tempered", needs="likelihood", evidence=True)
def tempered(
    problem: Problem,
    *,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    particles: int | None = None,
    temperatures: Sequence[float] | None = None,
    moves: int | None = None,
    keep_particles: bool = False,
) -> Draws:
    """Batched tempered SMC: gives evidence, keeps separate modes, moves integers.

    Parameters
    ----------
    particles : int, optional
        In each chain's population. By default ``draws``, and at least 4000 over all chains.
    temperatures : sequence of float, optional
        The schedule, rising from 0 to 1. By default each stage halves the effective sample size.
    moves : int, optional
        Metropolis sweeps a stage. By default, until the particles forget where they were.
    keep_particles : bool
        Record the particles of every stage.
    """
    if temperatures is not None:
        temperatures = [float(beta) for beta in temperatures]
        ends = temperatures[:1] + temperatures[-1:]
        if ends != [0, 1] or not np.all(np.diff(temperatures) > 0):
            raise ValueError(f"`temperatures` must rise from 0 to 1, not {temperatures}.")
    if particles is None:
        particles = default_particles(draws, chains)
    return tempered_draws(
        problem,
        problem.log_likelihood,
        chains,
        whole_number("particles", particles, 10),
        rng,
        temperatures=temperatures,
        moves=None if moves is None else whole_number("moves", moves),
        keep_history=keep_particles,
    )
