"""Rounds of solves that close in on the posterior, and a last one that tests the emulators.

Two searches share the solves. The careful one believes the emulators' means, so it descends quickly
into one basin, and it gives the answer. The bold one also goes where an error of the emulators
could hide a good fit, so it finds other modes, and better ones.
"""

from copy import copy
from dataclasses import dataclass

import numpy as np

from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.emulated import SolverProblem
from pymc_scientist.sequential.emulation import Search, Verdict
from pymc_scientist.sequential.loop import too_few_successes
from pymc_scientist.simulation.engine import Runs
from pymc_scientist.simulation.seeds import require_repeated


@dataclass(frozen=True)
class Schedule:
    """How a budget of solves is spent."""

    prior_share: float = 0.2
    test_share: float = 0.08
    most_tests: int = 60
    most_rounds: int = 16
    fewest_steps: int = 8  # of refitting and narrowing, which a table needs as much as new solves
    power: float = 0.5  # doubles the variance, which covers the posterior's tails
    bold_power: float = 0.3
    careful_gain: float = 2.0  # nats, enough to average over small errors in full

    def first(self, budget: int, inputs: int, batch: int) -> int:
        """The solves from the prior."""
        wanted = max(int(self.prior_share * budget), inputs + 5)
        return min(_rounded_up(wanted, batch), max(wanted, budget // 2))

    def tests(self, budget: int, batch: int) -> int:
        """The solves that are kept for the last round."""
        wanted = int(np.clip(self.test_share * budget, 8, self.most_tests))
        return min(_rounded_up(wanted, batch), max(wanted, budget // 4))

    def steps(self, solves: int, batch: int) -> list[int]:
        """The solves after each step, which are none or a whole number of batches."""
        batches = -(-solves // batch)
        rounds = min(self.most_rounds, batches, max(1, solves // 3))
        sizes = np.zeros(max(rounds, self.fewest_steps), int)
        if rounds:
            ends = np.minimum(batch * (np.arange(rounds + 1) * batches // rounds), solves)
            sizes[(2 * np.arange(rounds) + 1) * len(sizes) // (2 * rounds)] = np.diff(ends)
        return sizes.tolist()

    def bold_share(self, progress: list[float], steps_left: int) -> float:
        """Of a round: more once the careful search's log evidence has stalled; none at the end."""
        if steps_left <= 2:
            return 0.0
        has_stalled = len(progress) > 2 and progress[-1] < max(progress[:-2]) + 1
        return 0.6 if has_stalled else 0.25


def _rounded_up(count: int, batch: int) -> int:
    return -(-count // batch) * batch


def _blended(parts: list[tuple[float, GaussianMixture]]) -> GaussianMixture:
    weights = np.concatenate([share * part.weights for share, part in parts])
    means, roots = zip(*((part.means, part.roots) for _, part in parts), strict=True)
    return GaussianMixture(weights / weights.sum(), np.vstack(means), np.vstack(roots))


def first_solves(problem: SolverProblem, wanted: int, inputs: int) -> list[Runs]:
    """The table, what a store holds, and enough solves from the prior to fit to."""
    history = [] if problem.table is None else [problem.table]
    count = min(max(wanted - sum(map(len, history)), 2), problem.simulations_left)
    if count:
        history.append(runs := problem.prior_runs(count))
        if count > 1:  # the engine cannot watch runs that a store or another program made
            require_repeated(runs.theta[:2], runs.summaries[:2])
    history += problem.earlier_runs(20_000)
    while sum(runs.ok.sum() for runs in history) < inputs + 4:
        if not problem.simulations_left:
            raise too_few_successes(history)
        history.append(problem.prior_runs(min(max(wanted // 2, 2), problem.simulations_left)))
    return history


def run_search(
    problem: SolverProblem, batch: int, rng: np.random.Generator
) -> tuple[Search, GaussianMixture, Verdict]:
    """Spend the budget. Returns the final search, a density that covers it, and its test."""
    schedule, budget, inputs = Schedule(), problem.simulations_left, problem.most_inputs
    history = first_solves(problem, schedule.first(budget, inputs, batch), inputs)
    tests = min(schedule.tests(budget, batch), problem.simulations_left)
    tests = tests if tests > 2 else 0
    steps = schedule.steps(problem.simulations_left - tests, batch)
    careful = Search(problem, history, schedule.careful_gain, rng)
    bold = copy(careful)
    bold.most_gain = np.inf
    prior = GaussianMixture.fit(problem.prior_points(1000, rng), np.ones(1000), 1, rng)

    def guide(own: Search, other: Search) -> GaussianMixture | None:
        if own.cover is None:
            return None
        return _blended([(0.7, own.cover), (0.2, other.cover or prior), (0.1, prior)])

    progress = []
    for step, count in enumerate(steps):
        careful.advance(schedule.power, guide(careful, bold))
        progress.append(careful.log_evidence)
        exploring = int(schedule.bold_share(progress, len(steps) - step) * count + rng.random())
        parts = [careful.proposals(count - exploring)]
        if exploring or not count:
            bold.advance(schedule.bold_power, guide(bold, careful))
            parts.append(bold.least_known(exploring))
        if count:
            history.append(problem.run_round(np.vstack(parts), "emulate"))
    careful.advance(1.0, guide(careful, bold))
    cover = guide(careful, bold)
    assert cover is not None
    return careful, cover, careful.test(tests)
