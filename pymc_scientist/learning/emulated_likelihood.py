"""The model's own likelihood, averaged over what its solvers might return.

    L(theta) = E_z p(data | theta, mean(theta) + sd(theta) * z @ directions),   z ~ N(0, I)

The average is Laplace's approximation from finite differences, so it needs nothing of the noise
model but its values. The directions are those in which the emulators' errors matter most.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from pymc_scientist.base.archive import stored
from pymc_scientist.learning.emulator import Emulator, from_logs

# Maps parameters (n, parameters) and all the solvers' outputs (n, outputs) to (n,).
GivenOutputs = Callable[[np.ndarray, np.ndarray], np.ndarray]

_VALUES_AT_ONCE = 2**18  # about what the processor's cache holds
_MOST_DIRECTIONS = 8
_NEGLIGIBLE = 0.003  # the variance that a direction adds to the log likelihood
_REFERENCES = 3  # parameter values at which the directions are chosen


@stored("emulators")
@dataclass(frozen=True, repr=False)
class Emulators:
    """One emulator for each solver. Their outputs stand side by side."""

    members: list[Emulator]

    @cached_property
    def is_log(self) -> np.ndarray:
        return np.concatenate([member.outputs.is_log for member in self.members])

    @cached_property
    def errors(self) -> np.ndarray:
        """A root (r, outputs) of the covariance of the standardised errors."""
        return block_diag(*(member.errors @ member.outputs.basis for member in self.members))

    def predict(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """`Emulator.predict` for each solver's inputs; both results are (n, outputs)."""
        parts = [member.predict(x) for member, x in zip(self.members, inputs, strict=True)]
        sd = [np.broadcast_to(sd[:, None], mean.shape) for mean, sd in parts]
        return np.hstack([mean for mean, _ in parts]), np.hstack(sd)

    def doubts(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """The size of each emulator's error at its inputs, shape (n, solvers)."""
        pairs = zip(self.members, inputs, strict=True)
        return np.column_stack([each.process.predict(each.inputs(x))[1] for each, x in pairs])

    def shifted(
        self,
        log_likelihood: GivenOutputs,
        theta: np.ndarray,
        prediction: tuple[np.ndarray, np.ndarray],
        errors: np.ndarray,
    ) -> np.ndarray:
        """The log likelihood (j, n) under standardised errors (j, 1 or n, outputs)."""
        mean, sd = prediction
        errors = np.broadcast_to(errors, (len(errors), *mean.shape))
        which, rows = np.indices(errors.shape[:2]).reshape(2, -1)
        step, logs = max(1, _VALUES_AT_ONCE // mean.shape[1]), np.empty(len(rows))
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            outputs = errors[which[part], rows[part]]
            outputs *= sd[rows[part]]
            outputs += mean[rows[part]]
            logs[part] = log_likelihood(theta[rows[part]], from_logs(outputs, self.is_log))
        return logs.reshape(len(errors), -1)

    def directions(
        self,
        log_likelihood: GivenOutputs,
        theta: np.ndarray,
        inputs: Sequence[np.ndarray],
        fewest: int,
    ) -> np.ndarray:
        """The errors (r, outputs) that matter at some typical parameters, and do so separately.

        They are the leading eigenvectors of the log likelihood's curvature in z.
        """
        mean, sd = self.predict(inputs)
        size, rows = len(self.errors), np.argsort(-sd.max(1))[:: 1 + len(sd) // 20][1::3]
        rows = rows[:_REFERENCES] if len(rows) else np.arange(1)
        first, second = np.triu_indices(size, 1)
        unit = np.eye(size)
        steps = 0.5 * np.vstack([np.zeros(size), unit, -unit, unit[first] + unit[second]])
        parts = np.array_split(steps, min(len(steps), 1 + steps.size * mean.shape[1] // 2**25))
        logs = np.vstack(
            [
                self.shifted(
                    log_likelihood,
                    theta[rows],
                    (mean[rows], sd[rows]),
                    (part @ self.errors)[:, None],
                )
                for part in parts
            ]
        )
        with np.errstate(invalid="ignore"):
            up, down, both = np.split(logs[1:] - logs[0], [size, 2 * size])
            entries = -4 * np.vstack([up + down, both - up[first] - up[second]])
        entries = np.nan_to_num(entries, posinf=0, neginf=0).mean(1)
        curvature = np.diag(entries[:size])
        curvature[second, first] = entries[size:]
        values, vectors = np.linalg.eigh(curvature)  # reads the lower triangle
        count = int(np.clip(np.sum(values > _NEGLIGIBLE), fewest, _MOST_DIRECTIONS))
        return vectors[:, ::-1][:, :count].T @ self.errors

    def averaged(
        self,
        log_likelihood: GivenOutputs,
        theta: np.ndarray,
        inputs: Sequence[np.ndarray],
        directions: np.ndarray,
        most_gain: float,
    ) -> np.ndarray:
        """The log of the likelihood's average over the errors, shape (n,).

        A lucky error may improve the fit by ``most_gain`` nats. With no such limit, all that has
        not been explored counts as a fair fit.
        """
        errors = np.vstack([np.zeros(len(self.is_log)), directions, -directions])[:, None]
        step = int(np.clip(8 * _VALUES_AT_ONCE // len(self.is_log), 4, 4000))
        result = np.empty(len(theta))
        for start in range(0, len(theta), step):
            rows = slice(start, start + step)
            prediction = self.predict([x[rows] for x in inputs])
            logs = self.shifted(log_likelihood, theta[rows], prediction, errors)
            result[rows] = logs[0]
            if len(directions):
                mode, curvature = _newton_step(logs)
                moved = self.shifted(
                    log_likelihood, theta[rows], prediction, (mode.T @ directions)[None]
                )
                gain = moved[0] - 0.5 * (mode**2).sum(0) - np.nan_to_num(logs[0], neginf=0)
                result[rows] += gain.clip(0, most_gain) - 0.5 * np.log1p(curvature).sum(0)
        return result


def _newton_step(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest z and the curvature, each (r, n), from the values at 0, then +1, then -1."""
    up, down = np.split(logs[1:], 2)
    with np.errstate(invalid="ignore", over="ignore"):
        slope, curvature = (up - down) / 2, np.maximum(2 * logs[0] - up - down, 0)
        mode = slope / (1 + curvature)
    usable = np.isfinite(mode) & np.isfinite(curvature)
    return np.where(usable, mode, 0).clip(-10, 10), np.where(usable, curvature, 0)
