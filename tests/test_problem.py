"""A model's graph as batched functions, held against PyMC's own."""

import cases
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from cases import fit, flat
from scipy import stats

import pymc_scientist as pms
from pymc_scientist.problem.linking import LazyFunction

PRIORS = {
    "matrix": lambda: pm.HalfNormal("p", [1, 2, 3], shape=(2, 3)),
    "simplex": lambda: pm.Dirichlet("p", pm.Gamma("a", 9, 2) * np.ones(3), shape=(2, 3)),
    "truncated": lambda: pm.TruncatedNormal("p", 0, 1, lower=pm.Normal("a", 0, 0.3)),
    "truncated_gamma": lambda: pm.Truncated("p", pm.Gamma.dist(2, 1), upper=3),
    "mixture": lambda: pm.NormalMixture("p", [0.3, 0.7], pm.Normal("a", [-2, 2]), 0.5),
    "multivariate": lambda: pm.MvNormal("p", pm.Normal("a", shape=2), [[1, 0.5], [0.5, 1]]),
    "zero_sum": lambda: pm.ZeroSumNormal("p", shape=3),
    "circular": lambda: pm.VonMises("p", 3, 1),
    "categorical": lambda: pm.Normal(
        "p", pt.as_tensor([0, 5, 9])[pm.Categorical("a", [0.2, 0.5, 0.3])]
    ),
    "walk": lambda: pm.GaussianRandomWalk(
        "p", sigma=pm.Gamma("a", 9, 9), init_dist=pm.Normal.dist(), steps=3
    ),
    "cholesky": lambda: pm.LKJCholeskyCov("p", 3, 2, pm.Gamma.dist(4, 4), compute_corr=False),
    "skewed": lambda: pm.Weibull("p", 2, pt.softplus(pm.Logistic("a")).clip(0.5, 4)),
}


def simulate(n, model, **options):
    return pms.simulate(n, model=model, random_seed=0, progressbar=False, **options)


@pytest.mark.parametrize("prior", PRIORS)
def test_prior_agrees_with_pymc(prior):
    with pm.Model() as model:
        pm.Normal("y", PRIORS[prior]().sum(), observed=0.3)
    problem, rng = pms.Problem(model, needs="likelihood"), np.random.default_rng(0)
    theta = problem.sample_prior(500, rng)

    theirs = pm.draw(model.free_RVs, 500, random_seed=0, mode="FAST_COMPILE")
    assert stats.ks_2samp(theta, problem.layout.pack(theirs, 500)).pvalue.min() > 1e-4

    natural = pm.model.transform.remove_value_transforms(model)
    logp = natural.compile_fn(natural.logp(), mode="FAST_COMPILE")
    expected = [logp(problem.layout.unpack(row)) for row in theta[:5]]
    ours = problem.log_prior(theta[:5]) + problem.log_likelihood(theta[:5])
    np.testing.assert_allclose(ours, expected, rtol=1e-6)

    restored = problem.from_unconstrained(problem.to_unconstrained(theta, rng))
    np.testing.assert_allclose(restored, theta, atol=1e-8)


@pytest.mark.parametrize(
    "operation",
    [
        pt.clip,
        lambda a, b, c: pt.softplus(400 * a),
        lambda a, b, c: pt.log1mexp(-(abs(a) ** 9)),
        lambda a, b, c: pt.second(a, b),
    ],
)
def test_fast_operations_agree_with_pytensors(operation):
    inputs, values = pt.vectors("a", "b", "c"), np.random.default_rng(0).normal(size=(3, 200))
    expected = pytensor.function(
        inputs, operation(*inputs), mode="FAST_COMPILE", on_unused_input="ignore"
    )
    np.testing.assert_allclose(
        LazyFunction(inputs, [operation(*inputs)])(*values)[0], expected(*values), atol=1e-14
    )


def test_an_integer_parameter_used_as_an_index():
    with pm.Model() as model:
        centre = pt.as_tensor([0.0, 2.0, 4.0])[pm.Categorical("kind", [0.5, 0.3, 0.2])]
        pm.Normal("y", pm.Normal("level", centre), observed=3.0)
    weights = [0.5, 0.3, 0.2] * stats.norm.pdf(3, [0, 2, 4], 2**0.5)
    kind = stats.rv_discrete(values=([0, 1, 2], weights / weights.sum()))
    cases.Case(model, {"kind": (kind.mean(), kind.std())}).check(fit("tempered", model))


def test_a_sum_of_many_terms():
    with pm.Model() as model:
        theta = pm.Normal("theta")
        pm.Normal("y", pt.add(*(theta * k for k in range(40))) / 780, 0.5, observed=1.0)
    cases.black_box().check(fit("tempered", model))


def test_every_run_draws_its_own_noise():
    with pm.Model() as model:
        theta, _ = pm.Normal("theta"), pm.Normal("unrelated")
        pm.CustomDist(
            "y",
            theta,
            dist=lambda t, size: t + pm.Normal.dist(size=size) - pm.Normal.dist(size=size),
            observed=[0.0, 0.0],
        )
    runs = simulate(20_000, model)
    noise = runs["prior_predictive"]["y"][0] - runs["prior"]["theta"][0]
    np.testing.assert_allclose(np.cov(noise.T), 2 * np.eye(2), atol=0.08)


def test_loops_in_the_graph():
    with pm.Model() as model:
        rho = pm.Uniform("rho", 0.5, 0.9)
        pm.Deterministic(
            "decay",
            pytensor.scan(
                lambda x, r: x * r,
                outputs_info=pt.ones(()),
                non_sequences=rho,
                n_steps=3,
                return_updates=False,
            ),
        )
        pm.AR("y", rho[None], 1.0, init_dist=pm.Normal.dist(), observed=np.zeros(6))
    runs = simulate(2000, model)
    rho, y = runs["prior"]["rho"].values[0], runs["prior_predictive"]["y"].values[0]
    np.testing.assert_allclose(runs["prior"]["decay"][0, :, -1], rho**3)
    innovations = y[:, 1:] - rho[:, None] * y[:, :-1]
    np.testing.assert_allclose(np.cov(innovations.T), np.eye(5), atol=0.13)


def test_simulate_has_pymcs_layout():
    model = cases.mixed().model
    ours = simulate(7, model)
    theirs = pm.sample_prior_predictive(7, model=model, compile_kwargs={"mode": "FAST_COMPILE"})
    for group in ("prior", "prior_predictive"):
        layouts = [
            {k: (v.dims, v.shape, v.dtype) for k, v in t[group].items()} for t in (ours, theirs)
        ]
        assert layouts[0] == layouts[1]


@pytest.mark.parametrize("kind", ["Simulator", "CustomDist"])
@pytest.mark.parametrize("mark", [False, True])
def test_black_boxes_are_called_as_documented(kind, mark):
    seen = []

    def draw(rng, theta, size):
        seen.append((theta.shape, size))
        return rng.normal(theta, 1, size)

    def random(theta, rng=None, size=None):
        return draw(rng, theta, size)

    wrap = pms.batched if mark else lambda function: function
    with pm.Model() as model:
        theta = pm.Normal("theta")
        if kind == "Simulator":
            y = pm.Simulator("y", wrap(draw), theta, observed=np.zeros(3))
        else:
            y = pm.CustomDist("y", theta, random=wrap(random), observed=np.zeros(3))
    assert pm.draw(y, mode="FAST_COMPILE").shape == (3,)
    plain, seen[:] = seen[-1], []
    simulate(200, model)
    if mark:
        assert all(shape == (size[0], 1) and size[1:] == (3,) for shape, size in seen)
        assert sum(size[0] for _, size in seen) == 200 > 10 * len(seen)
    else:
        assert seen == 200 * [plain]


def test_var_names_simulates_the_other_latents():
    with pm.Model() as model:
        hidden = pm.Normal("hidden", pm.Normal("theta"), 0.3, shape=40)
        pm.Normal("y", hidden.sum() / 40**0.5 - (40**0.5 - 1) * model["theta"], 0.4, observed=1.0)
    result = fit("abc", model, var_names=["theta"])
    assert list(result["posterior"]) == ["theta"]
    cases.black_box().check(result, bias=0.03)


def test_a_latent_black_box_is_simulated():
    with pm.Model() as model:
        state = pm.Simulator("state", lambda rng, t, size: rng.normal(t, 0.3), pm.Normal("theta"))
        pm.Normal("y", state, 0.4, observed=1.0)
    cases.black_box().check(fit("abc", model, simulations=4000), bias=0.03)


def test_sum_stat_is_the_default_summary():
    data = 1 + np.array([-3.0, 3.0, -1.0, 1.0])
    draw = pms.batched(lambda rng, theta, size: rng.normal(theta, 1, size))
    with pm.Model() as model:
        pm.Simulator("y", draw, pm.Normal("theta"), sum_stat="mean", observed=data)
    assert pms.Problem(model).observed.tolist() == [1.0]
    cases.black_box().check(fit("abc", model, simulations=5000), bias=0.03)


def test_a_summary_of_several_variables_gets_a_dict():
    problem = pms.Problem(cases.mixed().model, summary=lambda d: [d["hits"], d["y"][0]])
    assert problem.observed.tolist() == [3, 1e5]


def test_invalid_parameters_are_failed_runs():
    with pm.Model() as model:
        pm.Poisson("y", pm.Normal("rate", 1, 1), observed=1)
    runs = simulate(300, model)
    assert np.array_equal(np.isnan(runs["prior_predictive"]["y"]), runs["prior"]["rate"] < 0)


def test_new_data_reach_the_next_fit():
    model = cases.polynomial().model
    fit("exact", model)
    pm.set_data({"x": cases.X + 1}, model=model)
    cases.polynomial(x=cases.X + 1).check(fit("exact", model))


@pytest.mark.parametrize("hold", [list, pd.Series, xr.DataArray, np.float32, np.int64])
def test_data_as_users_hold_it(hold):
    def draws(data):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("theta"), observed=data)
        return flat(fit("abc", model, simulations=500), "theta")

    assert np.array_equal(draws(hold([1, 2])), draws(np.array([1.0, 2.0])))


def test_shapes_that_differ_or_change_are_refused():
    model = cases.black_box(lambda rng, t, size: rng.normal(size=rng.integers(1, 4))).model
    with pytest.raises(pms.UnsupportedModel, match="'y' returned shape"):
        fit("abc", model)
    with pytest.raises(ValueError, match="summary's shape changes"):
        fit("abc", cases.line().model, summary=lambda y: y[y > 0])


def test_infinite_data_are_refused():
    with pytest.raises(ValueError, match="'y' hold NaN, inf"):
        fit("abc", cases.black_box(observed=[np.inf]).model)


def test_simulate_without_data():
    with pm.Model() as model:
        pm.Normal("theta", 3, 2)
    runs = simulate(4000, model)
    assert list(runs.children) == ["prior"]
    assert runs["prior"]["theta"].std() == pytest.approx(2, rel=0.05)


def test_a_deep_graph_can_be_sent_to_workers():
    with pm.Model() as model:
        state = pm.Normal("theta")
        for _ in range(400):
            state = pt.sin(state)
        pm.Normal("y", state, observed=0.0)
    simulator, theta = pms.Problem(model).compiled.simulator, np.ones((2, 1))
    sent = cloudpickle.loads(cloudpickle.dumps(simulator))
    assert np.array_equal(*(f(theta, np.random.default_rng(0)) for f in (simulator, sent)))


def test_a_density_without_draws_serves_only_the_likelihood_methods():
    with pm.Model() as model:
        pm.CustomDist(
            "y", pm.Normal("theta"), logp=lambda y, t: pm.logp(pm.Normal.dist(t), y), observed=1.0
        )
    table = pms.compare({"only": model}, method="grid", progressbar=False)
    assert table["log_evidence"].item() == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5), abs=1e-4)
    with pytest.raises(pms.UnsupportedModel, match=r"'y'.*cannot be drawn"):
        fit("abc", model)
