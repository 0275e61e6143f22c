"""The quick sampler of many data sets, on a posterior that a mixture suits poorly."""

import numpy as np
import pymc as pm
from scipy import special

import pymc_scientist as pms
from pymc_scientist.estimators.many_datasets import adapted_guide, quick_draws
from pymc_scientist.estimators.pooling import Pooled
from pymc_scientist.samplers.surrogate import Effort

WIDTH, DRAWS = 0.02, 2000


def tilted_ring(theta):
    radius = np.linalg.norm(theta, axis=1)
    return theta[:, 0] / radius - 0.5 * ((radius - 1) / WIDTH) ** 2


def test_a_thin_ring_gets_a_guide_and_the_right_draws():
    with pm.Model() as model:
        pm.Normal("y", pm.Uniform("theta", -3, 3, shape=2), observed=np.zeros(2))
    problem, rng = pms.Problem(model), np.random.default_rng(0)
    guide = adapted_guide(problem, tilted_ring, rng)
    assert guide is not None
    pooled = Pooled(tilted_ring, guide, 0.0, np.zeros(2), None)
    draws = quick_draws(problem, pooled, Effort.of(1), DRAWS, rng)
    radius, error = np.linalg.norm(draws, axis=1), 4 * (1.5 / DRAWS) ** 0.5
    # The angle has a von Mises distribution, whose cosine and sine vary by less than 0.7.
    exact = [special.i1(1) / special.i0(1), 0]
    np.testing.assert_allclose(np.mean(draws.T / radius, axis=1), exact, atol=0.7 * error)
    np.testing.assert_allclose(radius.std(), WIDTH, rtol=error)
