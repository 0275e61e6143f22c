"""Finding out from simulations whether an output is a row of like trials."""

import numpy as np
from scipy import stats
from scipy.optimize import linear_sum_assignment

from pymc_scientist.numerics.ridge import with_products

_VALUES = 400_000
_WIDEST_TRIAL = 16
_MOST_TO_MATCH = 32  # columns, of which each pair may be tested
_FEWEST_TO_MATCH = 3  # trials
_ROWS_TO_MATCH = 2000
_FALSE_ALARMS = 1e-3  # shared among all the comparisons of a test


def exchangeable_trials(outputs: np.ndarray, x: np.ndarray) -> int:
    """The most equal blocks of outputs (n, k) whose order does not matter, given x (n, c).

    It is 1 if there are none. Such blocks may still share a hidden cause, so this does not show
    that they are independent.
    """
    length = outputs.shape[1]
    for width in range(1, min(length // 2, _WIDEST_TRIAL) + 1):
        if length % width == 0 and are_alike(outputs.reshape(len(x), -1, width), x):
            return length // width
    return 1


def trial_order(outputs: np.ndarray, x: np.ndarray) -> np.ndarray | None:
    """The columns (trials, width) that make like trials of outputs (n, k), in whatever order.

    Columns that behave alike are one quantity in different trials. Those of different quantities
    are then matched by the noise that they share. None if that gives no like trials.
    """
    trials = exchangeable_trials(outputs, x)
    if trials > 1:
        return np.arange(outputs.shape[1]).reshape(trials, -1)
    if outputs.shape[1] > _MOST_TO_MATCH:
        return None
    outputs, x = outputs[-_ROWS_TO_MATCH:], x[-_ROWS_TO_MATCH:]
    groups: list[list[int]] = []
    for k in range(outputs.shape[1]):
        alike = (group for group in groups if are_alike(outputs[:, [group[0], k], None], x))
        group = next(alike, None)
        if group is None:
            groups.append([k])
        else:
            group.append(k)
        if _FEWEST_TO_MATCH * len(groups) > outputs.shape[1]:
            return None
    if len({len(group) for group in groups}) > 1:
        return None
    ranks = [stats.rankdata(outputs[:, group], axis=1) - (len(group) + 1) / 2 for group in groups]
    terms, matched = np.column_stack([np.ones(len(x)), x - x.mean(0)]), []
    for group, own in zip(groups, ranks, strict=True):
        shared = np.square(np.einsum("nc,na,nb->cab", terms, ranks[0], own)).sum(0)
        matched.append(np.array(group)[linear_sum_assignment(shared, maximize=True)[1]])
    order = np.column_stack(matched)
    return order if are_alike(outputs[:, order], x) else None


def sort_trials(outputs: np.ndarray, trials: int) -> np.ndarray:
    """Outputs (n, k) with their equal blocks in order of each block's first value."""
    blocks = outputs.reshape(len(outputs), trials, -1)
    order = np.argsort(blocks[..., :1], axis=1, kind="stable")
    return np.take_along_axis(blocks, order, axis=1).reshape(outputs.shape)


def are_alike(trials: np.ndarray, x: np.ndarray) -> bool:
    """Whether no place among trials (n, t, w) stands out given x (n, c), nor any neighbour."""
    rows, places = max(100, _VALUES // trials[0].size), trials.shape[1]
    trials, x = trials[-rows:], x[-rows:]
    terms = np.column_stack([np.ones(len(x)), with_products(x - x.mean(0), most=6)])
    ranks, size_ranks = (
        (stats.rankdata(values, axis=1) - (places + 1) / 2) / places
        for values in (trials, abs(trials - np.median(trials, axis=(0, 1))))
    )
    contrasts = [ranks, ranks**2 - np.mean(ranks**2, axis=1, keepdims=True), size_ranks]
    if places > 2:  # a stationary series has like places, but resembles its neighbours
        for values in contrasts[:2]:
            any_pair = -(values.mT @ values) / (places * (places - 1))
            contrasts += [
                values[:, lag:].mT @ values[:, :-lag] / (places - lag) - any_pair
                for lag in range(1, min(places, 4))
            ]
    flat = np.hstack([contrast.reshape(len(terms), -1) for contrast in contrasts])
    scores = terms.T @ flat / np.sqrt((terms**2).T @ flat**2 + 1e-12)
    return bool(abs(scores).max() < stats.norm.isf(_FALSE_ALARMS / (2 * max(scores.size, 50))))
