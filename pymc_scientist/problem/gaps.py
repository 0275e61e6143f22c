"""Observed variables with missing values, which PyMC splits into two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.transforms import _default_transform
from pytensor.graph import Variable
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pymc_scientist.errors import UnsupportedModel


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
