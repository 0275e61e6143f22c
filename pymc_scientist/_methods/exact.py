"""The closed-form posterior of a linear-Gaussian model.

Every variable's whitened residual is affine in the parameters, r = r0 + J theta, and the log
joint density is -|r|^2 / 2 plus a constant. With J = QR, the posterior has the least-squares
solution as its mean and the inverse of R as a root of its covariance.
"""

import numpy as np
from scipy.linalg import solve_triangular

from pymc_scientist.base.validation import require_memory
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register
from pymc_scientist.results.datatree import Draws


@register("exact", needs="likelihood", evidence=True)
def exact(problem: Problem, *, draws: int, chains: int, rng: np.random.Generator) -> Draws:
    """The closed-form posterior and evidence of a linear-Gaussian model. Refuses any other."""
    size, residuals = problem.layout.size, problem.linear_residuals
    outputs = sum(values.size for values in problem.data.values())
    require_memory(6 * size * (size + outputs), "The closed form")
    residuals(np.zeros((1, size)))  # refuses any other model

    # Differences of an affine map are exact at any step; the prior's scale keeps rounding small.
    pilot = problem.sample_prior(64, np.random.default_rng(0))
    centre, steps = pilot.mean(0), pilot.std(0)
    values = residuals(centre + np.vstack([np.zeros(size), np.diag(steps)]))
    q, r = np.linalg.qr((values[1:] - values[0]).T)
    root = steps[:, None] * solve_triangular(r, np.eye(size))
    mean = centre - root @ (q.T @ values[0])

    log_joint = (problem.log_prior(mean) + problem.log_likelihood(mean)).item()
    log_evidence = log_joint + np.log(abs(np.diag(root)) * np.sqrt(2 * np.pi)).sum()
    record = {
        "mean": ("parameter", mean),
        "covariance": (("parameter", "other_parameter"), root @ root.T),
    }
    theta = mean + rng.standard_normal((chains, draws, size)) @ root.T
    return Draws(theta, log_evidence=log_evidence, log_evidence_se=0.0, record=record)
