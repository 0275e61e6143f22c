"""A generalised linear model for each place of an output, with a prior that the places share.

    x[t] ~ Bernoulli(expit(eta_t)) or Poisson(exp(eta_t)),    eta_t = b_t' (1, theta, theta^2)
    b_t ~ Normal(M c_t, S)

In a regression, the slopes b_t are the covariates of row t, which the simulator may hide. The
prior is learned from all the places (empirical Bayes), by EM on a Laplace approximation. It finds
what any known covariates c_t explain, and drops the quadratic terms where the runs show none.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.replicates import replicate_shocks
from pymc_scientist.numerics.sparse_polynomial import monomials

_NEWTON_STEPS = 15
_EM_STEPS = 4  # after each Newton step
_LONGEST_STEP = 5.0  # in eta, at any run
_SETTLED = 0.5  # the square of a step in standard errors, at which the fit stops
_LARGEST = 30.0  # eta


@stored("place_regressions")
@dataclass(frozen=True)
class PlaceRegressions:
    """The density of one column of an output, given scaled parameters."""

    index: np.ndarray  # (t,), into the output's values
    is_binary: bool
    degree: int
    coefficients: np.ndarray  # (1 + replicates, t, terms)

    @classmethod
    def fit(
        cls,
        index: np.ndarray,
        covariates: np.ndarray,
        theta: np.ndarray,
        x: np.ndarray,
        degree: int,
        rng: np.random.Generator,
    ) -> "PlaceRegressions":
        """Fit counts x (n, k) at whitened theta (n, p). The places have covariates (t, f)."""
        y, terms = x[:, index], _terms(theta, degree)
        is_binary, size = bool(y.max() <= 1), terms.shape[1]
        products = (terms[:, :, None] * terms[:, None]).reshape(len(terms), -1)
        prior = _Prior.vague(covariates, size, linear=1 + theta.shape[1])
        # Iteratively reweighted least squares, which starts from the data so as not to overshoot.
        eta = special.logit((y + 0.5) / 2) if is_binary else np.log(y + 0.5)
        best = np.zeros((len(index), size))
        for step in range(_NEWTON_STEPS):
            mean = special.expit(eta) if is_binary else np.exp(eta)
            weights = mean * (1 - mean) if is_binary else mean
            information = (weights.T @ products).reshape(-1, size, size)
            pull = (y - mean + weights * eta).T @ terms
            prior = prior.recentred(information, pull)
            for _ in range(_EM_STEPS):
                wanted, covariance = prior.posterior(information, pull)
                prior = prior.rescaled(wanted, covariance)
            change = wanted - best
            reach = abs(terms @ change.T).max(0) * (step > 0)
            best += change * (_LONGEST_STEP / reach.clip(_LONGEST_STEP))[:, None]
            eta = (terms @ best.T).clip(-_LARGEST, _LARGEST)
            if np.vecdot(change, np.matvec(information, change)).max() < _SETTLED:
                break
        errors = np.matvec(np.linalg.cholesky(covariance), replicate_shocks(best.shape, rng))
        return cls(index, is_binary, degree, np.concatenate([best[None], best + errors]))

    def _natural(self, theta: np.ndarray, fits: slice) -> tuple[np.ndarray, np.ndarray]:
        """Eta and the log normaliser, each (fits, n, t)."""
        eta = (_terms(theta, self.degree) @ self.coefficients[fits].mT).clip(-_LARGEST, _LARGEST)
        return eta, np.logaddexp(0, eta) if self.is_binary else np.exp(eta)

    def _log_base(self, values: np.ndarray) -> np.ndarray:
        is_possible = (values >= 0) & (values % 1 == 0) & ((values <= 1) | (not self.is_binary))
        return np.where(is_possible, -special.gammaln(abs(values) + 1), -_LARGEST)

    def log_prob(self, theta: np.ndarray, x: np.ndarray, resample: bool) -> np.ndarray:
        """The log density of outputs x (m, k) at each theta (n, p): (1 or replicates, n, m)."""
        values = x[:, self.index]
        eta, normaliser = self._natural(theta, slice(1, None) if resample else slice(1))
        return eta @ values.T - normaliser.sum(2, keepdims=True) + self._log_base(values).sum(1)

    def pointwise(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The log density (n, t) of each value of one output x (k,), at each theta (n, p)."""
        values, (eta, normaliser) = x[self.index], self._natural(theta, slice(1))
        return eta[0] * values - normaliser[0] + self._log_base(values)


def _terms(theta: np.ndarray, degree: int) -> np.ndarray:
    return np.column_stack([np.ones(len(theta)), monomials(theta, degree)])


@dataclass(frozen=True)
class _Prior:
    """Of the coefficients: a full covariance of the ``linear`` ones, and a variance of the rest."""

    basis: np.ndarray  # (t, f), orthonormal columns that span the covariates and a constant
    linear: int
    means: np.ndarray  # (t, terms)
    precision: np.ndarray  # (terms, terms)

    @classmethod
    def vague(cls, covariates: np.ndarray, size: int, linear: int) -> "_Prior":
        places = len(covariates)
        known = np.column_stack([np.ones(places), covariates[:, : places // 4]])
        precisions = np.where(np.arange(size) < linear, 0.01, 100.0)
        return cls(linalg.orth(known), linear, np.zeros((places, size)), np.diag(precisions))

    def posterior(self, information: np.ndarray, pull: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Means (t, terms) and covariances, for log likelihoods pull' b - b' information b / 2."""
        covariance = np.linalg.inv(information + self.precision)
        return np.matvec(covariance, pull + self.means @ self.precision), covariance

    def recentred(self, information: np.ndarray, pull: np.ndarray) -> "_Prior":
        """With the likeliest means. EM would hardly move them where the prior is narrow."""
        (places, known), size = self.basis.shape, len(self.precision)
        shares = self.precision @ np.linalg.inv(information + self.precision)
        products = (self.basis[:, :, None] * self.basis[:, None]).reshape(places, -1)
        curvature = products.T @ (shares @ information).reshape(places, -1)
        curvature = curvature.reshape(known, known, size, size).swapaxes(1, 2)
        curvature = curvature.reshape(known * size, -1) + 1e-4 * np.eye(known * size)
        slopes = np.linalg.solve(curvature, (self.basis.T @ np.matvec(shares, pull)).ravel())
        return replace(self, means=self.basis @ slopes.reshape(known, size))

    def rescaled(self, means: np.ndarray, covariance: np.ndarray) -> "_Prior":
        """MacKay's update of the variance of the quadratic terms, and EM's of the rest."""
        deviations, doubt, linear = means - self.means, covariance.mean(0), slice(self.linear)
        spread = deviations.T @ deviations / (len(means) - self.basis.shape[1])
        precision = np.zeros_like(self.precision)
        precision[linear, linear] = np.linalg.inv((spread + doubt)[linear, linear])
        rest = np.arange(self.linear, len(spread))
        if rest.size:
            freedom = np.sum(1 - (self.precision * doubt)[rest, rest])
            precision[rest, rest] = np.clip(freedom / (spread[rest, rest].sum() + 1e-300), 1, 1e8)
        return replace(self, precision=precision)
