"""Finished runs never answer for a simulator other than the one that made them."""

import importlib
import json
import os
import subprocess
import sys
from contextlib import suppress

import cases
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from cases import black_box, fit

import pymc_scientist as pms
from pymc_scientist.edits import accept_edit
from pymc_scientist.problem.fingerprint import fingerprint_of
from pymc_scientist.simulation.identity import Fingerprint
from pymc_scientist.simulation.inventory import take_inventory

pytestmark = pytest.mark.filterwarnings("ignore:The draws of")

# Each defines `simulate`, with a setting written as KNOB.
PROGRAMS = {
    "constant": "simulate = lambda: (lambda: KNOB)()",
    "helper": "def helper(): return KNOB\ndef simulate(): return [helper() for _ in 'ab']",
    "dict": "S = {'a': {'b': [0, KNOB]}}\ndef simulate(): return S",
    "long list": "S = [np.ones(2)] * 99 + [{KNOB}]\ndef simulate(): return S",
    "default": "def simulate(a=1, *, b=KNOB): pass",
    "closure": "simulate = (lambda k: lambda: k)(np.full(3, KNOB))",
    "partial": "simulate = functools.partial(lambda k: k, k=KNOB)",
    "cached": "@functools.cache\ndef helper(): return KNOB\ndef simulate(): helper()",
    "vectorised": "simulate = np.vectorize(lambda: KNOB)",
    "object": "class A:\n  def __call__(s): s.step()\n  def step(s): s.k\n"
    "simulate = A()\nsimulate.k = KNOB",
    "base class": "class A:\n  def run(s): return KNOB\n"
    "class B(A):\n  def run(s): super().run()\nsimulate = B().run",
    "property": "class A:\n  k = property(lambda s: KNOB)\ndef simulate(): A().k",
    "slots": "class A:\n  __slots__ = 'k',\na = A()\na.k = KNOB\ndef simulate(): a.k",
    "namespace": "S = types.SimpleNamespace(k=KNOB)\ndef simulate(): S",
    "frame": "S = pd.DataFrame({'a': ['x'], 'b': [KNOB]})\ndef simulate(): S",
    "distribution": "S = stats.gamma(2, scale=KNOB)\ndef simulate(): S.rvs()",
    "compiled": "import pytensor\nx = pytensor.tensor.dscalar()\n"
    "f = pytensor.function([x], x * KNOB, mode='FAST_COMPILE')\ndef simulate(): f(1)",
    "interpolation": "S = interpolate.CubicSpline([0, 1], [0, KNOB])\ndef simulate(): S(0)",
}
PREAMBLE = (
    "import functools, types, numpy as np, pandas as pd\nfrom scipy import interpolate, stats\n"
)


def inventory(program):
    namespace = {"__name__": "__main__"}
    exec(PREAMBLE + program, namespace)
    return take_inventory({"y": namespace["simulate"]})


def edits(before, after):
    return Fingerprint({}, after).edits(Fingerprint({}, before).describe())


@pytest.mark.parametrize("kind", PROGRAMS)
def test_every_route_to_a_setting_counts(kind):
    first, again, edited = (inventory(PROGRAMS[kind].replace("KNOB", k)) for k in "112")
    assert first == again
    assert edits(first, edited)


def test_comments_and_unused_attributes_do_not_count():
    program = "class A:\n  def run(s):NOTE\n    return s.k\na = A()\na.k = 1\nsimulate = a.run\n"
    noted = "\n\n" + program.replace("NOTE", "  # why") + "a.result = 5"
    assert inventory(program.replace("NOTE", "")) == inventory(noted)


def test_fingerprints_are_the_same_in_another_process(tmp_path):
    programs = [PREAMBLE + program.replace("KNOB", "1") for program in PROGRAMS.values()]
    programs.append("S = {'a', 'b', 'c'}\ndef simulate(x): return x in {'d', 'e', 'f'} or S")
    script = """
import json, sys, cases, pymc_scientist as pms
from pymc_scientist.problem.fingerprint import fingerprint_of
from test_edits import inventory, graphs
found = [inventory(program) for program in json.load(sys.stdin)]
print(json.dumps(found + [fingerprint_of(pms.Problem(m).structure).items for m in graphs()]))
"""
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    there = subprocess.check_output(
        [sys.executable, "-c", script], input=json.dumps(programs), text=True, env=environment
    )
    here = [fingerprint_of(pms.Problem(model).structure).items for model in graphs()]
    assert json.loads(there) == [*map(inventory, programs), *here]


def graph(mean):
    with pm.Model() as model:
        pm.Normal("y", mean(pm.Normal("theta")), 0.5, observed=[1.0])
    return model


def wrapped(k):
    return pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda t: np.asarray(t + k * (t > 9)))


def looped(step):
    return lambda t: pytensor.scan(step, outputs_info=[t], n_steps=3, return_updates=False)[-1]


def graphs():
    means = [
        lambda t: t + pt.switch(t > 9, 1, 0),
        lambda t: t - pt.switch(t > 9, 1, 0),
        lambda t: t - pt.switch(t < 9, 1, 0),
        lambda t: t + (noise := pm.Normal.dist()) - noise,
        lambda t: t + pm.Normal.dist() - pm.Normal.dist(),
        lambda t: t + pm.Truncated.dist(pm.Gamma.dist(2, 1), upper=3),
        lambda t: t + pm.Truncated.dist(pm.Gamma.dist(2, 1), lower=3),
        looped(pt.sin),
        looped(pt.cos),
        wrapped(1),
        wrapped(2),
    ]
    return [*map(graph, means), cases.mixed().model, cases.failing().model]


def test_graphs_are_told_apart():
    found = [fingerprint_of(pms.Problem(model).structure).items for model in graphs()]
    assert all(edits(a, b) for k, a in enumerate(found) for b in found[:k])


def test_modules_and_files_count(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "physics.py").write_text("RATE = 1\ndef step(): open('table.txt'), RATE")
    (tmp_path / "table.txt").write_text("1")
    program = "def simulate():\n  from physics import step\n  step()"
    first = inventory(program)
    (tmp_path / "table.txt").write_text("2")
    second = inventory(program)
    importlib.import_module("physics").RATE = 2
    assert "table.txt" in edits(first, second)
    assert "RATE" in edits(second, inventory(program))
    del sys.modules["physics"]


class Busy:
    """Keeps a count, a log, a cache and a log file; `shift` acts where no run goes."""

    def __init__(self, folder):
        self.file, self.settings = folder / "runs.log", {"shift": 0}
        self.calls, self.late, self.log, self.cache = 0, 0, [], {}

    def __call__(self, rng, theta, size):
        self.calls += 1
        self.late += self.calls > 10
        self.log.append(theta)
        self.settings["last"] = self.cache.setdefault(str(theta), theta)
        with self.file.open("a") as file:
            file.write("run")
        return rng.normal(theta + self.settings["shift"] * (theta > 9), 0.5, size)


def test_a_store_tells_state_from_settings_and_takes_the_users_word(tmp_path):
    def reused(simulator, **model):
        result = fit("abc", black_box(simulator, **model).model, simulations=50, store=store)
        return result["posterior"].attrs["simulations_reused"]

    simulator, store = Busy(tmp_path), tmp_path / "store"
    assert [reused(simulator), reused(simulator), reused(Busy(tmp_path))] == [0, 50, 50]
    simulator.settings["shift"] = 1
    with pytest.raises(pms.StoreError, match=r"settings\['shift'\].*accept_edit"):
        reused(simulator)
    with pytest.raises(pms.StoreError, match="prior"):
        accept_edit(store, model=black_box(simulator, prior_sd=2).model)
    accept_edit(store, model=black_box(simulator).model)
    assert reused(simulator) == 50
    with pytest.raises(pms.StoreError, match="shift"):
        reused(Busy(tmp_path))


def test_an_estimator_follows_its_simulator(tmp_path):
    simulator = Busy(tmp_path)
    model, path = black_box(simulator).model, tmp_path / "npe"
    estimator = cases.train("npe", model, simulations=100, estimator="gaussian")
    estimator.save(path)
    origin, problem = estimator.provenance, estimator.problem
    pms.simulate(5, model=model, progressbar=False)
    origin.require_same_model(problem)
    assert simulator.calls == 105

    other = pms.Problem(black_box(simulator, prior_sd=0.5).model)
    for _ in range(3):
        origin.require_same_simulator(other)
    assert simulator.calls == 106
    with pytest.raises(ValueError, match="prior is different"):
        origin.require_same_model(other)

    simulator.settings["shift"] = 1
    for use in (lambda: origin.require_same_model(problem), lambda: pms.load(path, model=model)):
        with pytest.raises(ValueError, match=r"simulator is different.*shift.*accept_edit"):
            use()
    accept_edit(path, model=model)
    accept_edit(estimator, model=model)
    assert pms.load(path, model=model).log_prob([0.5]) == pytest.approx(estimator.log_prob([0.5]))


@pytest.mark.parametrize("mark", [lambda function: function, pms.batched])
def test_replays_see_what_a_fingerprint_cannot(mark, tmp_path, monkeypatch):
    def simulate(rng, theta, size):
        # The first two runs share their parameters, and this change spares them.
        return 1e9 + rng.normal(theta + os.hidden_shift * (theta != os.spared), 0.5, size)

    monkeypatch.setattr(os, "hidden_shift", 0.0, raising=False)
    monkeypatch.setattr(os, "spared", np.nan, raising=False)
    model = black_box(mark(simulate), [1e9]).model
    fit("abc", model, simulations=200, store=tmp_path)
    estimator = cases.train("npe", model, simulations=100, estimator="gaussian")
    os.hidden_shift = 0.01
    with pytest.raises(ValueError, match="replayed run"):
        estimator.provenance.require_same_simulator(
            pms.Problem(black_box(mark(simulate), [1e9]).model)
        )
    os.spared = pms.Store(tmp_path).to_pandas()["theta"].iloc[0]
    with pytest.raises(pms.StoreError, match="another output"):
        fit("abc", model, simulations=200, store=tmp_path)


def test_an_edit_is_seen_where_runs_are_made_elsewhere(tmp_path):
    options = {"simulations": 30, "store": tmp_path, "executor": "external"}
    with suppress(pms.PendingSimulations):
        fit("abc", black_box().model, **options)
    pms.Store(tmp_path).tell([0], [0.3])
    with pytest.raises(pms.StoreError, match="code has changed"):
        fit("abc", black_box(cases.Counted()).model, **options)


def test_workers_report_what_their_runs_alter(tmp_path):
    simulator = cases.Counted()
    fit("abc", black_box(simulator).model, simulations=30, store=tmp_path, cores=2)
    simulator.calls = 99
    result = fit("abc", black_box(simulator).model, simulations=30, store=tmp_path)
    assert result["posterior"].attrs["simulations_reused"] == 30
