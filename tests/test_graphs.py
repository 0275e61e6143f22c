"""Graphs that batching could get wrong, held against PyMC's own evaluation of one draw."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from cases import fit, flat
from scipy import stats

import pymc_scientist as pms
from pymc_scientist.problem import batching
from pymc_scientist.problem.batching import BatchedFunction

Y = np.array([0.3, 0.5, 0.9, 1.1])
PATH = np.eye(4, k=1, dtype=int) + np.eye(4, k=-1, dtype=int)


def simulate(n, model):
    runs = pms.simulate(n, model=model, random_seed=0, progressbar=False)
    return {
        k: v.values[0] for group in ("prior", "prior_predictive") for k, v in runs[group].items()
    }


def assert_agrees_with_pymc(model, runs=150):
    problem = pms.Problem(model, needs="likelihood")
    theta = problem.sample_prior(6, np.random.default_rng(0))
    natural = pm.model.transform.remove_value_transforms(model)
    logp = natural.compile_fn(natural.logp(), mode="FAST_COMPILE")
    expected = [logp(problem.layout.unpack(row)) for row in theta]
    ours = problem.log_prior(theta) + problem.log_likelihood(theta)
    np.testing.assert_allclose(ours, expected, rtol=1e-6)

    drawn = simulate(runs, model)
    if "mean" in drawn:  # draw by draw, which is sharper than any comparison of distributions
        mean = pytensor.function(
            model.free_RVs, model["mean"], mode="FAST_COMPILE", on_unused_input="ignore"
        )
        expected = [mean(*(drawn[rv.name][k] for rv in model.free_RVs)) for k in range(20)]
        np.testing.assert_allclose(drawn["mean"][:20], expected, atol=1e-9)
    theirs = pm.draw(model.basic_RVs, runs, random_seed=1, mode="FAST_COMPILE")
    for rv, values in zip(model.basic_RVs, theirs, strict=True):
        assert np.min(stats.ks_2samp(drawn[rv.name], values, method="asymp").pvalue) > 1e-5


VECTORS = [
    lambda name, s: pm.Normal(name, 0, s, shape=4),
    lambda name, s: pm.Gamma(name, 3, 3 / s, shape=4),
    lambda name, s: pm.Dirichlet(name, (s + 1) * np.ones(4)),
    lambda name, s: pm.MvNormal(name, np.zeros(4), s * np.eye(4) + 0.3),
    lambda name, s: pm.Poisson(name, s, shape=4) * 1.0,
    lambda name, s: pm.NormalMixture(name, [0.4, 0.6], [-1, 1], s, shape=4),
    lambda name, s: pm.GaussianRandomWalk(name, 0, s, init_dist=pm.Normal.dist(), steps=3),
]
OPERATIONS = [
    lambda a, b, k: a * b[k],
    lambda a, b, k: a + b[:k].sum(),
    lambda a, b, k: a + b[b > 0.3].sum(),
    lambda a, b, k: pt.concatenate([a[:k], b[k:]]),
    lambda a, b, k: pytensor.ifelse(b[0] > 0.3, a, -a),
    lambda a, b, k: a[k:].set(b[0]),
    lambda a, b, k: pt.sort(a) - b.max(),
    lambda a, b, k: a[pt.argsort(b, stable=True)],
    lambda a, b, k: pt.cumsum(a)[::-1],
    lambda a, b, k: pt.outer(a, b).mean(0),
    lambda a, b, k: pt.special.softmax(a) + PATH @ b,
    lambda a, b, k: a.reshape((2, 2)).T.ravel(),
    lambda a, b, k: pt.linalg.solve(pt.outer(b, b) + np.eye(4), a),
    lambda a, b, k: pt.switch(a > b, a, b.mean()),
    lambda a, b, k: a[[0, 0, 2]].inc(b[:3]),
]
OUTCOMES = [
    lambda mean: pm.StudentT("y", 4, mu=mean, observed=Y),
    lambda mean: pm.MvNormal("y", mean, np.eye(4) + 0.5, observed=Y),
    lambda mean: pm.Binomial("y", 5, logit_p=pt.tanh(mean), observed=[0, 1, 3, 5]),
    lambda mean: pm.ZeroInflatedPoisson("y", 0.7, 2 + pt.tanh(mean), observed=[0, 1, 3, 5]),
    lambda mean: pm.Censored("y", pm.Normal.dist(pt.tanh(mean)), 0.3, None, observed=Y),
    lambda mean: pm.Categorical("y", logit_p=pt.tanh(mean), observed=[0, 3]),
]


def random_model(seed):
    rng = np.random.default_rng(seed)
    with pm.Model() as model:
        scale, k = pm.Gamma("scale", 8, 8), pm.DiscreteUniform("k", 1, 3)
        a, b = (rng.choice(VECTORS)(name, scale) for name in "ab")
        for operation in rng.choice(OPERATIONS, 3):
            a, b = operation(a, b, k), a
        rng.choice(OUTCOMES)(pm.Deterministic("mean", a))
    return model


@pytest.mark.parametrize("seed", range(6))
def test_random_models_agree_with_pymc(seed):
    assert_agrees_with_pymc(random_model(seed))


def test_a_change_point_made_of_slices():
    with pm.Model() as model:
        k = pm.DiscreteUniform("k", 1, 3)
        pm.Normal("y", pt.concatenate([pt.zeros((k,)), pt.ones((4 - k,))]), observed=Y)
    points = np.tile([[1], [2], [3]], (100, 1))  # enough of them to be compiled
    exact = stats.norm.logpdf(Y, np.arange(4) >= points).sum(1)
    np.testing.assert_allclose(pms.Problem(model, needs="likelihood").log_likelihood(points), exact)


def test_named_dims():
    with pm.Model(coords={"row": range(4), "column": range(2)}) as model:
        a = pmd.Normal("a", pmd.Normal("centre", dims="row"), dims=("row", "column"))
        total = pmd.Deterministic("total", a.sum("column") * pmd.Data("x", Y, dims="row"))
        pmd.Normal("y", total, pmd.HalfNormal("noise"), observed=pmd.as_xtensor(Y, dims=("row",)))
    assert_agrees_with_pymc(model)
    assert pms.Problem(model).compiled.forward_model.function.is_vectorised


def test_a_draw_whose_size_is_random():
    with pm.Model() as model:
        count = pm.DiscreteUniform("count", 0, 3)
        pm.Normal("y", pm.Normal.dist(10, 0.01, size=(count,)).sum(), 0.01, observed=0.0)
    drawn = simulate(100, model)
    np.testing.assert_allclose(drawn["y"], 10 * drawn["count"], atol=0.2)


def test_a_named_variable_of_changing_shape_is_refused():
    with pm.Model() as model:
        a = pm.Normal("a", shape=4)
        pm.Normal("y", pm.Deterministic("positive", a[a > 0]).sum(), observed=0.0)
    with pytest.raises(pms.UnsupportedModel, match="shape"):
        simulate(50, model)


def test_the_rehearsal_catches_what_the_analysis_misses_and_calls_no_black_box(monkeypatch):
    monkeypatch.setattr(batching, "_needs_single_rows", lambda node, varying: False)
    calls, k = [], pt.lscalar("k")

    def echo(rng, value, size):
        calls.append(value)
        return value

    output = pm.Simulator.dist(echo, pt.as_tensor([1.0, 5.0])[:k].sum())
    function = BatchedFunction([k], [output])
    assert function.is_vectorised
    assert function.draw(np.random.default_rng(0), 4, [2, 1, 2, 1])[0][0].tolist() == [6, 1, 6, 1]
    assert len(calls) == 4


def test_a_scan_draws_afresh_and_fails_on_invalid_parameters():
    with pm.Model() as model:
        counts = pytensor.scan(
            lambda total, p: total + pm.Binomial.dist(1, p),
            outputs_info=pt.zeros((), "int64"),
            non_sequences=pm.Uniform("p", 0, 1.5),
            n_steps=5,
            return_updates=False,
        )
        pm.Normal("y", counts[-1], 0, observed=2.0)
    drawn = simulate(900, model)
    assert np.array_equal(np.isnan(drawn["y"]), drawn["p"] > 1)
    successes = drawn["y"][drawn["p"] <= 1].astype(int)  # uniform, under a uniform chance
    assert stats.chisquare(np.bincount(successes)).pvalue > 1e-3


def test_a_scan_that_captures_a_variable_is_refused():
    with pm.Model() as model:
        rate = pm.Normal("rate")
        decay = pytensor.scan(
            lambda x: x * rate, outputs_info=pt.ones(()), n_steps=4, return_updates=False
        )
        pm.Normal("y", decay, observed=Y)
    with pytest.raises(pms.UnsupportedModel, match=r"'rate'.*non_sequences"):
        simulate(5, model)


@pytest.mark.parametrize(
    "outcome",
    [
        lambda a: pm.Truncated("y", pm.Exponential.dist(a), upper=3, observed=1.0),
        lambda a: pm.Weibull("y", 2, a, observed=1.0),
        lambda a: pm.ZeroInflatedPoisson("y", a, 2, observed=1),
    ],
)
def test_an_invalid_parameter_fails_only_its_own_run(outcome):
    with pm.Model() as model:
        outcome(pm.Uniform("a", -0.5, 1))
    drawn = simulate(200, model)
    assert np.array_equal(np.isnan(drawn["y"]), drawn["a"] < 0)


def test_counts_held_as_floats():
    with pm.Model() as model:
        n = pm.Data("n", 5.0)
        pm.Multinomial("y", n, pm.Dirichlet("p", np.ones(2)), observed=[2, 3])
        pm.Binomial("z", n, 1.0, observed=5)
    drawn = simulate(20, model)
    assert np.all(drawn["y"].sum(1) == 5) and np.all(drawn["z"] == 5)


def test_spatial_distributions_follow_their_densities():
    with pm.Model() as model:
        pm.ICAR("field", PATH, sigma=2, zero_sum_stdev=0.1)
        pm.CAR("y", np.zeros(4), PATH, 0.6, pm.Uniform("tau", 2, 4), observed=Y)
    drawn, degrees = simulate(4000, model), np.diag(PATH.sum(0))
    for values, precision in (
        (drawn["field"], (degrees - PATH) / 4 + 1 / 0.4**2),
        (drawn["y"] * drawn["tau"][:, None] ** 0.5, degrees - 0.6 * PATH),
    ):
        white = values @ np.linalg.cholesky(precision)
        np.testing.assert_allclose(np.cov(white.T), np.eye(4), atol=0.08)
    exact = stats.multivariate_normal(cov=np.linalg.inv(3 * (degrees - 0.6 * PATH))).logpdf(Y)
    ours = pms.Problem(model, needs="likelihood").log_likelihood([0, 0, 0, 0, 3])
    assert ours.item() == pytest.approx(exact)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_gaps_in_a_multivariate_likelihood():
    covariance = 0.2 * np.eye(3) + 0.8
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("a") * np.ones(3), covariance, observed=[1, np.nan, 2])
    result, marginal = fit("tempered", model), covariance + 1
    weights = np.linalg.solve(marginal[::2, ::2], marginal[::2, 1])
    gap = flat(result, "y_unobserved")
    assert gap.mean() == pytest.approx(weights @ [1, 2], abs=0.05)
    assert gap.var() == pytest.approx(2 - weights @ marginal[::2, 1], rel=0.15)
    evidence = stats.multivariate_normal(cov=marginal[::2, ::2]).logpdf([1, 2])
    assert result["posterior"].attrs["log_evidence"] == pytest.approx(evidence, abs=0.1)


def test_unnamed_noise():
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Deterministic("next", a + pm.Normal.dist(0, 2))
        pm.Normal("y", a, observed=1.0)
    result = fit("exact", model)
    assert np.std(flat(result, "next") - flat(result, "a")) == pytest.approx(2, rel=0.06)

    with pm.Model() as model:
        pm.Normal("y", pm.Deterministic("noisy", pm.Normal("a") + pm.Normal.dist()), observed=1.0)
    assert list(fit("abc", model, simulations=500)["posterior"]) == ["a"]
    with pytest.raises(pms.UnsupportedModel, match=r"'y'.*noise"):
        fit("tempered", model)


def test_a_parameter_below_an_observed_variable():
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("a", 0, 2), observed=1.0)
        pm.Normal("y", pm.Normal("z", x, 0.1), observed=1.0)
    drawn = simulate(2000, model)
    assert np.std(drawn["z"] - drawn["x"]) == pytest.approx(0.1, rel=0.07)
    assert pms.Problem(model).with_data({"x": 1.0, "y": 0.0}).observed.tolist() == [1, 0]
    assert pms.Problem(model, var_names="a").with_data({"x": -1.0, "y": 0.0}).observed[0] == -1
    with pytest.raises(pms.UnsupportedModel, match="'x' also enter a prior"):
        pms.Problem(model).with_data({"x": -1.0, "y": 0.0})


@pytest.mark.parametrize(
    ("prior", "has_density"),
    [
        (lambda: pm.Censored("a", pm.Normal.dist(), 0, None), False),
        (lambda: pm.HurdleGamma("a", 0.5, 2, 2), False),
        (lambda: pm.CustomDist("a", dist=lambda size: pm.Normal.dist(size=size).clip(0, 1)), False),
        (lambda: pm.CustomDist("a", dist=lambda size: pt.exp(pm.Normal.dist(size=size))), True),
        (lambda: pm.NormalMixture("a", [0.5, 0.5], [0, 1], 1), True),
        (lambda: pm.ZeroInflatedPoisson("a", 0.5, 2), True),
    ],
)
def test_point_masses_are_seen(prior, has_density):
    with pm.Model() as model:
        pm.Normal("y", prior(), observed=0.0)
    assert pms.Problem(model).compiled.prior.has_density == has_density


def test_a_point_mass_is_kept_or_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.Censored("a", pm.Normal.dist(), 0, None), 0.5, observed=0.4)
    positive = stats.norm.pdf(0.4, 0, 1.25**0.5) * stats.norm.sf(0, 0.32, 0.2**0.5)
    zero = stats.norm.pdf(0.4, 0, 0.5) / 2
    for method, options in (("auto", {"simulations": 20_000}), ("importance", {})):
        share = np.mean(flat(fit(method, model, **options), "a") == 0)
        assert share == pytest.approx(zero / (zero + positive), abs=0.05)
    for method in ("tempered", "grid", "nuts", "smc", "smc_abc", "npe"):
        with pytest.raises(pms.UnsupportedModel, match="'a' has a point mass"):
            fit(method, model)


def test_lags_read_from_the_data_are_refused_and_other_columns_are_not():
    with pm.Model() as model:
        series = pm.Data("series", Y)
        pm.Normal("y", pm.Normal("rho") * series[:-1], observed=series[1:])
    with pytest.raises(pms.UnsupportedModel, match="own data from 'series'"):
        pms.Problem(model)
    with pm.Model() as model:
        table = pm.Data("table", np.c_[Y, Y**2])
        y = table[:, 1]
        pm.Normal("y", pm.Normal("b") * table[:, 0] + pt.zeros_like(y), observed=y, shape=y.shape)
    assert pms.Problem(model).with_data({"y": Y}).observed.tolist() == Y.tolist()
