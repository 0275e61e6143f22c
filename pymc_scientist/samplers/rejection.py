"""What the ABC methods share: the distance to the data, proposals, and the final adjustment."""

from collections.abc import Callable

import numpy as np

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.numerics.adjustment import adjust
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.reduction import Reduction, is_long
from pymc_scientist.numerics.scaling import robust_scale
from pymc_scientist.numerics.typicality import rows_wanted
from pymc_scientist.problem.problem import Problem
from pymc_scientist.simulation.engine import Runs

Distance = Callable[[np.ndarray, np.ndarray], float]

_ATTEMPTS = 100
_FEW_INTEGERS = 12  # among so few values, moving an integer blurs it more than it corrects it


def check_distance(distance: Distance | None, observed: np.ndarray) -> None:
    """Try the user's distance before any simulation is spent."""
    if distance is not None and np.size(distance(observed.copy(), observed.copy())) != 1:
        raise ValueError("`distance(simulated, observed)` must return one number.")


def user_distances(distance: Distance, summaries: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Map summaries (n, k) to (n,); infinite for failed runs."""
    values = np.full(len(summaries), np.inf)
    for row in np.flatnonzero(~np.isnan(summaries[:, 0])):
        values[row] = np.asarray(distance(summaries[row].copy(), observed.copy())).item()
    return np.where(np.isnan(values), np.inf, values)


class Metric:
    """The user's distance, or a Euclidean one scaled to the spread of some runs.

    A long output is first reduced to the few combinations that predict the parameters, since
    all runs are about equally far from the data in many dimensions.
    """

    def __init__(self, problem: Problem, runs: Runs, distance: Distance | None) -> None:
        self._distance, self._observed = distance, problem.observed
        theta, summaries = runs.theta[runs.ok], runs.summaries[runs.ok]
        self.reduction = None
        if is_long(len(self._observed), problem.layout.size) and len(theta) >= 20:
            self.reduction, summaries = Reduction.fit(summaries, problem.to_unconstrained(theta))
        self._scale = robust_scale(summaries) if len(summaries) > 1 else np.ones(1)
        self._target = self._reduced(self._observed[None])

    def _reduced(self, summaries: np.ndarray) -> np.ndarray:
        return summaries if self.reduction is None else self.reduction(summaries)

    def gaps(self, summaries: np.ndarray) -> np.ndarray:
        """Scaled differences from the data, shape (n, r)."""
        return (self._reduced(summaries) - self._target) / self._scale

    def __call__(self, summaries: np.ndarray) -> np.ndarray:
        """Map (n, summaries) to (n,); infinite for failed runs."""
        if self._distance is not None:
            return user_distances(self._distance, summaries, self._observed)
        with np.errstate(over="ignore"):
            values = np.linalg.norm(self.gaps(summaries), axis=1)
        return np.where(np.isnan(values), np.inf, values)


def peak_floats(problem: Problem, held: int, scaled: int, accepted: int) -> float:
    """About the most floats that an ABC method has in memory at once.

    It holds ``held`` runs, fits a `Metric` to ``scaled`` of them, and adjusts ``accepted``. The
    factors count the copies that each step makes; a test holds them against a measurement.
    """
    size, outputs = problem.layout.size, len(problem.observed)
    width, gaps = size + outputs + 2, outputs
    fitting = 4 * scaled * width
    if is_long(outputs, size):
        fitting += min(scaled, 10_000) * (4 * outputs + 10 * min(outputs + 30, 200))
        gaps = 2 * size
    features = gaps * (gaps + 3) // 2 if gaps <= 12 else 2 * gaps
    adjusting = accepted * (width + 50 + 5 * features + 12 * size)
    checking = 8 * rows_wanted(outputs) * outputs + 3e6  # the data against the simulations
    return 2 * held * width + max(held * width, fitting, adjusting, checking)


def default_accepted(simulations: int) -> int:
    """How many runs to accept: Monte Carlo error and tolerance both shrink with the budget."""
    return int(max(1, min(simulations / 5, 1.3 * simulations**0.68, 20_000)))


def adjusted(
    problem: Problem, theta: np.ndarray, gaps: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Regression-adjusted parameters, and log weights that drop any outside the support."""
    log_weights = np.log(weights)
    if not problem.prior_has_density:  # then nothing says where the support ends
        return theta, log_weights
    points = problem.to_unconstrained(theta)
    distinct = np.array([len(np.unique(column)) for column in points.T])
    moves = ~problem.is_integer | (distinct > _FEW_INTEGERS)
    log_jacobian = problem.log_jacobian(points)
    points[:, moves], fit = adjust(points[:, moves], gaps, weights)
    original, (theta, log_prior) = theta, problem.prior_at(points)
    # A transform keeps draws inside a bound, but far from the bound it only bends a straight line.
    if original.shape == points.shape and np.any(log_jacobian):
        plain = original.copy()
        plain[:, moves], plain_fit = adjust(original[:, moves], gaps, weights)
        plain[:, problem.is_integer] = plain[:, problem.is_integer].round()
        plain_prior = problem.log_prior(plain)
        fits_better = plain_fit > fit - np.average(log_jacobian, weights=weights)
        if fits_better and np.isfinite(plain_prior).mean() > 0.98:
            theta, log_prior = plain, plain_prior
    if not np.isfinite(log_prior).any():
        raise UnsupportedModel(
            "The regression adjustment moved every draw out of the prior's support, so the data "
            "lie far from all simulations. Check the hypothesis, or pass `adjust=False`."
        )
    return theta, np.where(np.isfinite(log_prior), log_weights, -np.inf)


def propose(
    problem: Problem,
    proposal: GaussianMixture,
    count: int,
    prior_share: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Parameters inside the support, and the log of their proposal over their prior density.

    A share of them comes from the prior, which bounds their importance weights.
    """
    kept = np.empty((0, len(problem.is_integer)))
    for _ in range(_ATTEMPTS):
        points = proposal.sample(2 * count, rng)
        from_prior = rng.random(len(points)) < prior_share
        if from_prior.any():
            points[from_prior] = problem.prior_points(int(from_prior.sum()), rng)
        kept = np.vstack([kept, points[np.isfinite(problem.prior_at(points)[1])]])[:count]
        if len(kept) == count:
            break
    theta, log_prior = problem.prior_at(kept)
    focused = np.log(1 - prior_share) + proposal.log_density(kept) - log_prior
    return theta, np.logaddexp(focused, np.log(prior_share))
