"""Which model an estimator was trained for, and how it recognises that model again."""

from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any
from weakref import WeakSet

import numpy as np
import pymc as pm

from pymc_scientist.base.archive import stored
from pymc_scientist.problem.compiled import Source
from pymc_scientist.problem.emulated import SolverProblem
from pymc_scientist.problem.fingerprint import settings_digests, source_digest
from pymc_scientist.problem.problem import Problem
from pymc_scientist.problem.solvers import Solvers
from pymc_scientist.results.datatree import Spending
from pymc_scientist.simulation.identity import ACCEPTING, Fingerprint, agree, other_shapes
from pymc_scientist.simulation.worker import Block, Job, run_chunk

_LONGEST_REPLAY = 60.0  # seconds; a slower simulator is known by its fingerprint alone


@stored("provenance")
@dataclass
class Provenance:
    """The training call, its data, and a description of its model."""

    method: str
    seconds: float
    spending: Spending
    var_names: list[str]
    data: np.ndarray  # (outputs,), the raw observed data
    summaries: np.ndarray  # (summaries,), of those data
    has_summary: bool  # whether the user gave one, which a file cannot hold
    model: dict[str, Any]
    libraries: str
    witness: tuple[int, np.ndarray, np.ndarray] | None  # a seed, and run 0 from it

    @classmethod
    def of(cls, problem: Problem, method: str, seconds: float, spending: Spending) -> "Provenance":
        fingerprint = problem.fingerprint or problem.source.fingerprint()
        self = cls(
            method,
            seconds,
            spending,
            problem.var_names,
            problem.structure.data_matrix(problem.data)[0],
            problem.observed,
            problem.summary.is_users,
            problem.source.identity().describe() | {"fingerprint": fingerprint.describe()},
            _libraries(),
            spending.first_run,
        )
        self._same_prior.add(problem.source)
        self._replayed.add(problem.source)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, WeakSet)}

    @cached_property
    def _same_prior(self) -> WeakSet[Source]:
        return WeakSet()

    @cached_property
    def _replayed(self) -> WeakSet[Source]:
        return WeakSet()

    def require_same_model(self, problem: Problem) -> None:
        """Refuse any other prior, ``pm.Data`` setting or simulator.

        For a model that it has met before, this only reads the simulator's code and settings.
        """
        if problem.source not in self._same_prior:
            _refuse_for(problem.source.identity().difference(self.model))
            self._same_prior.add(problem.source)
        self.require_same_simulator(problem)

    def require_same_simulator(self, problem: Problem) -> None:
        """Refuse another simulator, whatever the prior. A new model costs one or two replays."""
        source, fingerprint = problem.source, problem.source.fingerprint(self.model)
        _refuse_for(other_shapes(source.simulator, self.model))
        if "fingerprint" not in self.model:
            self._require_same_source(problem, fingerprint)
        elif edits := fingerprint.edits(self.model["fingerprint"]):
            _refuse_for(f"its simulator is different, in {edits}", edited=True)
        elif source not in self._replayed:
            self._require_same_run(problem, fingerprint)
        if source not in self._replayed:
            self.model["fingerprint"] = fingerprint.describe()
            self._replayed.add(source)

    def solver_problem(self, model: pm.Model) -> SolverProblem:
        """The problem of a model whose solvers have the outputs that the emulated ones had."""
        solvers = Solvers(model, self.var_names)
        layout = solvers.layout({name: shape for name, shape, _ in self.model["outputs"]})
        if layout is None or not solvers.each:
            _refuse_for("its solvers have other outputs")
        assert layout is not None
        return SolverProblem(solvers, layout)

    def accept_edit(self, problem: Problem) -> None:
        """Take the model's present simulator as the one that made the training runs."""
        identity, fingerprint = (
            problem.source.identity(),
            problem.source.fingerprint(self.model),
        )
        _refuse_for(identity.difference(self.model))
        self.model |= {"source": identity.source, "fingerprint": fingerprint.describe()}
        self.witness = None  # a valid edit may still draw its random numbers in another order

    def _require_same_source(self, problem: Problem, fingerprint: Fingerprint) -> None:
        """For files that hold no fingerprint, but only a coarse digest of the code."""
        structure, simulator = problem.structure, problem.source.simulator
        for name, digest in settings_digests(structure).items():
            if f"the pm.Data {name!r}" in fingerprint.items and digest != self.model[
                "settings"
            ].get(name):
                _refuse_for(f"the pm.Data {name!r} had other values")
        same_source = source_digest(structure, simulator.function) == self.model["source"]
        if same_source and not simulator.has_black_box and self.libraries != _libraries():
            return  # other versions may draw other random numbers from the same graph
        repeats = self._require_same_run(problem, fingerprint)
        # The coarse digest takes in counters too, and the witness of a graph is many runs.
        excused = fingerprint.state or not simulator.has_black_box
        if not same_source and not (excused and repeats):
            _refuse_for("its simulator is different", edited=True)

    def _require_same_run(self, problem: Problem, fingerprint: Fingerprint) -> bool:
        """Refuse if the witness now has another output. Returns whether it could be repeated."""
        if self.witness is None or self.spending.first_run_seconds > _LONGEST_REPLAY:
            return False
        seed, theta, outputs = self.witness
        job = Job(problem.source.simulator, seed, (), fingerprint.code)
        usual = outputs if self.spending.first_outputs is None else self.spending.first_outputs

        def replay() -> np.ndarray | None:
            report = run_chunk(job, [Block(0, 0, theta)], 0, False)
            fingerprint.state |= report.altered
            if report.error is not None and not isinstance(report.error, Exception):
                raise report.error
            return None if report.error else report.outputs[0]  # it may not run on this machine

        first = replay()
        if first is None or agree(first, outputs, usual):
            return first is not None
        second = replay()
        if second is not None and agree(second, first, usual):
            _refuse_for("its simulator is different, as a replayed run shows", edited=True)
        return False


def _refuse_for(reason: str | None, *, edited: bool = False) -> None:
    if reason is not None:
        raise ValueError(
            f"This estimator was trained for another model: {reason}. "
            f"Train a new one.{f' {ACCEPTING}' * edited}"
        )


def _libraries() -> str:
    return " ".join(map(version, ("numpy", "scipy", "pytensor", "pymc", "pymc-scientist")))
