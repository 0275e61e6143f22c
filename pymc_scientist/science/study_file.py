"""What a study remembers, and the file that keeps it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from pymc_scientist.base.archive import read_archive, stored, write_archive
from pymc_scientist.science.history import Record


@stored("proposal")
@dataclass
class Proposal:
    """One call of the proposer: what it was given, and what came of it."""

    records: int
    beliefs: dict[str, Any]  # the table, as `DataFrame.to_dict("tight")` gives it
    report: str
    accepted: list[str] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)  # name -> reason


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
    scores: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    probabilities: dict[str, dict[str, float]] = field(default_factory=dict)  # by record count
    proposals: list[Proposal] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # labels that no model gives


class StudyFile:
    """Saves a study, unless that would overwrite observations that it does not hold."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._records = Path(path).absolute(), 0

    def read(self) -> StudyState:
        state = self._on_disk()
        self._records = len(state.records)
        return state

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
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{self.path}.lock", timeout=60):
            if self.path.exists() and len(self._on_disk().records) != self._records:
                raise RuntimeError(f"Another study has added to {self.path}. Load it again.")
            write_archive(self.path, state)
        self._records = len(state.records)
