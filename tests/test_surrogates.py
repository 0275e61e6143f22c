"""BOLFI and LFIRE."""

import cases
import numpy as np
import pymc as pm
import pytest
import torch
from cases import fit, flat, mean_and_sd, train
from scipy import stats

import pymc_scientist as pms
from pymc_scientist.learning.links import SyntheticLink
from pymc_scientist.numerics import gp_fitting
from pymc_scientist.numerics.gaussian_process import (
    LOG_NOISE_RANGE,
    Bumps,
    Prediction,
    trend_features,
)
from pymc_scientist.sequential.acquisition import latin_hypercube


@pytest.fixture(scope="module")
def bolfi():
    return train("bolfi", cases.signal().model, simulations=200, summary=mean_and_sd)


@pytest.mark.parametrize("sampler", ["tempered", "mcmc", "importance", "nested"])
def test_every_sampler_draws_the_same_surrogate(bolfi, sampler):
    mu, sigma = np.meshgrid(np.linspace(0.5, 2, 100), np.linspace(0.4, 1.5, 100), indexing="ij")
    logs = bolfi.log_prob({"mu": mu.ravel(), "sigma": sigma.ravel()}).reshape(mu.shape)
    moments, log_total = cases.on_grid(lambda *_: logs, mu=mu[:, 0], sigma=sigma[0])
    assert log_total == pytest.approx(0, abs=0.02)
    result = bolfi.sample(sampler=sampler, draws=500, random_seed=0, progressbar=False)
    cases.Case(None, moments).check(result)
    cases.signal().check(result, bias=0.2)


def test_predictions_carry_the_noise_of_each_point(bolfi):
    prediction = bolfi.predict({"mu": [1.0, 1.4], "sigma": [0.7, 1.05]})
    assert np.all(abs(prediction["mean"] - [[1.0, 0.7], [1.4, 1.05]]) < 4 * prediction["sd"] + 0.01)
    exact = np.outer([0.7, 1.05], [50**-0.5, 98**-0.5])
    np.testing.assert_allclose(prediction["noise_sd"], exact, rtol=0.3)
    assert bolfi.points.sizes["point"] == 200
    assert np.all(np.diff(bolfi.points["round"]) >= 0)


def test_a_saved_surrogate_answers_alike_and_only_for_its_data(bolfi, tmp_path):
    bolfi.save(tmp_path / "surrogate")
    loaded = pms.load(tmp_path / "surrogate", model=cases.signal().model)
    first, again = (e.sample(draws=100, random_seed=1, progressbar=False) for e in (bolfi, loaded))
    assert np.array_equal(flat(first, "mu"), flat(again, "mu"))
    with pytest.raises(ValueError, match="around one data set"):
        loaded.sample({"x": cases.SIGNAL + 1})


@pytest.mark.parametrize(
    "options",
    [
        {"acquisition": "lcb"},
        {"acquisition": "ei"},
        {"acquisition": "pi"},
        {"batch_size": 7, "repeats": 3},
    ],
)
def test_acquisitions_close_in_on_the_posterior(options):
    case = cases.black_box(prior_sd=10.0)
    surrogate = train("bolfi", case.model, simulations=120, **options)
    points = surrogate.points
    assert np.median(abs(points["parameters"][points["round"] > 0] - 1)) < 1.5
    if "repeats" in options:
        assert (points["round"] == 1).sum() == 21
        assert len(np.unique(points["parameters"][points["round"] == 1])) == 7
    result = surrogate.sample(random_seed=0, progressbar=False)
    cases.Case(None, {"theta": (1, 0.5)}).check(result, bias=0.25)


@pytest.mark.parametrize(
    ("options", "sd"),
    [
        ({"kernel": "exp"}, 0.5),
        ({"kernel": lambda d: -2 * d}, 0.25),
        ({"kernel": "threshold", "epsilon": 0.3, "log_discrepancy": True}, None),
        ({"kernel": "gaussian"}, None),
    ],
)
def test_the_discrepancy_form(options, sd):
    """The mean discrepancy is 1 + (theta - 1) ** 2 / 0.25."""
    model = cases.black_box(prior_sd=3.0).model
    options = {"form": "discrepancy", "distance": lambda s, o: (s - o) ** 2 / 0.25, **options}
    draws = flat(fit("bolfi", model, simulations=300, **options), "theta")
    assert draws.mean() == pytest.approx(1, abs=0.25)
    assert draws.std() == pytest.approx(sd, rel=0.2) if sd else 0.15 < draws.std() < 1


def test_correlated_noise_and_units():
    def result(unit):
        with pm.Model() as model:
            theta = pm.Uniform("theta", 0, 4 * unit)
            pm.MvNormal(
                "y", theta / unit * np.array([1, 0]), [[1, 0.95], [0.95, 1]], observed=[2.5, 0.5]
            )
        return flat(fit("bolfi", model, simulations=200), "theta") / unit

    plain, tiny = result(1.0), result(2.0**-30)
    assert plain.mean() == pytest.approx(2.025, abs=0.1)
    assert plain.std() == pytest.approx((1 - 0.95**2) ** 0.5, rel=0.2)
    assert abs(tiny.mean() - plain.mean()) < 0.1 and tiny.std() == pytest.approx(
        plain.std(), rel=0.2
    )


def test_a_correlation_may_change_with_the_parameters():
    """No output's own mean or spread says anything, so a fixed correlation gives the prior."""

    def draw(rng, theta, size):
        shared, apart = rng.normal(size=2)
        spread = 0.4 * np.exp(0.5 * theta.item())
        return (shared + spread * np.array([apart, -apart])) / np.hypot(1, spread)

    def log_posterior(theta):
        spread = 0.4 * np.exp(0.5 * theta)
        norm = np.hypot(1, spread)
        return stats.norm.logpdf(0.9, 0, spread / norm) + stats.norm.logpdf(0, 0, 1 / norm)

    with pm.Model() as model:
        pm.Simulator("y", draw, pm.Uniform("theta", -1.5, 1.5), observed=[0.9, -0.9])
    case = cases.Case(model, cases.on_grid(log_posterior, theta=np.linspace(-1.5, 1.5, 1001))[0])
    surrogate = train("bolfi", model, simulations=1000)
    case.check(surrogate.sample(random_seed=0, progressbar=False), bias=0.3)
    surrogate.surrogate.link.variance_slopes = None
    with pytest.raises(AssertionError, match="mean off"):
        case.check(surrogate.sample(random_seed=0, progressbar=False), bias=0.3)


def test_a_trend_in_the_variance_stops_where_the_runs_do():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-0.5, 0.5, (2000, 1))
    link = SyntheticLink.of(np.zeros(1), inputs, rng.normal(0, np.exp(inputs)))
    at = np.array([[0.0], [0.25], [0.5], [3.0]])
    logs = link.log_likelihood(Prediction(at, 0 * at, 0 * at, 1 + 0 * at))
    np.testing.assert_allclose(logs[:3] - logs[0], -at[:3, 0], atol=0.08)
    assert logs[3] == logs[2]


def test_the_noise_of_a_few_runs_is_not_too_low():
    """Its log variance has a standard error of 0.02 here, and at its mode a bias of -0.1."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(40, 2))
    process = gp_fitting.fit_gaussian_processes(inputs, 2, rng.normal(size=(40, 120)), rng)
    assert abs(np.log(process.predict(inputs).noise).mean()) < 0.06


def test_noise_that_overshoots_its_limit_is_pulled_back():
    """Where noise swamps all else, each row's log density falls by a half for each unit of it."""
    x, rng = np.linspace(-1, 1, 20)[:, None], np.random.default_rng(0)
    model = gp_fitting.HeteroskedasticGP(x[::4], Bumps.over(x, 2, rng), x, x, np.ones(20))
    weights = model.likelihood.noise_covar.weights
    weights.data[0, 0] = LOG_NOISE_RANGE[1] + 10
    model.log_posterior().backward()
    assert weights.grad[0, 0].item() == pytest.approx(-0.5, rel=0.01)


def test_the_frozen_process_predicts_as_gpytorch_does():
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(90, 3)), 2 * rng.normal(size=(50, 3))  # the last is for the noise
    y = 5 + np.sin(2 * x[:, :2]) + 0.1 * np.exp(x[:, 2:] / 2) * rng.normal(size=(90, 2))
    process = gp_fitting.fit_gaussian_processes(x[:60], 2, y[:60], rng, iterations=15)
    factor = rng.uniform(1, 3, 90)
    ours = gp_fitting.condition(process, x, y, factor).predict(new)

    with gp_fitting.eager_gpytorch(), torch.no_grad():
        model = gp_fitting.HeteroskedasticGP.like(process, x, y, factor).eval()
        trend = torch.as_tensor(trend_features(new[:, :2]))
        theirs, noise = model(trend), model.likelihood.noise_covar().diagonal().numpy()
        carried = model.kernel.features(trend)[0][..., : len(process.inducing)].square().sum(2)
        variance = (theirs.variance - carried).numpy().T + process.amplitude**2
    np.testing.assert_allclose(ours.mean, process.centre + process.scale * theirs.mean.numpy().T)
    np.testing.assert_allclose(ours.variance, process.scale**2 * variance, rtol=1e-5)
    np.testing.assert_allclose(process.noise(x) * factor, noise)
    assert not np.allclose(ours.mean, process.predict(new).mean, rtol=1e-3)


def test_bolfi_recovers_or_refuses_where_the_noise_is_not_gaussian():
    model = cases.black_box(
        lambda rng, t, size: rng.normal(t + rng.choice([-2, 2]), 0.2, size), observed=[0.3]
    ).model
    result = fit("bolfi", model, simulations=400)
    assert result["bolfi"]["likelihood"] == "network"
    theta = flat(result, "theta")
    # The exact modes are at -1.63 and 2.21, with 76% of the mass in the first.
    assert np.mean((abs(theta + 1.63) < 0.6) | (abs(theta - 2.21) < 0.6)) > 0.9
    assert np.mean(theta < 0) == pytest.approx(0.76, abs=0.15)
    with pytest.raises(pms.UnsupportedModel, match=r"y\[0\] is far from it.*'auto'"):
        fit("bolfi", model, simulations=90)


def test_only_a_small_region_is_fitted_alone(bolfi):
    assert bolfi.terms.truncation is None
    vague = train("bolfi", cases.black_box(prior_sd=300.0).model, simulations=40)
    assert vague.terms.truncation is not None


def test_bolfi_reduces_long_outputs():
    cases.signal().check(fit("bolfi", cases.signal().model, simulations=400), bias=0.3)


def test_the_start_is_a_latin_hypercube():
    theta = latin_hypercube(pms.Problem(cases.mixed().model), 10, np.random.default_rng(0))
    levels = np.sort(stats.beta.cdf(theta[:, 2], 2, 10))
    assert np.all(abs(levels - np.arange(0.05, 1, 0.1)) < 0.05 + 0.025)  # the pool's own noise


@pytest.mark.parametrize("mode", ["surrogate", "grid"])
def test_lfire_gives_the_log_ratio_itself(mode):
    surrogate = train("lfire", cases.black_box(pms.batched(cases.noisy)).model, mode=mode)
    theta = np.array([0.3, 0.8, 1.3])
    exact = stats.norm.logpdf(1, theta, 0.5) - stats.norm.logpdf(1, 0, 1.25**0.5)
    np.testing.assert_allclose(surrogate.log_likelihood({"theta": theta}), exact, atol=0.2)
    assert 0.6 < surrogate.record["accuracy"].median() < 0.95


def test_noise_features_do_not_spoil_lfire():
    noise = np.random.default_rng(0)

    @pms.batched
    def summary(x):
        return np.hstack([mean_and_sd.function(x), noise.normal(size=(len(x), 6))])

    result = fit("lfire", cases.signal().model, simulations=25_000, summary=summary)
    cases.signal().check(result, bias=0.1)
    survival = result["lfire"]["survival"].to_series()
    assert survival["summary[0] * summary[0]"] > 0.9
    assert survival.filter(like="summary[5]").mean() < 0.5


def test_bad_options_cost_no_simulation():
    simulator = cases.Counted()
    model = cases.black_box(simulator).model
    for method, options, cause in (
        ("bolfi", {"acquisition": "lbc"}, "acquisition 'lbc'"),
        ("bolfi", {"kernel": "exp"}, "form='discrepancy'"),
        ("bolfi", {"simulations": 5}, "`simulations`.*at least"),
        ("bolfi", {"simulations": 10**6}, "`simulations`.*at most"),
        ("bolfi", {"sampler": "nuts"}, "sampler 'nuts'"),
        ("lfire", {"simulations": 100}, "`simulations`.*at least"),
        ("lfire", {"mode": "gird"}, "mean 'grid'"),
        ("npe", {"estimator": "flwo"}, "mean 'flow'"),
        ("npe", {"device": "nowhere"}, "device 'nowhere'"),
        ("auto", {"device": "meta"}, "device 'meta'"),  # it holds tensors, but cannot train
        ("auto", {"embedding": "sets"}, "mean 'set'"),
        ("nle", {"rounds": 0}, "`rounds`"),
    ):
        with pytest.raises(ValueError, match=cause):
            fit(method, model, **options)
    assert simulator.calls == 0


def test_lfire_finds_no_mode_where_it_has_not_looked():
    """Far from the data the log ratio is in the millions, and nothing like a parabola."""
    times = np.array([1.0, 2.0, 3.0])
    y = np.exp(0.9 * times)
    with pm.Model() as model:
        pm.Normal("y", pm.math.exp(pm.LogNormal("rate", -0.5, 0.5) * times), 0.3, observed=y)
    moments, _ = cases.on_grid(
        lambda r: (
            stats.norm.logpdf(y, np.exp(r[:, None] * times), 0.3).sum(1)
            + stats.lognorm.logpdf(r, 0.5, 0, np.exp(-0.5))
        ),
        rate=np.linspace(0.8, 1, 2001),
    )
    cases.Case(model, moments).check(fit("lfire", model, simulations=20_000), bias=0.2)
