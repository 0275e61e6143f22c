"""Focusing the rounds of a neural method on the observed data."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.archive import stored
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.problem import Problem
from pymc_scientist.sampling import LogLikelihood, run_tempering
from pymc_scientist.simulation.engine import Runs
from pymc_scientist.validation import require_memory, whole_number

FEWEST_RUNS = 30


@stored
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

    def log_weight(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        """Zero inside, and falling steeply outside: (n, parameters) to (n,)."""
        return 3 * np.minimum(
            self.mixture.log_density(problem.to_unconstrained(theta)) - self.level, 0
        )


def round_size(problem: Problem, simulations: int, rounds: int) -> int:
    """The runs in each round; refuses a budget that is too small, or too large for memory."""
    rounds, width = whole_number("rounds", rounds), problem.layout.size + len(problem.observed)
    whole_number("simulations", simulations, rounds * FEWEST_RUNS)
    require_memory(12 * simulations * (width + 8), f"Training on {simulations:,} runs")
    return -(-simulations // rounds)


def successful(runs: Runs) -> Runs:
    """The runs that succeeded, if they are enough to learn from."""
    if runs.ok.sum() < FEWEST_RUNS // 2:
        raise UnsupportedModel(
            f"Only {runs.ok.sum()} of {len(runs):,} runs succeeded, too few to learn from. Raise "
            "`simulations`, or keep the prior to values where the simulator works."
        )
    return runs[runs.ok]


def draw_roughly(
    problem: Problem, log_likelihood: LogLikelihood, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Unconstrained points from the prior times a likelihood, good enough for a proposal."""
    run = run_tempering(problem, log_likelihood, 1, max(count, 1000), rng, max_sweeps=12)
    return rng.permutation(run.points[0])
