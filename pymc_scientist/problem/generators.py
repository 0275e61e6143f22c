"""Draws from a distribution with NumPy, also where PyMC's own sampler cannot serve."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pymc.distributions.discrete import DiscreteUniformRV
from pymc.distributions.multivariate import CARRV, ICARRV
from pytensor.tensor.random import basic
from pytensor.tensor.random.op import RandomVariable
from scipy.sparse import issparse

# How many of the leading parameters are counts. PyMC lets them be floats, and NumPy does not.
_COUNTS = {
    basic.BinomialRV: 1,
    basic.BetaBinomialRV: 1,
    basic.MultinomialRV: 1,
    basic.HyperGeometricRV: 3,
    DiscreteUniformRV: 2,
}


def draw(
    op: RandomVariable, rng: Any, parameters: Sequence[np.ndarray], size: tuple[int, ...]
) -> np.ndarray:
    """Draws of shape (*size, *support). Invalid parameters raise a ValueError."""
    if isinstance(op, CARRV):
        return _car(rng, size, *parameters)
    if isinstance(op, ICARRV):
        return _icar(rng, size, *parameters)
    if op.dtype.startswith("int") and any(np.isnan(value).any() for value in parameters):
        raise ValueError("An integer draw cannot pass on a NaN parameter.")
    if isinstance(op, basic.CategoricalRV):
        (chances,) = parameters
        if np.any(chances < 0) or not np.allclose(chances.sum(-1), 1):
            raise ValueError("The chances of the categories are invalid.")
    counts = _COUNTS.get(type(op), 0)
    whole = [np.asarray(value).astype(np.int64, copy=False) for value in parameters[:counts]]
    return op.rng_fn(rng, *whole, *parameters[counts:], size)


def _car(
    rng: Any,
    size: tuple[int, ...],
    mean: np.ndarray,
    adjacency: Any,
    alpha: np.ndarray,
    tau: np.ndarray,
    is_symmetric: np.ndarray,
) -> np.ndarray:
    """PyMC's sampler takes no batch, and its covariance is the square of its density's."""
    if not (np.all(is_symmetric) and np.all(abs(alpha) < 1) and np.all(tau > 0)):
        raise ValueError("The parameters of a CAR draw are invalid.")
    adjacency = adjacency.toarray() if issparse(adjacency) else adjacency.squeeze()
    scale = 1 / np.sqrt(adjacency.sum(0))
    eigenvalues, axes = np.linalg.eigh(scale[:, None] * adjacency * scale)
    precisions = tau[..., None] * (1 - alpha[..., None] * eigenvalues)
    return mean + scale * ((rng.normal(size=(*size, len(scale))) / np.sqrt(precisions)) @ axes.T)


def _icar(
    rng: Any, size: tuple[int, ...], adjacency: np.ndarray, sigma: np.ndarray, slack: np.ndarray
) -> np.ndarray:
    """The Gaussian whose kernel is PyMC's density, with its soft constraint on the sum."""
    count = adjacency.shape[-1]
    adjacency = adjacency.reshape(count, count)
    eigenvalues, axes = np.linalg.eigh(np.diag(adjacency.sum(0)) - adjacency)
    noise = rng.normal(size=(*size, count))
    contrasts = (noise[..., 1:] / np.sqrt(eigenvalues[1:])) @ axes[:, 1:].T
    return sigma[..., None] * contrasts + slack[..., None] * noise[..., :1]
