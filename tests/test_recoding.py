"""Outputs that are rewritten before their likelihood is learned."""

import cases
import numpy as np
import pymc as pm
import pytest
from cases import fit, train
from scipy import special, stats

import pymc_scientist as pms
from pymc_scientist.learning.recoding import Recoding
from pymc_scientist.learning.tables import tables


def recoding_of(y, observed=None):
    return Recoding.fit(cases.training_set(np.zeros((len(y), 1)), y, observed))


def runs(*shape):
    return np.random.default_rng(0).normal(size=(100, *shape))


def started(y):
    y[:, 0] = 0.3
    return y


@pytest.mark.parametrize(
    ("y", "kept"),
    [
        (started(runs(20)), np.arange(20) > 0),
        (runs(9, 9) + runs(9, 9).mT, np.tri(9, dtype=bool).T),
        (runs(9, 9) - runs(9, 9).mT, ~np.tri(9, dtype=bool)),
        (special.softmax(runs(10, 3), axis=2).astype("f4"), np.tile([1, 1, 0], 10)),
        (special.softmax(runs(3, 10), axis=1), np.repeat([1, 1, 0], 10)),
    ],
    ids=["known start", "symmetric", "antisymmetric", "shares in rows", "shares in columns"],
)
def test_values_that_the_others_fix_are_dropped(y, kept):
    recoding = recoding_of(y)
    assert list(recoding.kept) == list(np.flatnonzero(kept))
    assert recoding.is_exact


def test_a_column_that_never_changes_becomes_a_covariate():
    stimulus, y = np.linspace(-1, 1, 20), runs(20, 2)
    y[..., 0] = stimulus
    recoded = recoding_of(y).of_runs(cases.training_set(np.zeros((100, 1)), y))
    (table,) = tables(recoded.spec)
    np.testing.assert_array_equal(recoded.x[:, table.index], y[..., 1:])
    np.testing.assert_array_equal(table.covariates, stimulus[:, None])


def test_rounded_shares_are_dropped_too_but_give_no_evidence():
    y = special.softmax(runs(10, 3), axis=2)
    recoding = recoding_of(y, np.floor(100 * y[0]) / 100)
    assert (len(recoding.kept), recoding.is_exact) == (20, False)


@pytest.mark.parametrize(
    "y",
    [runs(9, 9), runs(20).round(1), runs(20).clip(0), runs(20).cumsum(1).round(), runs(20) > 2.5],
    ids=["image", "rounded", "one limit", "walk", "rare events"],
)
def test_other_outputs_are_left_alone(y):
    assert recoding_of(y) is None


@pytest.mark.parametrize("scale", [np.exp, np.positive, np.negative])
def test_each_place_is_measured_from_its_own_limit(scale):
    limits = np.linspace(-1, 1, 20)
    y = scale(np.minimum(runs(20), limits))
    recoding = recoding_of(y)
    for values in (y, y.astype("f4").astype(float)):
        np.testing.assert_array_equal(recoding(values) == (scale is np.exp), runs(20) > limits)


def black_box_case(simulate, log_likelihood):
    y = simulate(np.random.default_rng(1), np.array([0.3]), np.array([-0.4]))[0].astype(float)

    def draw(rng, a, b, size):
        return simulate(rng, a.ravel(), b.ravel()).reshape(size).astype(float)

    def log_posterior(a, b):
        return log_likelihood(y, a[..., None], b[..., None]) + stats.norm.logpdf([a, b]).sum(0)

    with pm.Model() as model:
        pm.Simulator("y", pms.batched(draw), pm.Normal("a"), pm.Normal("b"), observed=y)
    return cases.grid_case(
        model, log_posterior, a=np.linspace(-1.5, 2, 150), b=np.linspace(-2, 1.5, 150)
    )


def check_with_evidence(case, result, bias):
    case.check(result, bias=bias)
    assert result["posterior"].attrs["log_evidence"] == pytest.approx(case.log_evidence, abs=1)


def test_a_network_counts_each_edge_once():
    first, second = np.triu_indices(14, 1)
    is_alike = first % 2 == second % 2

    def simulate(rng, a, b):
        edges, odds = np.zeros((len(a), 14, 14)), a[:, None] + b[:, None] * is_alike
        edges[:, first, second] = rng.random(odds.shape) < special.expit(odds)
        return edges + edges.mT

    def log_likelihood(y, a, b):
        return special.log_expit((a + b * is_alike) * (2 * y[first, second] - 1)).sum(-1)

    case = black_box_case(simulate, log_likelihood)
    check_with_evidence(case, fit("auto", case.model, simulations=3000), 0.25)


def test_running_totals_are_read_as_their_steps():
    days = np.linspace(-1, 1, 30)

    def simulate(rng, a, b):
        return rng.poisson(np.exp(a[:, None] + b[:, None] * days)).cumsum(1)

    def log_likelihood(y, a, b):
        return stats.poisson.logpmf(np.diff(y, prepend=0), np.exp(a + b * days)).sum(-1)

    case = black_box_case(simulate, log_likelihood)
    check_with_evidence(case, fit("auto", case.model, simulations=600), 0.25)


def test_lifetimes_with_a_follow_up_for_each_subject(tmp_path):
    follow_up = np.random.default_rng(0).uniform(0.3, 3, 50)

    def simulate(rng, a, b):
        return np.minimum(
            rng.lognormal(a[:, None], np.exp(b[:, None] / 2), (len(a), 50)), follow_up
        )

    def log_likelihood(y, a, b):
        lifetime = stats.lognorm(np.exp(b / 2), scale=np.exp(a))
        return np.where(y < follow_up, lifetime.logpdf(y), lifetime.logsf(y)).sum(-1)

    case = black_box_case(simulate, log_likelihood)
    train("auto", case.model, simulations=1000).save(tmp_path / "auto")
    result = pms.load(tmp_path / "auto", model=case.model).sample(random_seed=0, progressbar=False)
    check_with_evidence(case, result, 0.25)
