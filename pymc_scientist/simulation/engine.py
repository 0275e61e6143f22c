"""The one route from a method to its simulations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from pymc_scientist.base.progress import Advance
from pymc_scientist.base.validation import require_memory
from pymc_scientist.errors import PendingSimulations, UnsupportedModel
from pymc_scientist.numerics.typicality import rows_wanted
from pymc_scientist.simulation.dispatch import Dispatcher
from pymc_scientist.simulation.ledger import Ledger, Request
from pymc_scientist.simulation.seeds import WATCHED_RUNS, WatchedRun, check_randomness
from pymc_scientist.simulation.worker import Block, Report, Simulator

_FAILURES_KEPT = 10_000
_HOPELESS = 10_000  # runs without one success, after which a call gives up
_VALUES_IN_BLOCK = 2**20
_FIRST_BATCH = 8  # runs in the first batch of a black box, which a later call replays
_OUTPUTS_KEPT = 32


@dataclass
class Runs:
    """Simulations and where their parameters came from.

    Attributes
    ----------
    theta : ndarray, shape (n, parameters)
    summaries : ndarray, shape (n, summaries)
        The row of a failed run is NaN.
    proposal : str
        ``"prior"``, ``"table"`` for a table from elsewhere, or the name that the method gave.
    log_proposal : ndarray, shape (n,)
        The log of the proposal's density over the prior's, up to a constant; NaN if unknown.
    gaps : ndarray, shape (n, missing values)
        What each run gave where the observed data are missing.
    """

    theta: np.ndarray
    summaries: np.ndarray
    proposal: str
    log_proposal: np.ndarray
    gaps: np.ndarray

    def __len__(self) -> int:
        return len(self.theta)

    def __getitem__(self, rows: np.ndarray | slice) -> "Runs":
        theta, summaries = self.theta[rows], self.summaries[rows]
        return Runs(theta, summaries, self.proposal, self.log_proposal[rows], self.gaps[rows])

    @property
    def ok(self) -> np.ndarray:
        """Which runs succeeded, shape (n,)."""
        return ~np.isnan(self.summaries[:, 0])

    @classmethod
    def join(cls, parts: "list[Runs]") -> "Runs":
        """Several rounds as one, for methods to which the proposal does not matter."""
        theta = np.vstack([part.theta for part in parts])
        summaries = np.vstack([part.summaries for part in parts])
        gaps = np.vstack([part.gaps for part in parts])
        return cls(theta, summaries, "mixed", np.full(len(theta), np.nan), gaps)


@dataclass
class Tally:
    """What a call has spent."""

    charged: int = 0
    seen: int = 0
    reused: int = 0
    replayed: int = 0
    failed: int = 0
    failed_theta: list[np.ndarray] = field(default_factory=list)
    earliest: list[np.ndarray] = field(default_factory=list)  # summaries of successful runs
    latest: list[np.ndarray] = field(default_factory=list)
    first_run: tuple[int, np.ndarray, np.ndarray] | None = None  # its seed, parameters, outputs
    first_run_seconds: float = 0.0
    first_outputs: list[np.ndarray] = field(default_factory=list)  # raw, to show their spread
    varies: bool = False  # whether any two successful runs had different summaries

    def remember(self, summaries: np.ndarray) -> None:
        """Keep a bounded sample, against which the observed data will be judged."""
        if len(summaries) and not self.varies:
            first = next((part[0] for part in self.earliest if len(part)), summaries[0])
            self.varies = not np.allclose(summaries, first, rtol=1e-14, atol=0)
        half = rows_wanted(summaries.shape[1]) // 2
        room = half - sum(map(len, self.earliest))
        self.earliest += [summaries[:room].copy()] if room else []
        self.latest = [np.vstack([*self.latest, summaries[room:][-half:]])[-half:]]


class Engine:
    """Makes or reads back the runs of requests, within a budget.

    Parameters
    ----------
    simulator : Simulator
    summarise : callable
        Maps raw outputs (n, outputs) to (n, summaries).
    ledger : Ledger
    dispatcher : Dispatcher or None
        None where the runs are made outside this program.
    budget : int or None
    advance : callable
        Moves the progress bar.
    """

    def __init__(
        self,
        simulator: Simulator,
        summarise: Callable[[np.ndarray], np.ndarray],
        ledger: Ledger,
        dispatcher: Dispatcher | None,
        budget: int | None,
        advance: Advance,
    ) -> None:
        self.simulator, self.summarise, self.ledger = simulator, summarise, ledger
        self.dispatcher, self.budget, self.advance = dispatcher, budget, advance
        self.tally = Tally()
        self.missing = np.zeros(simulator.outputs.size, bool)  # outputs that the data lack
        self.note_altered: Callable[[set[str]], None] = lambda items: None
        self.check_watched: Callable[..., None] = check_randomness
        self._width = summarise(np.empty((0, simulator.outputs.size))).shape[1]
        self._watched: dict[int, WatchedRun] = {}

    @property
    def remaining(self) -> int:
        """Runs left in the budget."""
        return 2**62 if self.budget is None else max(0, self.budget - self.tally.charged)

    @property
    def workers(self) -> int:
        """How many runs can be made at once, as far as is known."""
        return 1 if self.dispatcher is None else max(1, self.dispatcher.backend.workers())

    def admit(self, count: int) -> None:
        """Refuse a request that passes the budget or the free memory."""
        if count > self.remaining:
            raise ValueError(
                f"The method asked for {count:,} more simulations, "
                f"and {self.remaining:,} of {self.budget:,} are left."
            )
        width = self.simulator.parameters.size + self._width + 4
        require_memory(2 * count * width, f"{count:,} simulations")

    def fulfil(self, request: Request) -> Runs:
        """Read the finished runs of a request from the store, and make the others."""
        summaries = np.empty((len(request.runs), self._width))
        gaps = np.empty((len(request.runs), self.missing.sum()))
        store, rows = self.ledger.store, np.flatnonzero(request.finished)
        step = max(1, _VALUES_IN_BLOCK // max(1, self.simulator.outputs.size))
        for start in range(0, len(rows), step):
            assert store is not None
            part = rows[start : start + step]
            outputs = store.results(request.runs[part])[0]
            summaries[part], gaps[part] = self._summaries(outputs), outputs[:, self.missing]
        self.tally.reused += len(rows)
        self.advance(len(rows) * request.charged)

        def receive(blocks: list[Block], report: Report) -> None:
            sizes = np.array([len(block.theta) for block in blocks])
            rows = np.concatenate([np.arange(b.row, b.row + len(b.theta)) for b in blocks])
            outputs = np.concatenate(report.outputs[: len(blocks)])
            self.note_altered(report.altered)
            if store is not None:
                seconds = np.repeat(report.seconds[: len(blocks)] / sizes, sizes)
                store.save(request.runs[rows], outputs, seconds, np.repeat(sizes, sizes))
            self._watch(blocks, report)
            summaries[rows], gaps[rows] = self._summaries(outputs), outputs[:, self.missing]
            self.advance(len(rows))

        if missing := len(request.runs) - len(rows):
            if self.dispatcher is None:
                raise PendingSimulations(
                    f"{missing:,} runs are waiting. Simulate those in `pms.Store(path).pending()`, "
                    "give the outputs to its `tell`, and repeat this call."
                )
            self.dispatcher.run(self._blocks(request), receive)
        log_proposal = request.log_proposal
        if request.proposal == "prior":
            log_proposal = np.zeros(len(summaries))
        runs = Runs(request.theta, summaries, request.proposal, log_proposal, gaps)
        self.count(runs, request.charged)
        return runs

    def _summaries(self, outputs: np.ndarray) -> np.ndarray:
        kept = self.tally.first_outputs
        kept += list(outputs[: _OUTPUTS_KEPT - len(kept)].copy())
        return self.summarise(outputs)

    def _blocks(self, request: Request) -> Iterator[Block]:
        """Cut the missing runs into blocks. The cuts depend on the request alone."""
        size, runs = 1, request.runs
        if not self.simulator.runs_singly:
            size = int(np.clip(len(runs) // 8, 32, 4096)) if self.simulator.has_black_box else 2**14
            size = max(1, min(size, _VALUES_IN_BLOCK // max(1, self.simulator.outputs.size)))
        opens = (np.arange(len(runs)) % size == 0) | (runs <= WATCHED_RUNS)
        opens |= self.simulator.has_black_box & (runs == WATCHED_RUNS + _FIRST_BATCH)
        opens[1:] |= (np.diff(runs) != 1) | (request.finished[1:] != request.finished[:-1])
        starts = np.flatnonzero(opens).tolist()
        for start, stop in zip(starts, [*starts[1:], len(runs)], strict=True):
            if not request.finished[start]:
                yield Block(int(runs[start]), start, request.theta[start:stop])

    def replay(self, first_run: int, theta: np.ndarray) -> np.ndarray:
        """Make one block of runs again, outside the budget, and return its raw outputs."""
        assert self.dispatcher is not None
        outputs: list[np.ndarray] = []

        def receive(blocks: list[Block], report: Report) -> None:
            self.note_altered(report.altered)
            self._watch(blocks, report)
            outputs.extend(report.outputs)

        self.dispatcher.run([Block(first_run, 0, theta)], receive)
        self.tally.replayed += len(theta)
        return outputs[0]

    def _watch(self, blocks: list[Block], report: Report) -> None:
        watched_blocks = blocks if report.snapshots else ()
        for block, outputs, seconds in zip(
            watched_blocks, report.outputs, report.seconds, strict=False
        ):
            if block.run not in report.snapshots or block.run in self._watched:
                continue
            self._watched[block.run] = WatchedRun(
                block.theta, outputs[:, ~self.missing], *report.snapshots[block.run]
            )
            if block.run == 0:
                self.tally.first_run = (self.ledger.seed, block.theta, outputs)
                self.tally.first_run_seconds = seconds
            watched = list(self._watched.values())
            if len(watched) == WATCHED_RUNS:
                self.check_watched(*watched)

    def count(self, runs: Runs, charged: bool) -> None:
        """Add runs to the tally, and if ``charged`` to what the budget has paid for."""
        tally = self.tally
        failed = runs.theta[np.isnan(runs.summaries).any(1)]
        tally.failed_theta.append(failed[: max(0, _FAILURES_KEPT - tally.failed)])
        tally.failed += len(failed)
        tally.seen += len(runs)
        tally.remember(runs.summaries[~np.isnan(runs.summaries).any(1)])
        tally.charged += min(len(runs), self.remaining) * charged
        if tally.seen >= _HOPELESS:
            self.require_success()

    def require_success(self) -> None:
        """Refuse to go on if every run so far has failed."""
        if 0 < self.tally.seen == self.tally.failed:
            raise UnsupportedModel(
                f"All {self.tally.seen:,} simulations failed: their output or its summary held "
                "NaN or inf. Check the simulator, and that the prior covers values where it works."
            )
