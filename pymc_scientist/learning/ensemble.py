"""Several learners' likelihoods as one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.learning.protocols import Likelihood, Parameters


@stored("ensemble")
@dataclass(frozen=True, repr=False)
class Ensemble(Likelihood):
    """The weighted geometric mean of its members, in which their errors partly cancel."""

    members: dict[str, Likelihood]
    weights: np.ndarray  # (members,), summing to one

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        logs = [member.log_prob(parameters, x) for member in self.members.values()]
        return np.tensordot(self.weights, logs, 1)

    @property
    def terms(self) -> int:
        return max(member.terms for member in self.members.values())

    def with_modules(self, **modules: Any) -> None:
        for member in self.members.values():
            member.with_modules(**modules)


def weighted_members(likelihood: Likelihood) -> list[tuple[float, Likelihood]]:
    """The members of an ensemble with their weights; any other likelihood is its own member."""
    if isinstance(likelihood, Ensemble):
        return list(zip(likelihood.weights, likelihood.members.values(), strict=True))
    return [(1.0, likelihood)]
