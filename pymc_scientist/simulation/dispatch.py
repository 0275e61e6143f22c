"""Feeding blocks of runs to a backend until each has reported, or cannot."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass

from pymc_scientist.errors import SimulatorError, UnsupportedModel
from pymc_scientist.simulation.backends import Backend
from pymc_scientist.simulation.seeds import WATCHED_RUNS, block_seed
from pymc_scientist.simulation.worker import Block, Report

ATTEMPTS = 3
PATIENCE = 600.0  # seconds to wait for a cluster that has no workers, unless `timeout` is longer
_VALUES_IN_CHUNK = 2**20
_POLL = 0.25

Receiver = Callable[[list[Block], Report], None]


@dataclass
class _Chunk:
    blocks: list[Block]
    with_job: bool
    started: float | None = None


class Dispatcher:
    """Sizes chunks to the simulator's cost, and retries those that the machinery loses."""

    def __init__(self, backend: Backend, timeout: float | None) -> None:
        self.backend, self.timeout = backend, timeout
        self.retried = 0
        self.started = 0  # runs, whether or not they finished
        self._seconds_a_block = backend.time_slice
        self._workers, self._counted, self._staffed = 0, -_POLL, 0.0
        self._todo: deque[Block] = deque()
        self._running: dict[Future, _Chunk] = {}

    def run(self, blocks: Iterable[Block], receive: Receiver) -> None:
        """Call ``receive`` with finished blocks and their report, in any order."""
        self._todo, self._staffed = deque(blocks), time.monotonic()
        try:
            while self._todo or self._running:
                self._count_workers()
                while self._todo and len(self._running) < max(1, self._workers):
                    following = self._next_chunk()
                    self.started += sum(len(block.theta) for block in following)
                    self._submit(following, with_job=False)
                for future in wait(self._running, _POLL, FIRST_COMPLETED).done:
                    self._collect(future, receive)
                self._enforce_timeout()
        finally:  # however the loop ends, keep what has finished
            running, self._running = self._running, {}
            for future, chunk in running.items():
                arrived = future.done() and not future.cancelled() and not future.exception()
                if arrived and (report := future.result()) and report.outputs:
                    with suppress(Exception):  # the error that ended the loop is the one to show
                        receive(chunk.blocks[: len(report.outputs)], report)
            for future in running:
                self.backend.abandon(future)

    def _count_workers(self) -> None:
        now = time.monotonic()
        if now - self._counted >= _POLL:
            self._workers, self._counted = self.backend.capacity(), now
        if self._workers:
            self._staffed = now
        elif now - self._staffed > max(PATIENCE, self.timeout or 0):
            raise SimulatorError(f"The cluster had no workers for {now - self._staffed:.0f} s.")

    def _next_chunk(self) -> list[Block]:
        blocks = [self._todo.popleft()]
        if blocks[0].run < WATCHED_RUNS:  # what it shows may end the call
            return blocks
        count = min(
            self.backend.time_slice / self._seconds_a_block,
            len(self._todo) / max(1, self._workers) + 1,
            _VALUES_IN_CHUNK / (len(blocks[0].theta) * self.backend.job.simulator.outputs.size + 1),
        )
        # A block that was lost goes alone, so that a second loss can be laid at its door.
        while len(blocks) + 1 <= count and not (blocks[0].attempts or self._todo[0].attempts):
            blocks.append(self._todo.popleft())
        return blocks

    def _submit(self, blocks: list[Block], with_job: bool) -> None:
        try:
            future = self.backend.submit(blocks, with_job)
        except RuntimeError as error:
            raise SimulatorError(f"The executor accepts no more work: {error!r}") from error
        self._running[future] = _Chunk(blocks, with_job)

    def _collect(self, future: Future, receive: Receiver) -> None:
        chunk = self._running[future]
        if future.cancelled() or future.exception():
            self.backend.abandon(future)
            del self._running[future]
            cause = "it was cancelled" if future.cancelled() else repr(future.exception())
            return self._retry(chunk.blocks, cause)
        report: Report | None = future.result()
        done = len(report.outputs) if report else 0
        if report and done:
            receive(chunk.blocks[:done], report)
            self._seconds_a_block = max(sum(report.seconds) / done, 1e-6)
        self.backend.release(future)
        del self._running[future]
        if report is None:
            return self._submit(chunk.blocks, with_job=True)
        if report.error is None:
            return self._todo.extendleft(reversed(chunk.blocks[done:]))
        if isinstance(report.error, MemoryError):
            self._todo.extendleft(reversed(chunk.blocks[done + 1 :]))
            return self._retry([chunk.blocks[done]], "it ran out of memory")
        if isinstance(report.error, KeyboardInterrupt | UnsupportedModel):
            raise report.error
        message = f"The simulator failed {self._describe(chunk.blocks[done])}\n\n{report.traceback}"
        raise SimulatorError(message) from report.error

    def _enforce_timeout(self) -> None:
        if self.timeout is None:
            return
        now = time.monotonic()
        for future, chunk in list(self._running.items()):
            if not self._workers or (chunk.started is None and self.backend.has_started(future)):
                chunk.started = now
            allowed = self.timeout * max(len(block.theta) for block in chunk.blocks)
            allowed += self.backend.time_slice + chunk.with_job * self.backend.start_allowance
            if chunk.started and now - chunk.started > allowed and not future.done():
                self.backend.abandon(future)
                del self._running[future]
                self._retry(chunk.blocks, f"it passed the time-out of {self.timeout:g} s")

    def _retry(self, blocks: list[Block], cause: str) -> None:
        for block in reversed(blocks):
            block.attempts += 1
            if block.attempts == ATTEMPTS:
                raise SimulatorError(
                    f"A run was lost {ATTEMPTS} times {self._describe(block)}\nCause: {cause}. "
                    "Leaving it out would favour the parameters that are cheap to simulate."
                )
            self.retried += len(block.theta)
            self._todo.appendleft(block)

    def _describe(self, block: Block) -> str:
        job = self.backend.job
        theta = block.theta[0] if len(block.theta) == 1 else block.theta
        named = job.simulator.parameters.unpack(theta)
        values = ", ".join(
            f"{name}={value.tolist() if value.size <= 100 else value}"
            for name, value in named.items()
        )
        seed = block_seed(job.seed, block.run)
        return f"in run {block.run}, at {values}, with seed {seed} for np.random.default_rng."
