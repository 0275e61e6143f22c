"""The density of one trial: its choices against exact chances, and its stored form."""

from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_scientist as pms
from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.trial import TrialDensity, TrialTraining
from pymc_scientist.densities.trial_polynomial import TrialPolynomial
from pymc_scientist.problem.linking import PYTHON_MODE

RUNS = 5000


def fitted(logits):
    """A density of choices with these logits, and the Kullback-Leibler loss of each member."""
    rng = np.random.default_rng(0)
    theta, new = rng.uniform(-1, 1, (2, 3, RUNS))
    choices = (logits(theta) + rng.gumbel(size=logits(theta).shape)).argmax(0)[:, None] * 1.0
    density = TrialDensity.fit(theta.T, choices, np.arange(RUNS), rng, TrialTraining())
    exact = special.log_softmax(logits(new), axis=0)

    def loss(member):
        each = [np.full((1, RUNS), choice) for choice in range(len(exact))]
        logs = np.vstack([density.log_prob(NUMPY, new, x, member=member) for x in each])
        return np.sum(np.exp(exact) * (exact - logs)) / RUNS

    return density, [loss(member) for member in range(density.members)]


def test_smooth_choices_cost_few_effective_parameters():
    density, (own, *others) = fitted(lambda t: np.array([2 * t[0] * (1 + t[1]), t[1], 0 * t[0]]))
    assert isinstance(density.networks[0], TrialPolynomial)
    # With k effective parameters, 2 n times the loss is about chi-square with k degrees of
    # freedom. Three terms and two constants are needed here, and all the terms would give 112.
    assert 2 * RUNS * own < 25
    assert own < np.mean(others) < 10 * own


def test_a_threshold_is_left_to_the_network():
    density, _ = fitted(lambda t: np.array([3 * np.sign(t[0]), 0 * t[0]]))
    assert not isinstance(density.networks[0], TrialPolynomial)


@pytest.mark.parametrize("is_mirrored", [True, False])
def test_two_sides_are_learned_whether_or_not_they_mirror_each_other(is_mirrored):
    def trials(rng):
        theta = rng.uniform(-1, 1, (2, RUNS))
        side = rng.random(RUNS) < special.expit(2 * theta[0])
        lead = np.where(side, 1, -1) * theta[0]
        mean = lead + np.sin(2 * lead) * theta[1] + (not is_mirrored) * side * theta[1] ** 2
        x = np.array([rng.normal(mean, 0.5), side])
        choice = special.log_expit(2 * lead)
        return theta, x, choice + stats.norm.logpdf(x[0], mean, 0.5)

    rng = np.random.default_rng(0)
    (theta, x, _), (new_theta, new_x, exact) = trials(rng), trials(rng)
    density = TrialDensity.fit(theta.T, x.T, np.arange(RUNS), rng, TrialTraining())
    # Forced mirroring would miss each mean by theta[1] ** 2 / 2. Most of that loss must be saved.
    forced = np.sum((new_theta[1] ** 2 / 2) ** 2) / (2 * 0.5**2)
    assert np.sum(exact - density.log_prob(NUMPY, new_theta, new_x)) < forced / 4
    assert density.has_sides == is_mirrored
    if is_mirrored:  # the inputs: both parameters times the sign, both as they are, and the sign
        sizes = np.sqrt(np.mean(density.weights[1]["first"][0] ** 2, axis=0))
        assert sizes[[1, 2, 4]].max() < 0.2 * sizes[0]


def test_a_trial_that_an_earlier_release_saved_has_the_same_density():
    learned = pms.load(Path(__file__).parent / "stored" / "version_2" / "trial.npz")
    dist = learned.dist({"lead": [-1, 0.5, 3.2], "bound": 1.2, "delay": 0.3})
    logs = pm.logp(dist, [[0.6, 0], [1.4, 1], [0.5, 1]]).eval(mode=PYTHON_MODE)
    np.testing.assert_allclose(logs, [0.6425196728156296, -2.45483868452256, 1.481070132017928])
