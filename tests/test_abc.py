import importlib
import tracemalloc

import cases
import numpy as np
import pymc as pm
import pytest
from cases import fit, flat

import pymc_scientist as pms


@pytest.mark.parametrize(("method", "budget"), [("abc", 30_000), ("smc_abc", 10_000)])
def test_signal(method, budget):
    result = fit(method, cases.signal().model, simulations=budget, summary=cases.mean_and_sd)
    cases.signal().check(result, bias=0.03)


def test_long_outputs_are_reduced():
    cases.signal().check(fit("abc", cases.signal().model, simulations=30_000), bias=0.1)


def test_the_adjustment_is_what_makes_it_right():
    result = fit("abc", cases.signal().model, summary=cases.mean_and_sd, adjust=False)
    with pytest.raises(AssertionError):
        cases.signal().check(result, bias=0.03)


def test_epsilon_zero_is_exact_for_counts():
    case = cases.simplex()
    result = fit("abc", case.model, simulations=250_000, epsilon=0)
    case.check(result)
    assert result["abc"]["acceptance_rate"] == pytest.approx(np.exp(case.log_evidence), rel=0.1)


@pytest.mark.parametrize("method", ["abc", "smc_abc"])
def test_the_users_distance_decides(method):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta", shape=2), 0.5, observed=[1.0, 1.0])
    result = fit(method, model, distance=lambda s, o: abs(s[0] - o[0]), adjust=False)
    cases.Case(model, {"theta": ([0.8, 0], [0.2**0.5, 1])}).check(result, bias=0.08)


def test_quantile_sets_the_accepted_share():
    result = fit("abc", cases.line().model, simulations=2000, quantile=0.05)
    assert len(np.unique(flat(result, "theta"), axis=0)) == 100


def test_failures_are_reported_with_their_parameters():
    result = fit("abc", cases.failing().model, simulations=4000)
    failed = result["failed_runs"]["theta"]
    assert result["posterior"].attrs["simulations_failed"] == len(failed)
    assert abs(len(failed) - 2000) < 4 * np.sqrt(1000)
    assert failed.mean() < -0.5


def test_auto_rejects_where_the_prior_has_no_density():
    draw = pms.batched(lambda rng=None, size=None: rng.normal(size=size))
    with pm.Model() as model:
        pm.Normal("y", pm.CustomDist("theta", random=draw), 0.5, observed=1.0)
    result = fit("auto", model, simulations=30_000)
    assert result["auto"]["choice"] == "abc"
    cases.black_box().check(result, bias=0.03)
    with pytest.raises(pms.UnsupportedModel, match=r"no density.*'abc'"):
        fit("npe", model)


def test_smc_abc_escapes_a_prior_that_gives_nearly_all_zeros():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.01, 0.01), observed=[3, 5, 4])
    moments = {"rate": (12.01 / 3.01, 12.01**0.5 / 3.01)}
    cases.Case(model, moments).check(fit("smc_abc", model), bias=0.15)


def test_smc_abc_at_the_edge_of_the_prior():
    data = np.random.default_rng(0).normal(1.5, 0.13, 50)
    with pm.Model() as model:
        pm.Normal("x", pm.Uniform("mu", 0, 3), pm.Uniform("sigma", 0.1, 2.5), observed=data)
    moments, _ = cases.on_grid(
        lambda m, s: -50 * np.log(s) - 25 * (data.var() + (data.mean() - m) ** 2) / s**2,
        mu=np.linspace(1.3, 1.7, 400),
        sigma=np.linspace(0.1, 0.3, 400),
    )
    cases.Case(model, moments).check(fit("smc_abc", model, summary=cases.mean_and_sd), bias=0.1)


@pytest.mark.parametrize("highest", [40, 400])
def test_impossible_counts_are_flagged(highest):
    def model(counts):
        with pm.Model() as model:
            pm.Poisson("y", pm.Uniform("mean", 20, highest), observed=counts)
        return model

    rng = np.random.default_rng(0)
    assert not fit("abc", model(rng.poisson(21, 30)), simulations=3000)["misspecification"][
        "flagged"
    ]
    with pytest.warns(pms.MisspecificationWarning, match="too low"):
        fit("abc", model(rng.poisson(2, 30)), simulations=3000, adjust=False)


@pytest.mark.parametrize(
    ("method", "outputs", "budget"),
    [("abc", 600, 6000), ("abc", 2, 200_000), ("smc_abc", 200, 3000)],
)
def test_memory_estimates_are_true(method, outputs, budget, monkeypatch):
    asked = []
    module = importlib.import_module(f"pymc_scientist._methods.{method}")
    monkeypatch.setattr(module, "require_memory", lambda floats, what: asked.append(8 * floats))
    with pm.Model() as model:
        noise = np.random.default_rng(0).normal(size=outputs)
        pm.Normal("y", pm.Normal("theta"), observed=noise)
    tracemalloc.start()
    try:
        fit(method, model, simulations=budget, **({"rounds": 2} if method == "smc_abc" else {}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert asked[0] / 3 < peak < asked[0]
