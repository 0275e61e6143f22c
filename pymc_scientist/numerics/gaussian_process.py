"""Gaussian processes with input-dependent noise, one for each of k outputs, frozen into arrays.

`pymc_scientist.numerics.gp_fitting` defines, fits and conditions them in GPyTorch. Each is then a
Bayesian linear model on m features. A sampler predicts from it some 100,000 times, which in this
form is several times as fast, and a saved surrogate needs no torch.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.ridge import with_products

_ROWS_AT_ONCE = 1024


def trend_features(x: np.ndarray) -> np.ndarray:
    """A constant, the inputs (n, d), and their products."""
    return np.column_stack([np.ones(len(x)), with_products(x, most=10)])


def spread_subset(x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to ``count`` distinct rows, dense where the rows are dense but covering all of them."""
    chosen, gaps = [len(x) - 1], np.full(len(x), np.inf)
    for _ in range(count - 1):
        gaps = np.minimum(gaps, np.linalg.norm(x - x[chosen[-1]], axis=1))
        if not gaps.any():
            break
        chosen.append(int(rng.choice(len(x), p=gaps / gaps.sum())))
    return x[chosen]


@stored("bumps")
@dataclass
class Bumps:
    """Gaussian basis functions, narrow where their centres (b, d) crowd together."""

    centres: np.ndarray
    widths: np.ndarray

    @classmethod
    def over(cls, x: np.ndarray, count: int, rng: np.random.Generator) -> "Bumps":
        centres = spread_subset(x, count, rng)
        gaps = np.sort(cdist(centres, centres), axis=1)
        return cls(centres, gaps[:, min(3, len(centres) - 1)] + 1e-12)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * cdist(x, self.centres, "sqeuclidean") / self.widths**2)


@dataclass
class Prediction:
    """The mean, its variance, and the variance of one observation about it; each (n, k)."""

    inputs: np.ndarray  # (n, d + e), at which it was made
    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


@stored("gaussian_processes")
@dataclass
class GaussianProcesses:
    """Inputs have ``d`` columns for the mean, then any further ones that only the noise reads."""

    centre: np.ndarray  # (k,), of the outputs
    scale: np.ndarray  # (k,)
    inducing: np.ndarray  # (i, d)
    lengthscale: np.ndarray  # (k, d)
    amplitude: np.ndarray  # (k,)
    whitening: np.ndarray  # (k, i, i)
    trend_scale: np.ndarray  # (k, t)
    bumps: Bumps
    noise_weights: np.ndarray  # (k, noise features)
    weights: np.ndarray  # (k, m)
    root: np.ndarray  # (k, m, m), of the weights' covariance

    def features(self, inputs: np.ndarray) -> np.ndarray:
        """Shape (k, n, m)."""
        x = inputs[:, : self.inducing.shape[1]]
        r = np.sqrt(5) * np.stack([cdist(x / s, self.inducing / s) for s in self.lengthscale])
        smooth = ((1 + r + r * r / 3) * np.exp(-r)) @ self.whitening
        trend = trend_features(x) * self.trend_scale[:, None]
        return np.concatenate([smooth * self.amplitude[:, None, None], trend], axis=2)

    def noise(self, inputs: np.ndarray) -> np.ndarray:
        """The noise variance in standardised units, shape (k, n)."""
        logs = self.noise_weights @ noise_features(inputs, self.bumps).T
        return np.exp(logs.clip(*LOG_NOISE_RANGE))

    def predict(self, inputs: np.ndarray) -> Prediction:
        """In the outputs' own units."""
        means, variances, count = [], [], len(self.inducing)
        for part in np.array_split(inputs, 1 + len(inputs) // _ROWS_AT_ONCE):
            features = self.features(part)
            means.append(np.einsum("knm,km->nk", features, self.weights))
            # Far from the inducing points, the prior variance that they cannot carry remains.
            uncarried = self.amplitude**2 - _square_norms(features[..., :count])
            variances.append(_square_norms(features @ self.root) + uncarried.clip(0))
        return Prediction(
            inputs,
            self.centre + self.scale * np.vstack(means),
            self.scale**2 * np.vstack(variances),
            self.scale**2 * self.noise(inputs).T,
        )

    def held_out_residuals(self, inputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Standardised leave-one-out residuals of the data that it was conditioned on, (n, k)."""
        noise, features = self.noise(inputs).T, self.features(inputs)
        leverage = (_square_norms(features @ self.root) / noise).clip(max=0.99)
        residuals = (y - self.centre) / self.scale - np.einsum("knm,km->nk", features, self.weights)
        return residuals / np.sqrt(noise * (1 - leverage))


LOG_NOISE_RANGE = (-25.0, 8.0)


def noise_features(inputs: np.ndarray, bumps: Bumps) -> np.ndarray:
    """The log noise variance is linear in these: a constant, the inputs, and the bumps."""
    return np.column_stack(
        [np.ones(len(inputs)), inputs, bumps(inputs[:, : bumps.centres.shape[1]])]
    )


def _square_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("knm,knm->nk", vectors, vectors)
