"""Choosing among estimators on one pool of runs, in "auto" and "nle"."""

from dataclasses import dataclass, replace

import cases
import numpy as np
import pymc as pm
import pytest
from cases import fit, flat, train
from scipy import stats

import pymc_scientist as pms
from pymc_scientist.estimators.pooling import pool
from pymc_scientist.learning.ensemble import Ensemble
from pymc_scientist.learning.gaussian_process import SyntheticLikelihoodLearner
from pymc_scientist.learning.protocols import Parameters
from pymc_scientist.learning.stacking import calibrating_power, information, stacking_weights
from pymc_scientist.learning.validation import Validation
from pymc_scientist.numerics.exchangeability import exchangeable_trials
from pymc_scientist.numerics.sparse_polynomial import SparsePolynomial, monomials
from pymc_scientist.sequential.arrays import SideTerms, spec_of


def tables(*rivals):
    """For y ~ Normal(theta, 0.5), under rival (shift, spread) pairs, each with its own constant."""
    rng, blocks = np.random.default_rng(0), []
    for theta in rng.normal(size=(16, 128)):
        gaps = rng.normal(theta, 0.5) - theta[:, None]
        blocks.append(np.array([stats.norm.logpdf(gaps, *r) + 50 * rng.normal() for r in rivals]))
    return blocks


def test_the_true_likelihood_beats_narrow_wide_and_biased_ones():
    blocks = tables((0, 0.3), (0, 0.5), (0, 0.9), (0.3, 0.5))
    assert list(stacking_weights(blocks, np.zeros(4, bool))) == [0, 1, 0, 0]
    # The mutual information; one run's score has a spread of about one.
    assert information(blocks)[1] == pytest.approx(np.log(5) / 2, abs=4 / np.sqrt(2048))


def test_opposite_errors_are_averaged():
    # The weight estimates a shift whose error is 0.56 / sqrt(2048), over the gap between the two.
    weights = stacking_weights(tables((0.2, 0.5), (-0.2, 0.5)), np.zeros(2, bool))
    np.testing.assert_allclose(weights, 0.5, atol=0.13)


def test_a_fallback_is_used_only_if_it_clearly_wins():
    is_fallback = np.array([False, True])
    assert list(stacking_weights(tables((0.2, 0.5), (-0.2, 0.5)), is_fallback)) == [1, 0]
    assert list(stacking_weights(tables((0.4, 0.5), (0, 0.5)), is_fallback)) == [0, 1]


def test_rivals_share_the_weight_if_the_runs_are_too_few_to_rank_them():
    is_fallback, blocks = np.array([False, True]), tables((0.5, 0.5), (-0.5, 0.5))
    few = [blocks[0][:, :8, :8]]
    # With their roles swapped on a copy of the runs, the two are tied exactly.
    few, many = (part + [table[::-1] for table in part] for part in (few, blocks))
    assert list(stacking_weights(few, is_fallback)) == [0.5, 0.5]
    assert list(stacking_weights(many, is_fallback)) == [1, 0]


def test_a_few_wild_runs_among_many_do_not_give_a_fallback_a_say():
    first, second, *_ = tables((0, 0.5), (0, 1.5))
    blocks = [first, second[:, :32, :32]]
    wild = np.arange(9)
    blocks[0][0, wild, wild] -= 30
    assert list(stacking_weights(blocks, np.array([False, True]))) == [1, 0]


def test_close_rivals_are_ranked_by_their_density_only_if_both_are_densities():
    # The second wastes a nat on each run, in a way that does not depend on the parameters.
    blocks = [table - table.max((1, 2), keepdims=True) for table in tables((0.1, 0.5), (-0.1, 0.5))]
    blocks = [table - np.array([0, 1])[:, None, None] for table in blocks]
    none = np.zeros(2, bool)
    assert list(stacking_weights(blocks, none, is_density=~none)) == [1, 0]
    assert stacking_weights(blocks, none, is_density=none).min() > 0.15


def test_sufficient_statistics_of_a_regression_give_its_posterior():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(25, 6)) / 2

    def draw(rng, slopes, size):
        return rng.poisson(np.exp(slopes @ design.T)) @ design

    counts = rng.poisson(np.exp(design @ rng.normal(0, 0.7, 6)))
    with pm.Model() as model:
        slopes = pm.Normal("slopes", 0, 0.7, shape=6)
        pm.Simulator("y", draw, slopes, signature="(p)->(p)", observed=counts @ design)
    with pm.Model() as exact:
        rates = pm.math.exp(design @ pm.Normal("slopes", 0, 0.7, shape=6))
        pm.Poisson("counts", rates, observed=counts)
    draws = flat(fit("tempered", exact, draws=5000), "slopes")
    case = cases.Case(model, {"slopes": (draws.mean(0), draws.std(0))}, reference={"slopes": draws})
    result = fit("auto", model, simulations=1000)
    assert "exponential family" in result["auto"]["choice"].item()
    case.check(result, bias=0.25)


def test_an_overconfident_likelihood_gets_the_power_that_calibrates_it():
    right, narrow = zip(*tables((0, 0.5), (0, 0.25)), strict=True)
    assert calibrating_power(list(right)) == 1
    assert calibrating_power(list(narrow)) == pytest.approx(0.25, rel=4 * (2 / 2048) ** 0.5)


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


def test_declared_trials_that_differ_by_their_place_are_refused():
    with pytest.raises(pms.UnsupportedModel, match="iid=True"):
        fit("nle", cases.line().model, iid=True, simulations=300)


def test_the_public_likelihood_has_no_penalty_outside_the_training_region():
    case = cases.black_box(pms.batched(cases.noisy), prior_sd=10.0)
    fitted = train("nle", case.model, simulations=1000, estimator="gaussian")
    theta = np.array([1.0, -2.0])
    np.testing.assert_allclose(
        fitted.log_likelihood({"theta": theta}), stats.norm.logpdf(1, theta, 0.5), 0.2, 0.1
    )
    assert fitted.terms.truncation.log_weight(theta[:, None])[1] < 0
    untruncated = replace(fitted, terms=SideTerms())
    assert np.array_equal(*(e.log_likelihood({"theta": theta}) for e in (fitted, untruncated)))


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
    assert loaded.record["choice"] == "curve"
    cases.Case(model, moments).check(loaded.sample(random_seed=0, progressbar=False), bias=0.2)


@pytest.mark.parametrize(("method", "budget"), [("auto", 100), ("bolfi", 150)])
def test_few_runs_find_a_speck_of_the_prior(method, budget):
    case = cases.speck()
    case.check(fit(method, case.model, simulations=budget), bias=0.35)


@pytest.mark.parametrize("jump", [0, 2])
def test_the_gaussian_process_declines_noise_that_is_not_gaussian(jump):
    problem, rng = pms.Problem(cases.black_box().model), np.random.default_rng(0)
    spec = spec_of(problem, 150)
    x = rng.normal(spec.prior.values[:150] + jump * rng.choice([-1, 1], (150, 1)), 0.3)
    data = pms.TrainingSet(spec.prior[:150], x, x[:, :0], spec)
    fitted = SyntheticLikelihoodLearner().fit(data, rng, final=False, previous=None)
    assert (fitted is None) == bool(jump)


def test_a_network_wins_on_few_runs_where_the_noise_is_not_gaussian():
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
class Bump(pms.Likelihood):
    centre: float
    constant: float

    def log_prob(self, parameters, x):
        return self.constant + stats.norm.logpdf(parameters.values, self.centre, 0.1)


@pytest.mark.parametrize(("centre", "spread"), [(0.02, 0.1), (1.0, np.hypot(1, 0.1))])
def test_leaders_that_disagree_are_mixed_rather_than_averaged(centre, spread):
    problem, rng = pms.Problem(cases.black_box(prior_sd=30.0).model), np.random.default_rng(0)
    members = {"left": Bump(-centre, -40), "right": Bump(centre, 40)}
    pooled = pool(problem, Ensemble(members, np.full(2, 0.5)), SideTerms(), 10**6, rng)
    theta = np.linspace(-3, 3, 2001)
    moments, _ = cases.on_grid(lambda t: pooled.log_factor(t[:, None]), theta=theta)
    assert pooled.disagreement == pytest.approx(20 * centre, rel=0.15)
    assert pooled.error == pytest.approx(3**0.5 * centre / spread, rel=0.15)
    assert abs(moments["theta"][0]) < 0.15 * spread  # each member's normaliser has its own error
    widening = 1 if pooled.is_mixed else np.sqrt(1 + 3 * (centre / spread) ** 2)
    assert moments["theta"][1] == pytest.approx(widening * spread, rel=0.03)


def test_many_parameters_go_to_a_posterior_network():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta", shape=32).mean(), 0.1, observed=0.2)
    result = fit("auto", model, simulations=2000)
    assert result["auto"]["choice"] == "npe"
    shrinkage = 1 / (1 + 32 * 0.01)
    cases.Case(model, {"theta": (0.2 * shrinkage, (1 - shrinkage / 32) ** 0.5)}).check(result, 0.1)


@pytest.mark.parametrize(("width", "gives_evidence"), [(0.12, True), (0.02, False)])
def test_a_density_far_behind_the_leader_gives_no_evidence(width, gives_evidence):
    @dataclass
    class Normal(pms.Likelihood):
        width: float
        is_normalised: bool = True

        def log_prob(self, parameters, x):
            return stats.norm.logpdf(x.T, parameters.values, self.width)

    rng = np.random.default_rng(0)
    theta = rng.normal(size=(200, 1))
    fits = {"summaries": Normal(0.1, is_normalised=False), "raw": Normal(width)}
    judged = Validation([*fits]).after(fits, Parameters(theta, theta), rng.normal(theta, 0.1))
    assert judged.best_density is (fits["raw"] if gives_evidence else None)
