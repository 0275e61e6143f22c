"""Recognising a linear-Gaussian model from its graph."""

from typing import NoReturn

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import basic, extra_ops, math, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.basic import MvNormalRV, NormalRV
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.structure import Structure

CONSTANT, AFFINE, OTHER = 0, 1, 2

# Affine in all their float inputs together. Their integer inputs cannot be affine in a Gaussian.
_LINEAR = (
    *(ps.Add, ps.Sub, ps.Neg, ps.Identity, ps.Second, ViewOp, DeepCopyOp, DimShuffle, math.Sum),
    *(basic.Alloc, basic.Join, basic.Split, basic.MakeVector, basic.ExtractDiag, extra_ops.Repeat),
    *(basic.ScalarFromTensor, basic.TensorFromScalar, Reshape, SpecifyShape),
    *(subtensor.Subtensor, subtensor.AdvancedSubtensor),
    *(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor),
)


def whitened_residuals(structure: Structure) -> list[Variable]:
    """For each variable, its distance from its mean in standard deviations.

    Refuses unless each of those is an affine function of the parameters.
    """
    for potential in structure.potentials:
        _refuse(f"the Potential {potential.name!r} can have any form")
    residuals = []
    for rv in (*structure.free, *structure.observed):
        if not isinstance(rv.owner.op, NormalRV | MvNormalRV):
            _refuse(f"{rv.name!r} is not Normal or MvNormal")
        if structure.transforms.get(rv) is not None:
            _refuse(f"{rv.name!r} has a transform")
        mean, spread = rv.owner.op.dist_params(rv.owner)
        given = dict.fromkeys(structure.free, AFFINE) | dict.fromkeys(structure.observed, CONSTANT)
        for part, variable, allowed in (("mean", mean, AFFINE), ("spread", spread, CONSTANT)):
            if _degrees([variable], given)[0] > allowed:
                names = [parent.name for parent in structure.free_above([variable])]
                how = "is not linear in" if allowed == AFFINE else "depends on"
                _refuse(f"the {part} of {rv.name!r} {how} {names}")
        if isinstance(rv.owner.op, NormalRV):
            residuals.append((rv - mean) / spread)
        else:
            root = pt.linalg.cholesky(spread)
            residuals.append(pt.linalg.solve_triangular(root, rv - mean, lower=True, b_ndim=1))
    return residuals


def _refuse(reason: str) -> NoReturn:
    raise UnsupportedModel(
        f"'exact' needs a linear-Gaussian model, but {reason}. Use 'grid', 'tempered' or 'nuts'."
    )


def _degrees(outputs: list[Variable], given: dict[Variable, int]) -> list[int]:
    degree = dict(given)
    for node in toposort(outputs, blockers=list(given)):
        inputs = [degree.get(variable, CONSTANT) for variable in node.inputs]
        op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
        if isinstance(op, OpFromGraph):
            results = _degrees(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))
        else:
            results = [_degree(node, inputs)] * len(node.outputs)
        degree.update(zip(node.outputs, results, strict=True))
    return [degree.get(variable, CONSTANT) for variable in outputs]


def _degree(node: Apply, inputs: list[int]) -> int:
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    op = op.scalar_op if isinstance(op, Elemwise) else op
    if not any(inputs) or isinstance(op, Shape | Shape_i):
        return CONSTANT
    if isinstance(op, ps.Mul | math.Dot):
        return min(sum(inputs), OTHER)
    is_linear = (
        isinstance(op, _LINEAR)
        or (isinstance(op, ps.TrueDiv) and inputs[1] == CONSTANT)
        or (isinstance(op, ps.Switch) and inputs[0] == CONSTANT)
        or (isinstance(op, ps.Cast) and node.outputs[0].dtype == "float64")
        or (isinstance(op, extra_ops.CumOp) and op.mode == "add")
    )
    return max(inputs) if is_linear else OTHER
