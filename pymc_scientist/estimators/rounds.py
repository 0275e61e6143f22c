"""Focusing the rounds of a method on the observed data: their sizes, and their region."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.base.validation import require_memory, whole_number
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.problem import Problem
from pymc_scientist.samplers.posterior import LogLikelihood, run_tempering
from pymc_scientist.simulation.engine import Runs

FEWEST_RUNS = 30
_SMALL_BUDGET = 300


@stored("region")
@dataclass
class Region:
    """Where a posterior may have mass: a level set of a mixture, in the unconstrained space."""

    mixture: GaussianMixture
    level: float

    @classmethod
    def around(cls, points: np.ndarray, rng: np.random.Generator) -> "Region":
        """A region that holds posterior draws (n, d), with a margin."""
        mixture = GaussianMixture.select(points, np.ones(len(points)), rng)
        return cls(mixture, float(np.quantile(mixture.log_density(points), 0.001) - 2))

    def near(self, problem: Problem, runs: Runs) -> np.ndarray:
        """Which runs to learn from, shape (n,): those far outside only spend a fit's precision.

        Where the region holds too few that succeeded, it reaches out to the nearest.
        """
        logs = self.log_weight(problem, runs.theta)
        fewest = FEWEST_RUNS + 2 * problem.layout.size
        return logs >= np.sort(logs[runs.ok])[-fewest:].min(initial=-6)

    def log_weight(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        """Zero inside, and falling steeply outside: (n, parameters) to (n,)."""
        return 3 * np.minimum(
            self.mixture.log_density(problem.to_unconstrained(theta)) - self.level, 0
        )


def round_totals(problem: Problem, simulations: int, rounds: int) -> list[int]:
    """The runs spent by the end of each round; refuses a budget that is too small or too large.

    Rounds grow, since the later ones are better aimed.
    """
    rounds, width = whole_number("rounds", rounds), problem.layout.size + len(problem.observed)
    whole_number("simulations", simulations, (rounds + 1) * FEWEST_RUNS // 2)
    require_memory(12 * simulations * (width + 8), f"Training on {simulations:,} runs")
    if rounds == 1:
        return [simulations]
    wanted = max(simulations**0.7, simulations / 10, 10 * problem.layout.size)
    first = max(min(wanted, simulations / rounds), FEWEST_RUNS)
    mean = (simulations - first) / (rounds - 1)
    growth = max(mean - first, 0) * (2 * np.arange(1, rounds) / rounds - 1)
    return [round(total) for total in np.cumsum([first, *(mean + growth)])]


def next_round(problem: Problem, totals: list[int]) -> int:
    """The runs that reach the next of the running ``totals``; none once the budget is spent."""
    spent = totals[-1] - problem.simulations_left
    return min((total - spent for total in totals if total > spent), default=0)


def default_rounds(simulations: int) -> int:
    """Six; or up to ten of a small budget, whose rough fits close in on the data more slowly."""
    most = 10 if simulations < _SMALL_BUDGET else 6
    return int(np.clip(2 * simulations // FEWEST_RUNS - 1, 1, most))


def successful(runs: Runs) -> Runs:
    """The runs that succeeded, if they are enough to learn from."""
    if runs.ok.sum() < FEWEST_RUNS // 2:
        raise UnsupportedModel(
            f"Only {runs.ok.sum()} of {len(runs):,} runs succeeded, too few to learn from. Raise "
            "`simulations`, or keep the prior to values where the simulator works."
        )
    return runs[runs.ok]


def draw_roughly(
    problem: Problem,
    log_likelihood: LogLikelihood,
    count: int,
    rng: np.random.Generator,
    guide: GaussianMixture | None = None,
) -> np.ndarray:
    """Unconstrained points from the prior times a likelihood, good enough for a proposal."""
    run = run_tempering(problem, log_likelihood, 1, max(count, 500), rng, guide, max_sweeps=12)
    return rng.permutation(run.points[0])
