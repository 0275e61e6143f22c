"""Finding the places of a `Field` from the covariance of the runs, as a simulator may hide them.

A free covariance of m values has m^2 / 2 errors, and they add up in a posterior. Places on a line
or a map, or in a tree of groups, have about m. Each geometry is fitted to the pooled covariance by
maximum likelihood, and the Bayesian information criterion chooses among them.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize
from scipy.cluster import hierarchy
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.spatial.distance import squareform
from torch import Tensor

from pymc_scientist.densities.correlated.field import correlation
from pymc_scientist.numerics.torch_settings import isolated_torch

_NAMES = ("groups", "field on a line", "field on a map")  # by their dimensions
_NEIGHBOURS = 4
_DISTINCT = 5.0  # standard errors, by which a group's covariance must exceed that of its parent
_APART = 1e3  # the distance of unrelated places
_ITERATIONS = 120


@dataclass(frozen=True)
class Geometry:
    """A fit to a pooled covariance of m values."""

    name: str
    distances: np.ndarray  # (m, m), in the usual length scale
    noise: np.ndarray  # (m,), standard deviations
    log_odds: np.ndarray  # (2,), of the kernels
    covariance: np.ndarray  # (m, m)
    loss: float  # of one run, with the penalty on the number of weights


def find_geometry(pooled: np.ndarray, runs: int) -> Geometry:
    """The best one for the mean covariance (m, m) of that many runs, of about unit variance."""
    layout = _layout(pooled)
    with isolated_torch():
        options = [
            _fit(pooled, runs, _tree_distances(pooled, runs), layout[:, :0]),
            *(_fit(pooled, runs, np.zeros_like(pooled), layout[:, :size]) for size in (1, 2)),
        ]
    return min(options, key=lambda option: option.loss)


def _tree_distances(pooled: np.ndarray, runs: int) -> np.ndarray:
    """By average linkage. A group that is no more alike than chance allows joins its parent."""
    size, top = len(pooled), pooled.max()
    root = hierarchy.to_tree(hierarchy.linkage(squareform(top - pooled, checks=False), "average"))
    groups, waiting = np.zeros((size, size), int), [(root, root)]
    while waiting:  # each pass takes one of the tree's nodes
        node, parent = waiting.pop()
        if not node.is_leaf():
            left, right = node.left.pre_order(), node.right.pre_order()
            share = min((top - node.dist) / np.diag(pooled).mean(), 0.9)
            error = (1 - share**2) / np.sqrt(runs) / (len(left) * len(right)) ** 0.25
            group = node if parent.dist - node.dist > _DISTINCT * error else parent
            groups[np.ix_(left, right)] = groups[np.ix_(right, left)] = group.id
            waiting += [(node.left, group), (node.right, group)]
    means = np.bincount(groups.ravel(), pooled.ravel()) / np.bincount(groups.ravel()).clip(1)
    shares = (means / means[1:].max()).clip(1e-300, 1)[groups]
    return np.where(shares > 0.02, -np.log(shares), _APART)


def _layout(pooled: np.ndarray) -> np.ndarray:
    """Places (m, 2) by Isomap (Tenenbaum and others, 2000), from steps between like values."""
    alike = pooled - np.diag(np.diag(pooled))
    steps = np.sqrt(-np.log((alike / (1.05 * alike.max())).clip(0.01)))
    is_near = steps <= np.sort(steps, axis=1)[:, [_NEIGHBOURS - 1]]
    paths = shortest_path(
        steps * (is_near | (minimum_spanning_tree(steps).toarray() > 0)), directed=False
    )
    centring = np.eye(len(paths)) - 1 / len(paths)
    values, axes = np.linalg.eigh(-centring @ paths**2 @ centring / 2)
    return (axes * np.sqrt(values.clip(1e-6)))[:, :-3:-1] / 2


def _fit(pooled: np.ndarray, runs: int, fixed: np.ndarray, places: np.ndarray) -> Geometry:
    """With distances ``fixed`` (m, m) plus those between places (m, d), which are moved."""
    (size, dimensions), target = places.shape, torch.tensor(pooled)
    sizes = [1, 1, 1, 2, 1, size, places.size]

    def parts(weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        amplitude, speed, spread, log_odds, level, own, moved = weights.split(sizes)
        moved = moved.view(size, dimensions)
        gaps = ((moved[:, None] - moved).square().sum(2) + 1e-8).sqrt() - 1e-4
        distances, noise = speed.exp() * (gaps + torch.tensor(fixed)), (level + own).exp()
        # The runs have different length scales, and so the pool has a blend of them.
        both = correlation(
            torch, distances * torch.stack([spread, -spread]).exp()[..., None], log_odds
        )
        covariance = (2 * amplitude).exp() * both.mean(0) + (noise**2 + 1e-6).diag()
        return distances, noise, log_odds, covariance

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(vector, requires_grad=True)
        covariance = parts(weights)[-1]
        root, failed = torch.linalg.cholesky_ex(covariance.detach())
        if failed:  # L-BFGS steps back
            return 1e6, np.zeros_like(vector)
        precision = torch.cholesky_inverse(root)
        value = root.diag().log().sum() + (precision * target).sum() / 2
        covariance.backward((precision - precision @ target @ precision) / 2)
        assert weights.grad is not None
        return value.item(), weights.grad.numpy()

    start = np.r_[-0.2, 0, 0.2, 0, 0, -0.7, np.zeros(size), places.ravel()]
    bounds = [(-6, 6)] * (6 + size) + [(None, None)] * places.size
    options = {"maxiter": _ITERATIONS, "maxfun": 2 * _ITERATIONS, "ftol": 1e-6}
    best = optimize.minimize(
        loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    penalty = (places.size + len(np.unique(fixed))) * np.log(runs) / (2 * runs)
    distances, noise, log_odds, covariance = (part.numpy() for part in parts(torch.tensor(best.x)))
    return Geometry(_NAMES[dimensions], distances, noise, log_odds, covariance, best.fun + penalty)
