"""What an element's density may read besides the parameters: its place, and what came before it.

None of it depends on the parameters, so it is computed once for a data set. ``signals`` (n, t, s)
are the values of n runs at t places, and are zero where ``seen`` (t, s) is false.
"""

from functools import cache

import numpy as np
from scipy import fft, ndimage, signal

from pymc_scientist.numerics.sparse_polynomial import affordable_degrees, monomials

_MEAN_MEMORIES = (0.5, 0.75, 0.9, 0.97, 1.0)
_SPREAD_MEMORIES = (0.3, 0.6, 0.85, 0.95)
_FORGOTTEN = 2000  # steps, after which the start has no weight at any time scale
_RADIUS = 3.2  # of a neighbourhood in a grid
_BAND = 7  # frequencies that share one estimate of their power


def series_past(signals: np.ndarray, seen: np.ndarray, fades_in: bool) -> np.ndarray:
    """The last few values, and moving means and spreads at several time scales: (n, t, ..., f).

    Any axes between t and s hold series that are side by side. A mean that ``fades_in``
    leaves its `start_shares` to the series' starting level. A filter's forecast is then a sum of
    products of a feature and a function of the parameters.
    """

    def moving_mean(values: np.ndarray, memory: float) -> np.ndarray:
        taps = np.array([[0, 1], [1, -memory]], np.float32)
        weight = signal.lfilter(*taps, seen.astype(np.float32), axis=0)
        return signal.lfilter(*taps, values, axis=1) / np.maximum(weight, 1e-30)

    lags = range(1, 7 if signals.shape[-1] <= 2 else 3)
    means = [moving_mean(signals, memory) for memory in _MEAN_MEMORIES]
    spreads = [
        np.sqrt(
            abs(moving_mean(signals**2, m) + means[-1] * (means[-1] - 2 * moving_mean(signals, m)))
        )
        for m in _SPREAD_MEMORIES
    ]
    # Where a lagged value is missing, a recent mean stands in.
    earlier = [np.where(_shifted(seen[None], k), _shifted(signals, k), means[0]) for k in lags]
    if fades_in:
        pairs = zip(means[:-1], start_shares(seen)[1:], strict=True)
        means[:-1] = [mean * (1 - share) for mean, share in pairs]
    return np.concatenate([*earlier, *means, *spreads], axis=-1)


def start_shares(seen: np.ndarray) -> np.ndarray:
    """How much weight the start still has, at each time scale: (t, ...) to (f, t, ...)."""
    before = (np.cumsum(seen, 0) - seen).clip(max=_FORGOTTEN)
    return _decays()[:, before]


@cache
def _decays() -> np.ndarray:
    """The start's weight at each time scale, after each number of steps: (f, steps)."""
    powers = np.array([0.0, *_MEAN_MEMORIES[:-1]])[:, None] ** np.arange(_FORGOTTEN + 1)
    return np.where(powers > 1e-20, powers, 0).astype(np.float32)


def series_gaps(seen: np.ndarray) -> np.ndarray:
    """How much of the past has been seen, at each time scale: (t, ..., s) to (t, ..., f)."""
    rows, memories = seen.mean(-1), (0.0, *_MEAN_MEMORIES[:-1])
    return np.stack([signal.lfilter([0, 1 - m], [1, -m], rows, axis=0) for m in memories], -1)


def means_where(signals: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Moving means of the earlier signals at ``chosen`` places (n, t, ..., 1): (n, t, ..., f).

    They stand still in between, as does what an agent has learned of an option that it leaves.
    """
    closed_up = np.take_along_axis(signals, np.argsort(~chosen, axis=1, kind="stable"), axis=1)
    taps = [np.array([[0, 1 - m], [1, -m]], np.float32) for m in _MEAN_MEMORIES[:3]]
    means = np.concatenate([signal.lfilter(*each, closed_up, axis=1) for each in taps], axis=-1)
    return np.take_along_axis(means, np.cumsum(chosen, 1) - chosen, axis=1)


def grid_past(signals: np.ndarray, seen: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The neighbours that come earlier in reading order, and the mean and spread so far."""
    so_far = np.maximum(np.cumsum(seen, 0) - seen, 1).astype(np.float32)
    mean = _shifted(np.cumsum(signals, 1), 1) / so_far
    spread = np.sqrt(abs(_shifted(np.cumsum(signals**2, 1), 1) / so_far - mean**2))
    neighbours = np.where(
        _neighbours(seen[None], shape), _neighbours(signals, shape), mean[..., :1]
    )
    return np.concatenate([neighbours, mean, spread], axis=2)


def grid_gaps(seen: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Which of those neighbours exist and were seen: (t, f)."""
    return _neighbours(seen[None], shape)[0].astype(float)


def _neighbours(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    reach, (height, width) = int(_RADIUS), shape
    image = values[..., 0].reshape(-1, *shape)
    padded = np.pad(image, ((0, 0), (reach, 0), (reach, reach)))
    views = [
        padded[:, reach - up : reach - up + height, reach - left : reach - left + width]
        for up in range(reach + 1)
        for left in range(-reach, reach + 1)
        if (up, left) > (0, 0) and np.hypot(up, left) < _RADIUS
    ]
    return np.stack(views, axis=-1).reshape(len(image), height * width, -1)


def _shifted(values: np.ndarray, lag: int) -> np.ndarray:
    shifted = np.zeros_like(values)
    shifted[:, lag:] = values[:, :-lag]
    return shifted


def polynomial_basis(theta: np.ndarray) -> np.ndarray:
    """Orthonormal columns (n, terms) that span a constant and low powers of theta (n, p)."""
    terms = monomials(theta, min(2, affordable_degrees(*theta.shape)[-1]))[:, : len(theta) // 3]
    return np.linalg.qr(np.column_stack([np.ones(len(theta)), terms]))[0]


def place_effects(
    signals: np.ndarray,
    seen: np.ndarray,
    is_continuous: np.ndarray,
    theta: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The patterns (t, r) along which places differ, in mean, spread or tie to the place before.

    These are the principal fitted components of the runs, and recover covariates that are hidden
    in the simulator. Only those that stand out from chance are kept, so r is 0 for like trials.
    """
    centred = _less_run_mean(signals, seen)
    sizes = _less_run_mean(abs(centred), seen)
    basis = polynomial_basis(theta).astype(np.float32)
    ties = _ties(signals[..., is_continuous], seen[:, is_continuous], basis)
    moments = np.concatenate([centred, sizes, ties], axis=2).transpose(0, 2, 1)
    flat = moments.reshape(len(moments), -1)
    coefficients = basis.T @ flat
    residuals = flat - basis @ coefficients
    noise = residuals.reshape(moments.shape).std((0, 2))[:, None] + 1e-9
    # With the runs' signs flipped at random, only what chance gives is left.
    flips = rng.choice([-1, 1], (3, 1, len(basis))).astype(np.float32)
    real, *by_chance = (
        (rows.reshape(len(rows), *moments.shape[1:]) / noise).reshape(-1, len(seen)).astype(float)
        for rows in (coefficients, *((basis.T * flips) @ residuals))
    )
    limit = max(np.linalg.norm(rows, 2) for rows in by_chance)
    _, strengths, axes = np.linalg.svd(real, full_matrices=False)
    unit = limit / np.sqrt(real.shape).sum() + 1e-300
    return denoised((strengths[:, None] * axes / unit)[strengths > 1.15 * limit + 0.5]).T


def _ties(signals: np.ndarray, seen: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """How closely each residual follows the one before, as Fisher's z less its run's mean.

    It varies where a series is measured at uneven times.
    """
    residuals = signals - np.tensordot(basis, np.tensordot(basis.T, signals, 1), 1)
    before, both = _shifted(residuals, 1), seen & _shifted(seen[None], 1)[0]
    floor = 0.05 * np.mean(abs(residuals - before), axis=1, keepdims=True) + 1e-9
    ties = np.log((abs(residuals + before) + floor) / (abs(residuals - before) + floor)) * both
    return _less_run_mean(ties, both)


def _less_run_mean(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return (values - values.sum(1, keepdims=True) / seen.sum(0).clip(1)) * seen


def denoised(axes: np.ndarray) -> np.ndarray:
    """Damp the frequencies at which an axis (r, t) does not stand out of its unit noise.

    A smooth pattern loses most of its noise in this way, and a rough one is left as it is.
    """
    if not axes.size:
        return axes
    smooth = fft.idct(fft.dct(axes, norm="ortho") * passed_shares(axes), norm="ortho")
    return smooth / np.sqrt(np.mean(smooth**2, axis=1, keepdims=True))


def passed_shares(axes: np.ndarray) -> np.ndarray:
    """How much of each frequency (r, t) of axes (r, t) is left when they are `denoised`."""
    power = ndimage.uniform_filter1d(fft.dct(axes, norm="ortho") ** 2, _BAND)
    return 1 - (1.5 / power.clip(1.51)) ** 2
