"""NPE, NLE and NRE, and saved estimators."""

import json
import zipfile

import cases
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import torch
import zuko
from cases import fit, flat, train
from scipy import special, stats

import pymc_scientist as pms
from pymc_scientist.densities.conditional import ConditionalDensity, NetworkSettings, Pairs

QUIET = {"random_seed": 0, "progressbar": False}
OTHER_Y = np.array([2.1, 0.9, 0.1, -1.0])


@pytest.fixture(scope="module")
def line():
    return train("npe", cases.line().model, simulations=3000)


def test_a_linear_model_gets_the_closed_form(line):
    assert line.record["network_share"] == 0
    mean, covariance, _ = cases.polynomial_moments(1)
    gaussian = line.gaussian
    np.testing.assert_allclose(
        gaussian["weights"].values @ cases.Y + gaussian["bias"], mean, atol=0.01
    )
    np.testing.assert_allclose(gaussian["covariance"], covariance, atol=0.1 * covariance.max())
    theta = mean + np.array([[0, 0], [0.1, -0.05]])
    exact = stats.multivariate_normal.logpdf(theta, mean, covariance)
    np.testing.assert_allclose(line.log_prob({"theta": theta}), exact, atol=0.15)


def test_new_data_singly_and_in_a_batch(line):
    cases.polynomial(y=OTHER_Y).check(line.sample({"y": list(OTHER_Y)}, **QUIET), bias=0.05)
    batch = line.sample({"y": np.array([cases.Y, OTHER_Y])}, **QUIET)
    assert batch["posterior"]["theta"].dims == ("chain", "draw", "dataset", "power")
    cases.line().check(batch.isel(dataset=0), bias=0.05)
    cases.polynomial(y=OTHER_Y).check(batch.isel(dataset=1), bias=0.05)
    for bad in ({"y": [1.0, 2.0]}, {"y": [np.nan] * 4}, {"z": OTHER_Y}):
        with pytest.raises(ValueError, match=r"shape|NaN|Unknown"):
            line.sample(bad)


def test_an_estimator_refuses_other_models_and_settings(line, tmp_path):
    line.save(tmp_path / "npe")
    with pm.Model(coords={"power": range(2)}) as other:
        theta, x = pm.Normal("theta", 0, 3, dims="power"), pm.Data("x", cases.X)
        pm.Normal("y", theta[0] - theta[1] * x, 0.2, observed=cases.Y)
    for model in (other, cases.polynomial(2).model, cases.polynomial(x=cases.X + 1).model):
        with pytest.raises(ValueError, match="another model"):
            pms.load(tmp_path / "npe", model=model)
    case = cases.polynomial(y=OTHER_Y)
    loaded = pms.load(tmp_path / "npe", model=case.model)
    case.check(loaded.sample(**QUIET), bias=0.05)
    pm.set_data({"x": cases.X + 1}, model=case.model)
    with pytest.raises(ValueError, match=r"pm\.Data 'x'"):
        loaded.sample()


def test_a_summary_must_come_back_for_new_data(tmp_path):
    model = cases.black_box().model
    train("npe", model, simulations=200, summary=np.exp, estimator="gaussian").save(tmp_path / "e")
    with pytest.raises(ValueError, match="need the summary"):
        pms.load(tmp_path / "e", model=model).sample({"y": [0.0]})
    with pytest.raises(ValueError, match="another `summary`"):
        pms.load(tmp_path / "e", model=model, summary=np.sin)
    edited = cases.black_box(lambda rng, theta, size: rng.normal(theta, 0.6, size)).model
    with pytest.raises(ValueError, match="simulator is different"):
        pms.load(tmp_path / "e", model=edited)


def test_loading_runs_no_code_and_checks_the_version(tmp_path):
    def write(manifest, **arrays):
        with open(tmp_path / "file", "wb") as file:
            np.savez(file, manifest=np.bytes_(json.dumps(manifest)), **arrays)
        return tmp_path / "file"

    header = {"format": "pymc_scientist archive", "version": 1}
    with pytest.raises(ValueError, match="version 3"):
        pms.load(write(header | {"version": 3}))
    with pytest.raises(ValueError, match="damaged"):
        pms.load(write(header | {"content": {"class": "Path", "fields": {}}}))
    with pytest.raises(ValueError, match="damaged"):
        pms.load(write(header | {"content": {"array": "a"}}, a=np.array([print], object)))


@pytest.mark.parametrize("estimator", ["mixture", "flow", zuko.flows.NSF])
def test_networks_keep_both_modes_and_survive_saving(estimator, tmp_path):
    case = cases.two_modes()
    fitted = train("npe", case.model, simulations=4000, estimator=estimator, steps=500)
    result = fitted.sample(**QUIET)
    case.check(result, bias=0.15)
    assert np.mean(abs(flat(result, "theta")) < 1.3) < 0.03
    theta = np.linspace(-5, 5, 2001)
    assert np.trapezoid(np.exp(fitted.log_prob({"theta": theta})), theta) == pytest.approx(
        1, abs=0.01
    )

    fitted.save(tmp_path / "npe")
    assert not any(name.endswith("pkl") for name in zipfile.ZipFile(tmp_path / "npe").namelist())
    own = {"estimator": estimator} if callable(estimator) else {}
    again = pms.load(tmp_path / "npe", model=case.model, **own).sample(**QUIET)
    assert np.array_equal(flat(again, "theta"), flat(result, "theta"))


def test_log_prob_is_normalised_on_bounded_and_integer_supports():
    with pm.Model() as model:
        pm.Normal("y", pm.DiscreteUniform("n", 1, 4) * pm.Beta("p", 2, 2), 0.5, observed=0.4)
    fitted = train("npe", model, simulations=1000, steps=200)
    n, p = np.meshgrid(np.arange(0, 6), np.arange(-0.0975, 1.1, 0.005))
    density = np.exp(fitted.log_prob({"n": n.ravel(), "p": p.ravel()})).reshape(n.shape)
    assert density.sum() * 0.005 == pytest.approx(1, abs=0.02)
    assert not density[(n < 1) | (n > 4) | (p < 0) | (p > 1)].any()
    with pytest.warns(pms.MisspecificationWarning):
        assert set(flat(fitted.sample({"y": 1e6}, **QUIET), "n").ravel()) <= {1, 2, 3, 4}


def test_raw_values_need_no_summary():
    result = fit("npe", cases.signal().model, simulations=20_000, steps=1200)
    cases.signal().check(result, bias=0.15)


class SignAfterSize(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 2)

    def forward(self, x):
        return self.head(10 * (x[:, 1:].sign() * (x[:, :-1].abs() - 0.7).tanh()).mean(1)[:, None])


@pytest.mark.filterwarnings("ignore::pymc_scientist.MisspecificationWarning")
@pytest.mark.parametrize("embedding", [None, "set", "series", SignAfterSize()])
def test_an_embedding_learns_what_no_regression_sees(embedding):
    """A value's sign follows the size of the one before, which leaves no trace in any moment."""
    shape = (40, 2) if embedding == "set" else (40,)

    def size_of(x):
        return 4 * stats.norm.cdf(abs(x)) - 3  # uniform between -1 and 1

    def draw(rng, rho, size):
        x = rng.normal(size=size)
        rho = np.reshape(rho, (-1, *[1] * (x.ndim - 1)))
        is_positive = rng.random(x[..., 1:].shape) < (1 + rho * size_of(x[..., :-1])) / 2
        x[..., 1:] = abs(x[..., 1:]) * np.where(is_positive, 1, -1)
        return x

    rng = np.random.default_rng(1)
    x = draw(rng, rng.uniform(-0.9, 0.9, 200), (200, *shape))
    with pm.Model() as model:
        pm.Simulator("x", pms.batched(draw), pm.Uniform("rho", -0.9, 0.9), observed=x[0])
    rho, signs = np.linspace(-0.9, 0.9, 301), np.sign(x[..., 1:]) * size_of(x[..., :-1])
    weights = special.softmax(np.log1p(rho * signs.reshape(200, -1, 1)).sum(1), axis=1)
    means, sds = weights @ rho, np.sqrt(weights @ rho**2 - (weights @ rho) ** 2)

    budget = 30_000 if embedding == "series" else 8000  # convolutions have the most to learn
    fitted = train("npe", model, simulations=budget, embedding=embedding, steps=1500)
    draws = fitted.sample({"x": x}, draws=100, chains=2, **QUIET)["posterior"]["rho"].values
    # Over 200 data sets. An embedding that keeps three quarters of the information scores 0.58.
    error = np.sqrt(np.mean(((draws.mean((0, 1)) - means) / sds) ** 2))
    assert error > 1.5 if embedding is None else error < 0.58


def test_npe_from_few_runs_works_in_the_units_where_the_relation_is_linear(tmp_path):
    with pm.Model() as model:
        pm.Simulator("y", cases.noisy, pm.Uniform("theta", -20, 20), observed=np.array([1.0]))
    train("npe", model, simulations=150).save(tmp_path / "npe")
    fitted = pms.load(tmp_path / "npe", model=model)
    assert fitted.posterior.in_model_units
    # A line's error from 150 runs is 0.08 standard deviations.
    cases.Case(model, {"theta": (1.0, 0.5)}).check(fitted.sample(random_seed=0), bias=0.25)
    grid = np.linspace(-5, 7, 1000)
    assert np.trapezoid(np.exp(fitted.log_prob({"theta": grid})), grid) == pytest.approx(
        1, abs=0.02
    )


def test_rounds_find_a_narrow_posterior_and_refuse_new_data():
    with pm.Model() as model:
        theta = pm.Uniform("theta", 0, 100)
        pm.Normal("y", theta + 3 * pt.sin(theta / 4), 0.02, observed=51.0)
    moments, _ = cases.on_grid(
        lambda t: stats.norm.logpdf(51, t + 3 * np.sin(t / 4), 0.02),
        theta=np.linspace(49, 53, 8001),
    )
    fitted = train("npe", model, simulations=1500, rounds=3, steps=400)
    cases.Case(model, moments).check(fitted.sample(**QUIET), bias=0.15)
    with pytest.raises(ValueError, match="around one data set"):
        fitted.sample({"y": 3.0})


def test_nle_multiplies_independent_counts():
    counts = np.array([0, 0, 1, 0, 2, 0, 0, 1, 0, 0, 0, 1])
    with pm.Model() as model:
        pm.Poisson("counts", pm.Gamma("rate", 2, 2), observed=counts)
    result = fit("nle", model, simulations=2000, rounds=1)
    assert result["nle"]["trials"] == 12
    cases.Case(model, {"rate": (7 / 14, 7**0.5 / 14)}).check(result, bias=0.1)


def test_nle_does_not_multiply_trials_that_share_a_latent():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("shared", pm.Normal("theta"), 0.4), 0.6, observed=np.ones(4))
    result = fit("nle", model, simulations=3000, rounds=1, var_names=["theta"])
    cases.black_box().check(result, bias=0.1)


def test_nre_gives_the_ratio_for_any_data():
    fitted = train("nre", cases.black_box(pms.batched(cases.noisy)).model, simulations=5000)
    theta = np.array([-1.0, -0.5, 0.0])
    exact = stats.norm.logpdf(-0.7, theta, 0.5) - stats.norm.logpdf(-0.7, 0, 1.25**0.5)
    np.testing.assert_allclose(
        fitted.log_likelihood({"theta": theta}, {"y": [-0.7]}), exact, atol=0.1
    )


def test_torch_is_left_as_it_was_found():
    def run():
        return flat(
            fit("npe", cases.two_modes().model, simulations=300, steps=50, estimator="mixture"),
            "theta",
        )

    usual, threads = run(), torch.get_num_threads()
    try:
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(2)
        state = torch.get_rng_state()
        assert np.array_equal(run(), usual)
        assert torch.equal(state, torch.get_rng_state())
        assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float64, 2)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_gives_the_right_posterior():
    case = cases.two_modes()
    case.check(fit("npe", case.model, simulations=4000, device="cuda"), bias=0.1)


@pytest.mark.parametrize(("method", "budget"), [("nle", 1500), ("abc", 30_000)])
def test_censored_data(method, budget):
    with pm.Model() as model:
        pm.Censored("y", pm.Normal.dist(pm.Normal("theta"), 1), lower=0, observed=[0, 0, 1.2])
    moments, _ = cases.on_grid(
        lambda t: stats.norm.logpdf([t, 1.2 - t]).sum(0) + 2 * stats.norm.logcdf(-t),
        theta=np.linspace(-5, 5, 1001),
    )
    cases.Case(model, moments).check(fit(method, model, simulations=budget), bias=0.1)


def test_a_network_that_only_learns_its_rows_by_heart_is_stopped_and_unused():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 4))
    pairs = Pairs(x, x @ rng.normal(size=(4, 20)) + rng.normal(size=(100, 20)))
    fitted = ConditionalDensity.fit(pairs, NetworkSettings(default="autoregressive"), rng)
    assert fitted.share == 0
    assert fitted.losses["step"][1][-1] <= 100
