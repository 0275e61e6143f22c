import cases
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from cases import fit
from scipy import stats

import pymc_scientist as pms

QUIET = {"random_seed": 0, "progressbar": False}
BOUNDS = {"scale": (0, None), "share": (0, 1)}


def curved(n, rng):
    a = rng.normal(size=n)
    return {"a": 1000 * a, "scale": np.exp(rng.normal(a**2 / 2, 0.4)), "share": rng.random(n)}


def curved_log_density(values):
    a = values["a"] / 1000
    return stats.norm.logpdf(values["a"], 0, 1000) + stats.lognorm.logpdf(
        values["scale"], 0.4, 0, np.exp(a**2 / 2)
    )


@pytest.fixture(scope="module")
def prior():
    samples = pd.DataFrame(curved(10_000, np.random.default_rng(0)))
    return pms.LearnedPrior.fit(samples, bounds=BOUNDS, **QUIET)


def divergence(prior):
    test = curved(20_000, np.random.default_rng(1))
    return prior.assess(test)["risk"] + curved_log_density(test).mean()


def test_the_risk_is_near_the_entropy(prior):
    entropy = stats.norm.entropy(scale=[1000, 0.4]).sum() + 0.5
    assert -0.003 < divergence(prior) < 0.02
    assert prior.record["validation_loss"].min() == pytest.approx(entropy, abs=0.2)


def test_other_estimators_and_sources():
    mixture = pms.LearnedPrior.fit(curved, bounds=BOUNDS, estimator="mixture", steps=600, **QUIET)
    rng = np.random.default_rng(0)
    held_out = pms.LearnedPrior.fit(
        curved(2000, rng), validation=curved(500, rng), bounds=BOUNDS, steps=400, **QUIET
    )
    assert -0.003 < divergence(held_out) < 0.06
    gaussian = pms.LearnedPrior.fit(curved(2000, rng), bounds=BOUNDS, estimator="gaussian", **QUIET)
    assert -0.003 < divergence(mixture) < 0.06 < 0.3 < divergence(gaussian)


def test_latents_draws_and_support(prior):
    values = curved(3000, np.random.default_rng(2))
    latent = prior.to_latent(values)
    np.testing.assert_allclose(np.cov(latent.T), np.eye(3), atol=0.1)
    for name, restored in prior.from_latent(latent).items():
        np.testing.assert_allclose(restored, values[name], rtol=1e-7)
    assert stats.kstest(prior.sample(2000, random_seed=0)["share"], "uniform").pvalue > 1e-3
    odd = {"a": [0, 0, 0], "scale": [1, 1, 50], "share": [0.5, 1.01, 0.5]}
    assert prior.log_prob(odd)[1] == -np.inf
    assert prior.is_unusual(odd).tolist() == [False, True, True]


def test_saving(prior, tmp_path):
    prior.save(tmp_path / "prior")
    values = prior.sample(5, random_seed=0)
    assert np.array_equal(pms.load(tmp_path / "prior").log_prob(values), prior.log_prob(values))


@pytest.mark.parametrize(
    ("method", "options"),
    [("tempered", {}), ("abc", {"simulations": 30_000})],
)
def test_in_a_model_the_dependence_is_intact(prior, method, options):
    """Only `a` is observed, and `scale` must follow it."""
    with pm.Model() as model:
        variables = prior.to_model()
        pm.Deterministic("log_scale", pm.math.log(variables["scale"]))
        pm.Normal("y", variables["a"], 250, observed=1275.0)
    mean, variance = 1.2, 1 / 17
    log_scale = ((mean**2 + variance) / 2, (mean**2 * variance + variance**2 / 2 + 0.16) ** 0.5)
    moments = {
        "a": (1000 * mean, 1000 * variance**0.5),
        "log_scale": log_scale,
        "share": (0.5, 12**-0.5),
    }
    result = fit(method, model, **options)
    cases.Case(model, moments).check(result, bias=0.08)
    assert set(result["posterior"]) == {"a", "scale", "share", "log_scale"}


def test_nuts_in_two_processes():
    rng = np.random.default_rng(0)
    samples = {"scale": np.exp(rng.normal(rng.choice([-0.6, 0.6], 5000), 0.4))}
    learned = pms.LearnedPrior.fit(samples, bounds={"scale": (0, None)}, **QUIET)
    with pm.Model() as model:
        pm.Normal("y", learned.to_model()["scale"], 0.7, observed=1.3)
    moments, _ = cases.on_grid(
        lambda s: (
            np.logaddexp(*stats.lognorm.logpdf(s, 0.4, 0, np.exp([[-0.6], [0.6]])))
            + stats.norm.logpdf(1.3, s, 0.7)
        ),
        scale=np.linspace(0.01, 8, 2000),
    )
    cases.Case(model, moments).check(fit("nuts", model, cores=2, chains=2), bias=0.03)


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_sequential_updating_keeps_names_coords_and_supports():
    def model_of(prior, counts):
        with pm.Model(coords={"colour": ["red", "green", "blue"]}) as model:
            pm.Multinomial("counts", sum(counts), prior(), observed=counts, dims="colour")
        return model

    first = model_of(lambda: pm.Dirichlet("w", np.ones(3), dims="colour"), [1, 6, 3])
    learned = pms.LearnedPrior.fit(fit("tempered", first, draws=2500), model=first, **QUIET)
    second = model_of(lambda: learned.to_model()["w"], [3, 4, 3])
    result, whole = fit("tempered", second), stats.dirichlet([5, 11, 7])
    cases.Case(second, {"w": (whole.mean(), whole.var() ** 0.5)}).check(result, bias=0.04)
    assert list(result["posterior"]["colour"]) == ["red", "green", "blue"]
    draws = pm.sample_prior_predictive(2000, model=second, random_seed=0)["prior"]["w"]
    np.testing.assert_allclose(draws.mean(["chain", "draw"]), np.array([2, 7, 4]) / 13, atol=0.015)


@pytest.mark.parametrize("kind", ["few", "repeated", "rounded", "weighted"])
def test_no_overfit(kind):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(200, 2)), None
    if kind == "repeated":
        x = rng.permutation(np.repeat(x, 25, axis=0))
    elif kind == "rounded":
        x = np.round(4 * rng.normal(size=(3000, 2))) / 4
    elif kind == "weighted":
        x = 1.5 * rng.normal(size=(3000, 2))
        weights = (stats.norm.pdf(x) / stats.norm.pdf(x, 0, 1.5)).prod(1)
    learned, test = (
        pms.LearnedPrior.fit({"x": x}, weights=weights, **QUIET),
        rng.normal(size=(5000, 2)),
    )
    # Five fitted numbers cost 5 / 400 nats on average with 200 samples.
    assert np.mean(stats.norm.logpdf(test).sum(1) - learned.log_prob({"x": test})) < 0.05


GOOD = np.random.default_rng(0).random(100)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.r_[np.nan, GOOD[1:]], "NaN"),
        (GOOD[::-1] - 0.5, "outside"),
        (np.full(100, 0.3), "constant"),
        (GOOD, "duplicate"),
        (GOOD**2, "duplicate"),
        (GOOD[:50], "unequal"),
        (["a"] * 100, "not an array of numbers"),
    ],
)
def test_bad_samples_are_named(bad, message):
    with pytest.raises(ValueError, match=message) as caught:
        pms.LearnedPrior.fit({"good": GOOD, "culprit": bad}, bounds={"culprit": (0, 1)})
    assert "culprit" in str(caught.value)


def test_too_few_samples():
    with pytest.raises(ValueError, match=r"'x'.*at least 20"):
        pms.LearnedPrior.fit({"x": GOOD[:5]})
