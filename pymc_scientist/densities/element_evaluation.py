"""Running one member of a `ColumnDensity` over many elements, in torch and in single precision."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymc_scientist.densities.backends import NUMPY, torch_backend
from pymc_scientist.densities.element_network import Weights
from pymc_scientist.numerics.torch_settings import isolated_torch

_PAIRS_AT_ONCE = 4096  # so that the hidden layers stay in the processor's cache
_ELEMENTS_AT_ONCE = 8192


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)[None]


def _prepared(column: Any, member: int, elements: Any) -> tuple[Weights, np.ndarray, np.ndarray]:
    """The weights, and for all elements in a row their inputs (e, f) and encoded values (r, e)."""
    values, weights = elements.values, column.member(member)
    embedded = np.tile(weights["embedding"][elements.place], (len(values), 1))
    inputs = np.hstack([elements.context.reshape(values.size, -1), embedded])
    encoded = column.network.measurement.encode(NUMPY, values.reshape(1, -1))
    return {name: _tensor(array) for name, array in weights.items()}, inputs, encoded


def paired(column: Any, member: int, theta: np.ndarray, elements: Any) -> np.ndarray:
    """The log density (m, t) of the elements of each data set, at its own theta (m, p)."""
    weights, inputs, encoded = _prepared(column, member, elements)
    xp, given, split = torch_backend(), _tensor(inputs.T), len(column.context_centre)
    with isolated_torch(), torch.inference_mode():
        each = _tensor(theta.repeat(len(elements.place), axis=0).T)
        head, baseline = column.head(xp, weights, each, given[:, :split], given[:, split:])
        logs = column.network.log_prob(xp, head, baseline, _tensor(encoded))
    return _finite(logs).reshape(len(theta), -1).astype(float)


def all_pairs(column: Any, member: int, theta: np.ndarray, elements: Any) -> np.ndarray:
    """The log density of every data set at every theta (n, p), shape (n, m)."""
    weights, inputs, encoded = _prepared(column, member, elements)
    total, length = np.zeros((len(theta), len(elements.values))), len(elements.place)
    with isolated_torch(), torch.inference_mode():
        of_theta = column.parameter_terms(torch_backend(), weights, _tensor(theta.T))
        for start in range(0, len(inputs), _ELEMENTS_AT_ONCE):
            rows = np.arange(start, min(start + _ELEMENTS_AT_ONCE, len(inputs)))
            firsts = np.flatnonzero(np.diff(rows // length, prepend=-1))
            sums = _summed(column, weights, of_theta, inputs[rows], encoded[:, rows], firsts)
            total[:, rows[firsts] // length] += sums
    return total


def _summed(
    column: Any,
    weights: Weights,
    of_theta: tuple[Tensor, Tensor],
    inputs: np.ndarray,
    encoded: np.ndarray,
    firsts: np.ndarray,
) -> np.ndarray:
    """Log densities summed from each of ``firsts`` to the next: (n, len(firsts))."""
    xp, network, split = torch_backend(), column.network, len(column.context_centre)
    # Like trials have equal inputs, and one pass of the network serves them all.
    _, distinct, copies = np.unique(
        inputs @ np.sin(np.arange(1, 1 + inputs.shape[1])), return_index=True, return_inverse=True
    )
    is_shared = len(distinct) <= len(inputs) / 2 and np.array_equal(
        inputs[distinct][copies], inputs
    )
    given, values = _tensor((inputs[distinct] if is_shared else inputs).T), _tensor(encoded)
    of_context, rest = column.context_terms(xp, weights, given[:, :split], given[:, split:])
    hidden, start = (term[0].T[..., None] for term in of_theta)
    step = max(1, min(_PAIRS_AT_ONCE // given.shape[2], 8 * _PAIRS_AT_ONCE // len(inputs)))
    parts = []
    for row in range(0, len(hidden), step):
        joined = network.meet(hidden[row : row + step], of_context)
        wide = {k: weights[k].expand(len(joined), -1, -1) for k in ("hidden", "head", "shortcut")}
        head, baseline = network.head(xp, wide, joined), start[row : row + step] + rest
        if is_shared and len(distinct) > 1:
            head, baseline = head[..., copies], baseline[..., copies]
        logs = _finite(network.log_prob(xp, head, baseline, values)[:, 0])
        parts.append(np.add.reduceat(logs, firsts, axis=1, dtype=float))
    return np.vstack(parts)


def _finite(logs: Tensor) -> np.ndarray:
    return logs.nan_to_num(-1e30, -1e30, -1e30).numpy()
