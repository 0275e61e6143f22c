"""Rounds that focus on the data, in which rival likelihoods are judged on runs that they never saw.

Each round draws from the leaders' flattened posteriors, so where those disagree the runs go to
all their answers. A round's runs first score the candidates that were fitted before it, and then
join the pool: holding them out costs no simulations.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pymc_scientist.estimators.candidate import Candidate, Pool
from pymc_scientist.estimators.rounds import FEWEST_RUNS, Region, next_round
from pymc_scientist.numerics.stacking import Tables, stacking_weights
from pymc_scientist.problem.problem import Problem
from pymc_scientist.simulation.engine import Runs

_BLOCK = 128  # runs that are told apart at once
_MOST_BLOCKS = 8
_MOST_VALUES = 2**23
_MOST_REPLAYS = 5
_TELLING_RUNS = 60  # held-out runs that can rule a candidate out
_SLOW_STARTERS = ("curve",)  # poor across a whole prior, and often the best in a small region

# Fits a candidate to a pool, polished only if the flag says that it is final. Gives None if the
# pool shows that the candidate does not apply.
Entrant = Callable[[Pool, bool], Candidate | None]


@dataclass
class Standings:
    """What held-out runs say of some candidates. Without any such runs, the first one leads."""

    names: list[str]
    tables: Tables = field(default_factory=list)

    @cached_property
    def weights(self) -> dict[str, float]:
        """Of the leaders, the heaviest first."""
        if not self.tables:
            return {self.names[0]: 1.0}
        weights = stacking_weights(self.tables)
        return {self.names[k]: float(weights[k]) for k in np.argsort(-weights) if weights[k]}

    @property
    def runs(self) -> int:
        return sum(table.shape[1] for table in self.tables)

    def after(self, problem: Problem, fitted: Mapping[str, Candidate], runs: Runs) -> "Standings":
        """Judged on a new round, and on the rounds just before it if it is a small one."""
        new = Standings(list(fitted), _tables(problem, list(fitted.values()), runs[runs.ok]))
        for table in self.tables if new.names == self.names else ():
            if new.runs < _TELLING_RUNS:
                new.tables.append(table)
        return new


@dataclass
class Contest:
    """Rounds among ``entrants``, of which the first must apply to any pool."""

    entrants: Mapping[str, Entrant]
    pool: Pool
    standings: Standings

    @classmethod
    def hold(
        cls,
        problem: Problem,
        entrants: Mapping[str, Entrant],
        totals: list[int],
        rng: np.random.Generator,
        name: str,
    ) -> "Contest":
        """Spend the budget, in rounds that end at these running ``totals``."""
        history, stored = _opening_runs(problem, totals)
        pool = Pool.of(problem, Runs.join(history), None, rng)
        self = cls(entrants, pool, Standings(list(entrants)))
        while stored or problem.simulations_left:
            count = 0 if stored else next_round(problem, totals)
            is_first = self.pool.region is None
            is_last = len(stored) <= 1 and count == problem.simulations_left
            fitted = self._fit_roughly(is_first or is_last)
            leaders = [fit for key, fit in fitted.items() if key in self.standings.weights]
            proposers = leaders if leaders and not is_first else list(fitted.values())
            points = _propose(problem, proposers, count, rng)
            theta = problem.from_unconstrained(points)[:count]
            history.append(stored.pop(0) if stored else problem.run_round(theta, name))
            self.standings = self.standings.after(problem, fitted, history[-1])
            self.pool = Pool.of(problem, Runs.join(history), Region.around(points, rng), rng)
        return self

    def _fit_roughly(self, is_open: bool) -> dict[str, Candidate]:
        """Those that have clearly lost sit out, unless the round ``is_open`` to all."""
        is_open |= 0 < self.standings.runs < _TELLING_RUNS
        stay = (next(iter(self.entrants)), *_SLOW_STARTERS, *self.standings.weights)
        return self._fit([name for name in self.entrants if is_open or name in stay], final=False)

    def _fit(self, names: list[str], final: bool) -> dict[str, Candidate]:
        fits = {name: self.entrants[name](self.pool, final) for name in names}
        return {name: fit for name, fit in fits.items() if fit is not None}

    def finalists(self, most: int | None = None) -> dict[str, Candidate]:
        """The leaders, the heaviest first, fitted in full to all the runs."""
        leaders, first = list(self.standings.weights)[:most], list(self.entrants)[:1]
        return self._fit(leaders, final=True) or self._fit(first, final=True)


def _opening_runs(problem: Problem, totals: list[int]) -> tuple[list[Runs], list[Runs]]:
    """Runs from the prior, and earlier calls' rounds from the store, to be gone through again."""
    history = [problem.prior_runs(totals[0])]
    while problem.simulations_left and sum(runs.ok.sum() for runs in history) < FEWEST_RUNS:
        history.append(problem.prior_runs(next_round(problem, totals)))
    earlier = problem.earlier_runs(10 * totals[-1]) if len(totals) > 1 else []
    history += [runs for runs in earlier if runs.proposal == "prior"]
    aimed = [runs for runs in earlier if runs.proposal != "prior"]
    step = 1 + len(aimed) // (_MOST_REPLAYS + 1)
    return history, [Runs.join(aimed[k : k + step]) for k in range(0, len(aimed), step)]


def _propose(
    problem: Problem, leaders: list[Candidate], count: int, rng: np.random.Generator
) -> np.ndarray:
    """At least ``count`` unconstrained points, an equal share from each leader."""
    share = -(-max(count, 1000) // len(leaders))
    parts = [leader.flattened(problem, share, rng) for leader in leaders]
    return rng.permutation(np.vstack(parts))


def _tables(problem: Problem, candidates: list[Candidate], runs: Runs) -> Tables:
    if len(candidates) == 1 or len(runs) < 2:
        return []
    blocks = min(-(-len(runs) // _BLOCK), _MOST_BLOCKS)
    affordable = max(int((_MOST_VALUES / (blocks * runs.summaries.shape[1])) ** 0.5), 8)
    size = min(len(runs) // blocks, _BLOCK, affordable)
    parts = [runs[start : start + size] for start in range(0, blocks * size, size)]
    return [
        np.array([fit.table(problem, part.theta, part.summaries) for fit in candidates])
        for part in parts
    ]
