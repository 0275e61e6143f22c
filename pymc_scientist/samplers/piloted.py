"""Tempering that starts from the particles of a small pilot run.

It works in coordinates where the pilot's marginals are nearly normal. A Gaussian proposal then
reaches the tails of a skewed posterior, which in many dimensions would take hundreds of sweeps.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.numerics.gaussianiser import Gaussianiser
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.problem import Problem
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.posterior import LogLikelihood, tempered_draws

_COVER_SHARE = 0.15


def piloted_draws(
    problem: Problem,
    log_likelihood: LogLikelihood,
    chains: int,
    particles: int,
    rng: np.random.Generator,
    pilot: np.ndarray,
    cover: GaussianMixture,
    **options: Any,
) -> Draws:
    """`tempered_draws`, given unconstrained points (n, d) from nearly the same posterior.

    Some particles start from the wide ``cover``, in case the pilot has missed a mode.
    """
    to_normal = Gaussianiser.fit(pilot, keep_affine=problem.is_integer)
    close = GaussianMixture.select(to_normal(pilot), np.ones(len(pilot)), rng)
    view: Any = _NormalCoordinates(problem, to_normal)
    guide = _Guide(close.widened(1.5, share=0.1), cover, to_normal)
    return tempered_draws(view, log_likelihood, chains, particles, rng, guide=guide, **options)


class _NormalCoordinates:
    """What tempering asks of a `Problem`, with its unconstrained space mapped once more."""

    def __init__(self, problem: Problem, to_normal: Gaussianiser) -> None:
        self._problem, self._to_normal = problem, to_normal
        self.layout, self.progress = problem.layout, problem.progress

    def from_unconstrained(self, z: np.ndarray) -> np.ndarray:
        return self._problem.from_unconstrained(self._to_normal.inverse(z))

    def prior_at(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = self._to_normal.inverse(z)
        theta, log_prior = self._problem.prior_at(points)
        return theta, log_prior - self._to_normal.log_jacobian(points)


@dataclass(frozen=True)
class _Guide:
    """A density in normal coordinates: mostly ``close``, and partly the image of ``cover``."""

    close: GaussianMixture
    cover: GaussianMixture  # in the unconstrained space
    to_normal: Gaussianiser

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        wide = self.to_normal(self.cover.sample(count, rng))
        return np.where(rng.random((count, 1)) < _COVER_SHARE, wide, self.close.sample(count, rng))

    def log_density(self, z: np.ndarray) -> np.ndarray:
        points = self.to_normal.inverse(z)
        wide = self.cover.log_density(points) - self.to_normal.log_jacobian(points)
        close = self.close.log_density(z)
        return np.logaddexp(np.log(_COVER_SHARE) + wide, np.log1p(-_COVER_SHARE) + close)
