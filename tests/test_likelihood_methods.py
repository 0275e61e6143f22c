import arviz as az
import cases
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from cases import fit
from scipy import stats

import pymc_scientist as pms

CASES = [
    *(cases.line, cases.mixed, cases.nested_bounds, cases.simplex),
    *(cases.integer, cases.two_modes, cases.ordered),
]


@pytest.mark.parametrize("method", ["grid", "tempered", "importance"])
@pytest.mark.parametrize("make", CASES)
def test_posterior_and_evidence(method, make):
    result = fit(method, make().model)
    make().check(result)
    attrs = result["posterior"].attrs
    assert attrs["log_evidence_se"] < 0.1
    # The slack is for the brute-force reference, and for the normaliser of an ordered prior.
    error = abs(attrs["log_evidence"] - make().log_evidence)
    assert error < 4 * attrs["log_evidence_se"] + 0.008


def test_smc_gives_evidence():
    attrs = fit("smc", cases.line().model, cores=1, chains=6, draws=500)["posterior"].attrs
    assert abs(attrs["log_evidence"] - cases.line().log_evidence) < 5 * attrs["log_evidence_se"] < 1


def test_smc_refuses_a_constraining_transform():
    with pytest.raises(pms.UnsupportedModel, match="'pair'"):
        fit("smc", cases.ordered().model)


@pytest.mark.parametrize("method", ["grid", "tempered", "importance"])
def test_a_potential_counts(method):
    with pm.Model() as model:
        theta = pm.Normal("theta")
        pm.Potential("positive", pt.switch(theta > 0, 0, -np.inf))
        pm.Normal("y", theta, observed=0.0)
    half = stats.halfnorm(scale=0.5**0.5)
    cases.Case(model, {"theta": (half.mean(), half.std())}).check(fit(method, model))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_data_are_imputed():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta"), observed=np.array([1.0, np.nan, 2.0]))
    cases.Case(model, {"theta": (1, 3**-0.5)}).check(fit("tempered", model))


def test_exact_matches_the_textbook():
    result = fit("exact", cases.line().model)
    np.testing.assert_allclose(result["exact"]["mean"], [0.92219, 1.93291], atol=1e-5)
    np.testing.assert_allclose(result["exact"]["covariance"], cases.polynomial_moments(1)[1])
    assert result["posterior"].attrs["log_evidence"] == pytest.approx(-4.52973, abs=1e-5)


def test_exact_with_matrices_and_correlated_noise():
    rng = np.random.default_rng(0)
    design, y, noise = rng.normal(size=(5, 3)), rng.normal(size=(5, 2)), [[1, 0.6], [0.6, 2]]
    with pm.Model() as model:
        pm.MvNormal("y", design @ pm.Normal("w", 0, 2, shape=(3, 2)) / 2, noise, observed=y)
    covariance = np.kron(design @ design.T, np.eye(2)) + np.kron(np.eye(5), noise)
    expected = stats.multivariate_normal.logpdf(y.ravel(), cov=covariance)
    assert fit("exact", model)["posterior"].attrs["log_evidence"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "mean", [lambda a, b: a * b, lambda a, b: a + 1e-12 * b**2, lambda a, b: pt.maximum(a, -50)]
)
def test_exact_refuses_any_nonlinearity(mean):
    with pm.Model() as model:
        pm.Normal("y", mean(pm.Normal("a"), pm.Normal("b")), observed=1.0)
    with pytest.raises(pms.UnsupportedModel, match=r"not linear in \['a'"):
        fit("exact", model)


def test_grid_finds_a_needle_far_out_in_the_prior():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta"), 1e-5, observed=8.0)
    result = fit("grid", model)
    cases.Case(model, {"theta": (8, 1e-5)}).check(result)
    assert result["posterior"].attrs["log_evidence"] == pytest.approx(
        stats.norm.logpdf(8), abs=1e-3
    )


def test_grid_refuses_four_parameters():
    with pytest.raises(pms.UnsupportedModel, match="up to 3"):
        fit("grid", cases.polynomial(3).model)


def test_tempered_follows_a_given_ladder():
    ladder = [0, 0.001, 0.005, 0.02, 0.08, 0.25, 0.6, 1]
    result = fit("tempered", cases.line().model, temperatures=ladder, moves=5, keep_particles=True)
    cases.line().check(result)
    record = result["tempered"]
    assert list(record["beta"]) == ladder
    assert record["likelihood_evaluations"] == 4000 * (1 + 7 * 5)
    assert np.all(np.diff(record["particles"].std(["population", "particle"]), axis=0) < 0)


def test_tempered_in_thirty_dimensions():
    y = np.linspace(-2, 2, 30)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta", shape=30), 0.2, observed=y)
    result = fit("tempered", model)
    cases.Case(model, {"theta": (y / 1.04, (0.04 / 1.04) ** 0.5)}).check(result)
    attrs = result["posterior"].attrs
    error = attrs["log_evidence"] - stats.norm.logpdf(y, 0, 1.04**0.5).sum()
    assert abs(error) < 4 * attrs["log_evidence_se"]


def test_few_particles_show_in_arviz():
    with pytest.warns(UserWarning, match="worth about"):
        result = fit("importance", cases.line().model, particles=2000)
    assert az.ess(result)["theta"].max() < 3 * result["posterior"].attrs["weight_ess"] + 10
