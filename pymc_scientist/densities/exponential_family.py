"""A likelihood ratio that is linear in the output, fitted by contrast among the runs.

    log r(x | theta) = theta' W x - A(theta)

This is exact when the outputs are sufficient statistics, and nearly so for any summaries that are
close to the score. One function A then gives how both the mean and the covariance of the outputs
change, so it needs far fewer runs than their density does. A is a cubic polynomial. Each run is to
pick out its own parameters among those of the others, which is a logistic regression: Newton's
method fits it, and its curvature gives both the penalty on the cubic terms and the fit's error.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.linear_gaussian import LinearGaussian
from pymc_scientist.numerics.replicates import replicate_shocks
from pymc_scientist.numerics.sparse_polynomial import monomials

_RUNS_A_CONTRAST = 1000
_NEWTON_STEPS = 8
_HALVINGS = 8


@stored("exponential_family")
@dataclass(frozen=True)
class ExponentialFamily:
    """The linear-Gaussian log ratio, and a correction that is fitted."""

    metric: np.ndarray  # (p, p), to coordinates in which the Fisher information is a multiple of I
    reach: float  # the norm of theta beyond which the correction to A stays as it is
    slopes: np.ndarray  # (p, k), the Gaussian's W
    curvature: np.ndarray  # (p, p), the Hessian of the Gaussian's A
    corrections: np.ndarray  # (1 + replicates, p * k + terms): to W, and then to A

    @classmethod
    def fit(cls, theta: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> "ExponentialFamily":
        """Fit centred outputs x (n, k) at whitened parameters theta (n, p)."""
        linear, size = LinearGaussian.fit(theta, x), theta.shape[1]
        slopes = linalg.cho_solve((linear.root, True), linear.coefficients.T).T
        curvature = slopes @ linear.coefficients.T
        values, axes = np.linalg.eigh(curvature)
        metric = axes * np.sqrt(values.clip(0) / (values.mean() + 1e-300))
        reach = float(np.quantile(np.linalg.norm(theta, axis=1), 0.99))
        self = cls(metric, reach, slopes, curvature, np.empty((0, 0)))
        blocks = np.array_split(rng.permutation(len(x)), -(-len(x) // _RUNS_A_CONTRAST))
        contrasts = [_Contrast(self, theta[rows], x[rows]) for rows in blocks]
        is_cubic = np.arange(contrasts[0].size) >= slopes.size + size * (size + 3) // 2
        best, root = _maximise(contrasts, is_cubic)
        shocks = replicate_shocks(best.shape, rng).T
        errors = linalg.solve_triangular(root, shocks, trans="T", lower=True).T
        return replace(self, corrections=np.vstack([best, best + errors]))

    def terms(self, theta: np.ndarray) -> np.ndarray:
        """The polynomial's terms (n, terms). A cubic would run away outside the runs."""
        norms = np.linalg.norm(theta, axis=1, keepdims=True)
        return monomials(theta * self.reach / norms.clip(self.reach) @ self.metric, 3)

    def log_ratio(self, theta: np.ndarray, x: np.ndarray, corrections: np.ndarray) -> np.ndarray:
        """For outputs x (m, k) at each theta (n, p), under some corrections: (r, n, m)."""
        slopes, weights = np.split(corrections, [self.slopes.size], axis=1)
        natural = theta @ (self.slopes + slopes.reshape(-1, *self.slopes.shape))
        normaliser = np.sum(theta @ self.curvature * theta, 1) / 2 + weights @ self.terms(theta).T
        return natural @ x.T - normaliser[..., None]


class _Contrast:
    """The log probability with which each of some runs picks out its own parameters."""

    def __init__(self, family: ExponentialFamily, theta: np.ndarray, x: np.ndarray) -> None:
        self.family, self.theta, self.x, self.terms = family, theta, x, family.terms(theta)
        self.size = family.slopes.size + self.terms.shape[1]

    def evaluate(self, correction: np.ndarray) -> float:
        """Also keeps the chances (parameters, runs), for `derivatives`."""
        logits = self.family.log_ratio(self.theta, self.x, correction[None])[0]
        logits = (logits - logits.max(0)).astype(np.float32)
        odds = np.exp(logits.clip(-40))
        self.chances = odds / odds.sum(0)
        return float(np.sum(logits.diagonal() - np.log(odds.sum(0)), dtype=float))

    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and minus the Hessian: the summed covariance of the features."""
        theta, x, terms = (part.astype(np.float32) for part in (self.theta, self.x, self.terms))
        chances, (size, length) = self.chances, self.family.slopes.shape
        means = np.hstack([_outer(chances.T @ theta, x), -chances.T @ terms]).astype(float)
        gradient = np.r_[(theta.T @ x).ravel(), -terms.sum(0)] - means.sum(0)
        of_slopes = _outer(theta, theta).T.astype(float) @ (chances @ _outer(x, x))
        of_slopes = of_slopes.reshape(size, size, length, length).swapaxes(1, 2)
        across = -_outer(theta, chances @ x).T @ self.terms
        of_terms = self.terms.T @ (chances.sum(1)[:, None] * self.terms)
        products = np.block([[of_slopes.reshape(len(across), -1), across], [across.T, of_terms]])
        return gradient, products - means.T @ means


def _outer(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)


def _maximise(contrasts: list[_Contrast], is_cubic: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best correction, and the Cholesky factor of its precision.

    The penalty on the cubic terms follows MacKay's update, which maximises the evidence.
    """

    def fit_at(correction: np.ndarray) -> float:
        return sum(contrast.evaluate(correction) for contrast in contrasts)

    best, penalty = np.zeros(len(is_cubic)), 300.0
    fit = fit_at(best)
    for _ in range(_NEWTON_STEPS):
        gradient, precision = map(sum, zip(*(c.derivatives() for c in contrasts), strict=True))
        penalties = np.where(is_cubic, penalty, 0.1) + 1e-5 * np.diag(precision)
        root = np.linalg.cholesky(precision + np.diag(penalties))
        step = linalg.cho_solve((root, True), gradient - penalties * best)
        before = fit - penalties @ best**2 / 2
        for _ in range(_HALVINGS):
            fit = fit_at(best + step)
            gain = fit - penalties @ (best + step) ** 2 / 2 - before
            if gain >= 0:
                break
            step /= 2
        if gain < 0:
            break
        best = best + step
        if gain < 1:
            break
        variances = np.square(linalg.lapack.dtrtri(root, lower=True)[0]).sum(0)
        freedom = np.sum(1 - (penalties * variances)[is_cubic])
        penalty = float(np.clip(freedom / (np.sum(best[is_cubic] ** 2) + 1e-300), 1, 1e7))
    return best, root
