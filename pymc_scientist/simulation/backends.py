"""The places where chunks of runs can go, behind one small interface."""

import io
import os
import sys
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import cloudpickle
import loky
import psutil
from pytensor.compile.ops import FromFunctionOp

from pymc_scientist.simulation.worker import Block, Job, install, run_chunk, run_remotely

_THREAD_LIMITS = ("OMP", "OPENBLAS", "MKL", "NUMBA", "NUMEXPR")


class Backend:
    """Runs chunks in the calling process. Subclasses run them elsewhere."""

    time_slice = 0.5  # seconds of work in a chunk: long beside the cost of sending it
    start_allowance = 0.0  # seconds, on top of a time-out, for a worker to load the job

    def __init__(self, job: Job) -> None:
        self.job = job

    def capacity(self) -> int:
        """How many chunks can run at once."""
        return 1

    def workers(self) -> int:
        """How many of those are known to run side by side, and not to wait in a queue."""
        return self.capacity()

    def submit(self, blocks: list[Block], with_job: bool) -> Future:
        """A future of a `Report`, or of None if the worker must first be sent the job."""
        future: Future = Future()
        future.set_result(run_chunk(self.job, blocks, self.time_slice, threaded=False))
        return future

    def has_started(self, future: Future) -> bool:
        return True

    def release(self, future: Future) -> None:
        """Note that a chunk has reported, so its worker is free."""

    def abandon(self, future: Future) -> None:
        """Give up on a chunk that timed out or lost its worker."""
        future.cancel()

    def close(self) -> None:
        """Stop the workers that this backend started."""


class LocalProcesses(Backend):
    """One single-process pool for each core, so that a crash or time-out costs only its chunk."""

    def __init__(self, job: Job, cores: int) -> None:
        super().__init__(job)
        self._payload, self._cores = _pickled(job), cores
        self._chunks: dict[Any, Future] = {}
        self._ready: dict[Any, Future] = {}

    def capacity(self) -> int:
        return self._cores

    def submit(self, blocks: list[Block], with_job: bool) -> Future:
        idle = [pool for pool in self._ready if pool not in self._chunks]
        pool = idle[0] if idle else self._start()
        future = pool.submit(run_remotely, self.job.key, None, blocks, self.time_slice, False)
        self._chunks[pool] = future
        return future

    def _start(self) -> Any:
        threads = str(max(1, loky.cpu_count() // self._cores))
        pool = loky.ProcessPoolExecutor(
            1,
            initializer=_prepare_worker,
            initargs=(os.getpid(), self.job.key, self._payload),
            env={f"{library}_NUM_THREADS": threads for library in _THREAD_LIMITS},
        )
        self._ready[pool] = pool.submit(int)
        return pool

    def _pool_of(self, future: Future) -> Any:
        return next(pool for pool, chunk in self._chunks.items() if chunk is future)

    def has_started(self, future: Future) -> bool:
        return self._ready[self._pool_of(future)].done()

    def release(self, future: Future) -> None:
        del self._chunks[self._pool_of(future)]

    def abandon(self, future: Future) -> None:
        pool = self._pool_of(future)
        del self._chunks[pool], self._ready[pool]
        pool.shutdown(kill_workers=True)

    def close(self) -> None:
        for pool in self._ready:
            pool.shutdown(kill_workers=True)
        self._chunks, self._ready = {}, {}


def _prepare_worker(parent: int, key: str, payload: bytes) -> None:
    def exit_with_parent() -> None:
        psutil.Process(parent).wait()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    install(key, payload)


class UsersExecutor(Backend):
    """Any ``concurrent.futures.Executor``. It stays the user's to shut down."""

    start_allowance = 60.0

    def __init__(self, job: Job, executor: Executor) -> None:
        super().__init__(job)
        self._executor = executor
        self._payload = None if isinstance(executor, ThreadPoolExecutor) else _pickled(job)

    def capacity(self) -> int:
        return getattr(self._executor, "_max_workers", None) or 256

    def workers(self) -> int:
        return getattr(self._executor, "_max_workers", None) or 1

    def submit(self, blocks: list[Block], with_job: bool) -> Future:
        if self._payload is None:
            return self._executor.submit(run_chunk, self.job, blocks, self.time_slice, True)
        payload = self._payload if with_job else None
        return self._executor.submit(_run_anywhere, self.job.key, payload, blocks, self.time_slice)

    def has_started(self, future: Future) -> bool:
        return future.running()


class DaskCluster(UsersExecutor):
    """The workers of a Dask ``distributed.Client``, however many there are just now."""

    def __init__(self, job: Job, client: Any) -> None:
        super().__init__(job, client.get_executor(pure=False))
        self._client = client

    def workers(self) -> int:
        return self.capacity()

    def capacity(self) -> int:
        return sum(self._client.nthreads().values())

    def has_started(self, future: Future) -> bool:
        return True


def _run_anywhere(key: str, payload: bytes | None, blocks: list[Block], time_slice: float) -> Any:
    return run_remotely(key, payload, blocks, time_slice, _shares_process())


def _shares_process() -> bool:
    if threading.current_thread() is threading.main_thread():
        return False
    dask = sys.modules.get("distributed")
    workers = [w for w in dask.Worker._instances if w.status.name == "running"] if dask else []
    return sum(worker.state.nthreads for worker in workers) != 1


class _Pickler(cloudpickle.Pickler):
    """Sends a ``wrap_py`` function by value. PyTensor's way, by name, fails for a notebook's."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not FromFunctionOp:
            return super().reducer_override(value)
        function, infer_shape = value._FromFunctionOp__fn, value._FromFunctionOp__infer_shape
        return FromFunctionOp, (function, value.itypes, value.otypes, infer_shape)


def _pickled(job: Job) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(job)
    except Exception as error:
        raise ValueError(
            f"The simulator cannot be sent to another process ({error}). Open files, locks and "
            "connections inside it rather than around it, or run it with `cores=1`."
        ) from error
    return buffer.getvalue()


def choose_backend(job: Job, cores: int, executor: Any, timeout: float | None) -> Backend:
    """The backend for the options ``cores``, ``executor`` and ``timeout``."""
    if executor is None:
        # Only a run in another process can be stopped when its time is up.
        return LocalProcesses(job, cores) if cores > 1 or timeout else Backend(job)
    if cores > 1:
        raise ValueError("Give either `cores` or `executor`, not both.")
    if isinstance(executor, Executor):
        return UsersExecutor(job, executor)
    if hasattr(executor, "get_executor"):
        return DaskCluster(job, executor)
    raise TypeError(
        "`executor` must be a concurrent.futures.Executor, a Dask Client or 'external', "
        f"not {executor!r}."
    )
