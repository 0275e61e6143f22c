"""The unconstrained space, in which samplers move and estimators are fitted.

Continuous variables use PyMC's transforms. An integer k stands for the interval from k - 1/2 to
k + 1/2, so one set of continuous algorithms serves both kinds.
"""

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import ChainedTransform, Interval, _default_transform
from pymc.logprob.transforms import CircularTransform, Transform
from pytensor.graph import Variable, graph_replace

from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.structure import Structure

_EDGE = 36.0  # the logit of a value that has rounded onto its bound


def is_constraining(rv: Variable, transform: Transform | None) -> bool:
    """Whether the user's transform may cut the support, as ``ordered`` does."""
    return transform is not None and type(transform) is not type(_default(rv))


def _default(rv: Variable) -> Transform | None:
    return _default_transform(rv.owner.op, rv)


def _bijection(rv: Variable, transform: Transform | None) -> Transform | None:
    transform = transform or _default(rv)
    if (
        isinstance(transform, ChainedTransform)
        and len(set(map(type, transform.transform_list))) == 1
    ):
        transform = transform.transform_list[-1]
    # The circular transform wraps the whole line around, so has no inverse.
    return Interval(-np.pi, np.pi) if isinstance(transform, CircularTransform) else transform


class UnconstrainedSpace:
    """Maps parameter matrices (n, parameters) to points (n, size) and back."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        forward, points = [], []
        backward: dict[Variable, Variable] = {}
        log_jacobian = pt.zeros(())
        for rv in structure.parameters:
            transform = _bijection(rv, structure.transforms[rv])
            forward.append(transform.forward(rv, *rv.owner.inputs) if transform else rv)
            points.append(point := forward[-1].type())
            if transform is None:
                backward[rv] = point
                continue
            # Bounds may depend on earlier parameters, which by now are functions of the point.
            value, term = graph_replace(
                [
                    transform.backward(point, *rv.owner.inputs),
                    pt.as_tensor(transform.log_jac_det(point, *rv.owner.inputs)),
                ],
                backward,
                strict=False,
            )
            backward[rv] = rv.type.filter_variable(value.astype(rv.dtype))
            log_jacobian += term.sum()
        self._forward = structure.function(forward)
        self._backward = BatchedFunction(
            points, [*backward.values(), log_jacobian], fixed=structure.observed
        )
        shapes = structure.layout_of(forward).slots
        self.layout = Layout(
            [
                Slot(rv.name, slot.shape, slot.dtype)
                for rv, slot in zip(structure.parameters, shapes, strict=True)
            ]
        )
        self.size, self.is_integer = self.layout.size, self.layout.is_integer

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """Points of shape (n, size); NaN where ``theta`` has none."""
        values = self._structure.layout.unpack(theta).values()
        points = self._forward(len(theta), *values, *self._structure.data.values())
        return np.nan_to_num(
            self.layout.pack(points, len(theta)), nan=np.nan, posinf=_EDGE, neginf=-_EDGE
        )

    def backward(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Parameters (n, parameters) and the log Jacobian of this map (n,)."""
        points = np.where(self.is_integer, np.nan_to_num(points).clip(-(2**62), 2**62), points)
        *values, log_jacobian = self._backward(
            len(points), *self.layout.unpack(points).values(), *self._structure.data.values()
        )
        return self._structure.layout.pack(values, len(points)), log_jacobian
