"""Log densities of a model's variables, over a batch of parameter values."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph import Variable, graph_replace, rewrite_graph
from pytensor.graph.rewriting.basic import in2out

from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.structure import Structure

# Intermediate arrays of about this many numbers stay in the processor's cache.
_VALUES_AT_ONCE = 2**18


class LogDensity:
    """The summed log density of ``variables``, plus ``potentials``, given the parameters."""

    def __init__(
        self,
        structure: Structure,
        variables: Sequence[Variable],
        potentials: Sequence[Variable] = (),
    ) -> None:
        known = [*structure.parameters, *structure.observed]
        total, values = log_density_graph(known, variables, potentials)
        self._function = BatchedFunction(
            [values[rv] for rv in structure.parameters],
            [total],
            fixed=[values[rv] for rv in structure.observed],
        )
        self._layout = structure.layout
        self._rows = max(16, _VALUES_AT_ONCE // (self._layout.size + structure.data_layout.size))

    def __call__(self, theta: np.ndarray, data: Mapping[str, np.ndarray]) -> np.ndarray:
        """Map (n, parameters) to (n,). A density that is undefined counts as zero."""
        result = np.full(len(theta), -np.inf)
        valid = np.flatnonzero(
            (abs(theta) < np.where(self._layout.is_integer, 2**62, np.inf)).all(1)
        )
        for start in range(0, len(valid), self._rows):
            rows = valid[start : start + self._rows]
            values = self._layout.unpack(theta[rows]).values()
            result[rows] = self._function(len(rows), *values, *data.values())[0]
        return np.where(np.isfinite(result), result, -np.inf)


def log_density_graph(
    known: Sequence[Variable], variables: Sequence[Variable], potentials: Sequence[Variable] = ()
) -> tuple[Variable, dict[Variable, Variable]]:
    """The summed log density, in terms of a placeholder for each of the ``known`` variables."""
    values = {rv: rv.type() for rv in known}
    # A twin of a variable stays random when the variable itself is replaced by its value.
    twins = [rv.owner.clone().outputs[rv.index] for rv in variables]
    terms = graph_replace([*twins, *potentials], values, strict=False)
    for k, value in enumerate(map(values.get, variables)):
        terms[k] = conditional_logp({terms[k]: value}, warn_rvs=False)[value]
    total = sum((term.sum() for term in terms), pt.zeros(()))
    checks = in2out(local_check_parameter_to_ninf_switch)
    return rewrite_graph(total, include=(), custom_rewrite=checks, clone=False), values
