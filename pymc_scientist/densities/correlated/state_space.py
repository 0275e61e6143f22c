"""Series under a linear Gaussian state-space model.

    s[t] = A s[t - 1] + Normal(0, Q),    z[t] = patterns[t] b + s[t, :c] + Normal(0, diag(R))

The entries of A, Q, R, b and of the first state's distribution are its natural parameters. Random
walks, autoregressions, moving averages and the random effects of subjects are of this kind, each
with or without noise. At uneven times, the state follows a linear stochastic differential equation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.correlated.structure import Structure, bounded_exp, covariance_of
from pymc_scientist.numerics.kalman import State, Step, System, continuous_steps

_PUSH = 0.4  # of each hidden state on the state before it


@stored("state_space")
@dataclass(frozen=True)
class StateSpace(Structure):
    """Independent series, each with its own state."""

    states: int  # at least c
    intervals: np.ndarray | None = None  # (t - 1,), into `kalman.INTERVALS`; None for even times

    def __str__(self) -> str:
        states = "one state" if self.states == 1 else f"{self.states} states"
        return states if self.intervals is None else f"{states} at uneven times"

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The amplitude and the speed are redundant, and let one term scale the state or time."""
        states, columns = self.states, self.seen.shape[1]
        return {
            "mean": (self.patterns.shape[-1],),
            "log_noise": (columns,),
            "log_amplitude": (1,),
            "log_speed": (int(self.intervals is not None),),
            "transition": (states, states),
            "disturbance": (states * (states + 1) // 2,),
            "start_mean": (states,),
            "start_covariance": (states * (states + 1) // 2,),
        }

    @property
    def usual(self) -> dict[str, np.ndarray | float]:
        """States with a short memory."""
        diagonal = 0.7 if self.intervals is None else -0.6
        transition, half = diagonal * np.eye(self.states), np.log(0.5)
        return {"log_noise": half, "log_amplitude": half, "transition": transition}

    @property
    def cost(self) -> int:
        return self.seen.size * self.states**2 // 10

    def system(self, natural: np.ndarray) -> System:
        """For natural parameters (k, a, n). Its batch axes are (1, a, n)."""
        parts = self.split(natural[:, None])
        amplitude = bounded_exp(2 * parts["log_amplitude"][0])
        disturbance, first = (
            amplitude * covariance_of(parts[name], self.states)
            for name in ("disturbance", "start_covariance")
        )
        # Nothing else fixes the scale of a hidden state, and a fit would wander along it.
        transition, hidden = parts["transition"].copy(), np.arange(self.seen.shape[1], self.states)
        transition[hidden - 1, hidden] = _PUSH
        steps = [Step(transition, disturbance)]
        if self.intervals is not None:
            speed = bounded_exp(parts["log_speed"][0])
            steps = continuous_steps(speed * _stable(transition), speed * disturbance)
        noise = bounded_exp(2 * parts["log_noise"])
        return System(State(parts["start_mean"], first), steps, noise)

    def innovations(
        self, natural: np.ndarray, z: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        kinds = np.zeros(len(z), int) if self.intervals is None else self.intervals
        seen = self.seen[..., None, None]
        return self.system(natural).innovations(self.deviations(natural, z), seen, kinds)


def _stable(entries: np.ndarray) -> np.ndarray:
    """A drift under which no state grows: a rotation less a positive definite matrix."""
    size = len(entries)
    upper = np.zeros_like(entries)
    upper[np.triu_indices(size, 1)] = entries[np.triu_indices(size, 1)]
    return upper - upper.swapaxes(0, 1) - covariance_of(entries[np.tril_indices(size)], size)
