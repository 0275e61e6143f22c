import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import cases
import filelock
import numpy as np
import pymc as pm
import pytest
from cases import Counted, black_box, fit, flat

import pymc_scientist as pms
from pymc_scientist.base.locking import locked
from pymc_scientist.edits import accept_edit

pytestmark = pytest.mark.filterwarnings("ignore:The draws of")


def test_other_methods_summaries_and_data_reuse_runs(tmp_path):
    simulator = Counted()
    fit("abc", black_box(simulator).model, simulations=2000, store=tmp_path)
    simulator.calls = 0
    case = black_box(simulator, observed=[-1.0])
    case = cases.Case(case.model, {"theta": (-0.8, 0.2**0.5)})
    result = fit("abc", case.model, 1, simulations=2000, summary=np.arcsinh, store=tmp_path)
    case.check(result, bias=0.05)
    assert simulator.calls == result["posterior"].attrs["simulations_replayed"] <= 4

    result = fit("smc_abc", case.model, simulations=1000, store=tmp_path)
    case.check(result, bias=0.05)
    assert result["posterior"].attrs["simulations_reused"] == 2000


def test_focused_runs_never_pass_for_prior_runs(tmp_path):
    case = black_box(pms.batched(cases.noisy))
    fit("smc_abc", black_box(pms.batched(cases.noisy), [-2.0]).model, store=tmp_path)
    case.check(fit("abc", case.model, simulations=10_000, store=tmp_path), bias=0.03)
    case.check(fit("smc_abc", case.model, store=tmp_path), bias=0.03)
    table = pms.Store(tmp_path).to_pandas()
    assert abs(table.loc[table["proposal"] == "prior", "theta"].mean()) < 0.04


def test_a_call_without_a_seed_resumes(tmp_path):
    first, again = (
        fit("smc_abc", black_box().model, None, simulations=300, store=tmp_path) for _ in "12"
    )
    assert np.array_equal(flat(first, "theta"), flat(again, "theta"))


def test_a_plugin_extends_its_store(tmp_path):
    @pms.register("plain", needs="simulator")
    def plain(problem, *, rng, simulations):
        theta = problem.sample_prior(simulations, rng)
        return pms.Draws(theta, -((problem.simulate(theta) - problem.observed) ** 2).sum(1))

    model = black_box().model
    fit("plain", model, simulations=100, store=tmp_path)
    extended = fit("plain", model, simulations=700, store=tmp_path)
    assert extended["posterior"].attrs["simulations_reused"] == 100
    assert np.array_equal(
        flat(extended, "theta"), flat(fit("plain", model, simulations=700), "theta")
    )


def test_another_model_is_refused(tmp_path):
    fit("abc", black_box().model, simulations=100, store=tmp_path / "a")
    for other, reason in (
        (black_box(prior_sd=1.01), "prior"),
        (black_box(observed=[1.0, 2.0]), "outputs"),
        (black_box(lambda rng, t, size: rng.normal(t, 0.51, size)), "simulator"),
        (black_box(lambda rng, t, size: rng.normal(t.clip(-1.5, 1.5), 0.5, size)), "simulator"),
    ):
        with pytest.raises(pms.StoreError, match=reason):
            fit("abc", other.model, simulations=100, store=tmp_path / "a")
    model = cases.polynomial().model
    fit("abc", model, simulations=100, store=tmp_path / "b")
    pm.set_data({"x": cases.X + 1}, model=model)
    with pytest.raises(pms.StoreError, match=r"pm\.Data 'x'"):
        fit("abc", model, simulations=100, store=tmp_path / "b")


@pytest.mark.filterwarnings("ignore:The simulator")
def test_a_simulator_with_its_own_entropy_resumes_until_it_is_edited(tmp_path):
    def make(sd):
        return black_box(lambda rng, t, size: np.random.default_rng().normal(t, sd, size)).model

    first, again = (fit("abc", make(0.5), simulations=100, store=tmp_path) for _ in "12")
    assert np.array_equal(flat(first, "theta"), flat(again, "theta"))
    with pytest.raises(pms.StoreError, match="code has changed"):
        fit("abc", make(0.7), simulations=100, store=tmp_path)


def test_a_newer_or_damaged_store_is_refused(tmp_path):
    fit("abc", black_box().model, simulations=20, store=tmp_path)
    with closing(sqlite3.connect(tmp_path / "runs.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(pms.StoreError, match="version 99"):
        pms.Store(tmp_path)
    (tmp_path / "runs.sqlite").write_text("not a database" * 100)
    with pytest.raises(pms.StoreError, match="damaged"):
        pms.Store(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        "DROP TABLE rounds",
        "DELETE FROM about WHERE name = 'outputs'",
        "DELETE FROM about WHERE name = 'seed'",
        "UPDATE about SET value = '{' WHERE name = 'probes'",
        "DELETE FROM runs WHERE id = 7",
        "UPDATE runs SET result = x'00' WHERE id = 7",
        "PRAGMA user_version = 0",
    ],
)
def test_damage_is_named(damage, tmp_path):
    model = cases.line().model
    fit("abc", model, simulations=20, store=tmp_path)
    with closing(sqlite3.connect(tmp_path / "runs.sqlite", isolation_level=None)) as database:
        database.execute(damage)
    with pytest.raises(pms.StoreError, match=r"is damaged.*backup"):
        fit("abc", model, simulations=20, store=tmp_path)


def test_a_write_waits_for_another_writer(tmp_path):
    fit("abc", cases.line().model, simulations=20, store=tmp_path)
    store = pms.Store(tmp_path)
    other = sqlite3.connect(
        store.path / "runs.sqlite", isolation_level=None, check_same_thread=False
    )
    with closing(other):
        other.execute("BEGIN IMMEDIATE")
        (release := threading.Timer(0.2, other.execute, ["COMMIT"])).start()
        runs = store.add_round(1, "given", "given", np.zeros((2, 2)), np.zeros(2))
        release.join()
    assert list(runs) == [20, 21]


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    class Unsupported(filelock.FileLock):
        def acquire(self):
            raise NotImplementedError

    monkeypatch.setattr(filelock, "FileLock", Unsupported)
    with locked(tmp_path / "lock", 0), pytest.raises(pms.StoreError, match=r"in use.*lock\.held"):
        fit("abc", cases.line().model, simulations=20, store=tmp_path)
    fit("abc", cases.line().model, simulations=20, store=tmp_path)
    assert len(pms.Store(tmp_path).to_pandas()) == 20


def test_reading_the_runs(tmp_path):
    fit("abc", cases.line().model, simulations=500, store=tmp_path)
    tree, table = pms.Store(tmp_path).to_xarray(), pms.Store(tmp_path).to_pandas()
    noise = tree["outputs"]["y"].values - tree["parameters"]["theta"].values @ [np.ones(4), cases.X]
    assert noise.std() == pytest.approx(0.2, rel=0.07)
    assert np.array_equal(table["y[3]"], tree["outputs"]["y"][:, 3])
    assert set(table["status"]) == {"ok"}
    assert (table["seconds"] > 0).all()


def test_simulating_elsewhere(tmp_path):
    simulator = Counted()
    case = black_box(simulator)
    for _ in range(12):
        try:
            result = fit(
                "smc_abc", case.model, simulations=2000, store=tmp_path, executor="external"
            )
            break
        except pms.PendingSimulations:
            store = pms.Store(tmp_path)
            todo = store.pending()
            made = [np.random.default_rng(r.seed).normal(r.theta, 0.5) for r in todo.itertuples()]
            store.tell(todo.index, made)
    case.check(result, bias=0.05)
    assert simulator.calls == 0
    with pytest.raises(ValueError, match="must be pending"):
        store.tell(todo.index, made)


JOB = """
import resource, signal, sys, time
import numpy as np, pymc as pm, pymc_scientist as pms

def slow(rng, theta, size):
    time.sleep(0.06)
    with open(sys.argv[1] + "/log", "a") as log:
        log.write("x")
    if sys.argv[2] == "full":  # from now on no file can grow past the store's present size
        from os.path import getsize
        limit = getsize(sys.argv[1] + "/store/runs.sqlite")
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    return rng.normal(theta, 0.5, size)

signal.signal(signal.SIGINT, signal.default_int_handler)
with pm.Model():
    pm.Simulator("y", slow, pm.Normal("theta"), observed=np.ones(600))
    pms.sample("smc_abc", simulations=80, store=sys.argv[1] + "/store", random_seed=0,
               summary=np.mean, progressbar=False)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("accident", ["SIGINT", "SIGKILL", "full"])
def test_accidents_lose_no_finished_run(accident, tmp_path):
    log, store = tmp_path / "log", tmp_path / "store"
    log.touch()
    model = black_box(observed=np.ones(600)).model
    options = {"simulations": 80, "summary": np.mean}
    command = [sys.executable, "-c", JOB, tmp_path, accident]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        if accident != "full":
            while job.poll() is None and len(log.read_text()) < 5:
                time.sleep(0.01)
            with pytest.raises(pms.StoreError, match="in use"):
                fit("smc_abc", model, store=store, **options)
            time.sleep(np.random.default_rng().uniform(0, 1))  # any moment must be safe
            job.send_signal(getattr(signal, accident))
        errors = job.communicate(timeout=120)[1]
    assert job.returncode
    assert ("If the disk is full" in errors) == (accident == "full")

    saved = (pms.Store(store).to_pandas()["status"] == "ok").sum()
    assert saved >= len(log.read_text()) - (accident != "full") > 0  # one may be in flight
    accept_edit(store, model=model)  # the same draws, without the job's log and pauses
    resumed = fit("smc_abc", model, store=store, **options)
    assert resumed["posterior"].attrs["simulations_reused"] == saved
    assert np.array_equal(flat(resumed, "theta"), flat(fit("smc_abc", model, **options), "theta"))


@pytest.mark.parametrize(("method", "budget"), [("lfire", 6000), ("bolfi", 200)])
def test_a_surrogates_store_serves_other_data(method, budget, tmp_path):
    simulator = pms.batched(cases.noisy)
    fit(method, black_box(simulator, [-2.0]).model, simulations=budget, store=tmp_path)
    result = fit(method, black_box(simulator).model, simulations=budget, store=tmp_path)
    black_box().check(result, bias=0.2)
    assert result["posterior"].attrs["simulations_reused"] > 0
