"""How well simulated predictions foresaw an outcome."""

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtri_exp

from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.scaling import is_count

IMPOSSIBLE = -1e6  # a log density
_FEWEST_RUNS = 20
_TAIL = 20  # the most extreme runs, through which an exponential tail is drawn


def predictive_score(
    observed: np.ndarray, runs: np.ndarray, rng: np.random.Generator
) -> tuple[float, float, float]:
    """For an outcome (k,) among runs (n, k): its log density, the error variance, `surprise`."""
    halves = [_log_density_at(observed, half, rng) for half in (runs[::2], runs[1::2])]
    variance = float(np.var(halves) + 2 / len(runs))
    return float(logsumexp(halves, b=0.5)), variance, surprise(observed, runs, rng)


def _log_density_at(observed: np.ndarray, runs: np.ndarray, rng: np.random.Generator) -> float:
    """The density, or for counts the probability, of an outcome (k,) among runs (n, k)."""
    ok = runs[~np.isnan(runs[:, 0])]
    if len(ok) < _FEWEST_RUNS:
        return IMPOSSIBLE
    cell = is_count(ok) * 1.0
    if cell.all() and (hits := np.all(ok == observed, axis=1).sum()) >= 50:
        return float(np.log(hits / len(runs)))
    mixture = GaussianMixture.select(
        ok + cell * rng.uniform(-0.5, 0.5, ok.shape), np.ones(len(ok)), rng
    )
    points = observed + cell * rng.uniform(-0.5, 0.5, (64, len(cell)))
    # A little mass further out keeps one surprise from ruling a hypothesis out for good.
    logs = mixture.widened(2, share=0.01).log_density(points)
    return max(float(logsumexp(logs, b=1 / len(logs)) + np.log(len(ok) / len(runs))), IMPOSSIBLE)


def normal_scores(observed: np.ndarray, runs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each output's place (k,) among runs (n, k), as a standard normal value if it is like them.

    Ties are broken at random, and beyond the runs the tails are taken to be exponential.
    """
    count, ordered = len(runs), np.sort(runs, axis=0)
    tail = min(_TAIL, count // 4)
    below = (runs < observed).sum(0) + rng.random(len(observed)) * ((runs == observed).sum(0) + 1)
    is_high = below > (count + 1) / 2
    log_tail = np.log(np.where(is_high, count + 1 - below, below) / (count + 1))
    extremes = np.where(is_high, ordered[: -tail - 2 : -1], -ordered[: tail + 1])
    beyond = np.where(is_high, observed, -observed) - extremes[0]
    scale = np.maximum((extremes[:-1] - extremes[-1]).mean(0), 0.25 * is_count(runs))
    far = -np.log(count + 1) - np.minimum(beyond / (scale + 1e-300), 700)
    return np.where(is_high, -1, 1) * ndtri_exp(np.where(beyond > 0, far, log_tail))


def surprise(observed: np.ndarray, runs: np.ndarray, rng: np.random.Generator) -> float:
    """The normal score of the most extreme output, allowing for how many there are."""
    runs = runs[np.isfinite(runs).all(1)]
    if len(runs) < _FEWEST_RUNS:
        return np.nan
    worst = max(normal_scores(observed, runs, rng), key=abs)
    log_tail = min(log_ndtr(-abs(worst)) + np.log(len(observed)), np.log(0.5))
    return float(-np.sign(worst) * ndtri_exp(log_tail))
