"""Predictions and designs use the whole posterior, at designs of any length and labelling."""

from pathlib import Path

import cases
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_scientist as pms
from pymc_scientist.problem.compiled import compile_model
from pymc_scientist.problem.rebuilding import rebuild

QUIET = {"random_seed": 0, "progressbar": False}


def known(count=400, **values):
    """A result whose draws all have these values."""
    draws = {k: (("chain", "draw"), np.full((1, count), v)) for k, v in values.items()}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(draws)})


def sloped():
    with pm.Model() as model:
        x, slope, offset = pm.Data("x", [1.0]), pm.Normal("slope"), pm.Normal("offset", 0, 2)
        pm.Deterministic("at_three", 3 * slope + offset)
        pm.Normal("y", slope * x + offset, 0.3, observed=[0.5])
    return model


def variance_of(combination, x):
    basis = np.c_[x, np.ones(len(x))]
    return combination @ np.linalg.solve(basis.T @ basis / 0.09 + np.diag([1, 0.25]), combination)


def test_a_parameter_that_the_result_lacks_is_not_drawn_from_its_prior():
    model = sloped()
    result = cases.fit("exact", model, var_names=["slope"])
    with pytest.raises(ValueError, match="offset"):
        pms.predict(result, model=model, **QUIET)
    anew = pms.predict(result, model=model, redraw="offset", **QUIET)["variance"]["y"]
    assert anew.item() == pytest.approx(variance_of([1, 0], [1]) + 4.09, rel=0.05)


@pytest.mark.parametrize(("name", "combination"), [("slope", [1, 0]), ("at_three", [3, 1])])
def test_other_parameters_are_integrated_out(name, combination):
    menu = [[1.0] * 3, [0.0], [3.0]]
    exact = [
        np.log(variance_of(combination, [1]) / variance_of(combination, [1, *x])) for x in menu
    ]
    table = pms.rank_designs(
        {"line": sloped()},
        [{"x": x} for x in menu],
        var_names=name,
        method="exact",
        likelihood="gaussian",
        **QUIET,
    )
    np.testing.assert_allclose(
        table["information_gain"].sort_index(), np.divide(exact, 2), atol=0.07
    )


@pytest.mark.parametrize("form", ["centred", "pinned", "shaped", "dims"])
def test_a_design_acts_through_a_latent(form):
    with pm.Model(coords={"row": ["p", "q"]}) as model:
        x, a = pm.Data("x", [1.0, 2.0], dims="row"), pm.Normal("a", 0, 3)
        if form in ("centred", "pinned"):
            z = pm.Normal("z", a * x, 0.4, shape=2 if form == "pinned" else None)
        else:
            size = {"shape": x.shape} if form == "shaped" else {"dims": "row"}
            z = a * x + 0.4 * pm.Normal("z", **size)
        pm.Normal("y", z, 0.3, observed=[3.0, 3.5])
    variance = 1 / (5 / 0.25 + 1 / 9)
    result, new = cases.fit("exact", model), np.array([4.0, 0.0, -4.0])
    got = pms.predict(result, {"x": new}, model=model, **QUIET)
    np.testing.assert_allclose(got["mean"]["y"], variance * 40 * new, atol=0.06)
    np.testing.assert_allclose(got["variance"]["y"], variance * new**2 + 0.25, rtol=0.08)
    assert pms.predict(result, model=model, **QUIET)["mean"]["y"][0] > 2.5  # the same units
    table = pms.rank_designs(
        {"m": model}, [{"x": [4.0]}], results={"m": result}, likelihood="gaussian", **QUIET
    )
    assert table["information_gain"][0] == pytest.approx(np.log1p(64 * variance) / 2, abs=0.07)


def test_a_coefficient_that_reads_only_the_width_of_the_design_is_kept():
    with pm.Model() as model:
        x = pm.Data("x", np.eye(2))
        pm.Normal("y", x @ pm.Normal("b", shape=x.shape[1]), 0.01, observed=[1.0, -2.0])
    result = cases.fit("exact", model)
    got = pms.predict(result, {"x": [[1, 1]]}, model=model, **QUIET)
    assert got["mean"]["y"].item() == pytest.approx(-1, abs=0.01)
    with pytest.raises(ValueError, match="shape of the parameter 'b'"):
        pms.predict(result, {"x": [[1, 1, 1]]}, model=model, **QUIET)


def N(mean, sigma=0.1):
    return pm.Normal.dist(mean, sigma)


# Each takes a = 2 and the design x, and has the mean 2 x where x is 1, 2, 3 and so on.
FAMILIES = {
    "zero inflated": lambda a, x, **y: pm.ZeroInflatedPoisson("y", 0.5, 2 * a * x, **y),
    "censored": lambda a, x, **y: pm.Censored("y", N(a * x), lower=0, **y),
    "truncated": lambda a, x, **y: pm.Truncated("y", pm.Logistic.dist(a * x, 0.1), lower=0, **y),
    "mixture": lambda a, x, **y: pm.Mixture("y", [0.5, 0.5], [N(0), N(2 * a * x)], **y),
    "stacked": lambda a, x, **y: pm.NormalMixture(
        "y", [0.5, 0.5], a * x[:, None] + [-1, 1], 1, **y
    ),
    "weibull": lambda a, x, **y: pm.Weibull("y", 1, a * x, **y),
    "custom": lambda a, x, **y: pm.CustomDist(
        "y", a * x, dist=lambda m, size: pm.Normal.dist(m, size=size), **y
    ),
    "walk": lambda a, x, **y: pm.GaussianRandomWalk(
        "y", a, 0.1, init_dist=N(a), steps=x.shape[0] - 1, **y
    ),
    "autoregression": lambda a, x, **y: pm.AR(
        "y", pt.stack([a, 1]), 0.1, constant=True, init_dist=N(a), steps=x.shape[0] - 1, **y
    ),
    "expression": lambda a, x, **y: pm.Deterministic("y", a * x + pm.Normal.dist(size=3)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_follows_the_length_of_a_design(family):
    def build(length):
        x = np.arange(1.0, length + 1)
        with pm.Model() as model:
            FAMILIES[family](pm.LogNormal("a"), pm.Data("x", x), observed=2 * x)
        return model if model.observed_RVs else pm.observe(model, {"y": 2 * x})

    model, x = build(3), np.arange(1.0, 6)
    got = pms.predict(known(a=2.0), {"x": x}, model=model, repeats=8, **QUIET)
    np.testing.assert_allclose(got["mean"]["y"], 2 * x, rtol=0.1)

    def log_likelihood(model):
        return pms.Problem(model, needs="likelihood").log_likelihood(np.array([[1.9], [2.2]]))

    rebuilt = log_likelihood(rebuild(model, {"x": x}, {"y": 2 * x}))
    if family == "expression":
        expected = -0.5 * np.array([0.01, 0.04]) * (x @ x) - 2.5 * np.log(2 * np.pi)
    else:
        expected = log_likelihood(build(5))
    np.testing.assert_allclose(rebuilt, expected)
    setup = compile_model(model, None, simulate_latents=True).experiment.at({"x": x})
    pairs = setup.log_likelihood(np.array([[1.9], [2.2]]), np.array([2 * x, 2 * x + 1, 2 * x]))
    np.testing.assert_allclose(pairs[::2], [expected] * 2)


def grouped():
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        dose = pm.Data("dose", [1.0, 1.0], dims="site")
        effect, y = pm.Normal("effect", dims="site"), pm.Data("seen", [1.0, -1.0], dims="site")
        pm.Normal("y", effect * dose, 0.01, observed=y, dims="site")
    return model


def test_labelled_designs_are_aligned_or_refused():
    model = grouped()
    result = cases.fit("exact", model)
    dose = pd.Series({"south": 3.0, "north": 2.0}).rename_axis("site")
    for fitted, design in (
        (result, {"dose": dose}),
        (result, {"dose": xr.DataArray(dose)}),
        (result.sel(site=["south", "north"]), dose.to_frame("dose")),
    ):
        mean = pms.predict(fitted, design, model=model, **QUIET)["mean"]["y"]
        np.testing.assert_allclose(mean.sel(site=["north", "south"]), [2, -3], atol=0.01)
    with pytest.raises(ValueError, match="labels along 'site'"):
        pms.predict(result, {"dose": dose[["south"]]}, model=model, **QUIET)


def test_labelled_observations_are_aligned_or_refused(tmp_path):
    with pm.Model() as model:
        x = pm.Data("x", [1.0])
        pm.Normal("y", x[:, None] * pm.Normal("b", shape=2), observed=np.zeros((1, 2)))
    study = pms.Study({"m": model}, path=tmp_path / "s", **QUIET)
    wells = pd.DataFrame({"red": [1.0, 2.0], "blue": [10.0, 20.0]}, ["A1", "A2"])
    design = {"x": pd.Series({"A1": 1.0, "A2": 2.0})}
    study.tell(design, wells[::-1])
    study = pms.Study.load(tmp_path / "s", {"m": model})
    study.tell(design, wells[["blue", "red"]])
    np.testing.assert_array_equal(study.history.observed["y"], [[1, 10], [2, 20]] * 2)
    for wrong in (wells.rename(index={"A2": "B7"}), wells.rename(columns={"red": "green"})):
        with pytest.raises(ValueError, match="labels of 'y'"):
            study.tell(design, wrong)


def test_observed_data_held_in_a_pm_data_are_replaced():
    with pm.Model(coords={"row": [0]}) as model:
        x, y = pm.Data("x", [1.0], dims="row"), pm.Data("seen", [0.0], dims="row")
        pm.Normal("y", pm.Normal("a") * x, observed=y, dims="row")
    study = pms.Study({"m": model}, [({"x": 1}, 2.0), ({"x": 1}, 4.0)], method="exact", **QUIET)
    assert study.results["m"]["posterior"]["a"].mean() == pytest.approx(2, abs=0.05)


def test_unknown_options_are_refused():
    pool, menu = {"line": sloped()}, [{"x": [1.0]}]
    results, study = {"line": known(slope=1.0, offset=0.0)}, pms.Study(pool)
    for call in (
        lambda **bad: pms.predict(results["line"], model=pool["line"], **bad),
        lambda **bad: pms.predict_average(pool, results=results, **bad),
        lambda **bad: pms.rank_designs(pool, menu, results=results, **bad),
        lambda **bad: pms.compare(pool, **bad),
        lambda **bad: pms.Study(pool, **bad),
        lambda **bad: study.ask(menu, **bad),
        lambda **bad: study.rank(menu, **bad),
        lambda **bad: study.run(None, menu, budget=1, target="random", **bad),
    ):
        with pytest.raises(TypeError, match="no option 'banana'"):
            call(banana=3)


def test_a_file_that_is_not_a_study_is_named_as_such(tmp_path):
    pool, path = {"line": sloped()}, tmp_path / "study.npz"
    study = pms.Study(pool, path=path)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match="damaged"):
        pms.Study.load(path, pool)
    path.write_bytes((Path(__file__).parent / "stored/version_1/prior.npz").read_bytes())
    for call in (lambda: pms.Study.load(path, pool), lambda: study.tell({"x": 1}, 1)):
        with pytest.raises(ValueError, match="not hold a study"):
            call()
    with pytest.raises(ValueError, match="folder"):
        pms.Study.load(tmp_path, pool)
