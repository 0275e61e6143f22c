"""A Gaussian with a linear mean and one full covariance, fitted in closed form."""

from dataclasses import dataclass

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.mixture import covariance_root
from pymc_scientist.numerics.ridge import Ridge, with_products
from pymc_scientist.numerics.sparse_polynomial import SparsePolynomial, monomials

_TESTED_ROWS = 50_000


@stored("linear_gaussian")
@dataclass
class LinearGaussian:
    """y ~ Normal(intercept + x @ coefficients, root @ root.T), with a lower-triangular root.

    Above ``degree`` 1, the products of the columns of x stand beside them.
    """

    coefficients: np.ndarray  # (terms, d)
    intercept: np.ndarray  # (d,)
    root: np.ndarray  # (d, d)
    degree: int = 1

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

    @classmethod
    def fit_curved(cls, x: np.ndarray, y: np.ndarray) -> "LinearGaussian":
        """The sparse polynomial, where the rows are enough to find one; else as `fit`."""
        if len(x) < 3 * (x.shape[1] + y.shape[1]):
            return cls.fit(x, y)
        return cls(**vars(SparsePolynomial.fit(x, y)))

    def mean(self, x: np.ndarray) -> np.ndarray:
        return self.intercept + monomials(x, self.degree) @ self.coefficients

    def residual(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Standard normal where the fit is right."""
        return (y - self.mean(x)) @ np.linalg.inv(self.root).T

    def is_refuted(self, x: np.ndarray, y: np.ndarray) -> bool:
        """Whether a moment of the residuals departs from the fit's, far beyond chance."""
        x, r = x[:_TESTED_ROWS], self.residual(x[:_TESTED_ROWS], y[:_TESTED_ROWS])
        terms = np.column_stack([np.ones(len(x)), with_products(x - x.mean(0), most=6)])
        moments = np.hstack([r, r**2 - 1, r**3 - 3 * r, np.exp(-2 * r**2) - 5**-0.5])
        scores = terms.T @ moments / np.sqrt((terms**2).T @ moments**2 + 1e-300)
        return bool(abs(scores).max() > 5)

    @property
    def log_determinant(self) -> float:
        return float(np.log(np.diag(self.root)).sum())
