"""The density of one column of a trial, in a network small enough to run at every leapfrog step.

    r = (z - location) / scale
    w = (asinh(lean + bend r sqrt(1 + lean^2)) - asinh(lean)) / bend

z is the value on its measurement's scale, and w is a mixture of a few Gaussians. The warp is the
identity for a small bend, and log(1 + bend r) / bend for a large lean. So it can put an edge of
the support anywhere, as a reaction time has, while the density stays finite and smooth beyond it.

Arrays have features along the last axis but one, and `xp` says which library runs the pass.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.backends import NUMPY, Backend
from pymc_scientist.densities.element_network import ElementNetwork, Weights
from pymc_scientist.densities.measurement import Measurement

_WARP = 4  # location, log scale, bend and lean
_STANDARD = Measurement(np.empty(0), has_scale=True, knee=1e9)  # w as it is


@stored("trial_network")
@dataclass(frozen=True)
class TrialNetwork:
    """A linear map plus two hidden layers, whose outputs are a warp and an element's mixture."""

    element: ElementNetwork  # turns outputs into a density; its own layers are not used
    baseline: np.ndarray  # (2, inputs + 1): a linear location and log scale, which it corrects

    @property
    def measurement(self) -> Measurement:
        return self.element.measurement

    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each layer."""
        width, inputs = self.element.width, self.baseline.shape[1] - 1
        outputs = self.element.shapes(inputs, 0)["head"][0] + _WARP * self.measurement.has_scale
        return {
            "first": (width, inputs),
            "second": (width, width),
            "head": (outputs, width),
            "linear": (outputs, inputs),
        }

    def head(self, xp: Backend, weights: Weights, inputs: Any) -> Any:
        """Map (..., inputs, n) to the numbers that describe each density, (..., outputs, n)."""
        hidden = _squareplus(xp, xp.affine(weights["first"], inputs))
        hidden = _squareplus(xp, xp.affine(weights["second"], hidden))
        return xp.affine(weights["head"], hidden) + xp.affine(weights["linear"], inputs)

    def _warp(self, xp: Backend, weights: Weights, inputs: Any, head: Any) -> tuple[Any, ...]:
        """The location, log scale, bend and lean, each (..., 1, n)."""
        baseline = xp.affine(weights["baseline"], inputs)
        shift, log_scale, bend, lean = (head[..., k : k + 1, :] for k in range(_WARP))
        log_unit = baseline[..., 1:, :]
        location = baseline[..., :1, :] + xp.exp(log_unit) * shift
        return location, log_unit + log_scale, 0.4 * _squareplus(xp, bend), 4 * lean

    def log_prob(self, xp: Backend, weights: Weights, inputs: Any, encoded: Any) -> Any:
        """The log density (..., 1, n), in their own units, of values encoded by the measurement."""
        head, classes = self.head(xp, weights, inputs), self.element.classes
        if not self.measurement.has_scale:
            return self.element.log_prob(xp, head, None, encoded)
        location, log_scale, bend, lean = self._warp(xp, weights, inputs, head)
        stretch, origin = xp.sqrt(1 + lean**2) * xp.exp(-log_scale), xp.arcsinh(lean)
        z = encoded[..., classes:, :]
        bent = lean + bend * stretch * (z - location)
        if self.measurement.is_count:  # the edges of its cell are warped
            rows = [(xp.arcsinh(bent) - origin) / bend]
        else:
            bent, on_scale = bent[..., :1, :], encoded[..., classes - 1 : classes, :]
            log_slope = z[..., 1:, :] + on_scale * xp.log(stretch / xp.sqrt(1 + bent**2))
            rows = [(xp.arcsinh(bent) - origin) / bend, log_slope]
        warped = xp.concatenate([encoded[..., :classes, :], *rows], -2)
        return self.element.log_prob(xp, head[..., _WARP:, :], weights["origin"], warped)

    def sample(self, weights: Weights, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One value (n,) for each column of inputs (inputs, n)."""
        head, measurement = self.head(NUMPY, weights, inputs), self.measurement
        if not measurement.has_scale:
            return self.element.sample(head, np.empty(0), rng)
        atoms, mixture = len(measurement.atoms), head[_WARP:]
        chosen = (mixture[: atoms + 1] + rng.gumbel(size=(atoms + 1, head.shape[1]))).argmax(0)
        unwarped = ElementNetwork(_STANDARD, self.element.width, self.element.components)
        w = unwarped.sample(mixture[atoms:], weights["origin"], rng)
        location, log_scale, bend, lean = np.vstack(self._warp(NUMPY, weights, inputs, head))
        bent = np.sinh((bend * w + np.arcsinh(lean)).clip(-300, 300))
        z = location + np.exp(log_scale) * (bent - lean) / (bend * np.sqrt(1 + lean**2))
        return np.where(
            chosen == atoms, measurement.value(z), np.append(measurement.atoms, 0)[chosen]
        )

    @property
    def constants(self) -> dict[str, np.ndarray]:
        """What a pass reads besides the trained weights."""
        return {"baseline": self.baseline, "origin": np.zeros((2, 1))}


def _squareplus(xp: Backend, x: Any) -> Any:
    """A smooth ramp. With no exponential in it, it is several times faster than the usual ones."""
    return 0.5 * (x + xp.sqrt(x * x + 1))
