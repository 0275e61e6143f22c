"""Designs chosen from a space or a menu, against the exact gain of a linear model."""

from itertools import combinations_with_replacement

import cases
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest

import pymc_scientist as pms

QUIET = {"random_seed": 0, "progressbar": False}
QUADRATIC = cases.polynomial(2).model
FITTED = {"results": {"m": cases.fit("exact", QUADRATIC)}, **QUIET}
GRID = np.linspace(-3, 2, 21)


def covariance(x, noise=0.2):
    basis = np.vander(np.asarray(x, float), 3, increasing=True)
    return np.linalg.inv(basis.T @ basis / noise**2 + np.eye(3) / 9)


def gain(new, of=slice(None)):
    before, after = (covariance(x)[of, of] for x in (cases.X, [*cases.X, *new]))
    return (np.linalg.slogdet(before)[1] - np.linalg.slogdet(after)[1]) / 2


def suggest(space=None, **options):
    designs = pms.suggest_designs(
        {"m": QUADRATIC}, space or pms.Space(x=(-3, 2)), **FITTED, **options
    )
    return [design["x"].item() for design in designs]


def test_a_batch_is_best_together():
    best = max(map(gain, combinations_with_replacement(GRID, 3)))
    assert gain(suggest(n=3)) > 0.97 * best > 1.3 * max(gain([x] * 3) for x in GRID)


def test_a_pending_design_is_not_repeated():
    (first,) = suggest()
    (second,) = suggest(pending=[{"x": [first]}])
    assert gain([first, second]) > 0.97 * max(gain([first, x]) for x in GRID)
    assert abs(first - second) > 4


def test_cost_and_constraint():
    def price(x):
        return 1 + np.exp(-2 * x - 4) + 4 * np.maximum(x, 0) ** 4

    (x,) = suggest(cost=lambda design: price(design["x"]))
    assert gain([x]) / price(x) > 0.95 * max(gain([x]) / price(x) for x in np.linspace(-3, 2, 200))
    (x,) = suggest(pms.Space(x=(-3, 2), constraint=lambda design: abs(design["x"] + 1) < 1.5))
    assert -2.5 < x < -2.4


def test_a_design_for_one_quantity_of_interest():
    with pm.Model() as model:
        x, theta = pm.Data("x", cases.X), pm.Normal("theta", 0, 3, shape=3)
        pm.Deterministic("intercept", theta[0])
        pm.Normal("y", theta[0] + theta[1] * x + theta[2] * x**2, 0.2, observed=cases.Y)
    (design,) = pms.suggest_designs(
        {"m": model}, pms.Space(x=(-2.5, 0.5)), var_names="intercept", method="exact", **QUIET
    )
    best = max(gain([x], slice(1)) for x in np.linspace(-2.5, 0.5, 31))
    assert (
        gain(design["x"], slice(1)) > 0.9 * best > 1.2 * gain([-2.5], slice(1))
    )  # the best for all


def test_the_first_design_is_chosen_under_the_prior_however_precise_the_instrument():
    """The gain is over 15 nats, far beyond what the particles resolve."""
    with pm.Model() as model:
        x = pm.Data("x", [1.0])
        pm.Normal("y", pm.Normal("a") * x * np.exp(-x), 1e-8, observed=[0.0])
    study = pms.Study({"m": model}, **QUIET)
    assert 0.7 < study.ask(pms.Space(x=pms.Space.log(1e-3, 100)))["x"] < 1.4


def test_every_kind_of_dial():
    with pm.Model() as model:
        trials, kind = pm.Data("trials", np.array([1])), pm.Data("kind", np.array([0]))
        dose, well = pm.Data("dose", [1.0]), pm.Data("well", np.zeros((1, 2)))
        strength = pm.math.constant([0.2, 1.0, 0.5])[kind] * dose / (1 + dose**2) * well.sum(-1)
        pm.Normal("y", pm.Normal("a") * strength, trials**-0.5, observed=[0.0])
    space = pms.Space(
        trials=(1, 6),
        kind=pms.Space.choice([0, 1, 2]),
        dose=pms.Space.log(0.01, 100),
        well=(0, [1, 2]),
    )
    design = pms.Study({"m": model}, **QUIET).ask(space)
    assert (design["trials"].tolist(), design["kind"].tolist()) == ([6], [1])
    assert 0.7 < design["dose"] < 1.4
    np.testing.assert_allclose(design["well"], [[1, 2]], atol=0.15)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({}, "from 1 to 50"),
        ({"x": (2, 1)}, "lower one first"),
        ({"x": (0, np.inf)}, "finite"),
        ({"x": [1, 2, 3]}, "Space.choice"),
        ({"x": pms.Space.log(0, 1)}, "positive"),
        ({"x": (0, np.ones((2, 2)))}, "shape"),
        ({"z": (0, 1)}, "Unknown pm.Data 'z'"),
        ({"x": (0, 1), "constraint": lambda design: False}, "constraint"),
    ],
)
def test_a_bad_space_is_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        suggest(pms.Space(**bounds))


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="cost"):
        suggest(cost=lambda design: 0)
    with pytest.raises(TypeError, match="banana"):
        suggest(banana=3)
    with pytest.raises(TypeError, match="suggest_designs"):
        pms.rank_designs({"m": QUADRATIC}, pms.Space(x=(0, 1)))


def test_one_likelihood_serves_every_design_of_a_black_box():
    runs = []

    @pms.batched
    def measure(rng, mean, size):
        runs.append(len(mean))
        return rng.normal(mean, 0.2, size)

    with pm.Model() as model:
        x, theta = pm.Data("x", cases.X), pm.Normal("theta", 0, 3, shape=3)
        pm.Simulator("y", measure, theta[0] + theta[1] * x + theta[2] * x**2, observed=cases.Y)
    batch = pms.suggest_designs({"m": model}, pms.Space(x=(-3, 2)), n=2, simulations=1500, **FITTED)
    assert sum(runs) == 1500
    assert gain([design["x"].item() for design in batch]) > 0.9 * gain([-3, 2])
    table = pms.rank_designs({"m": model}, [{"x": [x]} for x in GRID], particles=1000, **FITTED)
    assert sum(runs) == 1500 + 8000
    exact = [gain([x]) for x in GRID]
    np.testing.assert_allclose(table["information_gain"].sort_index(), exact, atol=0.15)


def test_plots_of_two_dials_and_of_columns():
    with pm.Model(coords={"dye": ["red", "$blue"]}) as model:
        x, t, a = pm.Data("x", [1.0]), pm.Data("t", [1.0]), pm.Normal("a", dims="dye")
        pm.Normal("y", (x * t)[:, None] * a, observed=[[0.5, 1.0]])
    result, menu = cases.fit("exact", model), pms.Space(x=(1, 2), t=pms.Space.log(0.1, 1)).grid(4)
    ranking = pms.rank_designs({"m": model}, menu, results={"m": result}, particles=200, **QUIET)
    axis = pms.plot_designs(ranking, menu).axes[0]
    assert (axis.get_xlabel(), axis.get_xscale(), axis.get_ylabel()) == ("t", "log", "x")
    cells = axis.collections[0].get_array()
    np.testing.assert_allclose(cells.ravel(), ranking["information_gain"].sort_index())
    prediction = pms.predict(result, {"x": [1, 2, 3], "t": [1, 1, 1]}, model=model, **QUIET)
    panels = pms.plot_predictive(prediction, result, x="x").axes
    for k, panel in enumerate(panels):
        np.testing.assert_allclose(panel.lines[0].get_ydata(), prediction["mean"]["y"][:, k])
    assert len(panels) == 2
    plt.close("all")
