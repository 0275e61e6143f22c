"""An emulator of one deterministic solver: inputs (n, d) to outputs (n, outputs).

It is fitted for a focus, some inputs that stand for where it must be accurate. Its error at x is
sd(x) * z @ errors for a standard normal z, so the errors of the outputs are correlated as those of
held-out solves were.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.interpolation import Interpolator
from pymc_scientist.numerics.scaling import Scaler


@stored("emulator_inputs")
@dataclass(frozen=True)
class InputCoding:
    """Scaled by the prior, and turned to the principal axes of the focus."""

    scaler: Scaler
    centre: np.ndarray  # (inputs,)
    axes: np.ndarray  # (inputs, d)
    spread: np.ndarray  # (d,), of the focus along each axis

    @classmethod
    def of(cls, prior: np.ndarray, focus: np.ndarray) -> "InputCoding":
        scaler = Scaler.fit(prior)
        scaled = scaler(focus)
        centre = scaled.mean(0)
        _, values, axes = np.linalg.svd((scaled - centre) / len(focus) ** 0.5, full_matrices=False)
        # Inputs that are constant, or sums of others, leave axes along which nothing moves.
        moves = (scaler(prior) @ axes.T).std(0) > 1e-9
        moves[0] = True
        return cls(scaler, centre, axes[moves].T, np.maximum(values[moves], 1e-9))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return (self.scaler(inputs) - self.centre) @ self.axes


@stored("emulator_outputs")
@dataclass(frozen=True)
class OutputCoding:
    """Outputs, or their logarithms, as ``centre + scores @ basis``."""

    is_log: np.ndarray  # (outputs,)
    centre: np.ndarray  # (outputs,)
    basis: np.ndarray  # (k, outputs)


def to_logs(outputs: np.ndarray, is_log: np.ndarray) -> np.ndarray:
    """Outputs (n, outputs) with the logarithm of the marked columns."""
    return np.log(outputs, out=outputs.copy(), where=is_log)


def from_logs(values: np.ndarray, is_log: np.ndarray) -> np.ndarray:
    """The inverse of `to_logs`, in place."""
    with np.errstate(over="ignore"):
        if is_log.all():  # several times as fast as under a mask
            return np.exp(values, out=values)
        return np.exp(values, out=values, where=is_log) if is_log.any() else values


@stored("emulator")
@dataclass(frozen=True, repr=False)
class Emulator:
    """A Gaussian process from coded inputs to the scores of the outputs."""

    inputs: InputCoding
    outputs: OutputCoding
    process: Interpolator
    errors: np.ndarray  # (r, k), a root of the covariance of standardised errors in the scores

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean (n, outputs), in logs where `OutputCoding.is_log`, and the error's size (n,)."""
        scores, sd = self.process.predict(self.inputs(inputs))
        return self.outputs.centre + scores @ self.outputs.basis, sd

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """The emulated outputs, shape (n, outputs)."""
        return from_logs(self.predict(inputs)[0], self.outputs.is_log)


@dataclass(frozen=True)
class EmulatorLearner:
    """Fits an `Emulator` to successful solves."""

    most_solves: int = 1000  # a prediction costs their square
    most_to_tune: int = 250  # solves, which settle the hyperparameters
    iterations: int = 20  # of L-BFGS
    most_components: int = 100  # of a long output
    most_errors: int = 20  # directions in which the error is followed
    farthest: float = 1e3  # spreads from the near outputs, beyond which a solve is of no use

    def fit(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        prior: np.ndarray,
        focus: np.ndarray,
        rng: np.random.Generator,
    ) -> Emulator:
        """From solves, and the inputs at some draws from the ``prior`` and from the ``focus``."""
        coding = InputCoding.of(prior, focus)
        # A repeated solve would predict its twin, and make the held-out errors look small.
        inputs, distinct = np.unique(inputs, axis=0, return_index=True)
        x, lengths = coding(inputs), 3 * np.sqrt(coding.spread * len(coding.spread))
        order, near = _nearest_first(x / coding.spread, coding(focus) / coding.spread, rng)
        order, near = order[: self.most_solves], min(near, self.most_solves)
        x, outputs = x[order], outputs[distinct[order]]

        is_log = _worth_logs(x[:near], outputs, lengths)
        values = to_logs(outputs, is_log)
        centre, scale = np.median(values[:near], axis=0), _spread(values[:near])
        standard = ((values - centre) / scale).clip(-1e100, 1e100)
        size = np.sqrt(np.mean(standard**2, axis=1))
        remoteness = np.maximum(size / max(np.quantile(size[:near], 0.8), 1e-9) - 1, 0)
        kept = remoteness < self.farthest
        x, standard, remoteness = x[kept], standard[kept], remoteness[kept]
        near = int(kept[:near].sum())

        axes = _principal_axes(standard / (1 + remoteness[:, None]) ** 2, self.most_components)
        scores = standard @ axes.T
        rows = np.unique(np.linspace(0, len(x) - 1, self.most_to_tune).astype(int))
        process = Interpolator.fit(x, scores, remoteness, lengths, rows, self.iterations)
        misses, sd = process.held_out(scores)
        _, values, errors = np.linalg.svd((misses / sd[:, None])[:near], full_matrices=False)
        errors = (values[:, None] * errors)[: self.most_errors] / np.sqrt(near)
        return Emulator(coding, OutputCoding(is_log, centre, axes * scale), process, errors)


def _nearest_first(
    x: np.ndarray, focus: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """An order of the rows of x, and how many of the first count as inside the focus."""
    first, second = np.array_split(focus, 2)
    usual = np.quantile(cdist(second, first).min(1), 0.97)
    distance = np.maximum(cdist(x, first).min(1), usual)
    inside = max(int(np.sum(distance == usual)), 2 * x.shape[1] + 6)
    return np.lexsort([rng.random(len(x)), distance]), min(inside, len(x))


def _spread(values: np.ndarray) -> np.ndarray:
    """Of each column, with a floor so that a solver's rounding is not taken for a signal."""
    deviations = abs(values - np.median(values, axis=0))
    spread = np.quantile(deviations, 0.8, axis=0)
    spread = np.where(spread > 0, spread, deviations.max(0))
    return np.maximum(spread, 1e-4 * np.quantile(spread, 0.9, method="higher") or 1e-300)


def _worth_logs(x: np.ndarray, outputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The positive outputs, if their logarithms predict the first ``len(x)`` solves better."""
    positive, x = (outputs > 0).all(0), x[:100]
    near = outputs[: len(x), positive & (np.ptp(outputs[: len(x)], axis=0) > 0)]
    if not near.size:
        return np.zeros_like(positive)
    near = near[:, :: 1 + near.shape[1] // 200]
    process = Interpolator.fit(x, near, np.zeros(len(x)), lengths, np.arange(len(x)), 0)
    plain = process.held_out(near - near.mean(0))[0]
    logged = near * process.held_out(np.log(near) - np.log(near).mean(0))[0]
    gain = np.log(abs(plain).mean(0) + 1e-300) - np.log(abs(logged).mean(0) + 1e-300)
    return positive & (gain.mean() > 0)


def _principal_axes(values: np.ndarray, most: int) -> np.ndarray:
    """Orthonormal rows (k, outputs): all axes of a short output, the leading ones of a long one."""
    if values.shape[1] <= most:
        return np.eye(values.shape[1])
    squares, left = np.linalg.eigh(values @ values.T)
    count = int(np.clip(np.sum(squares > 1e-13 * squares[-1]), 1, most))
    return np.linalg.qr(values.T @ left[:, ::-1][:, :count])[0].T
