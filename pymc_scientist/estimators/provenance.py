"""Which model an estimator was trained for, and how it recognises that model again."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.problem.problem import Problem
from pymc_scientist.results.datatree import Spending
from pymc_scientist.simulation.identity import agree
from pymc_scientist.simulation.worker import Block, Job, run_chunk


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
        identity, witness = problem.compiled.identity(), spending.first_run
        if not identity.simulator.has_black_box:  # then many runs cost nothing
            theta = identity.probes[:32]
            witness = (0, theta, _replay(problem, 0, theta))
        return cls(
            method,
            seconds,
            spending,
            problem.var_names,
            problem.structure.data_matrix(problem.data)[0],
            problem.observed,
            problem.summary.is_users,
            identity.describe(),
            _libraries(),
            witness,
        )

    def require_same_model(self, problem: Problem) -> None:
        """Refuse any other prior, ``pm.Data`` setting or simulator."""
        identity = problem.compiled.identity()
        reason = identity.difference(self.model)
        if reason is None and not self._same_simulator(problem, identity.source):
            reason = "its simulator is different"
        if reason is not None:
            raise ValueError(
                f"This estimator was trained for another model: {reason}. Train a new one."
            )

    def _same_simulator(self, problem: Problem, source: str) -> bool:
        # The same code vouches for a black box, whose replay may be costly, and for a graph
        # under other library versions, which may draw other random numbers.
        trust_code = problem.compiled.simulator.has_black_box or self.libraries != _libraries()
        if trust_code and source == self.model["source"]:
            return True
        if self.witness is None:
            return False
        seed, theta, outputs = self.witness
        return agree(_replay(problem, seed, theta), outputs)


def _libraries() -> str:
    return " ".join(map(version, ("numpy", "scipy", "pytensor", "pymc", "pymc-scientist")))


def _replay(problem: Problem, seed: int, theta: np.ndarray) -> np.ndarray:
    report = run_chunk(Job(problem.compiled.simulator, seed, ()), [Block(0, 0, theta)], 0, False)
    if report.error is not None:
        raise report.error
    return report.outputs[0]
