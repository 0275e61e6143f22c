"""What a study remembers, and the file that keeps it."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pymc_scientist.base.archive import read_archive, stored, write_archive
from pymc_scientist.base.locking import locked
from pymc_scientist.science.history import History, Record
from pymc_scientist.science.learned import DesignRuns


@stored("proposal")
@dataclass
class Proposal:
    """One call of the proposer: what it was given, and what came of it."""

    records: int
    beliefs: dict[str, Any]  # the table, as `DataFrame.to_dict("tight")` gives it
    report: str
    accepted: list[str] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)  # name -> reason


@stored("pending_design")
@dataclass(eq=False)
class PendingDesign:
    """A design that was asked for, and whether it is meant to test the leading hypothesis."""

    design: dict[str, np.ndarray]
    is_probe: bool = False


@stored("joined_records")
@dataclass(eq=False)
class JoinedRecords:
    """Any number of records in a few arrays, so that saving does not slow down as they grow."""

    joined: Record
    rows: dict[str, np.ndarray]  # by name, how many rows each record has

    @classmethod
    def of(cls, records: list[Record]) -> "JoinedRecords":
        joined, values = History(records).joined, [r.design | r.observation for r in records]
        return cls(joined, {k: np.array([len(own[k]) for own in values]) for k in values[0]})

    def split(self) -> list[Record]:
        joined = self.joined.design | self.joined.observation
        parts = {k: np.split(joined[k], np.cumsum(rows)[:-1]) for k, rows in self.rows.items()}
        groups = (self.joined.design, self.joined.observation)
        return [
            Record(*({name: parts[name][k] for name in group} for group in groups))
            for k in range(len(next(iter(self.rows.values()))))
        ]


@stored("study_state")
@dataclass
class StudyState:
    """All of a study that is not code."""

    names: list[str]
    methods: dict[str, str]
    default_method: str
    prior: dict[str, float]
    seed: int
    records: list[Record] = field(default_factory=list)
    scores: dict[str, list[tuple[float, ...]]] = field(default_factory=dict)
    probabilities: dict[str, dict[str, float]] = field(default_factory=dict)  # by record count
    proposals: list[Proposal] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # labels that no model gives
    pending: list[PendingDesign] = field(default_factory=list)
    probes: list[int] = field(default_factory=list)  # the records that were made as tests
    runs: dict[str, list[DesignRuns]] = field(default_factory=dict)  # a black box's, by record
    design_runs: dict[str, list[DesignRuns]] = field(default_factory=dict)  # and by question
    simulators: dict[str, dict[str, Any]] = field(default_factory=dict)  # that made them
    joined: JoinedRecords | None = None  # in a file, this stands for `records`

    def forget(self, name: str) -> None:
        """Drop all that was simulated for a hypothesis."""
        for kept in (self.scores, self.runs, self.design_runs, self.simulators):
            kept.pop(name, None)


class StudyFile:
    """Saves a study, unless that would overwrite experiments that it does not know of."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._progress = Path(path).absolute(), (0, 0)

    def read(self) -> StudyState:
        state = self._on_disk()
        self._progress = _progress(state)
        if state.joined is None:
            return state
        return replace(state, records=state.joined.split(), joined=None)

    def _on_disk(self) -> StudyState:
        if self.path.is_dir():
            raise ValueError(f"{self.path} is a folder, such as a store, and not a study's file.")
        state = read_archive(self.path)
        if not isinstance(state, StudyState):
            raise ValueError(
                f"{self.path} does not hold a study. `pms.load` opens estimators and priors."
            )
        if not all(isinstance(record, Record) for record in state.records):
            raise ValueError(f"{self.path} is damaged: its records cannot be read.")
        return state

    def write(self, state: StudyState) -> None:
        if state.records:
            state = replace(state, records=[], joined=JoinedRecords.of(state.records))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with locked(f"{self.path}.lock", timeout=60):
            if self.path.exists() and _progress(self._on_disk()) != self._progress:
                raise RuntimeError(f"Another study has added to {self.path}. Load it again.")
            write_archive(self.path, state)
        self._progress = _progress(state)


def _progress(state: StudyState) -> tuple[int, int]:
    """How many experiments are made, and how many are pending."""
    made = state.records if state.joined is None else next(iter(state.joined.rows.values()))
    return len(made), len(state.pending)
