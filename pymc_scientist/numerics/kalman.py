"""The Kalman filter, for a batch of small linear Gaussian systems at once.

    s[t] = A s[t - 1] + Normal(0, Q),    y[t] = s[t, :c] + Normal(0, diag(R))

Every array has its vector or matrix axes first. The rest are batch axes, and broadcast.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_LEVELS_AN_OCTAVE = 3
INTERVALS = 2.0 ** (np.arange(-7 * _LEVELS_AN_OCTAVE, 5 * _LEVELS_AN_OCTAVE) / _LEVELS_AN_OCTAVE)


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of matrices (a, b, ...) and (b, c, ...)."""
    return np.einsum("ij...,jk...->ik...", left, right)


@dataclass(frozen=True)
class Step:
    """What happens to the state between two rows."""

    transition: np.ndarray  # A, (d, d, ...)
    disturbance: np.ndarray  # Q, (d, d, ...)

    def spread(self, covariance: np.ndarray) -> np.ndarray:
        """The covariance of the state after the step, given that before it."""
        moved = product(product(self.transition, covariance), self.transition.swapaxes(0, 1))
        # Rounding leaves it a little skew, which a growing system would blow up.
        return (moved + moved.swapaxes(0, 1)) / 2 + self.disturbance

    def twice(self) -> "Step":
        return Step(product(self.transition, self.transition), self.spread(self.disturbance))


def continuous_steps(drift: np.ndarray, diffusion: np.ndarray) -> list[Step]:
    """A step of ds = drift s dt + Normal(0, diffusion dt) over each of the `INTERVALS`.

    The shortest are Taylor series, and the others come from them by doubling.
    """
    identity = np.eye(len(drift)).reshape(drift.shape[:2] + (1,) * (drift.ndim - 2))
    steps = []
    for interval in INTERVALS[:_LEVELS_AN_OCTAVE]:
        move, half = interval * drift, interval * diffusion / 2
        transition = identity + move + product(move, move) / 2
        steps.append(Step(transition, Step(transition, half).spread(half)))
    while len(steps) < len(INTERVALS):
        steps.append(steps[-_LEVELS_AN_OCTAVE].twice())
    return steps


@dataclass(frozen=True)
class State:
    """What is known of the hidden state."""

    mean: np.ndarray  # (d, ...)
    covariance: np.ndarray  # (d, d, ...)

    def after(self, step: Step) -> "State":
        mean = np.einsum("ij...,j...->i...", step.transition, self.mean)
        return State(mean, step.spread(self.covariance))

    def given(
        self, error: np.ndarray, variance: np.ndarray, shared: np.ndarray, is_seen: np.ndarray
    ) -> "State":
        """After a forecast's error, which has the covariance ``shared`` (d, ...) with the state."""
        gain = shared / variance if is_seen.all() else is_seen * shared / variance
        return State(self.mean + gain * error, self.covariance - gain * shared[:, None])


@dataclass(frozen=True)
class System:
    """The first state, the kinds of step that it takes, and the noise on its first c entries."""

    start: State
    steps: list[Step]
    noise: np.ndarray  # R, (c, ...)

    def measure(
        self, state: State, row: np.ndarray, seen: np.ndarray
    ) -> tuple[State, list[np.ndarray], list[np.ndarray]]:
        """The state given a row (c, ...), and the error and variance of each value's forecast.

        A value that is not ``seen`` (c, ...) leaves the state as it is.
        """
        errors, variances = [], []
        for k, (value, is_seen) in enumerate(zip(row, seen, strict=True)):
            shared = state.covariance[k]
            variances.append(abs(shared[k]) + self.noise[k])  # rounding may have left it below 0
            errors.append(value - state.mean[k])
            state = state.given(errors[-1], variances[-1], shared, is_seen)
        return state, errors, variances

    def innovations(
        self, rows: np.ndarray, seen: np.ndarray, kinds: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The error and the variance of the forecast of each value of rows (t, c, ...), in order.

        ``kinds`` (t - 1,) says which of the steps leads to each row after the first.
        """
        state = self.start
        for t, row in enumerate(rows):
            state = state.after(self.steps[kinds[t - 1]]) if t else state
            state, errors, variances = self.measure(state, row, seen[t])
            yield from zip(errors, variances, strict=True)
