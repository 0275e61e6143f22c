"""Labelled data are matched by their labels, and awkward labels survive in results."""

from contextlib import suppress

import cases
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from cases import fit

import pymc_scientist as pms
from pymc_scientist.base.layout import Layout, Slot

pytestmark = pytest.mark.filterwarnings("ignore:The draws of")
COORDS = {"row": ["a", "b"], "column": [20, 10]}
GRID = Layout([Slot("k", ()), Slot("y", (2, 2))], {"y": ["row", "column"]}, COORDS)
VALUES = np.arange(15.0).reshape(3, 5)
DATASET = xr.Dataset(
    {"k": ("n", VALUES[:, 0]), "y": (("n", "row", "column"), VALUES[:, 1:].reshape(3, 2, 2))},
    {"n": [5, 6, 7], **COORDS},
)
BACKWARDS = slice(None, None, -1)


def test_dims_labels_and_rows_are_aligned():
    muddled = DATASET.isel(row=BACKWARDS, column=BACKWARDS).transpose("column", "n", "row")
    frame = pd.DataFrame(VALUES, columns=GRID.labels)
    by_label = frame.set_axis(["k", "y[a, 20]", "y[a, 10]", "y[b, 20]", "y[b, 10]"], axis=1)
    for given in (
        muddled,
        {"k": muddled["k"].to_series(), "y": muddled["y"].isel(n=[2, 0, 1])},
        frame.iloc[:, ::-1],
        by_label.iloc[:, ::-1],
    ):
        assert np.array_equal(GRID.as_matrix(given), VALUES)
    one = muddled["y"].isel(n=0).to_pandas()
    assert np.array_equal(GRID.as_matrix({"k": 0, "y": one}), VALUES[:1])


def test_labels_that_do_not_match_are_refused():
    for labels in (["a", "c"], ["a", "a"]):
        with pytest.raises(ValueError, match="'y' along 'row' do not match"):
            GRID.as_matrix(DATASET.assign_coords(row=labels))
    with pytest.raises(ValueError, match="rows of 'y' do not match"):
        GRID.as_matrix({"k": DATASET["k"], "y": DATASET["y"].assign_coords(n=[1, 2, 3])})
    layout = Layout([Slot("y", (2,))], {"y": ["id"]}, {"id": [1, 0]})
    with pytest.raises(ValueError, match="may be positions"):
        layout.as_matrix({"y": pd.Series([3.0, 4.0])})


@pytest.mark.parametrize("form", ["frame", "labels", "column", "mapping", "dataset"])
def test_told_outputs_find_their_runs_and_columns(form, tmp_path):
    with pm.Model(coords={"site": ["east", "west"]}) as model:
        pm.Normal("y", pm.Normal("theta"), observed=[0.0, 1.0], dims="site")
    with suppress(pms.PendingSimulations):
        fit("abc", model, simulations=6, store=tmp_path, executor="external")
    store = pms.Store(tmp_path)
    todo = store.pending()
    right = pd.DataFrame({"y[0]": todo.index + 0.5, "y[1]": todo.index + 10.5}, todo.index)
    muddled = right.iloc[[3, 0, 5, 1, 4, 2], ::-1]
    labelled = muddled.set_axis(pd.Index(["west", "east"], name="site"), axis=1)
    for runs, wrong, message in (
        (todo.index, muddled.set_axis(muddled.index + 1), "do not match"),
        (muddled.index, muddled.reset_index(drop=True), "may be positions"),
        (todo.index, right.assign(theta=todo["theta"].to_numpy()[::-1]), "not those of these"),
    ):
        with pytest.raises(ValueError, match=message):
            store.tell(runs, wrong)
    outputs = {
        "frame": muddled.join(todo),
        "labels": labelled,
        "column": muddled.reset_index(),
        "mapping": {"y": labelled},
        "dataset": xr.Dataset({"y": xr.DataArray(labelled).T}),
    }
    store.tell(todo.index, outputs[form])
    assert np.array_equal(store.to_pandas()[["y[0]", "y[1]"]], right)
    assert store.to_xarray()["outputs"]["y"].sel(site="west", run=2) == 12.5


@pytest.mark.parametrize(
    ("name", "dim", "labels"),
    [
        ("theta", "run", ["a", "b"]),
        ("run", "cell", pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])),
        ("dataset", "day", pd.date_range("2020-01-01", periods=2, tz="Asia/Tokyo")),
        ("theta", "month", pd.period_range("2020-01", periods=2, freq="M")),
        ("theta", "band", pd.interval_range(0, 2)),
        ("theta", "mixed", [1, "two"]),
    ],
)
def test_awkward_names_and_labels(name, dim, labels, tmp_path):
    @pms.batched
    def simulate(rng, theta, size):
        return np.where(theta > 1.5, np.nan, rng.normal(theta, 0.5, size))

    with pm.Model(coords={dim: labels}) as model:
        pm.Simulator("y", simulate, pm.Normal(name, dims=dim), observed=[0.0, 1.0], dims=dim)
    result = fit("abc", model, simulations=300, store=tmp_path / "store")
    for tree in (result, pms.Store(tmp_path / "store").to_xarray()):
        tree.to_netcdf(tmp_path / "tree.nc")
    assert result["failed_runs"][name].dims[1:] == result["posterior"][name].dims[2:] == (dim,)
    structure = pms.Problem(model).structure
    for backwards in (pd.Series([0.0, 1.0], labels)[::-1], result["observed_data"]["y"][::-1]):
        assert structure.data_matrix({"y": backwards}).tolist() == [[0, 1]]


def test_a_result_that_cannot_be_built_costs_no_run():
    simulator = cases.Counted()
    with pm.Model() as reserved:
        pm.Simulator("y", simulator, pm.Normal("draw"), observed=[1.0])
    with pm.Model(coords={"site": ["a", "b"]}) as too_long:
        pm.Simulator("y", simulator, theta := pm.Normal("theta"), observed=[1.0])
        pm.Deterministic("three", theta * np.ones(3), dims="site")
    for model, message in ((reserved, "'draw'.*Rename"), (too_long, "do not fit.*site")):
        with pytest.raises(pms.UnsupportedModel, match=message):
            fit("abc", model)
    assert simulator.calls == 0
