"""Fitting a model whose natural parameters are linear in each run's features.

    eta[n] = W features[n],    W[k, f] ~ Normal(centre[k, f], 1 / precision[k, f])

W is found by Fisher scoring with Levenberg's damping. The terms of one natural parameter and one
degree share a precision, which follows MacKay's update, so higher terms, which start near
zero, are released only where the runs ask for them.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy import linalg

from pymc_scientist.numerics.replicates import replicate_shocks

_PRECISIONS = np.array([0.25, 4.0, 2e3, 1e5])  # at first, of a term of each degree
_PRECISION_RANGE = (0.1, 1e7)
_MOST_STEPS = 25
_MOST_RETRIES = 6  # of a step, each with more damping
_SETTLED = 0.004  # nats a run, that a step must gain
_NEARLY_SETTLED = 0.1  # the gain from which the precisions are learned
_SLIGHT_DAMPING = 0.1
_RELEASE = 3.0  # a fall of a precision, after which its terms get another step
_JITTER = 1e-10


class Model(Protocol):
    """The negative log likelihood of n runs, each at its own natural parameters (k, n)."""

    def loss(self, natural: np.ndarray) -> float: ...

    def derivatives(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run's gradient (n, k) and Fisher information (n, k, k)."""
        ...


@dataclass(frozen=True)
class VaryingCoefficients:
    """The weights W (k, f) of features of known degrees, and their prior."""

    weights: np.ndarray
    centre: np.ndarray
    degrees: np.ndarray  # (f,)
    precisions: np.ndarray  # (k, f)
    information: np.ndarray  # (k f, k f), of the runs
    misfit: float  # the runs' loss

    @classmethod
    def guess(
        cls, weights: np.ndarray, centre: np.ndarray, degrees: np.ndarray
    ) -> "VaryingCoefficients":
        """Before any runs are seen."""
        precisions = np.tile(_PRECISIONS[degrees], (len(weights), 1))
        return cls(weights, centre, degrees, precisions, np.zeros((weights.size,) * 2), np.inf)

    @property
    def _loss(self) -> float:
        return self.misfit + float(np.sum(self.precisions * (self.weights - self.centre) ** 2)) / 2

    @property
    def _curvature(self) -> np.ndarray:
        return self.information + np.diag(self.precisions.ravel())

    @property
    def _inverse_root(self) -> np.ndarray:
        """M (k f, k f), such that M' M is the posterior covariance."""
        return linalg.lapack.dtrtri(np.linalg.cholesky(self._curvature), lower=True)[0]

    @property
    def log_evidence(self) -> float:
        """By Laplace's approximation."""
        shrinkage = np.sqrt(self.precisions.ravel()) * np.diag(self._inverse_root)
        return float(np.log(shrinkage).sum() - self._loss)

    def fitted(self, model: Model, features: np.ndarray) -> "VaryingCoefficients":
        """At the mode, for runs with features (n, f)."""
        metric, damping = np.kron(np.eye(len(self.weights)), features.T @ features), 0.1
        fit = replace(self, misfit=model.loss(self.weights @ features.T))
        for _ in range(_MOST_STEPS):
            gradient, information = _derivatives(model, fit.weights, features)
            fit, before = replace(fit, information=information), fit._loss
            slope = gradient + (fit.precisions * (fit.weights - fit.centre)).ravel()
            for _ in range(_MOST_RETRIES):
                root = linalg.cho_factor(fit._curvature + damping * metric, check_finite=False)
                move = linalg.cho_solve(root, slope, check_finite=False)
                weights = fit.weights - move.reshape(fit.weights.shape)
                tried = replace(fit, weights=weights, misfit=model.loss(weights @ features.T))
                if tried._loss < before:
                    fit, damping = tried, damping / 4
                    break
                damping = max(8 * damping, 0.01)
            # A strongly damped step gains little, however far the mode is.
            gain = (before - fit._loss) / len(features) * min(1 + damping / _SLIGHT_DAMPING, 4)
            if gain >= _NEARLY_SETTLED:
                continue
            fit, precisions = fit._with_likelier_precisions(), fit.precisions
            if not gain > _SETTLED and np.all(fit.precisions > precisions / _RELEASE):
                break
        return fit

    def _with_likelier_precisions(self) -> "VaryingCoefficients":
        """One update, by a factor of ten at most. The constant terms keep their precision."""
        variances = np.square(self._inverse_root).sum(0).reshape(self.weights.shape)
        is_alike = self.degrees[:, None] == self.degrees
        freedom = (1 - self.precisions * variances).clip(0) @ is_alike
        wanted = (freedom + 1e-6) / ((self.weights - self.centre) ** 2 @ is_alike + 1e-12)
        wanted = wanted.clip(self.precisions / 10, self.precisions * 10).clip(*_PRECISION_RANGE)
        return replace(self, precisions=np.where(self.degrees > 0, wanted, self.precisions))

    def errors(self, rng: np.random.Generator) -> np.ndarray:
        """How fits to resampled runs would differ from this one, (replicates, k, f)."""
        errors = replicate_shocks((self.weights.size,), rng) @ self._inverse_root
        return errors.reshape(-1, *self.weights.shape)


def _derivatives(
    model: Model, weights: np.ndarray, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient (k f,) of the loss in the weights, and their information (k f, k f)."""
    gradient, information = model.derivatives(weights @ features.T)
    (runs, terms), size = features.shape, len(weights)
    products = (features[:, :, None] * features[:, None]).reshape(runs, -1)
    total = (information.reshape(runs, -1).T @ products).reshape(size, size, terms, terms)
    total = total.swapaxes(1, 2).reshape(weights.size, -1)
    return (gradient.T @ features).ravel(), total + _JITTER * np.diag(np.diag(total))
