"""Correlated Gaussian values: the filter against dense algebra, and posteriors against exact."""

import cases
import numpy as np
import pymc as pm
import pytest
from cases import fit, train
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

import pymc_scientist as pms
from pymc_scientist.densities.correlated.density import CorrelatedDensity
from pymc_scientist.densities.correlated.state_space import StateSpace
from pymc_scientist.densities.correlated.values import SeriesValues
from pymc_scientist.densities.measurement import Measurement
from pymc_scientist.learning.correlated import CorrelatedLearner
from pymc_scientist.numerics.kalman import INTERVALS, State, Step, System, continuous_steps


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 100))
def test_the_filter_gives_the_joint_density_of_what_was_seen(states, columns, seed):
    rng, columns, length = np.random.default_rng(seed), min(columns, states), 7
    transition, push, first = rng.normal(0, 0.7, (3, states, states))
    mean, noise = rng.normal(size=states), rng.uniform(0.1, 1, columns)
    rows, seen = rng.normal(size=(length, columns)), rng.random((length, columns)) < 0.8
    seen[0, 0] = True
    system = System(State(mean, first @ first.T), [Step(transition, push @ push.T)], noise)
    errors, variances = np.array([*system.innovations(rows, seen, np.zeros(length, int))]).T

    response = linalg.inv(np.eye(length * states) - np.kron(np.eye(length, k=-1), transition))
    response = np.kron(np.eye(length), np.eye(columns, states)) @ response
    root, kept = response @ linalg.block_diag(first, *[push] * (length - 1)), seen.ravel()
    covariance = (root @ root.T + np.diag(np.tile(noise, length)))[np.ix_(kept, kept)]
    exact = stats.multivariate_normal((response[:, :states] @ mean)[kept], covariance)
    filtered = stats.norm.logpdf(errors, 0, np.sqrt(variances))[kept].sum()
    assert filtered == pytest.approx(exact.logpdf(rows[seen]))


def test_the_filter_stays_finite_on_a_growing_system():
    transition = np.array([[-1.2, 0.7], [0.13, -1.31]])
    system = System(State(np.zeros(2), np.eye(2)), [Step(transition, np.eye(2))], np.ones(2))
    places = system.innovations(np.ones((300, 2)), np.ones((300, 2), bool), np.zeros(300, int))
    assert np.abs([*places]).max() < 10


def test_no_replicate_makes_a_mode_far_from_the_runs():
    rng, index = np.random.default_rng(0), np.arange(30).reshape(-1, 1, 1)
    structure = StateSpace(index >= 0, np.ones((30, 1, 1, 1)), states=1)
    values = SeriesValues(index, [Measurement(np.empty(0), has_scale=True)])
    weights, error = rng.normal(0, 0.3, (2, structure.size, 3))
    density = CorrelatedDensity(values, np.ones(1), structure, weights, np.array([error, -error]))
    x, points = rng.normal(size=(1, 30)), rng.normal(size=(2000, 3))
    near, far = density.log_prob(points, x, False), density.log_prob(30 * points, x, True)
    assert far.max() < near.max() + 15


def test_steps_in_continuous_time_keep_the_stationary_covariance():
    drift, diffusion = np.array([[0, 1], [-0.5, -0.8]]), np.diag([0.1, 1])
    stationary = linalg.solve_continuous_lyapunov(drift, -diffusion)
    for interval, step in zip(INTERVALS, continuous_steps(drift, diffusion), strict=True):
        np.testing.assert_allclose(step.transition, linalg.expm(interval * drift), atol=1e-4)
        np.testing.assert_allclose(step.spread(stationary), stationary, atol=1e-4)


def gaussian_case(covariance, shape, missing=(), decimals=12):
    """A black box whose covariance reads the exponentials of two standard normal parameters."""

    def simulate(rng, a, b, size):
        matrix = covariance(*np.exp([a, b]).reshape(2, -1, 1, 1))
        return np.matvec(np.linalg.cholesky(matrix), rng.normal(size=matrix.shape[:2])).reshape(
            size
        )

    def log_posterior(a, b):
        matrix = covariance(*np.exp([a, b])[..., None, None])[..., seen, :][..., seen]
        squares = np.linalg.solve(matrix, y[seen]) @ y[seen]
        logs = -(squares + np.linalg.slogdet(2 * np.pi * matrix)[1]) / 2
        return logs + stats.norm.logpdf([a, b]).sum(0)

    y = simulate(np.random.default_rng(0), 0.3, -0.3, np.prod(shape)).round(decimals)
    y[list(missing)] = np.nan
    seen, axis = np.isfinite(y), np.linspace(-3, 3, 70)
    with pm.Model() as model:
        parameters = pm.Normal("a"), pm.Normal("b")
        pm.Simulator("y", pms.batched(simulate), *parameters, observed=y.reshape(shape))
    return cases.grid_case(model, log_posterior, a=axis, b=axis)


STEPS = np.arange(1, 51)
TIMES = np.random.default_rng(1).exponential(1, 50).cumsum()


def hidden_walk(step, noise):
    return 1e4 * (step**2 * np.minimum.outer(STEPS, STEPS) + noise**2 * np.eye(50))


def uneven_decay(memory, size):
    return size**2 * np.exp(-abs(TIMES[:, None] - TIMES) / (3 * memory)) + 0.01 * np.eye(50)


def damped_cycle(size, noise):
    lags = abs(STEPS[:, None] - STEPS)
    return size**2 * np.exp(-lags / 15) * np.cos(0.7 * lags) + noise**2 / 4 * np.eye(50)


def subjects(between, within):
    return between**2 * np.kron(np.eye(9), np.ones((10, 10))) + within**2 * np.eye(90)


PLACES = np.random.default_rng(2).random((40, 2))
GROUPS = np.random.default_rng(3).integers(8, size=40)


def survey(length, size):
    distances = np.linalg.norm(PLACES[:, None] - PLACES, axis=2)
    return size**2 * (np.exp(-3 * distances / length**0.5) + 0.1 * np.eye(40))


def shuffled_groups(between, within):
    return between * (GROUPS[:, None] == GROUPS) + within * np.eye(40)


def nuisance(size, noise):
    shapes = np.array([np.cos(STEPS / 9), np.random.default_rng(4).normal(size=50)])
    return size * shapes.T @ shapes + noise / 4 * np.eye(50)


def test_a_field_at_hidden_places(tmp_path):
    case = gaussian_case(survey, (40,))
    train("auto", case.model, simulations=600).save(tmp_path / "auto")
    result = pms.load(tmp_path / "auto", model=case.model).sample(random_seed=0, progressbar=False)
    assert result["auto"]["covariance"].item() == "field on a map"
    case.check(result, bias=0.2)
    assert result["posterior"].attrs["log_evidence"] == pytest.approx(case.log_evidence, abs=1)


def test_a_hidden_walk_with_a_long_gap_is_exact_from_few_runs(tmp_path):
    case = gaussian_case(hidden_walk, (50,), missing=range(15, 30), decimals=0)
    train("auto", case.model, simulations=500).save(tmp_path / "auto")
    result = pms.load(tmp_path / "auto", model=case.model).sample(random_seed=0, progressbar=False)
    assert "correlated" in result["auto"]["choice"].item()
    case.check(result, bias=0.15)
    assert result["posterior"].attrs["log_evidence"] == pytest.approx(case.log_evidence, abs=0.5)


def test_a_series_at_hidden_uneven_times():
    case = gaussian_case(uneven_decay, (50,))
    result = fit("auto", case.model, simulations=500)
    assert result["auto"]["covariance"].item() == "one state at uneven times"
    case.check(result, bias=0.2)


def fitted_to_the_prior(model, runs=400):
    rng, drawn = np.random.default_rng(0), pms.simulate(runs, model=model, random_seed=0)
    theta = np.column_stack([drawn["prior"][v.name].values.ravel() for v in model.free_RVs])
    data = cases.training_set(theta, drawn["prior_predictive"]["y"].values[0])
    return CorrelatedLearner().fit(data, rng, final=True, previous=None), data


@pytest.mark.parametrize(
    ("covariance", "shape", "found"),
    [
        (damped_cycle, (50,), "2 states"),
        (subjects, (9, 10), "one state"),
        (shuffled_groups, (40,), "groups"),
        (nuisance, (50,), "2 factors"),
    ],
)
def test_it_finds_the_structure_and_the_density(covariance, shape, found):
    likelihood, data = fitted_to_the_prior(gaussian_case(covariance, shape).model)
    assert likelihood.notes == {"covariance": found, "power": 1}
    theta, x = data.parameters.values, data.x
    matrices = covariance(*np.exp(theta).T[..., None, None])
    exact = [stats.multivariate_normal.logpdf(y, cov=m) for y, m in zip(x, matrices, strict=True)]
    paired = likelihood.paired_log_prob(theta, x)
    assert abs(np.mean(paired - exact)) < 0.2  # nats a run
    np.testing.assert_allclose(
        likelihood.log_prob(data.parameters[:5], x[:5]).diagonal(), paired[:5]
    )


@pytest.mark.parametrize(
    "mean",
    [lambda a: a * STEPS / 50, lambda a: 3 * np.sin(4 * a + a * STEPS / 3)],
    ids=["line", "wave"],
)
def test_it_declines_independent_noise_about_any_curve(mean):
    with pm.Model() as model:
        pm.Normal("y", mean(pm.Normal("a")), observed=np.full(50, 0.5))
    assert fitted_to_the_prior(model)[0] is None


def test_effects_that_are_far_from_gaussian_lower_its_power():
    def simulate(rng, a, size):
        return np.exp(a / 2 + rng.normal(0, 0.3)) * rng.normal(size=size).cumsum()

    with pm.Model() as model:
        pm.Simulator("y", simulate, pm.Normal("a"), observed=np.full(50, 0.5))
    # The hidden factor has nine times the variance of a log spread from 50 steps.
    assert fitted_to_the_prior(model)[0].power < 0.2
