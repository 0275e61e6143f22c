"""Choosing among the models of correlated values: a state-space model first, and then a field."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_scientist.densities.correlated.field import Field
from pymc_scientist.densities.correlated.fitting import Fit
from pymc_scientist.densities.correlated.moments import (
    MeanFit,
    guessed_intervals,
    pooled_dependence,
    serial_dependence,
)
from pymc_scientist.densities.correlated.state_search import with_enough_states
from pymc_scientist.densities.correlated.state_space import StateSpace
from pymc_scientist.densities.correlated.structure import Structure

MOST_STATES = 3  # each column needs one, and the cost grows as their fifth power
_LARGEST_FIELD = 200  # values; the cost grows as their cube
_WORTHWHILE = 0.2  # nats a run
_MOST_LEFT = 0.2  # of the values' dependence, that a geometry may leave unexplained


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
        series = self._state_space(may_be_field) if has_order else None
        if not may_be_field or not self._leaves_room(series):
            return series
        field = self._field()
        if field is None or series is None:
            return field or series
        return field if field.gain_over(series) > _WORTHWHILE else series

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

    def _leaves_room(self, series: Fit | None) -> bool:
        """Whether a field might do better."""
        if series is None:
            return pooled_dependence(self._residuals[self.seen]) > _WORTHWHILE
        assert isinstance(series.structure, StateSpace)
        is_smooth = series.structure.intervals is not None and series.structure.states > 1
        return is_smooth or pooled_dependence(series.residuals[self.seen]) > _WORTHWHILE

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
