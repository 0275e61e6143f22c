"""Numbering the runs that a call asks for, and finding those that a store already holds.

A run's number fixes its seed. There are three kinds of request, each reused in its own way:

- ``prior``: all calls read the store's prior runs from the start, and add to them at the end.
- ``round``: a repeated call gets its own rounds back in order; a new call may inherit them.
- ``given``: parameters of unknown origin, matched by value.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_scientist.simulation.store import PENDING, Store

PriorDraws = Callable[[int, int], np.ndarray]  # position in the stream, count -> parameters


@dataclass
class Request:
    """Runs to be made or read back. Each array has one entry a run."""

    runs: np.ndarray
    theta: np.ndarray
    finished: np.ndarray
    log_proposal: np.ndarray
    proposal: str
    charged: bool = True  # whether it counts towards the budget


class Ledger:
    """Without a store every run is new."""

    store: Store | None = None

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._runs = self._prior_runs = 0

    def prior(self, count: int, draw: PriorDraws) -> Request:
        self._prior_runs += count
        return self.round(draw(self._prior_runs - count, count), "prior", np.full(count, np.nan))

    def given(self, theta: np.ndarray) -> Request:
        return self.round(theta, "given", np.full(len(theta), np.nan))

    def round(self, theta: np.ndarray, proposal: str, log_proposal: np.ndarray) -> Request:
        runs = np.arange(self._runs, self._runs + len(theta))
        self._runs += len(theta)
        return Request(runs, theta, np.zeros(len(theta), bool), log_proposal, proposal)

    def earlier(self, limit: int, proposals: Sequence[str] | None) -> list[Request]:
        return []


class StoredLedger(Ledger):
    """The ledger of one call, named by ``key``, on a store."""

    store: Store

    def __init__(self, store: Store, key: str, method: str, data: str) -> None:
        super().__init__(store.about["seed"])
        self.store, self._data = store, data
        with store.transaction() as database:
            database.execute(
                "INSERT OR IGNORE INTO calls"
                " VALUES (NULL, ?, ?, ?, (SELECT coalesce(max(id), 0) FROM rounds))",
                (key, method, data),
            )
        [(self._call, self._rounds_before)] = store.query(
            "SELECT id, rounds_before FROM calls WHERE key = ?", key
        )
        self._own_rounds = deque(self._spans("kind = 'round' AND call = ?", self._call))
        self._stored_prior = self._numbers("kind = 'prior'")

    def _spans(self, condition: str, *values: object) -> list[tuple[np.ndarray, str, str]]:
        rows = self.store.query(
            "SELECT first_run, size, proposal, data FROM rounds JOIN calls ON call = calls.id"
            f" WHERE {condition} ORDER BY rounds.id",
            *values,
        )
        return [(np.arange(first, first + size), name, data) for first, size, name, data in rows]

    def _numbers(self, condition: str, *values: object) -> np.ndarray:
        return np.concatenate([np.arange(0), *(s[0] for s in self._spans(condition, *values))])

    def _read(self, runs: np.ndarray, proposal: str, charged: bool = True) -> Request:
        theta, log_proposal, status = self.store.requests(runs)
        return Request(runs, theta, status != PENDING, log_proposal, proposal, charged)

    def _add(self, kind: str, theta: np.ndarray) -> np.ndarray:
        return self.store.add_round(self._call, kind, kind, theta, np.full(len(theta), np.nan))

    def prior(self, count: int, draw: PriorDraws) -> Request:
        start, self._prior_runs = self._prior_runs, self._prior_runs + count
        runs = self._stored_prior[start : start + count]
        if missing := count - len(runs):
            runs = np.r_[runs, self._add("prior", draw(start + len(runs), missing))]
        return self._read(runs, "prior")

    @cached_property
    def _unclaimed(self) -> dict[bytes, deque[int]]:
        runs, by_value = self._numbers("kind = 'given'"), defaultdict(deque)  # type: ignore[var-annotated]
        for run, row in zip(runs, self.store.requests(runs)[0], strict=True):
            by_value[row.tobytes()].append(run)
        return by_value

    def given(self, theta: np.ndarray) -> Request:
        matches = (self._unclaimed.get(row.tobytes()) for row in theta)
        runs = np.array([match.popleft() if match else -1 for match in matches], int)
        if (new := runs < 0).any():
            runs[new] = self._add("given", theta[new])
        return self._read(runs, "given")

    def round(self, theta: np.ndarray, proposal: str, log_proposal: np.ndarray) -> Request:
        if self._own_rounds:  # the stored values win: another machine may round differently
            runs, proposal, _ = self._own_rounds.popleft()
        else:
            runs = self.store.add_round(self._call, "round", proposal, theta, log_proposal)
        return self._read(runs, proposal)

    def earlier(self, limit: int, proposals: Sequence[str] | None) -> list[Request]:
        """Rounds aimed at the same data are charged to the budget; all other runs are free."""
        before = f"rounds.id <= {self._rounds_before}"
        spans = self._spans(f"kind = 'round' AND {before}")
        spans.sort(key=lambda span: span[2] != self._data)
        spans.append(
            (self._numbers(f"kind = 'prior' AND {before}")[self._prior_runs :], "prior", "")
        )
        requests = []
        for runs, proposal, data in spans:
            if proposals is not None and proposal not in proposals:
                continue
            request = self._read(runs[:limit], proposal, charged=data == self._data)
            # The finished part of a round would favour the runs that finish soonest.
            if len(request.runs) and (request.charged or request.finished.all()):
                requests.append(request)
                limit -= len(request.runs)
        return requests
