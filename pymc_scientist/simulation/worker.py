"""What happens where the simulator runs."""

import time
import traceback
import uuid
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import cloudpickle
import numpy as np

from pymc_scientist.base.layout import Layout
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.simulation import seeds
from pymc_scientist.simulation.inventory import altered, take_inventory


class Simulator(Protocol):
    """Maps parameters (n, parameters) to raw outputs (n, outputs)."""

    parameters: Layout
    outputs: Layout
    has_black_box: bool
    runs_singly: bool

    def compile(self) -> None: ...

    def __call__(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray: ...


@dataclass
class Job:
    """All that a worker needs, sent to it once."""

    simulator: Simulator
    seed: int
    failures: tuple[type[BaseException], ...]
    code: dict[str, Any] = field(default_factory=dict)  # its black boxes, to watch what they alter
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class Block:
    """Runs with consecutive numbers that share one call of the simulator and one seed."""

    run: int
    row: int  # the position of its first run in the request
    theta: np.ndarray
    attempts: int = 0


@dataclass
class Report:
    """The outcome of a chunk's first ``len(outputs)`` blocks, and what stopped it, if anything."""

    outputs: list[np.ndarray] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    snapshots: dict[int, tuple[seeds.Snapshot, seeds.Snapshot]] = field(default_factory=dict)
    altered: set[str] = field(default_factory=set)  # inventory items that watched runs changed
    error: BaseException | None = None
    traceback: str = ""


def run_chunk(job: Job, blocks: list[Block], time_slice: float, threaded: bool) -> Report:
    """Run blocks in order until they or the time slice end, so slow runs are reported at once."""
    report, deadline = Report(), time.perf_counter() + time_slice
    seeded = job.simulator.has_black_box and not threaded
    shared = seeds.numpy_global_state() if threaded else None
    try:
        job.simulator.compile()
        with seeds.keep_global_generators() if seeded else nullcontext():
            for block in blocks:
                start = time.perf_counter()
                outputs = _run_block(job, block, seeded, report)
                end = time.perf_counter()
                report.seconds.append(end - start)
                report.outputs.append(outputs)
                if end > deadline:
                    break
    except BaseException as error:
        report.error, report.traceback = error, traceback.format_exc()
    if threaded and shared != seeds.numpy_global_state():
        return Report(
            error=UnsupportedModel(
                "The simulator uses NumPy's global generator, which threads share. Draw from its "
                "`rng` argument, or use processes: `cores=`, or Dask workers with one thread each."
            )
        )
    return report


def _run_block(job: Job, block: Block, seeded: bool, report: Report) -> np.ndarray:
    seed = seeds.block_seed(job.seed, block.run)
    rng = np.random.default_rng(seed)
    watched = job.simulator.has_black_box and block.run < seeds.WATCHED_RUNS
    inventory = take_inventory(job.code) if watched else {}
    if seeded:  # last, because a Dask worker's other threads also draw from `random`
        seeds.seed_global_generators(seed)
    before = seeds.Snapshot.take(rng, seeded) if watched else None
    try:
        outputs = job.simulator(block.theta, rng)
    except (UnsupportedModel, MemoryError):  # neither is an outcome of the model
        raise
    except job.failures as error:
        if not job.simulator.runs_singly:
            error.add_note("A batched simulator must return NaN for the runs that fail.")
            raise
        return np.full((1, job.simulator.outputs.size), np.nan)
    finally:
        if inventory:
            report.altered |= altered(inventory, take_inventory(job.code))
    if before:
        report.snapshots[block.run] = (before, seeds.Snapshot.take(rng, seeded))
    return outputs


_JOBS: dict[str, Job] = {}
_JOBS_KEPT = 8


def install(key: str, payload: bytes) -> None:
    """Keep a pickled job in this process, so that it is unpickled and compiled once."""
    if key not in _JOBS:
        for stale in list(_JOBS)[:-_JOBS_KEPT]:
            _JOBS.pop(stale, None)
        _JOBS[key] = cloudpickle.loads(payload)


def run_remotely(
    key: str, payload: bytes | None, blocks: list[Block], time_slice: float, threaded: bool
) -> Report | None:
    """`run_chunk` in another process. Returns None to ask for the job's payload."""
    if payload is not None:
        install(key, payload)
    if key not in _JOBS:
        return None
    report = run_chunk(_JOBS[key], blocks, time_slice, threaded)
    if not isinstance(report.error, MemoryError | UnsupportedModel | None):
        report.error = RuntimeError(repr(report.error))  # the user's class may not unpickle
    return report
