import subprocess
import sys
from pathlib import Path

import cases
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from cases import X, Y, polynomial_moments
from scipy import special, stats

import pymc_scientist as pms

QUIET = {"random_seed": 0, "progressbar": False}
POOL = {"line": cases.polynomial(1).model, "quadratic": cases.polynomial(2).model}
EVIDENCE = np.array([polynomial_moments(degree)[2] for degree in (1, 2)])
START = [({"x": x}, y) for x, y in zip(X, Y, strict=True)]


def opaque(degree):
    with pm.Model() as model:
        x, theta = pm.Data("x", X), pm.Normal("theta", 0, 3, shape=degree + 1)
        mean = sum(theta[k] * x**k for k in range(degree + 1))
        pm.Simulator(
            "y", pms.batched(lambda rng, m, size: rng.normal(m, 0.2, size)), mean, observed=Y
        )
    return model


def predictive(degree, x):
    mean, covariance, _ = polynomial_moments(degree)
    design = np.vander(np.atleast_1d(x), degree + 1, increasing=True)
    return design @ mean, design @ covariance @ design.T


def test_compare_with_prior_probabilities():
    table = pms.compare(POOL, method="exact", prior={"quadratic": 3, "line": 1}, **QUIET)
    np.testing.assert_allclose(table["log_evidence"], [-4.530, -7.823], atol=1e-3)
    np.testing.assert_allclose(table["log_bayes_factor"], EVIDENCE - EVIDENCE[0])
    np.testing.assert_allclose(table["probability"], special.softmax(EVIDENCE + np.log([1, 3])))
    assert table["fits"].all()


def test_the_classifier_on_a_problem_that_is_not_gaussian():
    """One hypothesis fails half the time; the counts are skewed; the summary is sufficient."""

    def geometric(rng, p, size):
        counts = rng.geometric(p, size) - 1.0
        return np.where(rng.random((size[0], 1)) < 0.5, np.nan, counts)

    y = np.array([0, 1, 5])
    with pm.Model() as poisson:
        pm.Poisson("y", pm.Exponential("rate", 1), observed=y)
    with pm.Model() as failing:
        pm.Simulator("y", pms.batched(geometric), pm.Uniform("p", 0.2, 1), observed=y)
    first = special.gammaln(7) - 7 * np.log(4) - special.gammaln(y + 1).sum()
    second = np.log(0.5 * special.beta(4, 7) * stats.beta.sf(0.2, 4, 7) / 0.8)
    table = pms.compare(
        {"a": poisson, "b": failing},
        method="classifier",
        summary=np.sort,
        simulations=60_000,
        **QUIET,
    )
    assert table["log_evidence"].diff().iloc[1] == pytest.approx(second - first, abs=0.4)
    assert set(table["basis"]) == {"relative evidence only, from summaries, not the full data"}


def test_compare_refuses_and_reports():
    with pytest.raises(ValueError, match="different data"):
        pms.compare({**POOL, "other": cases.polynomial(y=Y + 0.1).model})
    with pytest.raises(pms.UnsupportedModel, match="'classifier'"):
        pms.compare(POOL, method="npe")
    with pm.Model() as summarised:
        pm.Simulator("y", cases.noisy, pm.Normal("theta"), sum_stat="mean", observed=Y)
    with pytest.raises(ValueError, match="different summaries"):
        pms.compare({**POOL, "other": summarised}, method="classifier")
    with pytest.warns(pms.MisspecificationWarning, match="Even the best"):
        assert not pms.compare({"flat": cases.polynomial(0).model}, **QUIET)["fits"].any()


def test_averaged_prediction_splits_the_variance():
    weights = np.array([0.3, 0.7])
    average = pms.predict_average(
        POOL, {"x": [4.0]}, method="exact", probabilities=weights, draws=2000, **QUIET
    )
    means, variances = np.array(
        [[m[0], v[0, 0] + 0.04] for m, v in (predictive(k, 4) for k in (1, 2))]
    ).T
    assert average["mean"]["y"].item() == pytest.approx(weights @ means, abs=0.1)
    assert average["within"]["y"].item() == pytest.approx(weights @ variances, rel=0.09)
    assert average["between"]["y"].item() == pytest.approx(0.21 * np.ptp(means) ** 2, abs=0.06)


@pytest.mark.parametrize("black_box", [False, True])
@pytest.mark.parametrize("target", ["parameters", "model", "joint"])
def test_information_gain_matches_its_closed_form(target, black_box):
    weights, y, menu = np.array([0.6, 0.4]), np.linspace(-20, 20, 20_001), [-3.0, 0.0, 3.0]
    exact = []
    for x in menu:
        means, variances = np.array(
            [[m[0], v[0, 0] + 0.04] for m, v in (predictive(k, x) for k in (1, 2))]
        ).T
        mixture = stats.norm.pdf(y[:, None], means, variances**0.5) @ weights
        own = weights @ stats.norm.entropy(scale=variances**0.5)
        gains = {
            "parameters": own - stats.norm.entropy(scale=0.2),
            "model": np.trapezoid(special.entr(mixture), y) - own,
        }
        exact.append(gains.get(target, sum(gains.values())))
    results = {name: cases.fit("exact", model) for name, model in POOL.items()}
    pool = {"line": opaque(1), "quadratic": POOL["quadratic"]} if black_box else POOL
    table = pms.rank_designs(
        pool,
        [{"x": [x]} for x in menu],
        target=target,
        results=results,
        probabilities=weights,
        **QUIET,
    )
    assert list(table.index) == list(np.argsort(exact)[::-1])
    # The second term is the noise of the posterior's own 2,000 draws.
    assert np.all(
        abs(table["information_gain"].sort_index() - exact) < 4 * table["se"].sort_index() + 0.02
    )


def test_vector_and_count_outcomes():
    table = pms.rank_designs(
        {"line": POOL["line"]}, [{"x": [-3, 2]}], target="parameters", method="exact", **QUIET
    )
    exact = 0.5 * np.linalg.slogdet(np.eye(2) + predictive(1, [-3, 2])[1] / 0.04)[1]
    assert abs(table["information_gain"][0] - exact) < 4 * table["se"][0]

    with pm.Model() as model:
        pm.Binomial("k", pm.Data("n", [4]), pm.Beta("p", 1, 1), observed=[1])
    table = pms.rank_designs({"coin": model}, [{"n": [6]}], target="parameters", **QUIET)
    p = stats.beta.ppf(np.arange(0.0005, 1, 0.001), 2, 4)
    exact = (
        stats.betabinom.entropy(6, 2, 4)
        - special.entr(stats.binom.pmf(np.arange(7)[:, None], 6, p)).sum(0).mean()
    )
    assert abs(table["information_gain"][0] - exact) < 4 * table["se"][0]


def test_the_cheap_criteria():
    options = {"method": "exact", "particles": 4000, **QUIET}
    table = pms.rank_designs(
        {"line": POOL["line"]}, [{"x": [3]}], target="variance", at={"x": [5]}, **options
    )
    covariance = predictive(1, [3, 5])[1]
    assert table["variance_reduction"][0] == pytest.approx(
        covariance[0, 1] ** 2 / (covariance[0, 0] + 0.04), rel=0.1
    )
    table = pms.rank_designs(
        POOL, [{"x": [6]}], target="disagreement", probabilities=[1, 1], **options
    )
    exact = (predictive(1, 6)[0] - predictive(2, 6)[0]).item() ** 2 / 4
    assert abs(table["disagreement"][0] - exact) < 4 * table["se"][0]


def world(design, rng):
    return 2 * design["x"] + 1 + rng.normal(0, 0.2)


def test_a_study_holds_exact_beliefs_and_plots_them():
    def as_function(history):
        return cases.polynomial(2, history.settings["x"], history.observed["y"]).model

    study = pms.Study(
        {"line": POOL["line"], "quadratic": as_function}, START, method="exact", **QUIET
    )
    menu = [{"x": x} for x in (-1.0, 0.0, 3.0)]
    assert study.ask(menu, "model") == {"x": 3.0}
    beliefs = study.run(world, menu, budget=7, target="model")
    x, y = study.history.settings["x"], study.history.observed["y"]
    assert len(x) == 7
    np.testing.assert_allclose(
        beliefs["log_evidence"], [polynomial_moments(k, x, y)[2] for k in (1, 2)]
    )
    assert np.array_equal(POOL["line"]["x"].get_value(), X)
    assert len(pms.plot_probabilities(study).axes[0].lines[0].get_xdata()) == 4
    assert pms.plot_designs(study.rank(menu), menu).axes[0].get_xlabel() == "x"
    assert len(pms.plot_predictive(study.predict({"x": X}), study.results["line"]).axes) == 2
    plt.close("all")

    for design, observation in (
        ({"z": 1}, 1),
        ({"x": 1}, np.nan),
        ({"x": 1}, [1, 2]),
        ({"x": 1}, {"w": 1}),
    ):
        with pytest.raises(ValueError, match=r"names|finite|shapes"):
            study.tell(design, observation)
    assert len(study.history) == 7


def test_a_simulator_only_hypothesis_gets_its_evidence():
    methods = {"line": "npe", "quadratic": "exact"}
    pool = {"line": opaque(1), "quadratic": POOL["quadratic"]}
    beliefs = pms.Study(
        pool, START, method=methods, simulations=5000, estimator="gaussian", **QUIET
    ).beliefs
    np.testing.assert_allclose(beliefs["log_evidence"], EVIDENCE, atol=0.2)


def test_proposals_are_checked_recorded_and_replayed(tmp_path):
    reports = []

    def proposer(history, beliefs, report):
        reports.append((len(history), list(beliefs.index), report))
        return {"line": POOL["line"], "broken": lambda history: 1 / 0, "code": "print(1)"}

    start = {"flat": cases.polynomial(0).model}
    study = pms.Study(start, START, method="exact", proposer=proposer, path=tmp_path / "s", **QUIET)
    with pytest.warns(UserWarning, match="skipped"):
        assert study.beliefs["probability"]["line"] > 0.999
    assert set(study.proposals[0].rejected) == {"broken", "code"}
    assert "flat: probability 1; cannot produce" in reports[0][2]

    with pytest.raises(ValueError, match="'line'"):
        pms.Study.load(tmp_path / "s", start)
    loaded = pms.Study.load(tmp_path / "s", start, proposer=proposer, progressbar=False)
    assert loaded.beliefs.equals(study.beliefs)
    assert reports == [reports[0]] * 2

    loaded.tell({"x": 2}, 5.1)
    with pytest.raises(RuntimeError, match="Another study"):
        study.tell({"x": 3}, 7.0)
    with pytest.raises(FileExistsError):
        pms.Study(start, path=tmp_path / "s")


KILLED = """
import os, sys, cases, pymc_scientist as pms
def world(design, rng):
    if len(study.history) == 2:
        os.kill(os.getpid(), 9)
    return 2 * design["x"] + 1 + rng.normal(0, 0.2)
study = pms.Study({"line": cases.line().model}, method="exact", path=sys.argv[1], random_seed=0)
study.run(world, [{"x": -1}, {"x": 1}], budget=4, target="random")
"""


def test_a_killed_study_ends_as_an_unbroken_one(tmp_path):
    job = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "s"], cwd=Path(__file__).parent)
    assert job.returncode == -9
    pool = {"line": POOL["line"]}
    resumed, unbroken = (
        pms.Study.load(tmp_path / "s", pool),
        pms.Study(pool, method="exact", **QUIET),
    )
    assert len(resumed.history) == 2
    for study in (resumed, unbroken):
        study.run(world, [{"x": -1}, {"x": 1}], budget=4, target="random")
    assert np.array_equal(resumed.history.observed["y"], unbroken.history.observed["y"])
