"""Log densities of a model's variables, over a batch of parameter values."""

from collections.abc import Mapping, Sequence

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_scientist.problem.batching import BatchedFunction
from pymc_scientist.problem.gaps import working_priors
from pymc_scientist.problem.structure import Structure
from pymc_scientist.problem.variables import log_density_graph

__all__ = ["LogDensity", "log_density_graph"]

# Intermediate arrays of about this many numbers stay in the processor's cache.
_VALUES_AT_ONCE = 2**18


class LogDensity:
    """The summed log density of ``variables``, plus ``potentials``, given the parameters.

    The variables in ``given`` are not computed: each call brings a batch of their values.
    """

    def __init__(
        self,
        structure: Structure,
        variables: Sequence[Variable],
        potentials: Sequence[Variable] = (),
        given: Sequence[Variable] = (),
    ) -> None:
        known = [*structure.parameters, *structure.observed, *given]
        total, values = log_density_graph(known, variables, potentials)
        for gaps, prior in working_priors(structure.parameters, structure.data).items():
            # What the prior gains the likelihood loses, so that their product is the model's.
            term = pm.logp(prior, values[gaps]).sum()
            if gaps in variables:
                total += term
            if gaps.owner.outputs[0] in variables:
                total -= term
        self._function = BatchedFunction(
            [values[variable] for variable in (*structure.parameters, *given)],
            [total],
            fixed=[values[rv] for rv in structure.observed],
        )
        self._layout, self.has_black_box = structure.layout, self._function.has_black_box
        self._rows = max(16, _VALUES_AT_ONCE // (self._layout.size + structure.data_layout.size))

    def __call__(
        self, theta: np.ndarray, data: Mapping[str, np.ndarray], given: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """Map (n, parameters) to (n,). A density that is undefined counts as zero."""
        result = np.full(len(theta), -np.inf)
        valid = np.flatnonzero(
            (abs(theta) < np.where(self._layout.is_integer, 2**62, np.inf)).all(1)
        )
        for start in range(0, len(valid), self._rows):
            rows = valid[start : start + self._rows]
            values = [*self._layout.unpack(theta[rows]).values(), *(a[rows] for a in given)]
            result[rows] = self._function(len(rows), *values, *data.values())[0]
        return np.where(np.isfinite(result), result, -np.inf)
