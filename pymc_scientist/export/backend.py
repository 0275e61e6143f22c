"""The operations of `pymc_scientist.densities.backends` in PyTensor, on matrices (features, n).

A forward pass slices, joins and sums a few rows many times. As tensor operations, each of those
and its gradient would be a kernel to compile. `Rows` does them in Python while the graph is built,
which leaves matrix products and elementwise formulas that PyTensor fuses.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from pymc_scientist.densities.backends import backend

_MOST_ROWS = 30  # a taller matrix is a hidden layer, and stays whole


class Rows:
    """A symbolic matrix of known height, held whole or as a tensor (1, n) for each row."""

    __array_ufunc__ = None  # so that NumPy leaves mixed arithmetic to this class

    def __init__(self, parts: Sequence[Any], height: int | None = None) -> None:
        self.parts, self.height = list(parts), height or len(parts)

    @cached_property
    def matrix(self) -> Any:
        if len(self.parts) == 1:
            return self.parts[0]
        # Assignments share one kernel, where each join would need its own.
        length = pt.broadcast_shape(*self.parts)[1]
        matrix = pt.empty((self.height, length), "float64")
        for k, row in enumerate(self.parts):
            matrix = matrix[k : k + 1].set(row)
        return matrix

    @cached_property
    def rows(self) -> list[Any]:
        if len(self.parts) == self.height:
            return self.parts
        return [self.matrix[k][None] for k in range(self.height)]

    def __getitem__(self, index: Any) -> "Rows":
        """Takes ``[..., rows, :]``. A sum keeps its axis, so None there changes nothing."""
        if index[1] is None:
            return self
        if self.height > _MOST_ROWS:
            return Rows([self.matrix[index[1]]], len(range(self.height)[index[1]]))
        return Rows(self.rows[index[1]])

    def __rmatmul__(self, weights: np.ndarray) -> "Rows":
        return Rows([pt.dot(np.array(weights, float), self.matrix)], len(weights))

    def sum(self, axis: int) -> "Rows":
        return Rows([reduce(operator.add, self.rows)])


def _elementwise(function: Callable[..., Any], *operands: Any) -> Rows:
    """Broadcasts `Rows`, numbers and arrays (rows, 1)."""
    height = max(x.height if isinstance(x, Rows) else len(np.atleast_2d(x)) for x in operands)
    if all(len(x.parts) == 1 for x in operands if isinstance(x, Rows)):
        return Rows([function(*(x.matrix if isinstance(x, Rows) else x for x in operands))], height)
    each = [x.rows if isinstance(x, Rows) else np.ravel(x) for x in operands]
    return Rows([function(*(rows[k % len(rows)] for rows in each)) for k in range(height)])


def _operator(function: Callable[..., Any], reflected: bool) -> Callable[..., Rows]:
    return lambda *operands: _elementwise(function, *operands[:: -1 if reflected else 1])


_ARITHMETIC = {"add": pt.add, "sub": pt.sub, "mul": pt.mul, "truediv": pt.true_div, "pow": pt.pow}
_OTHERS = {"neg": pt.neg, "eq": pt.eq, "lt": pt.lt, "le": pt.le, "gt": pt.gt, "ge": pt.ge}
for _name, _function in (_ARITHMETIC | _OTHERS).items():
    setattr(Rows, f"__{_name}__", _operator(_function, reflected=False))
for _name, _function in _ARITHMETIC.items():
    setattr(Rows, f"__r{_name}__", _operator(_function, reflected=True))


def _affine(weights: np.ndarray, x: Rows) -> Rows:
    return weights[:, :-1] @ x + weights[:, -1:].astype(float)


def _logsumexp(x: Rows) -> Rows:
    top = disconnected_grad(reduce(pt.maximum, x.rows))
    return Rows([top + pt.log(reduce(operator.add, [pt.exp(row - top) for row in x.rows]))])


def _concatenate(parts: Sequence[Any], axis: int) -> Rows:
    parts = [
        x if isinstance(x, Rows) else Rows([pt.constant(row[None]) for row in x]) for x in parts
    ]
    height = sum(part.height for part in parts)
    if height > _MOST_ROWS:
        return Rows([pt.concatenate([part.matrix for part in parts])], height)
    return Rows([row for part in parts for row in part.rows])


class _Elementwise:
    """PyTensor's functions, for `Rows`."""

    concatenate = staticmethod(_concatenate)

    def __getattr__(self, name: str) -> Callable[..., Rows]:
        return partial(_elementwise, getattr(pt, name))


PYTENSOR: SimpleNamespace = backend(
    _Elementwise(),
    affine=_affine,
    silu=partial(_elementwise, lambda x: x * pt.sigmoid(x)),
    log_sigmoid=partial(_elementwise, lambda x: -pt.softplus(-x)),
    logsumexp=_logsumexp,
)
