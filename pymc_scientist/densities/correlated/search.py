"""Choosing among the models of correlated values: states first, then factors, then a field."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_scientist.densities.correlated.factors import Factors, factor_analysis
from pymc_scientist.densities.correlated.field import Field
from pymc_scientist.densities.correlated.fitting import Fit
from pymc_scientist.densities.correlated.mean import MeanFit
from pymc_scientist.densities.correlated.moments import (
    guessed_intervals,
    pooled_dependence,
    serial_dependence,
)
from pymc_scientist.densities.correlated.state_search import with_enough_states
from pymc_scientist.densities.correlated.state_space import StateSpace
from pymc_scientist.densities.correlated.structure import Structure

MOST_STATES = 3  # each column needs one, and the cost grows as their fifth power
_LARGEST_FIELD = 200  # values; the cost grows as their cube
_LONGEST_FACTORS = 300  # values of a series; the errors of the loadings add up
_WORTHWHILE = 0.2  # nats a run
_MOST_LEFT = 0.2  # of the values' dependence, that factors or a field may leave unexplained


@dataclass(frozen=True)
class Search:
    """The moments of all n runs suggest the models, which are fitted to the latest ``few``."""

    z: np.ndarray  # (t, c, s, n), in the units of the mean's residuals
    seen: np.ndarray  # (t, c, s)
    features: np.ndarray  # (n, f)
    degrees: np.ndarray  # (f,)
    mean: MeanFit
    few: int

    def best(self, has_order: bool) -> Fit | None:
        """None if the values are as good as independent, or if no model describes them."""
        may_be_field = self.seen.shape[1] == 1 and self.seen.sum() <= _LARGEST_FIELD
        best = self._state_space(may_be_field) if has_order else None
        if self.seen[..., 0].size <= _LONGEST_FACTORS and self._is_correlated(best):
            best = _better(best, self._factors())
        if may_be_field and (_is_smooth(best) or self._is_correlated(best, across_series=True)):
            best = _better(best, self._field())
        return best

    @cached_property
    def _residuals(self) -> np.ndarray:
        """Of about unit size in every run."""
        return self.mean.residuals / self.mean.units / np.exp(self.features @ self.mean.log_size)

    def _guess(self, structure: Structure) -> Fit:
        z, features = self.z[..., -self.few :], self.features[-self.few :]
        return Fit.guess(structure, z, features, self.degrees, self.mean)

    def _state_space(self, may_be_field: bool) -> Fit | None:
        if serial_dependence(self._residuals, self.seen) < _WORTHWHILE:
            return None
        intervals = guessed_intervals(self._residuals, self.seen)
        structure = StateSpace(self.seen, self.mean.patterns, self.seen.shape[1], intervals)
        # What needs three states at uneven times is smooth, and a field does that better.
        most = 2 if may_be_field and intervals is not None else MOST_STATES
        return with_enough_states(self._guess(structure), most)

    def _is_correlated(self, fit: Fit | None, across_series: bool = False) -> bool:
        """Whether the values, or the errors of a fit's forecasts, still depend on each other."""
        residuals = self._residuals if fit is None else fit.residuals
        if across_series:
            return pooled_dependence(residuals[self.seen]) > _WORTHWHILE
        return self.seen.shape[2] * pooled_dependence(_by_series(residuals)) > _WORTHWHILE

    def _factors(self) -> Fit | None:
        residuals, seen = _by_series(self._residuals), self.seen.reshape(-1, self.seen.shape[2])
        pairs = (seen @ seen.T.astype(int)).clip(1) * len(self.features)
        loadings, noise = factor_analysis(residuals @ residuals.T / pairs, residuals.shape[1])
        if not loadings.size:
            return None
        # A weak pattern of the mean passes for a factor, so each factor may be a pattern too.
        shared = loadings.reshape(*self.seen.shape[:2], 1, -1) * self.seen[..., None]
        patterns = np.concatenate([self.mean.patterns, shared], axis=-1)
        guess = self._guess(Factors(self.seen, patterns, loadings, noise))
        left = pooled_dependence(_by_series(guess.residuals))
        return guess.fitted() if left <= _MOST_LEFT * pooled_dependence(residuals) else None

    def _field(self) -> Fit | None:
        from pymc_scientist.densities.correlated.geometry import find_geometry  # it imports torch

        residuals, runs = self._residuals[self.seen], len(self.features)
        found = find_geometry(residuals @ residuals.T / runs, runs)
        white = linalg.solve_triangular(np.linalg.cholesky(found.covariance), residuals, lower=True)
        if pooled_dependence(white) > _MOST_LEFT * pooled_dependence(residuals):
            return None
        field = Field(
            self.seen, self.mean.patterns, found.name, found.distances, found.noise, found.log_odds
        )
        return self._guess(field).fitted()


def _by_series(residuals: np.ndarray) -> np.ndarray:
    """(t, c, s, n) as (t c, s n)."""
    return residuals.reshape(-1, residuals[0, 0].size)


def _is_smooth(fit: Fit | None) -> bool:
    """Whether it has needed a hidden state at uneven times."""
    if fit is None or not isinstance(fit.structure, StateSpace):
        return False
    return fit.structure.intervals is not None and fit.structure.states > 1


def _better(first: Fit | None, later: Fit | None) -> Fit | None:
    """A later model has weights outside its evidence, so must win clearly."""
    if first is None or later is None:
        return first or later
    return later if later.gain_over(first) > _WORTHWHILE else first
