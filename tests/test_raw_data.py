"""Likelihoods of long raw outputs: their parts, and their posteriors against exact ones."""

from dataclasses import dataclass, replace

import cases
import numpy as np
import pymc as pm
import pytest
from cases import fit, flat, train
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, special, stats

import pymc_scientist as pms
from pymc_scientist.densities.arrangement import Arrangement
from pymc_scientist.densities.context import means_where, place_effects
from pymc_scientist.densities.curve import CurveDensity
from pymc_scientist.densities.elementwise import ElementwiseDensity, Training
from pymc_scientist.densities.measurement import Measurement
from pymc_scientist.densities.spectral import SpectralDensity
from pymc_scientist.learning.elementwise import ElementwiseLearner
from pymc_scientist.numerics.linear_gaussian import LinearGaussian
from pymc_scientist.numerics.reduction import Reduction
from pymc_scientist.numerics.screening import informative_columns
from pymc_scientist.sequential.arrays import spec_of, training_set
from pymc_scientist.sequential.proposals import TemperedPosterior

QUIET = {"random_seed": 0, "progressbar": False}


def rough_fit(draw, arrangement, density=ElementwiseDensity):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(1200, 1))
    split = ElementwiseLearner(members=1).split(1200, rng)
    x = draw(rng, theta).astype(float)
    return density.fit(arrangement, theta, x, split, rng, Training(steps=60, embedding_size=0))


ONE_VALUE = Arrangement(np.zeros((1, 1), int), np.empty((1, 0)))


@pytest.mark.parametrize(
    ("draw", "atoms", "grid"),
    [
        (lambda rng, t: rng.poisson(np.exp(1 + t / 2)), np.arange(300), []),
        (lambda rng, t: rng.random(t.shape) < special.expit(t), [0, 1], []),
        (lambda rng, t: rng.lognormal(t), [], np.geomspace(1e-6, 1e6, 20_000)),
        (
            lambda rng, t: np.where(rng.normal(t) > 1, -999, rng.normal(t)),
            [-999],
            np.linspace(-30, 30, 20_000),
        ),
        (lambda rng, t: 1 - abs(rng.normal(t)), [], np.linspace(-30, 1.0005, 20_000)),
    ],
    ids=["counts", "choices", "skewed", "sentinel", "edge"],
)
def test_an_elements_density_is_normalised_and_is_what_it_draws(draw, atoms, grid):
    density, theta = rough_fit(draw, ONE_VALUE), np.array([[0.7]])

    def chances(values):
        return np.exp(density.log_prob(theta, np.reshape(values, (-1, 1)).astype(float))[0, 0])

    values = np.r_[atoms, grid]
    masses = chances(values) * np.r_[np.ones(len(atoms)), np.gradient(grid) if len(grid) else []]
    assert masses.sum() == pytest.approx(1, abs=0.003)
    draws = density.sample(theta.repeat(4000, 0), np.ones((4000, 1)), np.random.default_rng(1))
    for cut in np.quantile(draws, [0.2, 0.6], method="lower"):
        assert np.mean(draws <= cut) == pytest.approx(
            masses[values <= cut].sum(), abs=2 / 4000**0.5
        )


def test_the_density_of_a_spectrum_is_one_of_the_pixels():
    image = Arrangement(np.arange(100)[:, None], np.empty((100, 0)), (10, 10))
    density = rough_fit(lambda rng, t: rng.normal(0, 3, (len(t), 100)), image, SpectralDensity)
    x = np.random.default_rng(1).normal(0, 3, (50, 100))
    gaps = density.log_prob(np.zeros((1, 1)), x)[0, 0] - stats.norm.logpdf(x, 0, 3).sum(1)
    assert -1 < gaps.mean() < 0.3  # of a total near -250; no fit can beat the truth on average


@given(st.integers(0, 23), st.booleans(), st.integers(0, 100))
def test_an_element_reads_only_what_was_seen_before_it(changed, is_image, seed):
    rng = np.random.default_rng(seed)
    index = np.where(rng.random(24) < 0.2, -1, np.arange(24)).reshape(-1, 1 if is_image else 2)
    table = Arrangement(index, np.empty((len(index), 0)), (4, 6) * is_image, has_past=True)
    measurements = [Measurement(np.empty(0), has_scale=True)] * index.shape[1]
    x = np.tile(rng.normal(size=24), (2, 1))
    x[1, changed] += 1
    contexts = table.contexts(measurements, x)
    moved = np.column_stack([(part[0] != part[1]).any(1) for part in contexts]).ravel()
    assert not moved[: changed + 1].any()
    assert moved.any() == (changed in index and changed < 23)


@given(st.integers(0, 23), st.integers(0, 100))
def test_an_element_of_a_panel_reads_only_the_past_of_its_own_series(changed, seed):
    index = np.arange(24).reshape(12, 2)
    table = Arrangement(index, np.empty((12, 0)), has_past=True, reads_choices=True)
    table = replace(table, fades_in=True, blocks=3, restarts=True)
    x = np.tile(np.random.default_rng(seed).integers(2, size=24), (2, 1)).astype(float)
    x[1, changed] = 1 - x[1, changed]
    contexts = table.contexts([Measurement(np.array([0.0, 1.0]))] * 2, x)
    moved = np.column_stack([(part[0] != part[1]).any(1) for part in contexts]).ravel()
    assert list(np.flatnonzero(moved)) == list(range(changed + 1, changed // 8 * 8 + 8))


def test_the_mean_for_a_choice_is_what_a_delta_rule_learns():
    rng = np.random.default_rng(0)
    rewards, chosen = rng.normal(size=(1, 50, 1)), rng.random((1, 50, 1)) < 0.4
    values = [0.0]
    for reward, is_chosen in zip(rewards.ravel(), chosen.ravel(), strict=True):
        values.append(values[-1] + is_chosen * 0.25 * (reward - values[-1]))
    np.testing.assert_allclose(means_where(rewards, chosen)[0, :, 1], values[:-1], atol=1e-6)


@pytest.mark.parametrize("is_even", [True, False])
def test_uneven_time_steps_are_found_in_a_stationary_series(is_even):
    rng = np.random.default_rng(0)
    ties = np.exp(-np.where(is_even, 1, rng.exponential(size=100)) / 2)
    x = rng.normal(size=(500, 100))
    for t in range(1, 100):
        x[:, t] = ties[t] * x[:, t - 1] + np.sqrt(1 - ties[t] ** 2) * x[:, t]
    seen, theta = np.ones((100, 1), bool), rng.normal(size=(500, 1))
    effects = place_effects(x[..., None].astype("f4"), seen, np.array([True]), theta, rng)
    if is_even:
        assert not effects.size
    else:
        assert abs(stats.spearmanr(effects[1:, 0], ties[1:]).statistic) > 0.9


@pytest.mark.parametrize("along_rows", [True, False])
def test_a_panel_is_read_as_separate_series_whichever_way_it_lies(along_rows):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(600, 1))
    x = signal.lfilter([1], [1, -0.7], rng.normal(theta[..., None], size=(600, 12, 12)))
    x = (x if along_rows else x.mT).reshape(600, -1)
    table = Arrangement(np.arange(144)[:, None], np.empty((144, 0)), (12, 12), blocks=12)
    learner = ElementwiseLearner(members=1)
    form, factor = learner.fit_table(table, theta, x, learner.split(600, rng), rng, final=False)
    steps = signal.lfilter([1, -0.7], [1], x.reshape(-1, 12, 12), axis=2 if along_rows else 1)
    exact = stats.norm.logpdf(steps.reshape(600, -1), theta).sum(1)
    assert abs(np.mean(factor.paired_log_prob(theta, x) - exact)) < 2  # 50 without the past
    assert not (form.within_columns if along_rows else form.within_rows)


@pytest.mark.parametrize("strength", [0.0, 1.0])
def test_a_hidden_covariate_is_recovered_and_none_is_invented(strength):
    rng = np.random.default_rng(0)
    theta, covariate = rng.normal(size=(500, 1)), rng.normal(size=100)
    signals = rng.normal(theta * (1 + strength * covariate))[..., None].astype(np.float32)
    effects = place_effects(signals, np.ones((100, 1), bool), np.array([True]), theta, rng)
    if strength:
        assert abs(np.corrcoef(effects[:, 0], covariate)[0, 1]) > 0.98
    else:
        assert not effects.size


def test_outputs_that_carry_no_information_are_screened_out():
    rng = np.random.default_rng(0)
    theta, x = rng.normal(size=(300, 2)), rng.standard_cauchy((300, 100))
    x[:, 7], x[:, 40] = rng.normal(theta[:, 0]), rng.normal(0, np.exp(theta[:, 1]))
    x[:, 41] = x[:, 7] - theta[:, 0] + rng.normal(0, 0.3, 300)  # only a share of the noise of 7
    assert list(informative_columns(x, theta, most=30)) == [7, 40, 41]


def series_model(y):
    def draw(rng, rho, noise, size):
        rows = zip(rho.ravel(), noise.ravel(), strict=True)
        return np.array([signal.lfilter([s], [1, -r], rng.normal(size=len(y))) for r, s in rows])

    with pm.Model() as model:
        rho, noise = pm.Uniform("rho", 0, 0.95), pm.Uniform("noise", 0.3, 3)
        pm.Simulator("y", pms.batched(draw), rho, noise, observed=y)
    return model


def series_case(y):
    """A first-order autoregression, whose gaps the exact likelihood integrates out."""

    def log_density(rho, noise):
        seen = np.flatnonzero(~np.isnan(y))
        steps, before = np.diff(seen, prepend=-1), np.r_[0, y[seen][:-1]]
        rho, noise = rho[..., None], noise[..., None]
        spread = noise * np.sqrt((1 - rho ** (2 * steps)) / (1 - rho**2))
        return stats.norm.logpdf(y[seen], rho**steps * before, spread).sum(-1) - np.log(0.95 * 2.7)

    axes = {"rho": np.linspace(0.001, 0.949, 300), "noise": np.linspace(0.3, 3, 400)}
    return cases.grid_case(series_model(y), log_density, **axes)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_a_series_with_gaps_gives_the_posterior_the_evidence_and_a_forecast(tmp_path):
    y = signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=60))
    y[20], y[57:] = np.nan, np.nan
    case = series_case(y)
    train("auto", case.model, simulations=4000).save(tmp_path / "auto")
    result = pms.load(tmp_path / "auto", model=case.model).sample(**QUIET)
    case.check(result, bias=0.25)
    attrs = result["posterior"].attrs
    assert abs(attrs["log_evidence"] - case.log_evidence) < min(1, 3 * attrs["log_evidence_se"])

    rho, noise = (case.reference[name][:, None] for name in ("rho", "noise"))
    ahead = np.arange(1, 4)
    means = np.c_[rho * (y[19] + y[21]) / (1 + rho**2), rho**ahead * y[56]]
    variances = noise**2 * np.c_[1 / (1 + rho**2), (1 - rho ** (2 * ahead)) / (1 - rho**2)]
    moments = {"y_unobserved": (means.mean(0), np.sqrt(variances.mean(0) + means.var(0)))}
    cases.Case(case.model, moments).check(result, bias=0.15)
    assert np.array_equal(flat(result, "y")[:, np.isnan(y)], flat(result, "y_unobserved"))


def regression_case(draw, log_density):
    """Eighty rows, with a covariate that only the black box knows."""
    x = np.random.default_rng(0).normal(size=80)

    def simulate(rng, level, slope, size):
        return draw(rng, level + slope * x)

    def log_posterior(a, b):
        return log_density(y, a[..., None] + b[..., None] * x).sum(-1) + stats.norm.logpdf(
            [a, b]
        ).sum(0)

    y = simulate(np.random.default_rng(1), 0.5, 0.6, 80)
    with pm.Model() as model:
        pm.Simulator("y", pms.batched(simulate), pm.Normal("level"), pm.Normal("slope"), observed=y)
    axis = np.linspace(-1, 2.2, 300)
    return cases.grid_case(model, log_posterior, level=axis, slope=axis), x, y


def test_a_regression_finds_the_covariate_inside_a_black_box():
    case, _, _ = regression_case(
        lambda rng, eta: rng.negative_binomial(3, special.expit(-eta)),
        lambda y, eta: stats.nbinom.logpmf(y, 3, special.expit(-eta)),
    )
    result = fit("nle", case.model, simulations=1000)
    case.check(result, bias=0.3)
    assert result["nle"]["form"] == "hidden covariates"
    assert all(0.03 < error < 0.5 for error in result["approximation_error"].data_vars.values())


@pytest.mark.parametrize(
    ("draw", "log_density"),
    [
        (
            lambda rng, eta: rng.poisson(np.exp(eta)),
            lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)),
        ),
        (
            lambda rng, eta: rng.binomial(1, special.expit(eta)),
            lambda y, eta: stats.bernoulli.logpmf(y, special.expit(eta)),
        ),
    ],
    ids=["poisson", "logistic"],
)
def test_a_generalised_linear_model_is_learned_place_by_place(draw, log_density, tmp_path):
    case, x, y = regression_case(draw, log_density)
    train("auto", case.model, simulations=1000).save(tmp_path / "auto")
    estimator = pms.load(tmp_path / "auto", model=case.model)
    result = estimator.sample(**QUIET)
    assert "regression" in result["auto"]["choice"].item()
    case.check(result, bias=0.2)
    attrs = result["posterior"].attrs
    assert abs(attrs["log_evidence"] - case.log_evidence) < min(1, 3 * attrs["log_evidence_se"])
    logs = estimator.compute_log_likelihood(result)["log_likelihood"]["y"].values.reshape(-1, 80)
    exact = log_density(y, flat(result, "level") + flat(result, "slope") * x)
    assert np.mean(abs(logs - exact)) < 0.05


def test_a_very_long_series_is_learned_through_its_score(tmp_path):
    y = signal.lfilter([1.3], [1, -0.6], np.random.default_rng(0).normal(size=3000))
    model = series_model(y)
    rho = y[1:] @ y[:-1] / (y[:-1] @ y[:-1])
    noise = np.std(y[1:] - rho * y[:-1])
    moments = {"rho": (rho, noise / np.linalg.norm(y)), "noise": (noise, noise / 6000**0.5)}
    train("auto", model, simulations=500).save(tmp_path / "auto")
    result = pms.load(tmp_path / "auto", model=model).sample(**QUIET)
    assert result["posterior"].attrs["simulations"] == 500
    assert "score" in result["auto"]["candidate"]
    cases.Case(model, moments).check(result, bias=0.3)
    assert "log_evidence" not in result["posterior"].attrs


@pytest.mark.parametrize("is_count", [False, True])
def test_held_out_summaries_are_like_new_ones_with_far_more_values_than_runs(is_count):
    rng = np.random.default_rng(0)
    theta, covariate = rng.normal(size=(500, 2)), rng.normal(size=5000)
    level, slope = 0.06 * theta.T[..., None]
    mean = level + (0.5 + slope) * covariate
    x = rng.poisson(np.exp(mean)) * 1.0 if is_count else rng.normal(mean, np.exp(level))
    reduction, held_out = Reduction.fit(x[:100], theta[:100])
    line = LinearGaussian.fit(theta[:100], held_out)
    misses = (reduction(x[100:]) - line.mean(theta[100:])) / np.linalg.norm(line.root, axis=1)
    # From 100 runs, their mean has a standard error of 0.11, and their spread one of 8%.
    assert np.all(abs(misses.mean(0)) < 0.45)
    assert np.all(abs(misses.std(0) - 1) < 0.32)


def test_the_rounds_close_in_on_one_peak_of_a_periodic_signal():
    times = np.random.default_rng(0).uniform(0, 8, 40)

    def draw(rng, frequency, phase, size):
        return rng.normal(np.sin(frequency * times + phase), 0.4, size)

    def log_density(frequency, phase):
        mean = np.sin(frequency[..., None] * times + phase[..., None])
        return stats.norm.logpdf(y, mean, 0.4).sum(-1)

    y = draw(np.random.default_rng(1), 3.1, 2.5, 40)
    with pm.Model() as model:
        frequency, phase = pm.Uniform("frequency", 0.5, 6), pm.Uniform("phase", 0, 2 * np.pi)
        pm.Simulator("y", pms.batched(draw), frequency, phase, observed=y)
    axes = {"frequency": np.linspace(2.8, 3.4, 200), "phase": np.linspace(1.2, 3.8, 200)}
    cases.grid_case(model, log_density, **axes).check(fit("auto", model, simulations=800), bias=0.3)


def test_rounds_are_widened_once_the_posterior_stops_narrowing_even_if_it_moves():
    @dataclass
    class Bump(pms.Likelihood):
        centre: float
        width: float
        proposal_variance = 18.0

        def log_prob(self, parameters, x):
            return stats.norm.logpdf(parameters.values, self.centre, self.width)

    spreads = []

    @pms.register("rounds", needs="simulator")
    def rounds(problem, *, rng, simulations):
        runs, spec = problem.prior_runs(50), spec_of(problem, simulations)
        data, terms = training_set(problem, spec, runs, None, rng)
        proposal = TemperedPosterior([50, simulations], "test", merges_rounds=False)
        # The third round is flat, but follows a leap, so may only have stalled.
        for bump in (Bump(0, 1), Bump(0, 0.2), Bump(1, 0.2), Bump(1, 0.2)):
            spreads.append(proposal(problem, [bump], data, terms, 500, rng)[0].std() / bump.width)
        return pms.Draws(runs.theta)

    fit("rounds", cases.black_box(observed=np.ones(16), prior_sd=10.0).model, simulations=1000)
    # The spread of 500 particles has a relative error of about 4%.
    np.testing.assert_allclose(spreads, np.sqrt([2, 2, 2, 18]), rtol=0.15)


def test_a_large_approximation_error_draws_a_warning_with_a_budget():
    @pms.register("rough", needs="simulator")
    def rough(problem, *, rng, simulations, error):
        theta = problem.prior_runs(simulations).theta
        return pms.Draws(theta, approximation_error=np.array([error]))

    model = cases.black_box().model
    with pytest.warns(UserWarning, match=r"'theta' may be off by about 1\.0.*simulations=2000"):
        fit("rough", model, simulations=100, error=1.0)
    assert fit("rough", model, simulations=100, error=0.3)["approximation_error"]["theta"] == 0.3


def test_a_curves_posterior_does_not_leak_to_where_no_run_was_made():
    rng = np.random.default_rng(0)
    shapes, theta = rng.normal(size=(3, 20)), rng.uniform(-1, 1, (300, 3))
    x = rng.normal(np.sin(1.5 * theta) @ shapes, 0.5)
    measurement, index = Measurement(np.empty(0), has_scale=True), np.arange(20)
    density = CurveDensity.fit(index, measurement, theta, theta, x, rng)
    near, far = rng.uniform(-1, 1, (20_000, 3)), rng.uniform(-15, 15, (20_000, 3))
    far = far[abs(far).max(1) > 1]

    def share_outside(density):
        masses = [
            np.exp(density.log_prob(points, 0 * points, np.zeros((1, 20)), False)).mean() * volume
            for points, volume in [(near, 2**3), (far, 30**3 - 2**3)]
        ]
        return masses[1] / sum(masses)

    assert share_outside(density) < 0.001
    assert share_outside(replace(density, reach=np.inf)) > 0.5


def test_a_curve_shows_a_parameter_that_moves_it_too_little_for_principal_axes():
    rng, places, runs = np.random.default_rng(0), np.linspace(0, np.pi, 150), 600
    strong, faint = np.cos(np.outer([1, 4], places)) / np.sqrt(75)
    theta = rng.normal(size=(runs, 2))
    x = rng.normal(theta @ [5 * strong, 0.6 * faint])
    measurement, index = Measurement(np.empty(0), has_scale=True), np.arange(150)
    density = CurveDensity.fit(index, measurement, theta, theta, x, rng)

    points = rng.normal(size=(20_000, 2))
    logs = density.log_prob(points, 0 * points, 3 * faint[None], False)[0, :, 0]
    exact = 0.6 * 3 / (1 + 0.6**2)  # under a standard normal prior; a flat axis would give 0
    assert special.softmax(logs) @ points[:, 1] == pytest.approx(exact, abs=3 * 3 / np.sqrt(runs))


def test_a_curves_replicates_show_the_error_of_its_axes():
    """Along a rough curve, each place's error meets that place's noise in the data."""
    rng = np.random.default_rng(0)
    shape, points = rng.normal(size=(1, 200)) / 5, np.array([[0.0], [1.0]])
    measurement, index = Measurement(np.empty(0), has_scale=True), np.arange(200)
    theta, data = rng.normal(size=(300, 1)), rng.normal(size=(1, 200))
    tilts, stated = [], []
    for _ in range(30):
        density = CurveDensity.fit(index, measurement, theta, theta, rng.normal(theta @ shape), rng)
        logs = density.log_prob(points, 0 * points, rng.permutation(data.T).T, True)[..., 0]
        stated.append(3 * np.var(logs[:, 1] - logs[:, 0]))
        tilts.append(np.diff(density.log_prob(points, 0 * points, data, False)[0, :, 0]))
    # Each of the two standard deviations has a relative error of at most 13%.
    assert np.sqrt(np.mean(stated)) == pytest.approx(np.std(tilts), rel=0.45)


def test_a_curve_keeps_the_sharpness_of_a_kink_that_travels_with_a_parameter():
    rng, places = np.random.default_rng(0), np.linspace(-4, 4, 80)
    measurement, index = Measurement(np.empty(0), has_scale=True), np.arange(80)

    def mean(theta):
        return 1.2 * (places - theta[:, :1]).clip(0) + 0.3 * theta[:, 1:] * (1 + places)

    theta, points = rng.normal(size=(1000, 2)), rng.normal(0, 0.4, (500, 2))
    density = CurveDensity.fit(index, measurement, theta, theta, rng.normal(mean(theta)), rng)
    moves = mean(points) - mean(points).mean(0)
    missed = moves - moves @ density.rotation @ density.rotation.T
    # The root of what is missed is about the shift that it gives a posterior, in its own spread.
    assert np.square(missed).sum(1).mean() < 0.3**2


def test_a_curves_replicates_are_densities_however_far_out_and_small_the_noise():
    rng = np.random.default_rng(0)
    measurement, index = Measurement(np.empty(0), has_scale=True), np.arange(20)
    theta, shapes = rng.normal(size=(40, 2)), rng.normal(size=(2, 20))
    x = rng.normal(theta @ shapes, np.exp(theta[:, :1]))
    density = replace(CurveDensity.fit(index, measurement, theta, theta, x, rng), reach=np.inf)
    points = rng.normal(0, 30, (2000, 2))
    peaks = -np.log(2 * np.pi * density.noise_variances(points)).sum(1) / 2
    assert np.all(density.log_prob(points, points, x[:1], True)[..., 0] <= peaks)
