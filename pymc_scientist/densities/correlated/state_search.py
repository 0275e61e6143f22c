"""Choosing a state-space model: its intervals, and how many states it has.

States are added one at a time, while the forecast errors are correlated and the evidence grows.
"""

from dataclasses import replace

import numpy as np

from pymc_scientist.densities.correlated.fitting import Fit
from pymc_scientist.densities.correlated.moments import serial_dependence
from pymc_scientist.densities.correlated.state_space import StateSpace
from pymc_scientist.numerics.kalman import Step
from pymc_scientist.numerics.varying_coefficients import VaryingCoefficients

_WORTH_A_STATE = 0.01  # nats a run
_OUTLYING = 25.0  # a squared standardised error


def with_enough_states(guess: Fit, most: int) -> Fit:
    """A `StateSpace` model, fitted with as many states as the runs ask for."""
    fit = with_intervals(guess, passes=2)
    while isinstance(structure := fit.structure, StateSpace) and structure.states < most:
        # At uneven times, what is left over differs by row, and cancels in a correlation.
        is_even = structure.intervals is None
        if is_even and serial_dependence(fit.residuals, structure.seen) < _WORTH_A_STATE:
            break
        # A third state hardly moves the intervals, and each of its fits is slow.
        larger = with_intervals(_with_another_state(fit, structure), int(structure.states < 2))
        if not larger.gain_over(fit) > _WORTH_A_STATE:
            break
        fit = larger
    return fit


def with_intervals(guess: Fit, passes: int) -> Fit:
    """Fitted. Any uneven intervals are chosen again in that many passes, each with a new fit."""
    fit = guess.fitted()
    for _ in range(passes):
        if isinstance(structure := fit.structure, StateSpace) and structure.intervals is not None:
            intervals = _best_intervals(structure, fit.natural, fit.z)
            fit = replace(fit, structure=replace(structure, intervals=intervals)).fitted()
    return fit


def _best_intervals(structure: StateSpace, natural: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Row by row, the interval after which the runs' next values are likeliest: (t - 1,)."""
    system, seen = structure.system(natural[:, None]), structure.seen[..., None, None]
    rows = structure.deviations(natural[:, None], z[..., None, :])
    any_step = Step(
        np.concatenate([step.transition for step in system.steps], axis=-2),
        np.concatenate([step.disturbance for step in system.steps], axis=-2),
    )
    state, intervals = system.measure(system.start, rows[0], seen[0])[0], []
    for row, is_seen in zip(rows[1:], seen[1:], strict=True):
        forecasts = system.measure(state.after(any_step), row, is_seen)[1:]
        errors, variances = np.broadcast_arrays(*forecasts)
        losses = is_seen * (np.minimum(errors**2 / variances, _OUTLYING) + np.log(variances))
        intervals.append(np.nan_to_num(losses, nan=1e3).sum((0, 1, 3)).argmin())
        state = system.measure(state.after(system.steps[intervals[-1]]), row, is_seen)[0]
    return np.array(intervals)


def _with_another_state(fit: Fit, old: StateSpace) -> Fit:
    """A guess, in which the new state and the one before turn each other."""
    new, before = replace(old, states=old.states + 1), fit.coefficients
    last_row = [-0.2, 0.4] if old.intervals is None else [0, -0.3]

    def grown(weights: np.ndarray) -> np.ndarray:
        larger = np.zeros((new.size, weights.shape[1]))
        parts = new.split(larger)
        for name, part in old.split(weights).items():
            parts[name][tuple(map(slice, part.shape))] = part
        parts["transition"][-1, -2:, 0] = last_row
        return larger

    guess = VaryingCoefficients.guess(grown(before.weights), grown(before.centre), before.degrees)
    return replace(fit, structure=new, coefficients=guess)
