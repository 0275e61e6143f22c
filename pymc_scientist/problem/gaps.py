"""Observed variables with missing values, which PyMC splits into two."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.transforms import _default_transform
from pymc.pytensorf import extract_obs_data
from pytensor.graph import Variable, graph_replace
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, Subtensor

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.linking import LazyFunction


@dataclass(frozen=True)
class Split:
    """The two parts of a variable, and the Deterministic that joins them."""

    joined: Variable
    observed: Variable
    unobserved: Variable


def split_variables(model: pm.Model) -> list[Split]:
    """The Deterministics that fill one array with a free variable, and then an observed one."""
    splits = []
    for joined in model.deterministics:
        outer = joined.owner.inputs[0].owner  # a Deterministic is a view of its expression
        if outer is None or not isinstance(outer.op, AdvancedIncSubtensor):
            continue
        inner = outer.inputs[0].owner
        if inner is None or not isinstance(inner.op, AdvancedIncSubtensor):
            continue
        observed, unobserved = outer.inputs[1], inner.inputs[1]
        # PyMC tags each variable that the user observes, but not the part that it makes itself.
        is_part = observed in model.observed_RVs and not hasattr(observed.tag, "observations")
        if is_part and unobserved in model.free_RVs:
            splits.append(Split(joined, observed, unobserved))
    return splits


def rejoin(
    model: pm.Model, splits: Sequence[Split]
) -> tuple[dict[Variable, Variable], dict[Variable, np.ndarray]]:
    """Put split variables together again.

    Returns
    -------
    copies : dict
        What stands for each of the model's variables. A whole variable stands for its observed
        part; the unobserved part and the Deterministic that joined them have no entry.
    data : dict
        The data of each whole variable, with NaN at the gaps, by its observed part.
    """
    variables = [*model.basic_RVs, *model.deterministics, *model.potentials]
    copies, data = {variable: variable for variable in variables}, {}
    for split in splits:
        joined = copies.pop(split.joined)
        observed, unobserved = copies[split.observed], copies.pop(split.unobserved)
        outer = joined.owner.inputs[0].owner
        inner = outer.inputs[0].owner
        whole = _whole_variable(unobserved, shape=inner.inputs[0].owner.inputs)
        whole.name = joined.name
        parts = {observed: whole[outer.inputs[2]], unobserved: whole[inner.inputs[2]]}
        replaced = graph_replace(list(copies.values()), {joined: whole} | parts, strict=False)
        copies = dict(zip(copies, replaced, strict=True))
        copies[split.observed] = whole

        shape, is_observed = LazyFunction([], [whole.shape, outer.inputs[2]])()
        data[split.observed] = np.full(shape, np.nan)
        data[split.observed][is_observed] = extract_obs_data(model.rvs_to_values[split.observed])
    return copies, data


def _whole_variable(part: Variable, shape: Sequence[Variable]) -> Variable:
    op, inputs = part.owner.op, part.owner.inputs
    if isinstance(op, PartialObservedRV):
        return inputs[0].owner.clone().outputs[inputs[0].index]
    # PyMC made a shorter draw by indexing each parameter, so the whole ones lie just above.
    parameters = [_before_indexing(parameter) for parameter in op.dist_params(part.owner)]
    return op.make_node(inputs[0], shape[: len(shape) - op.ndim_supp], *parameters).outputs[1]


def _before_indexing(parameter: Variable) -> Variable:
    if isinstance(parameter.owner.op, DimShuffle):  # aligns it with the shorter draw
        parameter = parameter.owner.inputs[0]
    assert isinstance(parameter.owner.op, Subtensor | AdvancedSubtensor)
    return parameter.owner.inputs[0]


def as_real(rv: Variable) -> Variable:
    """A black box's output as floats, so that a NaN in it stays in its place."""
    if not isinstance(rv.owner.op, SimulatorRV | CustomDistRV):
        return rv
    op = copy(rv.owner.op)
    op.dtype = "float64"
    real = op.make_node(*rv.owner.inputs).outputs[1]
    real.name = rv.name
    return real


def working_priors(
    parameters: Sequence[Variable], data: Mapping[str, np.ndarray]
) -> dict[Variable, Variable]:
    """A distribution to start from, for each set of gaps inside a multivariate variable.

    PyMC knows only the joint density of such gaps and their data. Any prior that covers the gaps
    will serve, if the likelihood is the joint density divided by it.
    """
    priors = {}
    for rv in parameters:
        if isinstance(rv.owner.op, PartialObservedRV) and rv.owner.op.ndim_supp:
            whole, mask = rv.owner.inputs
            is_real = rv.dtype.startswith("float")
            if not is_real or _default_transform(whole.owner.op, whole) is not None:
                raise UnsupportedModel(
                    f"The missing values {rv.name!r} are constrained by the observed ones. "
                    "Use a likelihood-free method, such as 'abc' or 'npe'."
                )
            seen = data[rv.owner.outputs[0].name]
            centre, spread = (seen.mean(), seen.std() or 1.0) if seen.size else (0.0, 1.0)
            priors[rv] = pm.StudentT.dist(4, mu=centre, sigma=spread, shape=(mask.sum(),))
    return priors
