"""Quadrature for models with up to three parameters.

A short tempered run finds the mass, which a first grid over the prior could miss. The grid is
laid along the axes of that pilot's covariance, and its lines then gather where the mass is.
"""

import numpy as np

from pymc_scientist.base.validation import require_memory, whole_number
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.numerics.mixture import covariance_root
from pymc_scientist.numerics.quadrature import integrate
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.results.datatree import Draws
from pymc_scientist.samplers.posterior import posterior_target, run_tempering

_POINTS = {1: 4000, 2: 400, 3: 90}
_LARGEST_ERROR = 0.05


@register("grid", needs="likelihood", evidence=True)
def grid(
    problem: Problem,
    *,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    points: int | None = None,
) -> Draws:
    """Quadrature with evidence, for up to three parameters.

    Parameters
    ----------
    points : int, optional
        Grid points along each axis: by default 4000, 400 or 90, for one, two or three axes.
    """
    size = len(problem.is_integer)
    if size not in _POINTS:
        raise UnsupportedModel(
            f"'grid' takes up to 3 parameters, and {problem.layout.names} make {size}. "
            "Use 'tempered' or 'nuts'."
        )
    points = _POINTS[size] if points is None else whole_number("points", points, 8)
    require_memory(40 * float(points) ** size, f"A grid of {points:,} points an axis")
    target = posterior_target(problem, problem.log_likelihood)
    with problem.progress("Integrating", None):
        pilot = run_tempering(problem, problem.log_likelihood, 1, 4000, rng).points[0]
        root, smooth = np.eye(size), ~problem.is_integer
        if smooth.any():
            even = np.full(len(pilot), 1 / len(pilot))
            root[np.ix_(smooth, smooth)] = covariance_root(pilot[:, smooth], even)
        mesh, error = integrate(
            lambda white: np.add(*target(white @ root.T)),
            pilot @ np.linalg.inv(root).T,
            problem.is_integer,
            points,
        )
    if error > _LARGEST_ERROR:
        raise UnsupportedModel(
            f"A grid of {points} points an axis does not resolve the posterior of "
            f"{problem.layout.names}. Raise `points`, or use 'tempered'."
        )
    spread, centres = (white @ root.T for white in mesh.sample(draws * chains, rng))
    possible = np.isfinite(np.add(*target(spread)))  # a cell may straddle the support's edge
    return Draws(
        problem.from_unconstrained(np.where(possible[:, None], spread, centres)),
        log_evidence=mesh.log_integral + np.log(np.diag(root)).sum(),
        log_evidence_se=error,
        record={"cells": ("axis", list(mesh.mass.shape))},
    )
