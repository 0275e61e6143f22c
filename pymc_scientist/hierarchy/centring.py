"""Partial non-centring, which takes the funnel out of group effects.

    value = location + scale^share (point - (1 - share) location)

A share of 0 is the centred form, and 1 the non-centred. Each effect gets the share under which a
pilot run's points look most independent of the location and the scale.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.graph import Variable

_FAMILIES = (pm.Normal, pm.LogNormal, pm.StudentT, pm.Cauchy, pm.Laplace, pm.Logistic)
_SHARES = np.linspace(0, 1, 11)


def can_uncentre(rv: Variable) -> bool:
    """Whether a variable's last two parameters are a location and a scale, perhaps of its log."""
    return isinstance(rv.owner.op, _FAMILIES)


def standard_parts(rv: Variable) -> list[Variable]:
    """The value on its additive scale, the location and the scale, broadcast together."""
    value = pt.log(rv) if isinstance(rv.owner.op, pm.LogNormal) else rv
    return list(pt.broadcast_arrays(value, *rv.owner.inputs[-2:]))


def best_shares(value: np.ndarray, location: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """From draws (n, ...) of those parts: the shares (...) that a Gaussian fits best."""
    losses = [
        np.log(np.std((value - location) / scale**share + (1 - share) * location, axis=0) + 1e-300)
        + share * np.log(scale).mean(0)
        for share in _SHARES
    ]
    return _SHARES[np.argmin(losses, axis=0)]


class Uncentred(Transform):
    """The map above, for PyMC's samplers."""

    name, ndim_supp = "uncentred", 0

    def __init__(self, rv: Variable, shares: Any) -> None:
        self.is_log, self.shares = isinstance(rv.owner.op, pm.LogNormal), shares

    def forward(self, value: Any, *inputs: Any) -> Any:
        location, scale = inputs[-2:]
        value = pt.log(value) if self.is_log else value
        return (value - location) / scale**self.shares + (1 - self.shares) * location

    def _additive(self, point: Any, location: Any, scale: Any) -> Any:
        return location + scale**self.shares * (point - (1 - self.shares) * location)

    def backward(self, value: Any, *inputs: Any) -> Any:
        additive = self._additive(value, *inputs[-2:])
        return pt.exp(additive) if self.is_log else additive

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        of_log = self._additive(value, *inputs[-2:]) if self.is_log else pt.zeros_like(value)
        return self.shares * pt.log(inputs[-1]) + of_log
