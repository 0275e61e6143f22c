"""A Gaussian with a linear mean and one full covariance, fitted in closed form."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.archive import stored
from pymc_scientist.numerics.mixture import covariance_root
from pymc_scientist.numerics.ridge import Ridge, with_products

_TESTED_ROWS = 50_000


@stored
@dataclass
class LinearGaussian:
    """y ~ Normal(intercept + x @ coefficients, root @ root.T), with a lower-triangular root."""

    coefficients: np.ndarray  # (c, d)
    intercept: np.ndarray  # (d,)
    root: np.ndarray  # (d, d)

    @classmethod
    def fit(
        cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
    ) -> "LinearGaussian":
        """The covariance is that of the leave-one-out residuals, so covers the fit's own error."""
        weights = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
        if not x.shape[1]:
            return cls(np.empty((0, y.shape[1])), weights @ y, covariance_root(y, weights))
        ridge = Ridge.fit(x, y, weights)
        return cls(
            ridge.coefficients, ridge.intercept, covariance_root(y - ridge.held_out, weights)
        )

    def mean(self, x: np.ndarray) -> np.ndarray:
        return self.intercept + x @ self.coefficients

    def residual(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Standard normal where the fit is right."""
        return (y - self.mean(x)) @ np.linalg.inv(self.root).T

    def is_refuted(self, x: np.ndarray, y: np.ndarray) -> bool:
        """Whether a moment of the residuals departs from the fit's, far beyond chance."""
        x, r = x[:_TESTED_ROWS], self.residual(x[:_TESTED_ROWS], y[:_TESTED_ROWS])
        terms = np.column_stack([np.ones(len(x)), with_products(x - x.mean(0), most=6)])
        moments = np.hstack([r, r**2 - 1, r**3 - 3 * r])
        scores = terms.T @ moments / np.sqrt((terms**2).T @ moments**2 + 1e-300)
        return bool(abs(scores).max() > 5)

    @property
    def log_determinant(self) -> float:
        return float(np.log(np.diag(self.root)).sum())
