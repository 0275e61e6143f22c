"""Summaries of a noisy curve: its place along the directions in which the parameters move it.

These are principal fitted components (Cook, 2007). With the size of what they leave over, they are
sufficient for a mean of any shape under independent Gaussian noise, and valid under any other.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, ndimage

from pymc_scientist.base.archive import stored
from pymc_scientist.numerics.scaling import robust_scale, squash
from pymc_scientist.numerics.sparse_polynomial import affordable_degrees, monomials

_ROWS = 10_000
_FOLDS = 10
_BAND = 7  # frequencies that share one estimate of their power


@stored("components")
@dataclass
class Components:
    """A map from outputs (n, k) to summaries (n, r + 1)."""

    centre: np.ndarray
    scale: np.ndarray
    noise: np.ndarray  # of each scaled output
    axes: np.ndarray  # (r, k)

    @classmethod
    def fit(cls, outputs: np.ndarray, points: np.ndarray) -> tuple["Components", np.ndarray]:
        """Learn from outputs (n, k) at points (n, d).

        Also returns the summaries of those outputs, each along axes that are free of its noise.
        """
        known, points = outputs[:_ROWS], points[:_ROWS]
        centre, scale = np.median(known, axis=0), robust_scale(known)
        standard = squash((known - centre) / scale)
        terms = monomials(points, affordable_degrees(*points.shape)[-1])
        basis = np.linalg.qr(np.column_stack([np.ones(len(terms)), terms]))[0]
        residuals = standard - basis @ (basis.T @ standard)
        noise = np.sqrt(np.square(residuals).sum(0) / max(len(basis) - basis.shape[1], 1)) + 1e-9

        # In these units each coefficient's error is standard normal.
        coefficients = basis[:, 1:].T @ standard / noise
        left, sizes, right = np.linalg.svd(coefficients, full_matrices=False)
        by_chance = np.sqrt(coefficients.shape).sum() + 1
        rank = np.clip(np.sum(sizes > by_chance), 1, 2 * points.shape[1] + 2)
        axes = sizes[:rank, None] * right[:rank]
        gains = _gains(axes)
        self = cls(centre, scale, noise, _filtered(axes, gains))

        leverage = np.square(basis).sum(1, keepdims=True).clip(max=0.9)
        pulls, held_out = basis[:, 1:] @ left[:, :rank] / (1 - leverage), self(outputs)
        for fold in np.array_split(np.arange(len(known)), min(_FOLDS, len(known))):
            own = pulls[fold].T @ residuals[fold] / noise
            held_out[fold] = replace(self, axes=_filtered(axes - own, gains))(known[fold])
        return self, held_out

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        white = squash((outputs - self.centre) / self.scale) / self.noise
        places = white @ np.linalg.pinv(self.axes)
        rest = np.square(white - places @ self.axes).mean(1)
        return np.column_stack([places, np.log(rest + 1e-12)])


def _gains(axes: np.ndarray) -> np.ndarray:
    """Near 1 at the frequencies where an axis stands out of its unit noise, and near 0 elsewhere.

    A smooth axis loses most of its noise in this way, and a rough one is left as it is.
    """
    power = ndimage.uniform_filter1d(fft.dct(axes, norm="ortho") ** 2, _BAND)
    return 1 - (1.5 / power.clip(1.51)) ** 2  # never quite 0, so that no axis vanishes


def _filtered(axes: np.ndarray, gains: np.ndarray) -> np.ndarray:
    return fft.idct(gains * fft.dct(axes, norm="ortho"), norm="ortho")
