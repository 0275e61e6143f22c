"""A study at the bench: updating, pending designs, costs, doubt and proposals."""

import cases
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_scientist as pms
from pymc_scientist.science import doubt, scoring

QUIET = {"random_seed": 0, "progressbar": False}
LINE = {"line": cases.line().model}
SPACE = pms.Space(x=(-3, 3))


def records(x, y):
    return [({"x": a}, b) for a, b in zip(x, y, strict=True)]


def world(design, rng):
    return rng.normal(2 * design["x"] + 1, 0.2)


def test_particles_follow_many_records_to_the_exact_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("pymc_scientist.science.tracker.sample", None)  # nothing is fitted
    x = np.random.default_rng(0).uniform(-3, 3, 40)
    y = world({"x": x}, np.random.default_rng(1))
    study = pms.Study(LINE, path=tmp_path / "study", **QUIET)
    for count, (design, observation) in enumerate(records(x, y)):
        study.tell(design, observation)
        if count == 2:
            assert study.beliefs["fits"].all()
    mean, covariance, log_evidence = cases.polynomial_moments(1, x, y)
    row = study.beliefs.loc["line"]
    assert abs(row["log_evidence"] - log_evidence) < 4 * row["log_evidence_se"] < 0.4
    draws = study.results["line"]["posterior"]["theta"].to_numpy().reshape(-1, 2)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    np.testing.assert_allclose(white.mean(1), 0, atol=0.08)
    np.testing.assert_allclose(np.cov(white), np.eye(2), atol=0.1)
    # However the records came in, the answer is one. The file does not gain arrays as it grows.
    assert pms.Study.load(tmp_path / "study", LINE).beliefs.equals(study.beliefs)
    with np.load(tmp_path / "study") as file:
        assert len(file.files) < 10


def test_the_records_of_a_time_series_depend_on_each_other():
    with pm.Model() as model:
        steps, start = pm.Data("x", [0.0, 1.0]).shape[0] - 1, pm.Normal.dist(0, 1)
        pm.GaussianRandomWalk(
            "y", pm.Normal("drift"), 1, init_dist=start, steps=steps, observed=[0, 1.0]
        )
    y = np.array([[0.0, 1.0], [2.5, 3.0], [5.0, 5.5]])
    study = pms.Study({"walk": model}, records(y * 0, y), **QUIET)
    exact = stats.multivariate_normal.logpdf(np.diff(y.ravel()), cov=np.eye(5) + 1)
    assert study.beliefs["log_evidence"].item() == pytest.approx(
        exact + stats.norm.logpdf(0), abs=0.15
    )


def test_a_mode_that_was_too_faint_to_keep_is_found_again():
    with pm.Model() as model:
        x, a = pm.Data("x", [0.0]), pm.Normal("a", 0, 3)
        pm.Normal("y", pm.math.switch(x > 0, x * a, abs(a)), 0.1, observed=[0.0])
    x, y = [0, 0.05, 0.05, 0.05, 0.05, 3.0], [3, 0.15, 0.15, 0.15, 0.15, -9.0]
    study = pms.Study({"m": model}, records(x, y), **QUIET)
    a = np.linspace(-4, 4, 8001)[:, None]
    density = stats.norm.pdf(y, np.where(np.greater(x, 0), x * a, abs(a)), 0.1).prod(1)
    exact = np.log(1e-3 * density @ stats.norm.pdf(a, 0, 3)).item()
    assert study.beliefs["log_evidence"].item() == pytest.approx(exact, abs=0.4)


def test_a_precise_instrument_far_from_the_prediction():
    """The second record moves the posterior by 35,000 of its standard deviations."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pm.Data("x", [1.0]), 1e-5, observed=[0.0])
    study = pms.Study({"m": model}, records([1, 1], [0.0, 0.5]), **QUIET)
    exact = stats.norm.logpdf(0.5, 0, 2**0.5 * 1e-5) + stats.norm.logpdf(0.25)
    assert study.beliefs["log_evidence"].item() == pytest.approx(exact, abs=0.5)
    assert not study.beliefs["fits"].any()


def test_rivals_that_ignore_the_design_or_forbid_the_data():
    with pm.Model() as constant:
        pm.Normal("y", pm.Normal("level", 0, 3), 0.2, observed=cases.Y)
    with pm.Model() as positive:
        pm.Exponential("y", pm.HalfNormal("rate"), observed=[1.0])
    pool = {**LINE, "constant": constant, "positive": positive}
    study = pms.Study(pool, records([0.0], [-1.0]), **QUIET)
    assert abs(study.ask([{"x": 0.0}, {"x": 0.1}, {"x": 2.0}], "model")["x"]) == 2
    assert study.beliefs["probability"].tolist() == pytest.approx([0.5, 0.5, 0], abs=0.05)
    assert list(study.results) == ["line", "constant"]


def test_pending_designs_survive_a_restart(tmp_path):
    study = pms.Study(LINE, records([0.0], [1.0]), path=tmp_path / "study", **QUIET)
    unbroken = pms.Study(LINE, records([0.0], [1.0]), **QUIET)
    first = study.ask(SPACE)
    assert first == unbroken.ask(SPACE)
    study = pms.Study.load(tmp_path / "study", LINE, progressbar=False)
    assert study.pending == [first]
    second = study.ask(SPACE)
    assert second == unbroken.ask(SPACE)
    assert first["x"] * second["x"] < -8
    study.tell({"x": first["x"] * 0.995}, 0.0)
    assert study.pending == [second]
    study.cancel(second)
    assert not pms.Study.load(tmp_path / "study", LINE).pending


def test_a_run_spends_its_total_cost_and_no_more():
    menu, prices = [{"x": x} for x in (-3, 1, 3)], {-3: 4, 1: 1, 3: 4}
    study = pms.Study(LINE, **QUIET)
    study.run(world, menu, cost=lambda design: prices[design["x"]], total_cost=11, n=2)
    assert sum(prices[x] for x in study.history.settings["x"]) == 11


def test_a_function_without_evidence_gets_it_by_the_chain_rule():
    def line(history):
        return cases.polynomial(1, history.settings["x"], history.observed["y"]).model

    options = {"method": "npe", "simulations": 2000, "estimator": "gaussian", **QUIET}
    history = records(cases.X[:3], [{"y": y} for y in cases.Y[:3]])
    beliefs = pms.Study({"line": line}, history, **options).beliefs
    exact = cases.polynomial_moments(1, cases.X[:3], cases.Y[:3])[2]
    assert beliefs["log_evidence"].item() == pytest.approx(exact, abs=0.2)


def test_a_black_box_is_not_simulated_again_after_a_restart_unless_it_changed(tmp_path):
    calls = []

    def pool(shift):
        @pms.batched
        def measure(rng, mean, size):
            calls.append(len(mean))
            return rng.normal(mean + shift, 0.2, size)

        with pm.Model() as model:
            pm.Simulator("y", measure, pm.Normal("a") * pm.Data("x", [1.0]), observed=[0.0])
        return {"box": model}

    options = {"simulations": 1000, "progressbar": False}
    study = pms.Study(
        pool(0), records([1.0], [0.5]), method="npe", path=tmp_path / "s", random_seed=0, **options
    )
    beliefs, calls[:] = study.beliefs, []
    assert pms.Study.load(tmp_path / "s", pool(0), **options).beliefs.equals(beliefs)
    assert sum(calls) == 400  # for the test of fit
    edited = pms.Study.load(tmp_path / "s", pool(-1.5), **options).beliefs
    exact = stats.norm.logpdf([0.5, 2.0], 0, 1.04**0.5)
    np.testing.assert_allclose(
        [*beliefs["log_evidence"], *edited["log_evidence"]], exact, atol=0.25
    )


@pytest.mark.parametrize("draw", ["standard_normal", "standard_cauchy", "poisson"])
def test_surprises_are_standard_normal_under_the_truth(draw):
    rng = np.random.default_rng(0)
    runs = getattr(rng, draw)(size=(501, 2000)) * 1.0
    scores = scoring.normal_scores(runs[0], runs[1:], rng)
    assert stats.kstest(scores, "norm").pvalue > 0.001


def test_a_trend_is_found_where_no_single_result_is_surprising():
    x = np.random.default_rng(0).permutation(np.linspace(-3, 3, 30))
    y = world({"x": x}, np.random.default_rng(1))
    assert pms.Study(LINE, records(x, y), **QUIET).beliefs["fits"].all()
    report = pms.Study(LINE, records(x, y + 0.3 * np.cos(x)), **QUIET).report()
    assert "residuals of y follow" in report
    assert "came out" not in report


def test_a_test_goes_where_the_fewest_experiments_are_or_a_misfit_is_hinted_at():
    def designs(values):
        return [{"x": np.array([value])} for value in values]

    offered = np.linspace(-3, 3, 61)
    tried = [-3, -2, -1, 3, 3]
    best = doubt.sharpest_test(designs(offered), designs(tried))
    assert offered[best] == pytest.approx(1, abs=0.3)
    best = doubt.sharpest_test(designs(offered), designs(tried), np.c_[tried, [0, 0, 0, 3, 2]])
    assert offered[best] > 2


def test_a_convincing_leader_must_survive_being_tested():
    """At the two ends, where a line is best measured, this curve looks like one."""

    def bent(design, rng):
        return world(design, rng) + 0.3 * (9 - design["x"] ** 2)

    def proposer(history, beliefs, report):
        reports.append(report)
        return {"quadratic": cases.polynomial(2).model}

    reports, start = [], records([-3.0, 3.0], [-5.0, 7.0])
    study = pms.Study(LINE, start, proposer=proposer, **QUIET)
    beliefs = study.run(bent, SPACE, budget=12, probability=0.99)
    assert beliefs["probability"]["quadratic"] > 0.99
    assert "experiment 3 (x = " in reports[0] and "above its prediction" in reports[0]
    assert len(study.history) == 6  # three tests after the one that brought it in


def law_history():
    rng = np.random.default_rng(0)
    s, t = rng.lognormal(0, 1.5, 16), rng.uniform(0, 6, 16)
    y = 3 * s / (0.8 + s) * np.exp(-((t / 4) ** 2)) * rng.lognormal(0, 0.03, 16)
    return [({"s": a, "t": b}, {"rate": c}) for a, b, c in zip(s, t, y, strict=True)]


def test_the_stock_proposer_composes_a_users_part_with_its_own():
    with pm.Model() as flat:
        s, _ = pm.Data("s", [1.0]), pm.Data("t", [1.0])
        pm.LogNormal("rate", pm.Normal("level"), 1, observed=[1.0], shape=s.shape)
    study = pms.Study({"flat": flat}, law_history(), **QUIET)
    bell = pms.Part(lambda x, width: np.exp(-((x / width) ** 2)), width="x")
    proposer = pms.LawProposer({"bell": bell}, relative=True, proposals=1)
    ((name, model),) = proposer(study.history, study.beliefs, "").items()
    assert name == "saturation(s) * bell(t)"
    posterior = cases.fit("tempered", model)["posterior"].to_dataset()
    for parameter, truth in {"scale": 3, "half_s": 0.8, "width_t": 4, "noise": 0.03}.items():
        assert abs(posterior[parameter].mean() - truth) < 3.5 * posterior[parameter].std()

    assert list(proposer.build([[["bell", "t"], ["saturation", "s"]]], study.history)) == [name]
    for law in ("print(1)", [[["exec", "s"]]], [[["decay", "z"]]], [[["decay"]]], [[[{}, 1]]], []):
        with pytest.raises(ValueError, match=r"A law is|Unknown|takes 1"):
            proposer.build(law, study.history)
