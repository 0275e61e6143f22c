"""Bayesian regression of many axes on Gaussian kernels, in closed form, under known noise.

Each axis gets its own length scale and amplitude by marginal likelihood, so that axes of pure
noise stay flat. They share a metric, which is learned from their gradients.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from pymc_scientist.base.archive import stored

_LENGTHS = (0.08, 0.17, 0.35, 0.7, 1.4, 2.8, 6.0)  # the runs lie about 1 from their centre
_AMPLITUDES = np.r_[0, 10.0 ** np.arange(-3, 7, 0.25)]  # variances, in units of the noise's


@stored("kernel_regression")
@dataclass(frozen=True)
class KernelRegression:
    """The posterior of some axes' means under one Gaussian kernel, carried by its centres."""

    axes: np.ndarray  # (r,), which of the curve's axes
    centres: np.ndarray  # (m, p)
    length: float
    basis: np.ndarray  # (m, f), to features whose weights are independent, a priori and after
    weights: np.ndarray  # (f, r)
    variances: np.ndarray  # (f, r), of those weights
    amplitudes: np.ndarray  # (r,)

    def features(self, points: np.ndarray) -> np.ndarray:
        return _kernel(points, self.centres, self.length) @ self.basis

    def variance(self, features: np.ndarray) -> np.ndarray:
        """Far from the centres, the prior variance that they cannot carry remains."""
        uncarried = (1 - np.square(features).sum(1, keepdims=True)).clip(0)
        return features**2 @ self.variances + uncarried * self.amplitudes

    def gradient_products(self, points: np.ndarray) -> np.ndarray:
        """The mean outer product (p, p) of the gradients of the means at points (n, p).

        Each axis counts in units of its amplitude: a small one may be all that shows a direction.
        """
        kernel, weights = _kernel(points, self.centres, self.length), self.basis @ self.weights
        slopes = [
            (kernel * (c - x[:, None])) @ weights
            for c, x in zip(self.centres.T, points.T, strict=True)
        ]
        flat = np.reshape(slopes / self.amplitudes**0.5, (points.shape[1], -1)) / self.length**2
        return flat @ flat.T / len(points)


def _kernel(points: np.ndarray, centres: np.ndarray, length: float) -> np.ndarray:
    return np.exp(-0.5 * cdist(points, centres, "sqeuclidean") / length**2)


def regress(
    points: np.ndarray, centres: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[list[KernelRegression], np.ndarray]:
    """Regress each column of y (n, t); also returns residuals whose spread is the noise's."""
    gaps = cdist(points[centres], points[centres]) + np.diag(np.full(len(centres), np.inf))
    # A kernel too short to link neighbouring centres would only take up the noise.
    shortest, options = min(1.5 * np.median(gaps.min(1)), _LENGTHS[-1]), []
    # Twice the log evidence by which an axis must be shown to move, as one among so many.
    clear_gain = 2 * np.log(max(y.shape[1], 8))
    for length in (length for length in _LENGTHS if length >= shortest):
        values, vectors = np.linalg.eigh(_kernel(points[centres], points[centres], length))
        kept = values > 1e-11 * values[-1]
        basis = vectors[:, kept] / np.sqrt(values[kept])
        features = _kernel(points, points[centres], length) @ basis
        precisions, turn = np.linalg.eigh(features.T @ (weights[:, None] * features))
        features, precisions = features @ turn, precisions.clip(0)
        pulls = features.T @ (weights[:, None] * y)
        variances = _AMPLITUDES[:, None] / (1 + _AMPLITUDES[:, None] * precisions)
        uncarried = weights @ (1 - np.square(features).sum(1)).clip(0)
        costs = np.log1p(_AMPLITUDES[:, None] * precisions).sum(1) + _AMPLITUDES * uncarried
        evidence = variances @ pulls**2 - (costs + clear_gain * (_AMPLITUDES > 0))[:, None]
        options.append((length, basis @ turn, features, pulls, variances, evidence))
    choice = np.argmax([option[-1].max(0) for option in options], axis=0)
    regressions, residuals = [], y.copy()
    for k, (length, basis, features, pulls, variances, evidence) in enumerate(options):
        best = evidence.argmax(0)
        axes = np.flatnonzero((choice == k) & (best > 0))
        if axes.size:
            own, amplitudes = variances[best[axes]].T, _AMPLITUDES[best[axes]]
            means = own * pulls[:, axes]
            regressions.append(
                KernelRegression(axes, points[centres], length, basis, means, own, amplitudes)
            )
            leverage = (weights[:, None] * (features**2 @ own)).clip(max=0.95)
            residuals[:, axes] = (y[:, axes] - features @ means) / np.sqrt(1 - leverage)
    return regressions, residuals


def stretched(
    metric: np.ndarray, regressions: list[KernelRegression], points: np.ndarray
) -> np.ndarray:
    """The metric, with each direction weighed by how fast the axes change; the fastest is last."""
    if not regressions:
        return metric
    products = metric @ sum(fit.gradient_products(points) for fit in regressions) @ metric.T
    values, vectors = np.linalg.eigh(products)
    scales = values.clip(1e-12 * values[-1]) ** 0.25
    return vectors * scales / np.linalg.norm(scales)
