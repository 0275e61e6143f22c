"""The likelihood of Gaussian values that are correlated in time, in space or within groups.

The mean and a few numbers that describe the covariance are polynomials in the parameters. Where
that holds, it needs far fewer runs than a network does. The models are in
`pymc_scientist.densities.correlated`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.arrangement import Arrangement
from pymc_scientist.densities.correlated.density import CorrelatedDensity
from pymc_scientist.densities.correlated.mean import MeanFit
from pymc_scientist.densities.correlated.moments import unexplained_mean
from pymc_scientist.densities.correlated.search import MOST_STATES, Search
from pymc_scientist.densities.correlated.state_search import with_intervals
from pymc_scientist.densities.correlated.values import SeriesValues
from pymc_scientist.learning.curve import NoiseFeatures
from pymc_scientist.learning.forms import panel_forms
from pymc_scientist.learning.protocols import Learner, Likelihood, Parameters, Spec, TrainingSet
from pymc_scientist.learning.stacking import calibrating_power
from pymc_scientist.learning.tables import tables
from pymc_scientist.learning.validation import blocks
from pymc_scientist.learning.vector import SHORTEST_SHARED
from pymc_scientist.numerics.scaling import is_count
from pymc_scientist.numerics.sparse_polynomial import affordable_degrees, monomials

_TESTED_RUNS = 500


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


@stored("correlated_likelihood")
@dataclass(frozen=True, repr=False)
class CorrelatedLikelihood(Likelihood):
    """A `CorrelatedDensity` of the whole output."""

    polynomial: PolynomialTerms
    density: CorrelatedDensity
    wanted_variance: float
    calibration: float = 1.0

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
    def power(self) -> float:
        return self.calibration

    @property
    def proposal_variance(self) -> float:
        return self.wanted_variance

    @property
    def terms(self) -> int:
        return self.density.structure.cost

    @property
    def notes(self) -> dict[str, Any]:
        return {"covariance": str(self.density.structure), "power": self.calibration}


@dataclass
class CorrelatedLearner(Learner):
    """Fits a `CorrelatedLikelihood`."""

    shortest: int = SHORTEST_SHARED
    longest: int = 2500  # the filter takes one row at a time
    most_unexplained: float = 0.1  # of the residuals' variance, that may belong to the mean
    rough_values: int = 40_000  # of the latest runs, on which the models compete
    rough_runs: tuple[int, int] = (100, 500)  # the fewest and the most of those runs
    most_values: int = 400_000
    widest: float = 10.0  # of its proposals, in posterior variances
    bend: float = 1.0  # of the mean, that proposals of that width may have
    name: str = "correlated"

    def applies(self, spec: Spec) -> bool:
        return self.shortest <= spec.length <= self.longest and len(tables(spec)) == 1

    def starts_slowly(self, spec: Spec) -> bool:
        return True

    def fit(
        self, data: TrainingSet, rng: np.random.Generator, *, final: bool, previous: Any
    ) -> Likelihood | None:
        try:
            with np.errstate(all="ignore"):  # a trial step may make a system explode
                fitted = self._fit(data, rng, final)
        except np.linalg.LinAlgError:
            return None
        if fitted is None:
            return None
        # The search may end at a poor local mode, and no later round would test a final fit.
        parameters, x = data.parameters[-_TESTED_RUNS:], data.x[-_TESTED_RUNS:]
        if previous is not None:
            old, new = (each.paired_log_prob(parameters.values, x) for each in (previous, fitted))
            fitted = fitted if np.clip(new - old, -10, 10).mean() >= 0 else previous
        if not final:
            return fitted
        # Values that are not quite Gaussian can make it overconfident.
        groups = blocks(parameters.unconstrained, x.shape[1])
        logs = [fitted.log_prob(parameters[rows], x[rows]) for rows in groups]
        return replace(fitted, calibration=calibrating_power(logs))

    def _fit(
        self, data: TrainingSet, rng: np.random.Generator, final: bool
    ) -> CorrelatedLikelihood | None:
        spec = data.spec
        few = int(np.clip(self.rough_values // spec.length, *self.rough_runs))
        latest = slice(-max(few, self.most_values // spec.length), None)
        theta, x = data.parameters.values[latest], data.x[latest]
        if is_count(x).all():
            return None
        table, scaled = _as_series(tables(spec)[0], x), data.scaler(theta)
        values = SeriesValues.fit(table, scaled[-few:], x[-few:], rng)
        if values is None:
            return None
        polynomial = PolynomialTerms(NoiseFeatures.fit(data), affordable_degrees(*theta.shape)[-1])
        z, seen, features = values(x), values.index >= 0, polynomial(theta)
        mean = MeanFit.of(z, seen, _known_patterns(table, seen), features, polynomial.degrees, rng)
        if unexplained_mean(mean.residuals, seen, scaled) > self.most_unexplained:
            return None  # a covariance would stand in for a curve that is no polynomial in theta
        search = Search(z / mean.units, seen, features, polynomial.degrees, mean, few)
        fit = search.best(has_order=not table.grid and len(seen) > 1)
        if fit is None:
            return None
        if final and len(x) > few:
            fit = with_intervals(replace(fit, z=search.z, features=features), passes=1)
        weights, errors = fit.coefficients.weights, fit.coefficients.errors(rng)
        density = CorrelatedDensity(values, mean.units.ravel(), fit.structure, weights, errors)
        # Far-off runs show slopes best, but a polynomial follows a bent mean only so far.
        variance = self.widest / np.sqrt(max(1, mean.bend / self.bend))
        variance = max(2.0, min(variance, spec.length / spec.size))
        return CorrelatedLikelihood(polynomial, density, variance)


def _as_series(table: Arrangement, x: np.ndarray) -> Arrangement:
    """The table as several series side by side, if it holds such."""
    if table.index.shape[1] > MOST_STATES:  # each row is taken as a subject, with a few visits
        return replace(table, blocks=len(table.index), restarts=True)
    forms = panel_forms(table, x)
    return forms[0].arranged(table) if forms else table


def _known_patterns(table: Arrangement, seen: np.ndarray) -> np.ndarray:
    """For each column, a constant and each known covariate: (t, c, s, patterns)."""
    covariates = table.covariates - table.covariates.mean(0)
    rows = table.apart(np.column_stack([np.ones(len(table.index)), covariates]))
    patterns = np.einsum("tsk,ij->tisjk", rows, np.eye(seen.shape[1]))
    return patterns.reshape(*seen.shape, -1) * seen[..., None]
