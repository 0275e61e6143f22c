"""Fitting a state-space model to many runs: its coefficients, its intervals and its states.

States are added one at a time, while the forecast errors are still correlated and the evidence
grows. Derivatives are finite differences, which one batched pass of the filter gives for all runs.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_scientist.densities.series_moments import MeanFit, dependence, run_sizes
from pymc_scientist.densities.state_space import Structure
from pymc_scientist.numerics.kalman import Step
from pymc_scientist.numerics.ridge import Ridge
from pymc_scientist.numerics.varying_coefficients import VaryingCoefficients

_DIFFERENCE = 1e-6
_OUTLYING = 3.0  # a run's mean squared standardised error, beyond which it counts for less
_WORTH_A_STATE = 0.01  # nats a run


@dataclass(frozen=True)
class SeriesRuns:
    """The series z (t, c, s, n) of n runs under one `Structure`, as a `Model` to fit."""

    structure: Structure
    z: np.ndarray

    def _filtered(self, natural: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Errors and log variances (seen values, a, runs), at natural parameters (k, a, runs)."""
        places = self.structure.innovations(natural, self.z[..., None, runs])
        errors, variances = np.empty((2, self.z[..., 0].size, *natural.shape[1:]))
        series, seen = self.z.shape[2], self.structure.seen.ravel()
        for start, place in zip(range(0, len(errors), series), places, strict=True):
            errors[start : start + series], variances[start : start + series] = place
        return errors[seen], np.log(variances[seen])

    def _each_run(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, (seen values, n), with each run at its own natural parameters (k, n)."""
        batches = self.structure.batches(natural.shape[1], 1)
        parts = [self._filtered(natural[:, None, runs], runs) for runs in batches]
        errors, logs = np.concatenate(parts, axis=-1)[:, :, 0]
        return errors, logs

    def residuals(self, natural: np.ndarray) -> np.ndarray:
        """The standardised forecast errors (t, c, s, n)."""
        (errors, logs), residuals = self._each_run(natural), np.zeros(self.z.shape)
        residuals[self.structure.seen] = errors * np.exp(-logs / 2)
        return residuals

    def loss(self, natural: np.ndarray) -> float:
        """An outlying run is taken to be noisier by a factor, so that it cannot bend the fit."""
        errors, logs = self._each_run(natural)
        squares = np.mean(errors**2 * np.exp(-logs), axis=0)
        factors = np.maximum(squares / _OUTLYING, 1)
        each = squares / factors + _OUTLYING * np.log(factors)
        return float(logs.sum() + len(logs) * each.sum()) / 2

    def derivatives(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run's gradient (n, k) and Fisher information (n, k, k)."""
        size, count = natural.shape
        shifted = natural[:, None] + _DIFFERENCE * np.eye(size, size + 1, 1)[..., None]
        gradient, information = np.empty((count, size)), np.empty((count, size, size))
        for runs in self.structure.batches(count, size + 1):
            errors, logs = (part.T for part in self._filtered(shifted[..., runs], runs))
            spreads = np.exp(logs[:, :1] / 2)
            factors = np.mean((errors[:, :1] / spreads) ** 2, axis=2, keepdims=True) / _OUTLYING
            spreads *= np.sqrt(factors.clip(1))
            white = errors[:, :1] / spreads
            of_errors = (errors[:, 1:] - errors[:, :1]) / (_DIFFERENCE * spreads)
            of_logs = (logs[:, 1:] - logs[:, :1]) / _DIFFERENCE
            gradient[runs] = np.vecdot(of_errors, white) + np.vecdot(of_logs, (1 - white**2) / 2)
            information[runs] = of_errors @ of_errors.mT + of_logs @ of_logs.mT / 2
        return gradient, information

    def with_best_intervals(self, natural: np.ndarray) -> "SeriesRuns":
        """Row by row, the interval after which the runs' next values are likeliest."""
        structure = self.structure
        system, seen = structure.system(natural[:, None]), structure.seen[..., None, None]
        rows = structure.deviations(natural[:, None], self.z[..., None, :])
        any_step = Step(
            np.concatenate([step.transition for step in system.steps], axis=-2),
            np.concatenate([step.disturbance for step in system.steps], axis=-2),
        )
        state, intervals = system.measure(system.start, rows[0], seen[0])[0], []
        for row, is_seen in zip(rows[1:], seen[1:], strict=True):
            forecasts = system.measure(state.after(any_step), row, is_seen)[1:]
            errors, variances = np.broadcast_arrays(*forecasts)
            losses = is_seen * (np.minimum(errors**2 / variances, 25) + np.log(variances))
            intervals.append(np.nan_to_num(losses, nan=1e3).sum((0, 1, 3)).argmin())
            state = system.measure(state.after(system.steps[intervals[-1]]), row, is_seen)[0]
        return replace(self, structure=replace(structure, intervals=np.array(intervals)))


@dataclass(frozen=True)
class StateSpaceFit:
    """A model, and the coefficients of its natural parameters on the runs' features (n, f)."""

    runs: SeriesRuns
    features: np.ndarray
    coefficients: VaryingCoefficients

    @classmethod
    def guess(
        cls, runs: SeriesRuns, features: np.ndarray, degrees: np.ndarray, mean: MeanFit
    ) -> "StateSpaceFit":
        """About that mean, states with a short memory and noise of the same size."""
        structure = runs.structure
        centre = np.zeros((structure.size, len(degrees)))
        parts, diagonal = structure.split(centre), 0.7 if structure.intervals is None else -0.6
        parts["mean"][:] = mean.slopes
        parts["transition"][..., 0] = diagonal * np.eye(structure.states)
        parts["log_noise"][:, 0] = parts["log_amplitude"][:, 0] = np.log(0.5)
        sizes = run_sizes(mean.residuals, structure.seen) / mean.units
        size, weights = Ridge.fit(features[:, 1:], np.log(sizes).mean(0).T), centre.copy()
        for name in ("log_noise", "log_amplitude"):
            structure.split(weights)[name] += np.append(size.intercept, size.coefficients)
        return cls(runs, features, VaryingCoefficients.guess(weights, centre, degrees))

    @property
    def natural(self) -> np.ndarray:
        return self.coefficients.weights @ self.features.T

    def on(self, z: np.ndarray, features: np.ndarray) -> "StateSpaceFit":
        """As a guess for other runs."""
        return replace(self, runs=replace(self.runs, z=z), features=features)

    def fitted(self, passes: int = 2) -> "StateSpaceFit":
        """At the mode. Uneven intervals are chosen again in that many passes, each with a fit."""
        fit = replace(self, coefficients=self.coefficients.fitted(self.runs, self.features))
        if not passes or self.runs.structure.intervals is None:
            return fit
        return replace(fit, runs=fit.runs.with_best_intervals(fit.natural)).fitted(passes - 1)

    def with_enough_states(self, most: int) -> "StateSpaceFit":
        """Fitted, with as many states as the runs ask for."""
        fit = self.fitted()
        while fit.runs.structure.states < most:
            residuals, structure = fit.runs.residuals(fit.natural), fit.runs.structure
            # At uneven times, what is left over differs by row, and cancels in a correlation.
            if (
                structure.intervals is None
                and dependence(residuals, structure.seen) < _WORTH_A_STATE
            ):
                break
            # A third state hardly moves the intervals, and each of its fits is slow.
            larger = fit._with_another_state().fitted(passes=int(structure.states < 2))
            gain = larger.coefficients.log_evidence - fit.coefficients.log_evidence
            if not gain > _WORTH_A_STATE * len(self.features):
                break
            fit = larger
        return fit

    def _with_another_state(self) -> "StateSpaceFit":
        """A guess, in which the new state and the one before turn each other."""
        old, before = self.runs.structure, self.coefficients
        new = replace(old, states=old.states + 1)
        coupling = [[0, 0.4], [-0.2, 0.4] if old.intervals is None else [0, -0.3]]

        def grown(weights: np.ndarray) -> np.ndarray:
            larger = np.zeros((new.size, weights.shape[1]))
            parts = new.split(larger)
            for name, part in old.split(weights).items():
                parts[name][tuple(map(slice, part.shape))] = part
            parts["transition"][-2:, -2:, 0] += coupling
            return larger

        guess = VaryingCoefficients.guess(
            grown(before.weights), grown(before.centre), before.degrees
        )
        return StateSpaceFit(replace(self.runs, structure=new), self.features, guess)
