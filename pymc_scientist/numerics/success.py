"""The chance that a run succeeds, as a function of its parameters.

The data came from a run that succeeded, so this chance is a factor of the likelihood.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.gaussian_process import Bumps
from pymc_scientist.numerics.ridge import with_products

_ROWS = 20_000


@stored("success_model")
@dataclass
class SuccessModel:
    """A logistic regression on scaled parameters, their products and local bumps."""

    bumps: Bumps
    coefficients: np.ndarray
    intercept: float

    @classmethod
    def fit(cls, x: np.ndarray, ok: np.ndarray, rng: np.random.Generator) -> "SuccessModel | None":
        """Fit outcomes (n,) at points (n, d); None if they are all the same."""
        from sklearn.linear_model import LogisticRegression

        x, ok = x[-_ROWS:], ok[-_ROWS:]
        if ok.all() or not ok.any():
            return None
        bumps = Bumps.over(x, int(np.clip(len(x) // 10, 2, 60)), rng)
        features, best = cls._features(x, bumps), None
        for strength in (1e-3, 0.03, 1, 30, 1000):  # the evidence picks how far it may bend
            scales = np.full(features.shape[1], np.sqrt(strength))
            scales[: x.shape[1]] = 3 * max(1, np.sqrt(strength))
            scaled = features * scales
            with warnings.catch_warnings(action="ignore"):
                fit = LogisticRegression(solver="newton-cholesky").fit(scaled, ok)
            odds, weights = fit.decision_function(scaled), fit.coef_[0]
            curvature = (scaled.T * np.exp(log_expit(odds) + log_expit(-odds))) @ scaled
            evidence = log_expit(np.where(ok, odds, -odds)).sum() - 0.5 * weights @ weights
            evidence -= 0.5 * np.linalg.slogdet(curvature + np.eye(len(weights)))[1]
            if best is None or evidence > best[0]:
                best = (evidence, cls(bumps, weights * scales, float(fit.intercept_[0])))
        return best[1] if best else None

    @staticmethod
    def _features(x: np.ndarray, bumps: Bumps) -> np.ndarray:
        return np.hstack([with_products(x, most=6), bumps(x)])

    def log_chance(self, x: np.ndarray) -> np.ndarray:
        """Map (n, d) to (n,)."""
        return log_expit(self.log_odds(x))

    def log_odds(self, x: np.ndarray) -> np.ndarray:
        """Map (n, d) to (n,)."""
        return self._features(x, self.bumps) @ self.coefficients + self.intercept
