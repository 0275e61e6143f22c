"""What makes the learning layer open: outside learners, and tables of runs."""

import subprocess
import sys
from pathlib import Path

import cases
import numpy as np
import pymc as pm
import pytest
from cases import fit, flat, train
from scipy import stats

import pymc_scientist as pms

PLUGIN = Path(__file__).parent / "plugin"
QUIET = {"random_seed": 0, "progressbar": False}


def laplace_case():
    """Eight Laplace errors of different sizes, whose cusps a few runs cannot teach a network."""
    sizes = np.geomspace(0.5, 2, 8)
    y = np.random.default_rng(0).laplace(1, sizes)
    with pm.Model() as model:
        pm.Laplace("y", pm.Normal("theta"), sizes, observed=y)
    return cases.grid_case(
        model,
        lambda t: stats.norm.logpdf(t) + stats.laplace.logpdf(y, t[:, None], sizes).sum(1),
        theta=np.linspace(-3, 5, 2001),
    )


def test_an_outside_learner_joins_auto_by_an_argument(monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    from linear_learner import LaplaceLearner

    case = laplace_case()
    result = fit("auto", case.model, simulations=450, learners=[LaplaceLearner()])
    assert result["auto"]["weight"].sel(candidate="laplace") > 0.5
    case.check(result, bias=0.2)
    for bad, error in (([LaplaceLearner], TypeError), ([LaplaceLearner()] * 2, ValueError)):
        with pytest.raises(error, match="learner"):
            fit("auto", case.model, learners=bad)


def test_an_installed_learner_joins_auto_and_its_fit_loads_in_a_new_process(tmp_path, monkeypatch):
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--offline"]
    where = ["--python", sys.executable, "--target", tmp_path, PLUGIN]
    subprocess.run([sys.executable, "-m", "uv", *install, *where], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    fitted = train("auto", laplace_case().model, simulations=450)
    assert "laplace" in fitted.record["choice"].item()
    fitted.save(tmp_path / "auto.npz")

    paths = [str(tmp_path), str(Path(__file__).parent), str(Path(pms.__file__).parent.parent)]
    code = f"""
import sys; sys.path[:0] = {paths}
import pymc_scientist as pms, test_learners as t
loaded = pms.load({str(tmp_path / "auto.npz")!r}, model=t.laplace_case().model)
print(t.flat(loaded.sample(**t.QUIET), "theta").mean())
"""
    again = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert float(again.stdout) == pytest.approx(flat(fitted.sample(**QUIET), "theta").mean())


def absent(rng, theta, size):
    raise RuntimeError("The simulator is on another machine.")


@pytest.mark.parametrize("method", ["auto", "nle", "bolfi", "npe", "nre"])
@pytest.mark.parametrize("centre", [0.0, 1.0])
def test_a_table_is_enough_without_the_simulator(method, centre):
    rng, case = np.random.default_rng(0), cases.black_box(absent)
    theta = rng.normal(centre, 1, 1500)
    options = {"table": {"theta": theta, "y": rng.normal(theta, 0.5)[:, None]}, "simulations": 0}
    if centre and method in ("npe", "nre"):
        with pytest.raises(pms.UnsupportedModel, match=r"prior.*'auto'"):
            fit(method, case.model, **options)
    else:
        case.check(train(method, case.model, **options).sample(**QUIET), bias=0.1)


def test_new_runs_reach_what_a_table_does_not():
    rng, simulator = np.random.default_rng(0), cases.Counted()
    case, theta = cases.black_box(simulator), rng.uniform(-3, -1.5, 300)
    table = {"theta": theta, "y": rng.normal(theta, 0.5)[:, None]}
    with pytest.raises(pms.UnsupportedModel, match="table"):
        fit("nle", case.model, table=table, simulations=0)
    result = fit("nle", case.model, table=table, simulations=600, estimator="gaussian")
    case.check(result, bias=0.15)
    assert simulator.calls == 600
