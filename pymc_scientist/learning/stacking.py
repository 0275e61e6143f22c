"""Weighing rival likelihoods by how well they tell which parameters made each held-out run.

A table holds the log likelihood of each run's data (columns) under each run's parameters. A
normalised column is a posterior among those parameters, and the log of the diagonal is a proper
score. It ignores constants and Jacobians, so it compares likelihoods of different summaries, and
ratios. The weights make the best geometric mean of the candidates (after Yao and others, 2024).
"""

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

_WORST = -20.0  # so that one wild run cannot decide
_LEAST_WEIGHT = 0.15  # a smaller one gains less than its own noise
_UNDECIDED = 0.25  # nats, the standard error of a comparison that rests on too few runs
_FEW_RUNS = 150  # among more, so large an error comes from a few wild runs

Tables = list[np.ndarray]  # each (candidates, n, n), for one block of runs


def information(tables: Tables) -> np.ndarray:
    """Each candidate's mean score in nats, over guessing: shape (candidates,)."""
    return run_scores(tables).mean(1)


def run_scores(tables: Tables) -> np.ndarray:
    """Each candidate's score on each run: shape (candidates, runs)."""
    return _scores(list(map(_normalised, tables)))


def stacking_weights(
    tables: Tables,
    is_fallback: np.ndarray,
    is_density: np.ndarray | bool = False,
    is_adequate: np.ndarray | bool = False,
) -> np.ndarray:
    """Weights (candidates,) that sum to one.

    One that is clearly worse than the best gets none. Nor does a fallback, unless all the other
    candidates are clearly worse. A few hundred runs cannot rank candidates that are close, so
    among those densities of the whole output are ranked by their held-out density, and an adequate
    one leaves no room for ratios or summaries.
    """
    densities = np.hstack([np.einsum("knn->kn", _finite(table)) for table in tables])
    tables = list(map(_normalised, tables))
    weights = np.zeros(len(densities))
    gaps, errors = _gaps(_scores(tables))
    kept = gaps <= 2 * errors
    if densities.shape[1] < _FEW_RUNS and np.any(errors[kept] > _UNDECIDED):
        return kept / kept.sum()  # any of them may be far off, so they all have a say
    if np.any(kept & ~is_fallback):
        kept &= ~is_fallback
    if np.any(kept & is_adequate):
        kept &= is_adequate | is_density
    rivals = kept & is_density
    if rivals.any():
        gaps, errors = _gaps(densities[rivals])
        kept[rivals] = gaps <= 3 * errors
    while True:  # each pass drops a candidate, and the last one has all the weight
        weights[kept] = _best_weights([table[kept] for table in tables])
        weakest = np.where(kept, weights, np.inf).argmin()
        if weights[weakest] >= _LEAST_WEIGHT:
            return weights / weights.sum()
        kept[weakest], weights[weakest] = False, 0


def calibrating_power(tables: list[np.ndarray]) -> float:
    """The power, at most one, at which a likelihood's tables (n, n) are clearly best calibrated."""

    def scores(power: float) -> np.ndarray:
        return run_scores([power * table[None] for table in tables])[0]

    if not tables:
        return 1.0
    best = minimize_scalar(lambda power: -scores(power).mean(), bounds=(0.02, 1)).x
    # Twice the gain is a likelihood-ratio statistic, and 4 is its 5% level.
    return float(best) if 2 * (scores(best) - scores(1.0)).sum() > 4 else 1.0


def _gaps(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far each row of scores (candidates, runs) trails the best, and the standard errors."""
    gaps = (scores[:, None] - scores).clip(_WORST, -_WORST)
    gaps = gaps[gaps.mean(2).min(1).argmax()]
    return gaps.mean(1), gaps.std(1) / np.sqrt(gaps.shape[1])


def _finite(table: np.ndarray) -> np.ndarray:
    return np.nan_to_num(table, nan=-1e100).clip(-1e100, 1e100)


def _normalised(table: np.ndarray) -> np.ndarray:
    return np.maximum(log_softmax(_finite(table), axis=1), _WORST)


def _scores(tables: Tables) -> np.ndarray:
    return np.hstack([np.einsum("knn->kn", table) + np.log(table.shape[1]) for table in tables])


def _best_weights(tables: Tables) -> np.ndarray:
    count, runs = len(tables[0]), sum(table.shape[1] for table in tables)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = 0.0, np.zeros(count)
        for table in tables:
            pooled = log_softmax(np.tensordot(weights, table, 1), axis=0)
            total -= pooled.trace()
            gradient += np.tensordot(table, np.exp(pooled) - np.eye(len(pooled)))
        return total / runs, gradient / runs

    return minimize(
        loss,
        np.full(count, 1 / count),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * count,
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
    ).x
