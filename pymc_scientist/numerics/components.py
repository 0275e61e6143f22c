"""The summaries of a noisy curve that some files of format version 1 hold."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.scaling import squash


@stored("components")
@dataclass(frozen=True)
class Components:
    """Maps outputs (n, k) to their place along some axes, and the log of what that leaves."""

    centre: np.ndarray
    scale: np.ndarray
    noise: np.ndarray  # of each scaled output
    axes: np.ndarray  # (r, k)

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        white = squash((outputs - self.centre) / self.scale, knee=4.0) / self.noise
        places = white @ np.linalg.pinv(self.axes)
        rest = np.square(white - places @ self.axes).mean(1)
        return np.column_stack([places, np.log(rest + 1e-12)])
