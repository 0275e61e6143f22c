"""What every registered method promises."""

import re
from pathlib import Path

import arviz as az
import cases
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from cases import fit, flat

import pymc_scientist as pms
from pymc_scientist.problem.emulated import SolverProblem

METHODS = pms.methods().query("needs != 'solver'")  # test_emulate.py has the others
LIKELIHOOD_FREE = list(METHODS.index[METHODS["needs"] == "simulator"])
# For each likelihood-free method: a budget, and the approximation error allowed at that budget.
BUDGETS = {"abc": (40_000, 0.05), "smc_abc": (15_000, 0.05), "lfire": (15_000, 0.1)}
BUDGETS |= dict.fromkeys(("npe", "nre"), (4000, 0.1)) | dict.fromkeys(("nle", "auto"), (2000, 0.1))
BUDGETS["bolfi"] = (400, 0.2)  # 400 runs leave a standard error of 0.06 in a mean
SMALL = {
    "abc": 600,
    "smc_abc": 600,
    "lfire": 600,
    "bolfi": 30,
    "npe": 100,
    "nle": 200,
    "nre": 100,
    "auto": 75,
}
QUICK = {
    "nuts": {"cores": 1, "tune": 300},
    "smc": {"cores": 1},
    "importance": {"particles": 50_000},
}


def hierarchy():
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        effect = pm.Normal("effect", pm.Normal("mu"), pm.Data("spread", 1.0), dims="site")
        pm.Deterministic("total", effect.sum())
        pm.Normal("y", effect, 1, observed=[2.0, 0.0], dims="site")
    return cases.Case(model, {"mu": (0.5, 0.5**0.5), "effect": ([1.25, 0.25], 0.625**0.5)})


@pytest.mark.parametrize("method", METHODS.index)
def test_result(method, tmp_path):
    case = hierarchy()
    before = (list(case.model.named_vars), case.model.str_repr())
    budget, bias = BUDGETS[method] if method in LIKELIHOOD_FREE else (0, 0)
    options = {"simulations": budget} if budget else QUICK.get(method, {})
    result = fit(method, case.model, draws=600, chains=2, **options)
    case.check(result, bias)

    result.to_netcdf(tmp_path / "result.nc")
    posterior = xr.load_datatree(tmp_path / "result.nc")["posterior"]
    assert posterior["effect"].dims == ("chain", "draw", "site")
    assert posterior["effect"].shape == (2, 600, 2)
    assert list(posterior["site"]) == ["north", "south"]
    np.testing.assert_allclose(posterior["total"], posterior["effect"].sum("site"))
    assert (posterior.attrs["method"], posterior.attrs["random_seed"]) == (method, 0)
    assert posterior.attrs["simulations"] <= budget
    assert ("log_evidence_se" in posterior.attrs) == METHODS.loc[method, "evidence"]
    assert {"sample_stats", "observed_data", "constant_data"} <= set(result.children)
    assert "log_likelihood" not in result.children
    assert np.isfinite(az.summary(result, round_to="none").to_numpy(float)).all()
    assert before == (list(case.model.named_vars), case.model.str_repr())


@pytest.mark.parametrize("method", METHODS.index.difference(LIKELIHOOD_FREE))
def test_seed_fixes_the_draws(method):
    options = {"draws": 100, "chains": 2, **QUICK.get(method, {})}
    first, again, other = (fit(method, cases.line().model, s, **options) for s in (1, 1, 2))
    assert np.array_equal(flat(first, "theta"), flat(again, "theta"))
    assert not np.array_equal(flat(first, "theta"), flat(other, "theta"))


@pytest.mark.parametrize("method", LIKELIHOOD_FREE)
def test_budget_resuming_and_extending(method, tmp_path):
    budget, simulator = SMALL[method], cases.Counted()
    model = cases.black_box(simulator).model
    whole = fit(method, model, simulations=budget)
    assert simulator.calls == whole["posterior"].attrs["simulations"] <= budget

    simulator.calls, simulator.interrupt_at = 0, int(0.8 * simulator.calls)
    with pytest.raises(KeyboardInterrupt):
        fit(method, model, simulations=budget, store=tmp_path)
    resumed = fit(method, model, simulations=budget, store=tmp_path)
    assert np.array_equal(flat(resumed, "theta"), flat(whole, "theta"))
    assert simulator.calls <= budget + 1 + resumed["posterior"].attrs["simulations_replayed"]

    simulator.calls, simulator.interrupt_at = 0, None
    extended = fit(method, model, simulations=2 * budget, store=tmp_path)["posterior"]
    paid = simulator.calls - extended.attrs["simulations_replayed"]
    assert 0 < paid <= 2 * budget - whole["posterior"].attrs["simulations"]


@pytest.mark.parametrize("method", sorted({*LIKELIHOOD_FREE} - {"nle"}))  # which "auto" includes
@pytest.mark.parametrize(
    "make", [cases.mixed, cases.failing, cases.two_modes, cases.integer, cases.nested_bounds]
)
def test_awkward_models_without_likelihood(method, make):
    budget, bias = BUDGETS[method]
    case = make()
    result = fit(method, case.model, simulations=budget)
    case.check(result, bias)
    if make is cases.integer:
        assert flat(result, "n").dtype.kind == "i"
    if make is cases.nested_bounds:
        assert np.all(flat(result, "inner") < flat(result, "outer"))


@pytest.mark.parametrize("method", LIKELIHOOD_FREE)
def test_a_potential_of_the_parameters_multiplies_the_posterior(method):
    budget, bias = BUDGETS[method]
    model = cases.black_box(pms.batched(cases.noisy)).model
    with model:
        pm.Potential("pull", -1.5 * model["theta"] ** 2)
    cases.Case(model, {"theta": (0.5, 8**-0.5)}).check(fit(method, model, simulations=budget), bias)


def test_built_in_methods_use_only_what_problem_documents():
    members = vars(pms.Problem) | vars(SolverProblem)
    documented = {k for k, v in members.items() if v.__doc__ and k not in ("engine",)}
    documented |= {"data", "table", "var_names", "progressbar"}
    package = Path(pms.__file__).parent
    for file in [*package.glob("_methods/*.py"), *package.glob("sequential/*.py")]:
        used = set(re.findall(r"(?<![.\w])problem\.(\w+)", file.read_text()))
        assert used <= documented, file.name


@pytest.mark.parametrize("method", METHODS.index)
def test_bad_input_is_refused_before_any_run(method):
    simulator = cases.Counted()
    model = cases.black_box(simulator).model
    with pm.Model() as unobserved:
        pm.Normal("theta")
    with pytest.raises(ValueError, match="no observed variable"):
        fit(method, unobserved)
    with pytest.raises(TypeError, match="no option 'nonsense'"):
        fit(method, model if method in LIKELIHOOD_FREE else cases.line().model, nonsense=1)
    if method in LIKELIHOOD_FREE:
        for bad in ({"simulations": 0}, {"simulations": 2.5}, {"summary": lambda y: [np.nan]}):
            with pytest.raises(ValueError, match=r"simulations|summary"):
                fit(method, model, **bad)
        with model:
            pm.Potential("pull", -(model["y"] ** 2).sum())
        with pytest.raises(pms.UnsupportedModel, match=r"'pull'.*nuts"):
            fit(method, model)
    else:
        with pytest.raises(pms.UnsupportedModel, match=r"'y'.*likelihood-free"):
            fit(method, model)
    assert simulator.calls == 0


@pytest.mark.parametrize("method", METHODS.index.difference(["nuts"]))
def test_improper_prior_is_refused(method):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("theta"), observed=1.0)
    with pytest.raises(pms.UnsupportedModel, match=r"'theta'.*nuts"):
        fit(method, model)


@pytest.mark.parametrize("method", LIKELIHOOD_FREE)
def test_a_simulator_that_always_fails_is_refused(method):
    model = cases.black_box(lambda rng, theta, size: np.full(size, np.inf)).model
    with pytest.raises(pms.UnsupportedModel, match="simulations failed"):
        fit(method, model, simulations=SMALL[method])


@pytest.mark.parametrize(
    "wrong", [lambda x: x + 0.03, lambda x: x.mean((0, 1)) + 0.8 * (x - x.mean((0, 1)))]
)
def test_the_comparison_catches_a_wrong_posterior(wrong):
    result = fit("exact", cases.line().model)
    result["posterior"]["theta"].values[:] = wrong(result["posterior"]["theta"].values)
    with pytest.raises(AssertionError):
        cases.line().check(result)


def as_result(theta):
    return az.from_dict({"posterior": {"theta": theta.reshape(4, 1000, *theta.shape[1:])}})


def test_the_comparison_catches_a_wrong_shape():
    rng, modes, line = np.random.default_rng(1), cases.two_modes(), cases.line()
    loosest = BUDGETS["bolfi"][1]
    modes.check(as_result(rng.choice(modes.reference["theta"], 4000)))
    for mean, sd in ((0.3, 1.5), modes.moments["theta"]):  # the bare prior, and one Gaussian
        with pytest.raises(AssertionError, match="shape off"):
            modes.check(as_result(rng.normal(mean, sd, 4000)), loosest)
    exact = rng.choice(line.reference["theta"], 4000)
    line.check(as_result(exact))
    with pytest.raises(AssertionError, match="correlation off"):
        line.check(as_result(rng.permuted(exact, axis=0)), loosest)


@pytest.mark.parametrize("method", LIKELIHOOD_FREE)
def test_a_constant_summary_is_refused(method):
    simulator = cases.Counted()
    with pytest.raises(pms.UnsupportedModel, match="summary is the same"):
        fit(method, cases.black_box(simulator).model, summary=lambda y: [len(y), 1.0])
    assert simulator.calls == 0


@pytest.mark.parametrize("method", ["abc", "smc_abc", "npe"])
def test_a_summary_that_no_run_moves_is_refused(method):
    with pytest.raises(pms.UnsupportedModel, match="runs have the same summary"):
        fit(method, cases.black_box().model, summary=lambda y: y > 100, simulations=400)


def test_a_switch_is_true_or_false():
    for method, name in (("abc", "adjust"), ("smc_abc", "adjust"), ("nle", "iid")):
        for value in ("False", 0):
            with pytest.raises(TypeError, match=f"`{name}` must be True or False"):
                fit(method, cases.line().model, **{name: value})
