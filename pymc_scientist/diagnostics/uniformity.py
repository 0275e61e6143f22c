"""Whether ranks are uniform, and how they are not."""

import numpy as np
from scipy import special, stats

FRACTIONS = np.r_[0.01, 0.025, np.arange(0.05, 0.96, 0.05), 0.975, 0.99].round(3)
_REPLICATES = 20_000


def fractional_ranks(draws: np.ndarray, truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Where each truth (n, k) falls among its draws (n, draws, k); uniform if they are exact."""
    below, tied = (draws < truth[:, None]).sum(1), (draws == truth[:, None]).sum(1)
    return (below + rng.random(truth.shape) * (tied + 1)) / (draws.shape[1] + 1)


def ecdf(ranks: np.ndarray) -> np.ndarray:
    """The share of ranks (n, k) below each of `FRACTIONS`, shape (fractions, k)."""
    return (ranks < FRACTIONS[:, None, None]).mean(1)


def simultaneous_band(count: int, error_rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Limits that the whole `ecdf` of uniform ranks leaves only at that rate.

    The binomial level at each point is tightened by simulation (Säilynoja and others, 2022).
    """
    cells = np.diff(np.r_[0, FRACTIONS, 1])
    totals = np.random.default_rng(0).multinomial(count, cells, _REPLICATES).cumsum(1)[:, :-1]
    grid = np.arange(count + 1)[:, None]
    tails = np.minimum(
        stats.binom.cdf(grid, count, FRACTIONS), stats.binom.sf(grid - 1, count, FRACTIONS)
    )
    level = np.quantile(np.take_along_axis(tails, totals, 0).min(1), error_rate)
    level = max(level, error_rate / (2 * len(FRACTIONS)))
    return stats.binom.ppf(level, count, FRACTIONS) / count, stats.binom.isf(
        level, count, FRACTIONS
    ) / count


def diagnose(ranks: np.ndarray, error_rate: float) -> list[str]:
    """For each column of ranks (n, k): "calibrated", or the likeliest fault."""
    count, scores = len(ranks), special.ndtri(ranks)
    shift = scores.mean(0) * np.sqrt(count)
    spread = special.ndtri(stats.chi2.cdf(count * scores.var(0), count - 1).clip(1e-300, 1 - 1e-16))
    lower, upper = simultaneous_band(count, error_rate / 3)
    outside = np.any((lower > ecdf(ranks).T) | (upper < ecdf(ranks).T), axis=1)
    limit, verdicts = -special.ndtri(error_rate / 6), []
    for k in range(ranks.shape[1]):
        # A wide spread of the scores also makes their mean wander.
        if abs(shift[k]) > max(limit * max(1, scores[:, k].std()), abs(spread[k])):
            verdicts.append("biased low" if shift[k] > 0 else "biased high")
        elif abs(spread[k]) > limit:
            verdicts.append("too narrow" if spread[k] > 0 else "too wide")
        else:
            verdicts.append("misshapen" if outside[k] else "calibrated")
    return verdicts
