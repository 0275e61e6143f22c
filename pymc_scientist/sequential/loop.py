"""The one loop of rounds: fit, propose, simulate, validate.

A round's runs first score the likelihoods that were fitted before it, and then join the training
set, so holding them out costs no simulations.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.learning.protocols import Learner, Spec, TrainingSet
from pymc_scientist.learning.truncation import Truncation
from pymc_scientist.learning.validation import TELLING_RUNS, Validation
from pymc_scientist.problem.problem import Problem
from pymc_scientist.sequential.arrays import SideTerms, parameters_of, training_set
from pymc_scientist.simulation.engine import Runs

LAST_SHARE = 0.3  # of the budget; a round that starts within it may be the last


class Proposal(Protocol):
    """Decides how many runs the next round has, and where."""

    name: str  # under which a store keeps its rounds
    is_settled: bool = True  # whether its rounds have stopped closing in

    def size(self, problem: Problem, history: list[Runs]) -> int:
        """The runs of the next round; 0 ends the rounds."""
        ...

    def __call__(
        self,
        problem: Problem,
        fits: list[Any],
        data: TrainingSet,
        terms: SideTerms,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, Truncation | None]:
        """Parameters (count, parameters), and the region to train on from now on."""
        ...


@dataclass(frozen=True)
class Start:
    """The runs that are there before the first fit."""

    history: list[Runs]
    replays: Sequence[Runs] = ()  # already paid for, and taken as the next rounds
    truncation: Truncation | None = None  # that earlier rounds have left

    def holding_out(self, rounds: int) -> "Start":
        """With the last of the runs replayed in some rounds, a fifth in each, to validate on."""
        runs = Runs.join(self.history)
        cuts = len(runs) - len(runs) // 5 * np.arange(rounds, -1, -1)
        held = [runs[start:stop] for start, stop in pairwise(cuts)]
        return replace(self, history=[runs[: cuts[0]]], replays=[*held, *self.replays])


@dataclass(frozen=True)
class Outcome:
    """What the rounds leave."""

    fits: dict[str, Any]  # the leaders, the heaviest first, fitted in full to all the runs
    validation: Validation
    data: TrainingSet
    terms: SideTerms
    history: list[Runs]

    @property
    def spare_normalised(self) -> Any:
        """A rough fit that can give the evidence, if none of the leaders can."""
        # Summaries lead only when they have clearly beaten every density, which must then be off.
        if self.validation.rests_on_fallbacks or any(f.is_normalised for f in self.fits.values()):
            return None
        return self.validation.best_density


def run_rounds(
    problem: Problem,
    spec: Spec,
    learners: Sequence[Learner],
    proposal: Proposal,
    start: Start,
    rng: np.random.Generator,
    *,
    most_leaders: int | None = None,
) -> Outcome:
    """Spend the rest of the budget. Without held-out runs, the first learner that fits leads."""
    history, replays = list(start.history), list(start.replays)
    fallbacks = {learner.name for learner in learners if learner.is_fallback(spec)}
    validation = Validation([learner.name for learner in learners], fallbacks)
    data, terms = training_set(problem, spec, Runs.join(history), start.truncation, rng)
    rough: dict[str, Any] = {}

    def fit(chosen: Sequence[Learner], final: bool) -> dict[str, Any]:
        fits = {
            learner.name: learner.fit(data, rng, final=final, previous=rough.get(learner.name))
            for learner in (chosen if len(data) >= min(spec.size + 4, 15) else ())
        }
        return {name: fitted for name, fitted in fits.items() if fitted is not None}

    while replays or proposal.size(problem, history):
        count = 0 if replays else proposal.size(problem, history)
        is_first, left = not rough, problem.simulations_left
        is_last = len(replays) <= 1 and left <= max(count, LAST_SHARE * spec.simulations)
        is_lost = validation.rests_on_fallbacks and not proposal.is_settled
        fits = fit(_contenders(learners, spec, validation, is_first or is_lost, is_last), False)
        rough |= fits
        leaders = [fits[name] for name in validation.weights if name in fits and not is_first]
        theta, truncation = proposal(problem, leaders or [*fits.values()], data, terms, count, rng)
        runs = replays.pop(0) if replays else problem.run_round(theta, proposal.name)
        history.append(runs)
        if fits:
            validation = _validated(problem, validation, fits, runs, terms)
        data, terms = training_set(problem, spec, Runs.join(history), truncation, rng)

    by_name = {learner.name: learner for learner in learners}
    fits = fit([by_name[name] for name in validation.weights][:most_leaders], final=True)
    for learner in learners:  # with all the runs in, the leaders' assumptions may have failed
        fits = fits or fit([learner], final=True)
    if not fits:
        raise too_few_successes(history)
    return Outcome(fits, validation, data, terms, history)


def _contenders(
    learners: Sequence[Learner], spec: Spec, validation: Validation, is_open: bool, is_last: bool
) -> list[Learner]:
    """The learners to fit before a round: the leaders, and the others only while they may win."""
    is_open = is_open or is_last or 0 < validation.runs < TELLING_RUNS
    plainest = learners[0].name  # it may start slowly, so is never left out for good
    names = {learner.name for learner in learners if is_open} | {plainest}
    names = (names - validation.outclassed) | set(validation.weights)
    if is_last:
        names |= {plainest} | {learner.name for learner in learners if learner.starts_slowly(spec)}
    return [learner for learner in learners if learner.name in names or learner.is_quick(spec)]


def too_few_successes(history: list[Runs]) -> UnsupportedModel:
    """The refusal of runs that leave nothing to learn from."""
    runs = Runs.join(history)
    return UnsupportedModel(
        f"{(~runs.ok).sum():,} of {len(runs):,} simulations failed, and the rest are too few "
        "or too alike to learn from. Raise `simulations`, or keep the prior to values where the "
        "simulator works."
    )


def _validated(
    problem: Problem, validation: Validation, fits: dict[str, Any], runs: Runs, terms: SideTerms
) -> Validation:
    """Fits are judged only where they were trained."""
    parameters, judged = parameters_of(problem, runs.theta), runs.ok
    if terms.truncation is not None:
        judged = judged & terms.truncation.near(parameters.unconstrained, judged, TELLING_RUNS)
    return validation.after(fits, parameters[judged], runs.summaries[judged])
