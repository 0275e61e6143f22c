"""The model's own graph as a simulator."""

from collections.abc import Sequence

import numpy as np

from pymc_scientist.base.layout import Layout
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.batching import BatchedFunction


class ModelSimulator:
    """Draws outputs given the parameters. It is all that a worker receives.

    ``settings`` are the values of the function's fixed inputs, if it has any.
    """

    def __init__(
        self,
        function: BatchedFunction,
        parameters: Layout,
        outputs: Layout,
        settings: Sequence[np.ndarray] = (),
    ) -> None:
        self.function, self._settings = function, settings
        self.parameters, self.outputs = parameters, outputs
        self.has_black_box, self.runs_singly = function.has_black_box, function.runs_singly

    def compile(self) -> None:
        """Compile now what the first run would."""
        self.function.compile()

    def __call__(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Map parameters (n, parameters) to raw outputs (n, outputs)."""
        values, failed = self.function.draw(
            rng, len(theta), *self.parameters.unpack(theta).values(), *self._settings
        )
        if values is None:
            return np.full((len(theta), self.outputs.size), np.nan)
        for slot, value in zip(self.outputs.slots, values, strict=True):
            if value.shape[1:] != slot.shape and value.size and not np.isfinite(value).any():
                return np.full((len(theta), self.outputs.size), np.nan)  # one NaN for a failure
            if value.shape[1:] != slot.shape:
                raise UnsupportedModel(
                    f"The model simulates {slot.name!r} with shape {value.shape[1:]}, "
                    f"but its data have shape {slot.shape}."
                )
        outputs = self.outputs.pack(values, len(theta))
        outputs[failed] = np.nan
        return outputs
