"""Back ends, seeds and faults."""

import multiprocessing
import os
import random
import re
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cases
import numpy as np
import pytest
from cases import black_box, fit, flat
from distributed import Client

import pymc_scientist as pms
from pymc_scientist.base import memory
from pymc_scientist.simulation import dispatch

pytestmark = pytest.mark.filterwarnings("ignore:The draws of")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None}


def outputs(model, n=60, **options):
    runs = pms.simulate(n, model=model, random_seed=3, progressbar=False, **options)
    return runs["prior_predictive"]["y"].values.ravel()


def uses_globals(rng, theta, size):
    return np.random.normal(size=size) + random.random()


@pytest.mark.parametrize("place", ["cores", "threads", "processes", "dask"])
def test_draws_are_the_same_anywhere(place):
    scale = 0.5
    closure = black_box(lambda rng, theta, size: rng.normal(theta, scale, size)).model
    models = [closure, black_box(pms.batched(cases.noisy)).model, cases.line().model]
    if place == "cores":
        assert np.array_equal(outputs(closure), outputs(closure, cores=2))
        return
    executor = {
        "threads": lambda: ThreadPoolExecutor(3),
        "processes": lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
        "dask": lambda: Client(n_workers=2, threads_per_worker=1, **LOOPBACK),
    }[place]()
    with executor:
        for model in models:
            here = fit("smc_abc", model, simulations=400)
            there = fit("smc_abc", model, simulations=400, executor=executor)
            assert np.array_equal(flat(here, "theta"), flat(there, "theta"))
        model = black_box(uses_globals).model
        if place == "threads":
            with pytest.raises(pms.UnsupportedModel, match="global generator"):
                outputs(model, executor=executor)
        else:
            assert np.array_equal(outputs(model), outputs(model, executor=executor))


def test_global_generators_are_independent_repeatable_and_left_alone():
    model = black_box(uses_globals).model
    np.random.seed(5)
    first, following = outputs(model, 2000), np.random.random()
    assert following == np.random.RandomState(5).random()
    assert len(set(first)) == 2000
    assert np.array_equal(first, outputs(model, 2000))


def test_a_fixed_seed_is_refused():
    def fixes_global(rng, theta, size):
        np.random.seed(1)
        return np.random.normal(theta, 1, size)

    def fixes_own(rng, theta, size):
        return np.random.default_rng(1).normal(theta, 1, size)

    for simulator in (fixes_global, fixes_own, pms.batched(fixes_own)):
        with pytest.raises(pms.UnsupportedModel, match="seed"):
            fit("abc", black_box(simulator).model, simulations=100)


def test_an_exception_names_the_run_and_keeps_the_rest(tmp_path):
    def fragile(rng, theta, size):
        if theta > 2:
            raise ArithmeticError(f"diverged after {rng.random()}")
        return cases.noisy(rng, theta, size)

    for cores in (1, 2):
        with pytest.raises(pms.SimulatorError, match=r"(?s)theta=[23]\..*in fragile") as caught:
            fit("abc", black_box(fragile).model, simulations=500, cores=cores, store=tmp_path)
        seed = int(re.search(r"seed (\d+)", str(caught.value))[1])
        assert f"diverged after {np.random.default_rng(seed).random()}" in str(caught.value)
    assert (pms.Store(tmp_path).to_pandas()["status"] == "ok").any()

    result = fit("abc", black_box(fragile).model, simulations=500, failures=ArithmeticError)
    assert result["failed_runs"]["theta"].min() > 2


@pytest.mark.parametrize("fault", ["crash", "hang", "memory"])
def test_a_lost_run_is_repeated_with_its_seed(fault, tmp_path):
    def unlucky(rng, theta, size):
        if theta > 1 and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            if fault == "memory":
                raise MemoryError
            time.sleep(600) if fault == "hang" else os.kill(os.getpid(), 9)
        return rng.normal(theta, 0.5, size)

    assert np.array_equal(outputs(black_box(unlucky).model, timeout=3), outputs(black_box().model))
    assert (tmp_path / "once").exists()


def test_a_run_that_is_always_lost_stops_the_call():
    model = black_box(lambda rng, theta, size: os.kill(os.getpid(), 11)).model
    with pytest.raises(pms.SimulatorError, match=r"(?s)lost 3 times.*SIGSEGV"):
        outputs(model, 1, cores=2)


def test_a_cluster_without_workers_does_not_hang(monkeypatch):
    monkeypatch.setattr(dispatch, "PATIENCE", 0.5)
    with (
        Client(n_workers=0, **LOOPBACK) as client,
        pytest.raises(pms.SimulatorError, match="no workers"),
    ):
        outputs(black_box().model, executor=client)


def test_one_slow_run_does_not_hold_up_the_others():
    order = []

    def one_waits(rng, theta, size):
        order.append(theta)
        if len(order) == 1:  # ends only once the other worker has made nearly all the rest
            for _ in range(3000):
                if len(order) < 55:
                    time.sleep(0.01)
            assert len(order) >= 55
        return cases.noisy(rng, theta, size)

    with ThreadPoolExecutor(2) as executor:
        outputs(black_box(one_waits).model, executor=executor)


def test_workers_do_not_oversubscribe():
    def threads(rng, theta, size):
        return np.full(size, int(os.environ["OPENBLAS_NUM_THREADS"]) + 0 * rng.random())

    assert outputs(black_box(threads).model, 4, cores=2).max() <= max(1, os.cpu_count() // 2)


def test_a_request_too_large_for_memory_is_refused():
    simulator = cases.Counted()
    with pytest.raises(ValueError, match="GB of memory"):
        fit("smc_abc", black_box(simulator).model, simulations=10**13)
    assert simulator.calls == 0


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current")),
        ("4:memory:/job", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")),
    ],
)
def test_a_containers_memory_limit_counts(membership, folder, files, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (tmp_path / "membership").write_text(membership)
    for name, value in zip(files, (5000, 3000), strict=True):
        (tmp_path / folder / name).write_text(f"{value}\n")
    (tmp_path / folder / "memory.stat").write_text("inactive_file 500\ntotal_inactive_file 500\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "CONTROL_GROUPS", tmp_path)
    assert memory.free_memory() == 2500


def test_a_slurm_jobs_memory_limit_counts(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "10")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    with pytest.raises(ValueError, match="GB of memory"):
        fit("abc", cases.line().model)
