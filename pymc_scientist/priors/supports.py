"""Maps from a variable's support to the whole line.

``xp`` is NumPy or ``pytensor.tensor``, so one formula serves arrays and PyMC's graphs. Values
have the shape (..., *shape), and points (..., size).
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pymc.logprob import transforms
from pytensor.graph.traversal import ancestors

from pymc_scientist.base.archive import stored
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.linking import LazyFunction


def reshape_end(values: Any, ndim: int, shape: tuple[int, ...]) -> Any:
    """Give the last ``ndim`` axes another shape."""
    return values.reshape((*(values.shape[k] for k in range(values.ndim - ndim)), *shape))


@stored("box")
@dataclass
class Box:
    """Elementwise bounds, either of which may be infinite."""

    lower: np.ndarray
    upper: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lower.shape

    @property
    def size(self) -> int:
        return self.lower.size

    def _parts(self) -> tuple[np.ndarray, ...]:
        lower, upper = self.lower.ravel(), self.upper.ravel()
        below, above = np.isfinite(lower), np.isfinite(upper)
        width = np.where(below & above, upper - lower, 1)
        return below * 1.0, above * 1.0, np.where(below, lower, 0), np.where(above, upper, 0), width

    def forward(self, xp: Any, values: Any) -> tuple[Any, Any]:
        """Points and the log Jacobian of this map; NaN or infinite outside the support."""
        values = reshape_end(values, len(self.shape), (self.size,))
        below, above, lower, upper, width = self._parts()
        rise = xp.log(below * (values - lower) + (1 - below))
        fall = xp.log(above * (upper - values) + (1 - above))
        points = rise - fall + (1 - below) * (1 - above) * values
        return points, (np.log(width) - rise - fall).sum(-1)

    def backward(self, xp: Any, points: Any) -> Any:
        below, above, lower, upper, width = self._parts()
        both, sign = below * above, below - above
        values = (1 - below) * (1 - above) * points + below * lower + (1 - below) * upper
        values += both * width / (1 + xp.exp(-both * points)) + sign * xp.exp(sign * points)
        return reshape_end(values, 1, self.shape)

    def inside(self, values: np.ndarray) -> np.ndarray:
        """The nearest values strictly within the bounds, which rounding may have reached."""
        return values.clip(np.nextafter(self.lower, np.inf), np.nextafter(self.upper, -np.inf))


@stored("simplex")
@dataclass
class Simplex:
    """Positive values that sum to one along the last axis. Densities leave out the last value."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape[:-1]) * (self.shape[-1] - 1)

    def forward(self, xp: Any, values: Any) -> tuple[Any, Any]:
        logs = xp.log(values) + xp.where(abs(values.sum(-1, keepdims=True) - 1) < 1e-5, 0, np.nan)
        points = reshape_end(logs[..., :-1] - logs[..., -1:], len(self.shape), (self.size,))
        return points, -reshape_end(logs, len(self.shape), (prod(self.shape),)).sum(-1)

    def backward(self, xp: Any, points: Any) -> Any:
        logs = reshape_end(points, 1, (*self.shape[:-1], self.shape[-1] - 1))
        logs = xp.concatenate([logs, xp.zeros_like(logs[..., :1])], axis=-1)
        values = xp.exp(logs - logs.max(-1, keepdims=True))
        return values / values.sum(-1, keepdims=True)

    def inside(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(values, 1e-300)


Support = Box | Simplex


def parse_support(name: str, bounds: Any, shape: tuple[int, ...]) -> Support:
    """The support for ``(lower, upper)``, in which None is unbounded, or for "simplex"."""
    if isinstance(bounds, str) and bounds == "simplex" and shape:
        return Simplex(shape)
    try:
        lower, upper = (
            np.broadcast_to(np.asarray(default if bound is None else bound, float), shape).copy()
            for bound, default in zip(bounds, (-np.inf, np.inf), strict=True)
        )
    except (TypeError, ValueError):
        lower = upper = np.zeros(())
    if not np.all(lower < upper):
        raise ValueError(
            f"The bounds of {name!r} must be (lower, upper) with lower < upper, or 'simplex'; "
            f"not {bounds!r}."
        )
    return Box(lower, upper)


def bounds_in_model(model: pm.Model, name: str) -> Any:
    """The bounds of one of a model's free variables, as `parse_support` takes them."""
    rv = model[name]
    transform = model.rvs_to_transforms[rv] or _default_transform(rv.owner.op, rv)
    if np.dtype(rv.dtype).kind == "f":
        match transform:
            case None:
                return None, None
            case transforms.LogTransform():
                return 0, None
            case transforms.LogOddsTransform():
                return 0, 1
            case transforms.CircularTransform():
                return -np.pi, np.pi
            case transforms.SimplexTransform() | SupportTransform(support=Simplex()):
                return "simplex"
            case SupportTransform(support=Box(lower, upper)):
                return lower, upper
            case transforms.IntervalTransform():
                ends = transform.args_fn(*rv.owner.inputs)
                symbolic = [end for end in ends if hasattr(end, "owner")]
                if set(model.basic_RVs).isdisjoint(ancestors(symbolic)):
                    return [LazyFunction([], [e])()[0] if hasattr(e, "owner") else e for e in ends]
    raise UnsupportedModel(
        f"The support of {name!r} is not a fixed interval or a simplex. Leave it out with "
        "`var_names`, or give its `bounds` yourself."
    )


class SupportTransform(transforms.Transform):
    """A support's map, for PyMC's samplers."""

    name = "support"

    def __init__(self, support: Support) -> None:
        self.support, self.ndim_supp = support, len(support.shape)

    def forward(self, value: Any, *inputs: Any) -> Any:
        points = self.support.forward(pt, value)[0]
        return reshape_end(points, 1, self._shape)

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.support.backward(pt, reshape_end(value, self.ndim_supp, (self.support.size,)))

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return -self.support.forward(pt, self.backward(value))[1]

    @property
    def _shape(self) -> tuple[int, ...]:
        shape = self.support.shape
        return (*shape[:-1], shape[-1] - 1) if isinstance(self.support, Simplex) else shape
