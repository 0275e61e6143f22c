"""The likelihood of Gaussian series, through a linear state-space model and the Kalman filter.

Where it holds, `pymc_scientist.densities.state_space` needs far fewer runs than a network does,
and it carries what is known across a gap or an uneven interval exactly.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.arrangement import Arrangement
from pymc_scientist.densities.column import choose_measurement
from pymc_scientist.densities.series_moments import (
    MeanFit,
    dependence,
    guessed_intervals,
    unexplained_mean,
)
from pymc_scientist.densities.state_space import SeriesValues, StateSpaceDensity, Structure
from pymc_scientist.densities.state_space_fitting import SeriesRuns, StateSpaceFit
from pymc_scientist.learning.curve import NoiseFeatures
from pymc_scientist.learning.forms import panel_forms
from pymc_scientist.learning.protocols import Learner, Likelihood, Parameters, Spec, TrainingSet
from pymc_scientist.learning.tables import tables
from pymc_scientist.learning.vector import SHORTEST_SHARED
from pymc_scientist.numerics.scaling import is_count
from pymc_scientist.numerics.sparse_polynomial import affordable_degrees, monomials

_COMPARED_RUNS = 300


@stored("polynomial_terms")
@dataclass(frozen=True)
class PolynomialTerms:
    """A constant, the scaled parameters, the logs of the positive ones, and products."""

    linear: NoiseFeatures
    degree: int

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        linear, size = self.linear(theta), theta.shape[1]
        products = monomials(linear[:, :size], self.degree)[:, size:]
        return np.column_stack([np.ones(len(theta)), linear, products])

    @property
    def degrees(self) -> np.ndarray:
        """Of each term."""
        size = len(self.linear.positive)
        of_products = np.log2(monomials(np.full(size, 2.0), self.degree)[size:])
        return np.r_[0, np.ones(size + self.linear.positive.sum()), of_products].astype(int)


@stored("state_space_likelihood")
@dataclass(frozen=True, repr=False)
class StateSpaceLikelihood(Likelihood):
    """A `StateSpaceDensity` of the whole output."""

    polynomial: PolynomialTerms
    density: StateSpaceDensity
    wanted_variance: float

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self.density.log_prob(self.polynomial(parameters.values), x, resample=False)[0]

    def replicates(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self.density.log_prob(self.polynomial(parameters.values), x, resample=True)

    def paired_log_prob(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The log density (n,) of each output (n, k) at its own parameter values (n, p)."""
        return self.density.paired_log_prob(self.polynomial(theta), x)

    @property
    def is_normalised(self) -> bool:
        return True

    @property
    def proposal_variance(self) -> float:
        return self.wanted_variance

    @property
    def terms(self) -> int:
        structure = self.density.structure
        return structure.seen.size * structure.states**2 // 10

    @property
    def notes(self) -> dict[str, Any]:
        structure = self.density.structure
        times = "even" if structure.intervals is None else "uneven"
        return {"states": structure.states, "times": times}


@dataclass
class StateSpaceLearner(Learner):
    """Fits a `StateSpaceLikelihood`."""

    shortest: int = SHORTEST_SHARED
    longest: int = 2500  # the filter takes one row at a time
    most_states: int = 3  # each column needs one, and the cost grows as their fifth power
    least_dependence: float = 0.2  # nats a run; with less, the rows are as good as independent
    most_unexplained: float = 0.1  # of the residuals' variance, that may belong to the mean
    rough_values: int = 40_000  # of the latest runs, from which the states are chosen
    rough_runs: tuple[int, int] = (100, 500)  # the fewest and the most of those runs
    most_values: int = 400_000
    variance: float = 10.0  # of its proposals, in units of the posterior's
    name: str = "state space"

    def applies(self, spec: Spec) -> bool:
        if not self.shortest <= spec.length <= self.longest:
            return False
        parts = tables(spec)
        return len(parts) == 1 and parts[0].index.shape[1] <= self.most_states

    def fit(
        self, data: TrainingSet, rng: np.random.Generator, *, final: bool, previous: Any
    ) -> Likelihood | None:
        try:
            with np.errstate(all="ignore"):  # a trial step may make a system explode
                fitted = self._fit(data, rng, final)
        except np.linalg.LinAlgError:
            return None
        if fitted is None or previous is None:
            return fitted
        # The search may end at a poor local mode, and no later round would test a final fit.
        theta, x = data.parameters.values[-_COMPARED_RUNS:], data.x[-_COMPARED_RUNS:]
        gains = fitted.paired_log_prob(theta, x) - previous.paired_log_prob(theta, x)
        return fitted if gains.clip(-10, 10).mean() >= 0 else previous

    def _fit(
        self, data: TrainingSet, rng: np.random.Generator, final: bool
    ) -> StateSpaceLikelihood | None:
        spec = data.spec
        few = int(np.clip(self.rough_values // spec.length, *self.rough_runs))
        latest = slice(-max(few, final * self.most_values // spec.length), None)
        theta, x = data.parameters.values[latest], data.x[latest]
        table = None if is_count(x).all() else _as_series(tables(spec)[0], x)
        if table is None:
            return None
        scaled = data.scaler(theta)
        measurements = [choose_measurement(x[:, c[c >= 0]], scaled, rng) for c in table.index.T]
        if any(m.atoms.size or m.is_count for m in measurements):
            return None
        values = SeriesValues(table.apart(table.index).swapaxes(1, 2), measurements)
        polynomial = PolynomialTerms(NoiseFeatures.fit(data), affordable_degrees(*theta.shape)[-1])
        z, seen, features = values(x), values.index >= 0, polynomial(theta)
        mean = MeanFit.of(z, seen, _known_patterns(table, seen), features, rng)
        if dependence(mean.residuals, seen) < self.least_dependence:
            return None
        if unexplained_mean(mean.residuals, seen, scaled) > self.most_unexplained:
            return None  # the states would stand in for a curve that is no polynomial in theta
        intervals, z = guessed_intervals(mean.residuals, seen), z / mean.units
        runs = SeriesRuns(Structure(seen, mean.patterns / mean.units, seen.shape[1], intervals), z)
        fit = StateSpaceFit.guess(runs, features, polynomial.degrees, mean)
        fit = fit.on(z[..., -few:], features[-few:]).with_enough_states(self.most_states)
        if len(x) > few:
            fit = fit.on(z, features).fitted(passes=1)
        weights = np.concatenate([fit.coefficients.weights[None], fit.coefficients.replicates(rng)])
        density = StateSpaceDensity(values, mean.units.ravel(), fit.runs.structure, weights)
        variance = min(self.variance, spec.length / spec.size)
        return StateSpaceLikelihood(polynomial, density, variance)


def _as_series(table: Arrangement, x: np.ndarray) -> Arrangement | None:
    """The table as one series or as several side by side; None for an image."""
    forms = panel_forms(table, x)
    if not forms:
        return None if table.grid else table
    return forms[0].arranged(table)


def _known_patterns(table: Arrangement, seen: np.ndarray) -> np.ndarray:
    """For each column, a constant and each known covariate: (t, c, s, patterns)."""
    covariates = table.covariates - table.covariates.mean(0)
    rows = table.apart(np.column_stack([np.ones(len(table.index)), covariates]))
    patterns = np.einsum("tsk,ij->tisjk", rows, np.eye(seen.shape[1]))
    return patterns.reshape(*seen.shape, -1) * seen[..., None]
