"""Missing data and Potentials, as the likelihood-free methods see them."""

import arviz as az
import cases
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from cases import fit

import pymc_scientist as pms
from pymc_scientist.problem.compiled import compile_model

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

SERIES = np.array([0.8, np.nan, np.nan, 4.1, np.nan])
GRID = np.arange(6.0).reshape(2, 3)
SCATTERED, WHOLE_ROW = GRID % 4 == 1, GRID > 2


@pms.batched
def walk(rng, drift, size):
    return rng.normal(drift, 1, size).cumsum(-1)


def random_walk(**options):
    """The posterior depends only on the last value seen: precision 1 + 4, mean 4.1 / 5."""
    with pm.Model(coords={"day": range(5)}) as model:
        y = pm.Simulator("y", walk, pm.Normal("drift"), observed=SERIES, dims="day", **options)
        pm.Deterministic("total", y.sum())
    return cases.Case(model, {"drift": (4.1 / 5, 5**-0.5)})


def raw_outputs(model, theta):
    simulator = pms.Problem(model).compiled.simulator
    return simulator(np.array(theta, float), np.random.default_rng(0))


def echo(rng, mean, size):
    return mean + np.zeros(size)


WHOLE = {
    "scalar": lambda a, y: pm.Normal("y", a + GRID, 1e-9, observed=y),
    "broadcast": lambda a, y: pm.Simulator(
        "y", lambda rng, a, r, c, size: a + r + c, a, GRID[:, :1], GRID[0], observed=y
    ),
    "custom": lambda a, y: pm.CustomDist(
        "y", a, random=lambda a, rng, size: a + GRID.reshape(size), observed=y
    ),
    "vector": lambda a, y: pm.Simulator(
        "y", lambda rng, m, size: m, a + GRID, signature="(n)->(n)", observed=y
    ),
    "multivariate": lambda a, y: pm.MvNormal("y", a + GRID, 1e-18 * np.eye(3), observed=y),
    "symbolic": lambda a, y: pm.Censored("y", pm.Normal.dist(a + GRID, 1e-9), 0, None, observed=y),
}


@pytest.mark.parametrize("gaps", [SCATTERED, WHOLE_ROW])
@pytest.mark.parametrize("kind", WHOLE)
def test_a_split_variable_is_simulated_whole(kind, gaps):
    with pm.Model() as model:
        WHOLE[kind](pm.Normal("a"), np.ma.masked_array(GRID, gaps))
    problem = pms.Problem(model)
    assert problem.layout.names == ["a"]
    np.testing.assert_array_equal(problem.data["y"], np.where(gaps, np.nan, GRID))
    np.testing.assert_array_equal(problem.structure.missing, gaps.ravel())
    np.testing.assert_array_equal(problem.observed, GRID[~gaps])
    assert problem.summary.labels == [f"y{index.tolist()}" for index in np.argwhere(~gaps)]
    np.testing.assert_allclose(raw_outputs(model, [[1], [2]]), GRID.ravel() + np.c_[[1, 2]])


@pytest.mark.parametrize(("method", "simulations"), [("abc", 20_000), ("npe", 2000)])
def test_the_posterior_given_a_series_with_gaps(method, simulations, tmp_path):
    case = random_walk()
    result = fit(method, case.model, simulations=simulations)
    case.check(result, bias=0.1)
    assert list(result["posterior"]) == ["drift"]
    assert list(az.summary(result).index) == ["drift"]
    result.to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as saved:
        np.testing.assert_array_equal(saved["observed_data"]["y"].sel(day=range(5)), SERIES)


def test_summaries_see_the_gaps():
    outputs = np.arange(10.0).reshape(2, 5)
    problem = pms.Problem(random_walk().model, summary=np.nanmean)
    assert problem.summary(outputs).tolist() == [[1.5], [6.5]]
    problem = pms.Problem(random_walk(sum_stat=lambda y: pt.isnan(y).sum()).model)
    assert problem.summary(outputs).tolist() == [[3], [3]]
    with pytest.raises(ValueError, match="nanmean"):
        fit("abc", random_walk(sum_stat="mean").model)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_only_a_nan_at_an_observed_place_is_a_failure(dtype):
    def blank(place, rng, size):
        return np.where(np.arange(3) == place, np.nan, 7)

    with pm.Model() as model:
        data = np.ma.masked_equal([7, 0, 7], 0)
        pm.CustomDist("y", pm.DiscreteUniform("k", 0, 2), random=blank, dtype=dtype, observed=data)
    summaries = pms.Problem(model).summary(raw_outputs(model, [[0], [1]]))
    np.testing.assert_array_equal(summaries, [[np.nan, np.nan], [7, 7]])


def test_other_data_must_have_the_same_gaps():
    problem = pms.Problem(random_walk().model)
    np.testing.assert_array_equal(problem.with_data({"y": 2 * SERIES}).observed, [1.6, 8.2])
    with pytest.raises(ValueError, match=r"no gap, as at y\[0\]"):
        problem.with_data({"y": np.r_[np.nan, SERIES[1:]]})
    with pytest.raises(ValueError, match=r"a gap at y\[1\]"):
        problem.with_data({"y": np.ones(5)})


def test_what_lies_below_a_gap_follows_the_simulated_value():
    with pm.Model() as model:
        x = pm.Poisson("x", pm.Gamma("rate", 9, 1), observed=np.array([8, np.nan]))
        pm.Normal("y", pm.Normal("z", x, 1e-9), 1e-9, observed=np.array([np.nan, 3]))
    assert pms.Problem(model).layout.names == ["rate"]
    outputs = raw_outputs(model, np.full((20, 1), 9))
    np.testing.assert_allclose(outputs[:, :2], outputs[:, 2:], atol=1e-6)
    with pytest.raises(pms.UnsupportedModel, match="'z' depends on missing values"):
        pms.Problem(model, var_names="z")


def test_a_users_own_joining_is_left_alone():
    with pm.Model() as model:
        free, seen = pm.Normal("n_unobserved", shape=1), pm.Normal("n_observed", observed=[1.0])
        first = np.array([True, False])
        pm.Deterministic("n", pt.empty(2)[first].set(free)[~first].set(seen))
    assert list(pms.Problem(model).data) == ["n_observed"]


def test_a_potential_of_the_parameters_is_a_term_of_its_own():
    with pm.Model() as model:
        a, b, c = pm.Normal("a"), pm.Normal("b"), pm.Normal("c")
        pm.Simulator("y", echo, a + b + c, observed=1.0)
        plain, theta = compile_model(model, ["a", "b"], True), np.array([[1.0, 2], [2, 1]])
        pm.Potential("order", pt.switch(a < b, pm.Data("weight", 3.0) * b, -np.inf))
    compiled = compile_model(model, ["a"], True)
    assert compiled.structure.layout.names == ["a", "b"]
    assert compiled.log_potential(theta).tolist() == [6, -np.inf]
    assert plain.log_potential(theta).tolist() == [0, 0]
    assert np.array_equal(compiled.prior.log_density(theta), plain.prior.log_density(theta))


@pytest.mark.parametrize("var_names", [None, ["a"]])
@pytest.mark.parametrize("read", ["y", "state"])
def test_a_potential_of_simulated_values_is_refused(read, var_names):
    with pm.Model() as model:
        pm.Normal("y", pm.Simulator("state", echo, pm.Normal("a")), observed=1.0)
        pm.Potential("extra", model[read] ** 2)
    with pytest.raises(pms.UnsupportedModel, match=f"'extra' reads '{read}'"):
        compile_model(model, var_names, True).structure.require_parameter_potentials()


def test_a_potential_in_place_of_data_is_refused():
    with pm.Model() as model:
        pm.Potential("fit", -(pm.Normal("a") ** 2))
    with pytest.raises(pms.UnsupportedModel, match="'fit' stands in for the likelihood"):
        pms.Problem(model)
