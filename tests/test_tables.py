"""Runs made elsewhere."""

from contextlib import suppress

import cases
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from cases import black_box, fit

import pymc_scientist as pms
from pymc_scientist.numerics.two_samples import compare_samples

pytestmark = pytest.mark.filterwarnings("ignore:The draws of")


def drawn(count, centre=0.0, spread=1.0):
    rng = np.random.default_rng(count)
    theta = rng.normal(centre, spread, count)
    return {"theta": theta, "y": rng.normal(theta, 0.5)}


@pytest.mark.parametrize("method", ["abc", "smc_abc"])
@pytest.mark.parametrize(("rows", "new"), [(8000, 0), (4000, 4000), (30, 6000)])
def test_a_table_with_and_without_new_runs(method, rows, new, tmp_path):
    simulator = cases.Counted()
    case = black_box(simulator)
    table = pd.DataFrame(drawn(rows)).sort_values("theta")
    result = fit(method, case.model, table=table, simulations=new, store=tmp_path)
    case.check(result, bias=0.05)
    attrs = result["posterior"].attrs
    assert (attrs["simulations_from_table"], attrs["simulations"]) == (rows, new)
    assert simulator.calls == new
    assert result["misspecification"]["p_value"] > 0.01


def test_failed_runs_count():
    case = cases.failing()
    table = pms.simulate(20_000, model=case.model, random_seed=0, progressbar=False)
    result = fit("abc", case.model, table=table, simulations=0)
    case.check(result, bias=0.05)
    assert result["posterior"].attrs["simulations_failed"] == pytest.approx(10_000, abs=300)


def test_every_form_gives_the_same_runs(tmp_path):
    with pm.Model(coords={"site": ["east", "west"]}) as model:
        theta = pm.Normal("theta", dims="site")
        pm.Normal("y", theta, pm.HalfNormal("sd"), observed=[0.0, 1.0], dims="site")
    fit("abc", model, simulations=50, store=tmp_path)
    with suppress(pms.PendingSimulations):
        fit("abc", model, simulations=60, store=tmp_path, executor="external")
    store = pms.Store(tmp_path)
    frame, tree = store.to_pandas(), store.to_xarray()
    dataset = (
        tree["parameters"].to_dataset().merge(tree["outputs"].to_dataset()).isel(run=slice(50))
    )
    arrays = {name: values.values for name, values in dataset.items()}
    expected = pms.Problem(model, table=arrays).table
    assert sorted(expected.theta[:, 2]) == sorted(arrays["sd"])
    for table in (
        store,
        tree,
        frame.iloc[:, ::-1],
        frame.rename(columns={"y[0]": "y[east]", "y[1]": "y[west]"}),
        pd.DataFrame({name: list(values) for name, values in arrays.items()}),
        dataset.isel(site=[1, 0]).transpose("site", "run"),
        {**dataset, "y": dataset["y"][::-1]},
    ):
        runs = pms.Problem(model, table=table).table
        assert np.array_equal(runs.theta, expected.theta)
        assert np.array_equal(runs.summaries, expected.summaries)
    from_pymc = pm.sample_prior_predictive(300, model=model, random_seed=0)
    runs = pms.Problem(model, table=from_pymc).table
    assert (len(runs), runs.proposal, runs.log_proposal.any()) == (300, "prior", False)


def test_rows_outside_the_support_are_dropped():
    with pm.Model() as model:
        pm.Normal("y", pm.HalfNormal("theta"), 0.5, observed=1.0)
    table = drawn(2000)
    table["theta"][0] = np.nan
    runs = pms.Problem(model, table=table).table
    assert (len(runs), runs.proposal) == (np.sum(table["theta"] > 0), "prior")


@pytest.mark.parametrize("method", ["abc", "smc_abc"])
def test_a_table_from_elsewhere_is_refused_where_prior_draws_are_needed(method):
    model, table = black_box().model, drawn(500, centre=0.4)
    runs = pms.Problem(model, table=table).table
    assert runs.proposal == "table"
    assert np.isnan(runs.log_proposal).all()
    with pytest.raises(pms.UnsupportedModel, match=r"prior.*'auto' or 'nle'"):
        fit(method, model, table=table, simulations=0)


def test_a_variable_that_is_left_out_must_follow_its_prior():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta") + pm.Normal("offset"), 0.5, observed=1.0)
    table, offset = drawn(500), np.random.default_rng(1).normal(size=500)
    pms.Problem(model, var_names=["theta"], table=table | {"offset": offset})
    with pytest.raises(ValueError, match="offset did not come from the prior"):
        pms.Problem(model, var_names=["theta"], table=table | {"offset": offset / 2})


def test_what_lies_outside_the_tables_reach_is_refused():
    with pytest.raises(pms.UnsupportedModel, match="data are outside the table's reach"):
        fit("abc", black_box(observed=[7.0]).model, table=drawn(5000), simulations=0)
    far = black_box(observed=[4.0]).model  # beyond any 2,000 rows, but not beyond all
    with pytest.warns(pms.MisspecificationWarning):
        fit("abc", far, table=drawn(300_000), simulations=0, quantile=0.0005)

    @pms.register("knows", needs="simulator", tables=True)
    def knows(problem, *, rng, simulations):
        return pms.Draws(rng.normal(0.8, 0.2**0.5, (4000, 1)))

    fit("knows", black_box().model, table=drawn(500, 0.8, 0.6), simulations=0)
    with pytest.raises(pms.UnsupportedModel, match="posterior is outside the table's reach"):
        fit("knows", black_box().model, table=drawn(500, 0.3, 0.2), simulations=0)


def test_bad_tables_are_refused():
    pms.register("plain", needs="simulator")(lambda problem: None)
    simulator, table = cases.Counted(), drawn(100)
    model = black_box(simulator).model
    for method, bad, message in (
        ("plain", table, r"cannot use a `table`.*'abc'"),
        ("nuts", table, "cannot use a `table`"),
        ("abc", {"theta": table["theta"]}, "No values were given for 'y'"),
        ("abc", table | {"y": [1.0]}, "unequal numbers of runs"),
        ("abc", table | {"y": np.ones((100, 2))}, "must end in the shape"),
        ("abc", table | {"y": np.full(100, np.nan)}, "simulations failed"),
        ("abc", pd.DataFrame(table).iloc[:0], "None of the table's 0 rows"),
        ("abc", np.ones((100, 2)), "must be a mapping"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            fit(method, model, table=bad)
    assert simulator.calls == 0


def p_values(change, repeats, rows=500):
    rng = np.random.default_rng(0)

    def draw(count):
        return np.column_stack([rng.normal(size=(count, 2)), rng.poisson(0.3, count)])

    return np.array(
        [compare_samples(change(draw(rows)), draw(2000), rng)[0] for _ in range(repeats)]
    )


@pytest.mark.parametrize("rows", [20, 500])
def test_the_test_of_the_prior_raises_few_false_alarms(rows):
    assert np.mean(p_values(lambda x: x, 400, rows) < 0.02) < 0.02 + 3 * 0.007


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + np.array([0.35, 0, 0]),
        lambda x: x * [1, 0.7, 1],
        lambda x: x[x[:, 0] < 1.7],
        lambda x: x @ [[1, 0.35, 0], [0, 0.937, 0], [0, 0, 1]],
        lambda x: np.column_stack([x[:, 0], np.sign(x[:, 1]) * abs(x[:, 0]), x[:, 2]]),
    ],
)
def test_the_test_of_the_prior_is_powerful_at_500_rows(change):
    assert np.mean(p_values(change, 20) < 0.001) >= 0.9
