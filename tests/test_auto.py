"""Choosing among estimators on one pool of runs, in "auto" and "nle"."""

from dataclasses import dataclass
from types import SimpleNamespace

import cases
import numpy as np
import pymc as pm
import pytest
from cases import fit, flat, train
from scipy import stats

import pymc_scientist as pms
from pymc_scientist.estimators.candidate import Candidate
from pymc_scientist.estimators.committee import Committee
from pymc_scientist.numerics.components import Components
from pymc_scientist.numerics.exchangeability import exchangeable_trials
from pymc_scientist.numerics.sparse_polynomial import SparsePolynomial, monomials
from pymc_scientist.numerics.stacking import information, stacking_weights


def tables(*rivals):
    """For y ~ Normal(theta, 0.5), under rival (shift, spread) pairs, each with its own constant."""
    rng, blocks = np.random.default_rng(0), []
    for theta in rng.normal(size=(16, 128)):
        gaps = rng.normal(theta, 0.5) - theta[:, None]
        blocks.append(np.array([stats.norm.logpdf(gaps, *r) + 50 * rng.normal() for r in rivals]))
    return blocks


def test_the_true_likelihood_beats_narrow_wide_and_biased_ones():
    blocks = tables((0, 0.3), (0, 0.5), (0, 0.9), (0.3, 0.5))
    assert list(stacking_weights(blocks)) == [0, 1, 0, 0]
    # The mutual information; one run's score has a spread of about one.
    assert information(blocks)[1] == pytest.approx(np.log(5) / 2, abs=4 / np.sqrt(2048))


def test_opposite_errors_are_averaged():
    # The weight estimates a shift whose error is 0.56 / sqrt(2048), over the gap between the two.
    np.testing.assert_allclose(stacking_weights(tables((0.2, 0.5), (-0.2, 0.5))), 0.5, atol=0.13)


def test_a_polynomial_keeps_only_the_terms_that_are_real():
    rng = np.random.default_rng(0)
    x, root = rng.normal(size=(1000, 3)), np.array([[0.1, 0], [0.3, 0.2]])
    mean = np.column_stack([1 + x[:, 0] * x[:, 1], x[:, 2]])
    fitted = SparsePolynomial.fit(x, mean + rng.normal(size=(1000, 2)) @ root.T)
    errors = fitted.intercept + monomials(x, fitted.degree) @ fitted.coefficients - mean
    assert fitted.degree == 2
    assert np.sum(abs(fitted.coefficients[:, 0]) > 1e-12) == 1
    assert np.all(errors.std(0) < 4 * np.linalg.norm(root, axis=1) / np.sqrt(1000))
    np.testing.assert_allclose(fitted.root, root, atol=4 * 0.2 / np.sqrt(1000))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("background", [0, 1e-9])
def test_a_rare_count_does_not_spoil_the_fit_of_the_other_outputs(background):
    rng = np.random.default_rng(0)
    for _ in range(50):
        x, rare = rng.normal(size=(400, 2)), background * rng.normal(size=400)
        rare[rng.choice(400, 2)] = rng.uniform(5, 15)
        y = np.column_stack([rare, x + 0.1 * rng.normal(size=(400, 2))])
        noise = np.diag(SparsePolynomial.fit(x, y).root)[1:]
        np.testing.assert_allclose(noise, 0.1, rtol=5 / np.sqrt(2 * 400))


def test_a_polynomial_sees_the_narrow_direction_of_its_inputs():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 1)) + 1e-3 * rng.normal(size=(500, 2))
    fitted = SparsePolynomial.fit(x, 1e3 * np.diff(x) + rng.normal(size=(500, 1)))
    assert fitted.root.item() == pytest.approx(1, abs=4 / np.sqrt(1000))


@pytest.mark.parametrize(
    ("make", "trials"),
    [
        (lambda x, noise: x[:, :1] + np.exp(x[:, 1:]) * noise, 12),
        (lambda x, noise: np.tile(x, 6) + noise, 6),
        (lambda x, noise: x[:, :1] * np.linspace(-1, 1, 12) + noise, 1),
        (lambda x, noise: noise * np.linspace(1, 3, 12), 1),
        # Of a series whose correlation is as often negative as positive, only the halves pass.
        (lambda x, noise: noise + np.tanh(x[:, :1]) * np.roll(noise, 1, axis=1), 2),
    ],
)
def test_trials_are_told_from_trends_and_series(make, trials):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 2))
    assert exchangeable_trials(make(x, rng.normal(size=(1000, 12))), x) == trials


def test_trials_inside_a_black_box_are_found_and_multiplied():
    draw = pms.batched(lambda rng, theta, size: theta + rng.standard_cauchy(size))
    data = 1 + np.random.default_rng(0).standard_cauchy(12)
    model = cases.black_box(draw, data, prior_sd=3.0).model
    moments, _ = cases.on_grid(
        lambda t: stats.norm.logpdf(t, 0, 3) + stats.cauchy.logpdf(data[:, None] - t).sum(0),
        theta=np.linspace(-10, 10, 4001),
    )
    result = fit("auto", model, simulations=1000)
    cases.Case(model, moments).check(result, bias=0.3)  # 1,000 runs leave an error of 0.12
    record = result["auto"]
    assert record["weight"].sel(candidate="independent") > 0
    assert record["weight"].sum() == pytest.approx(1)
    assert "held-out runs" in record["reason"].item()
    cases.Case(model, moments).check(fit("npe", model, simulations=4000), bias=0.2)


@pytest.mark.parametrize("method", ["auto", "nle"])
def test_trials_with_a_hidden_common_cause_are_not_multiplied(method):
    """Multiplied, they would give a spread of 0.3 in place of 0.45."""
    draw = pms.batched(lambda rng, theta, size: rng.normal(rng.normal(theta, 0.4), 0.6, size))
    case = cases.black_box(draw, np.ones(4))
    case.check(fit(method, case.model, simulations=900), bias=0.1)


@pytest.mark.parametrize("smooth", [True, False])
def test_components_of_their_own_runs_are_no_sharper_than_those_of_new_ones(smooth):
    rng = np.random.default_rng(0)
    axis = np.linspace(-1, 1, 400) if smooth else rng.normal(size=400)
    x = rng.normal(size=(2, 300, 1))
    outputs = 2 * x * axis / np.linalg.norm(axis) + rng.normal(size=(2, 300, 400))
    components, held_out = Components.fit(outputs[0], x[0])
    own, new, seen = (
        np.arctanh(abs(stats.pearsonr(points[:, 0], summaries[:, 0]).statistic))
        for points, summaries in (
            (x[0], held_out),
            (x[1], components(outputs[1])),
            (x[0], components(outputs[0])),
        )
    )
    error = 300**-0.5  # of a correlation, on Fisher's scale
    assert own == pytest.approx(new, abs=3 * 2**0.5 * error)
    if smooth:  # filtering leaves next to nothing of the axis's noise
        assert new == pytest.approx(np.arcsinh(2), abs=3 * error)
    else:
        assert seen > new + 3 * 2**0.5 * error


def test_a_long_noisy_curve_loses_nothing_to_its_summaries(tmp_path):
    times = np.linspace(0, 6, 60)
    y = np.sin(2.2 * times + 1) + np.random.default_rng(0).normal(0, 0.3, 60)
    with pm.Model() as model:
        phase = pm.Uniform("rate", 0.5, 4) * times + pm.Uniform("start", 0, 3)
        pm.Normal("y", pm.math.sin(phase), 0.3, observed=y)
    moments, _ = cases.on_grid(
        lambda r, s: stats.norm.logpdf(y, np.sin(r[..., None] * times + s[..., None]), 0.3).sum(-1),
        rate=np.linspace(2, 2.4, 200),
        start=np.linspace(0.3, 1.7, 200),
    )
    train("nle", model, simulations=1000).save(tmp_path / "nle")
    loaded = pms.load(tmp_path / "nle", model=model)
    assert isinstance(loaded.features.reduction, Components)
    cases.Case(model, moments).check(loaded.sample(random_seed=0, progressbar=False), bias=0.2)


@pytest.mark.parametrize(("method", "budget"), [("auto", 100), ("bolfi", 150)])
def test_few_runs_find_a_speck_of_the_prior(method, budget):
    case = cases.speck()
    case.check(fit(method, case.model, simulations=budget), bias=0.35)


def test_a_gaussian_process_stays_out_where_the_noise_is_not_gaussian():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=1)
    result = fit("auto", model, simulations=200)
    assert result["auto"]["choice"] == "likelihood"
    cases.Case(model, {"p": (2 / 3, 18**-0.5)}).check(result, bias=0.25)


def test_stored_rounds_focus_a_later_call_without_new_runs(tmp_path):
    case = cases.speck()
    fitted = train("nle", case.model, simulations=300, estimator="gaussian", store=tmp_path / "s")
    fitted.save(tmp_path / "nle")
    loaded = pms.load(tmp_path / "nle", model=case.model)
    first, again = (e.sample(random_seed=1, progressbar=False) for e in (fitted, loaded))
    assert np.array_equal(flat(first, "theta"), flat(again, "theta"))

    result = fit("auto", case.model, seed=1, simulations=300, store=tmp_path / "s")
    assert result["posterior"].attrs["simulations_reused"] == 300
    case.check(result, bias=0.25)


def test_a_simulator_that_mostly_fails_gets_more_prior_runs():
    @pms.batched
    def draw(rng, theta, size):
        return np.where(rng.random(size) < 0.95, np.nan, cases.noisy(rng, theta, size))

    case = cases.black_box(draw)
    # About 75 runs succeed, which leaves an error of 0.12 in a mean.
    case.check(fit("nle", case.model, simulations=1500, estimator="gaussian"), bias=0.4)


@dataclass
class Bump(Candidate):
    centre: float
    constant: float

    def table(self, problem, theta, summaries):
        return self.constant + stats.norm.logpdf(theta, self.centre, 0.1)


@pytest.mark.parametrize(("centre", "spread"), [(0.02, 0.1), (1.0, np.hypot(1, 0.1))])
def test_leaders_that_disagree_are_mixed_rather_than_averaged(centre, spread):
    problem, rng = pms.Problem(cases.black_box(prior_sd=30.0).model), np.random.default_rng(0)
    members = {
        name: Bump(sign * centre, 40 * sign, scaler=None, success=None)
        for name, sign in (("left", -1), ("right", 1))
    }
    contest = SimpleNamespace(
        finalists=lambda: members,
        standings=SimpleNamespace(weights=dict.fromkeys(members, 0.5)),
        pool=SimpleNamespace(region=None),
    )
    committee, theta = Committee.of(problem, contest, rng), np.linspace(-3, 3, 2001)
    moments, _ = cases.on_grid(lambda t: committee.surrogate(problem, t[:, None]), theta=theta)
    assert committee.disagreement == pytest.approx(20 * centre, rel=0.15, abs=0.25)
    assert abs(moments["theta"][0]) < 0.3 * spread  # each member's normaliser has its own error
    assert moments["theta"][1] == pytest.approx(spread, rel=0.05)


def test_many_parameters_go_to_a_posterior_network():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta", shape=32).mean(), 0.1, observed=0.2)
    result = fit("auto", model, simulations=2000)
    assert result["auto"]["choice"] == "npe"
    shrinkage = 1 / (1 + 32 * 0.01)
    cases.Case(model, {"theta": (0.2 * shrinkage, (1 - shrinkage / 32) ** 0.5)}).check(result, 0.1)
