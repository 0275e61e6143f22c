"""Tests of a hypothesis against a study's records, and the designs that test it best.

A study is looked at after every record, so both tests hold at any number of looks. The surprises
share one small chance of a false alarm among all records. The trend test is a Bayes factor for the
hypothesis plus a Gaussian process over the design, against the hypothesis alone; if that is true,
the factor ever exceeds 20 with a chance of at most one in 20.

The factor comes from the posterior's own replicates of the data, taken to normal scores. With W the
covariance of their noise and B that of their means, the residual is N(0, W - B) under the
hypothesis, and a smooth misfit adds to it only where the parameters cannot absorb it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, ndtr, ndtri
from scipy.stats import rankdata

from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.problem.experiment import Design
from pymc_scientist.science.history import History
from pymc_scientist.science.scoring import normal_scores

_SURPRISE_LEVEL = 0.01  # for all the records of a study together
_TREND_FACTOR = 20
_SIZES = np.array([1.5, 4.0, 12.0])  # of a misfit, in standard deviations of the noise
_LENGTH = 0.35  # over which it changes, as a share of a dial's range
_PROBED_SIZE, _PROBED_LENGTH = 2.0, 0.2  # a misfit that is easily overlooked
_MOST_ROWS, _MOST_COLUMNS = 200, 8


@dataclass
class Finding:
    """A test's p-value, and in words where and how the hypothesis misses if it failed."""

    p_value: float = np.nan
    fault: str = ""
    misses: np.ndarray | None = None  # (rows, dials + 1): the settings, and then the residual


def describe(design: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} = {np.array2string(np.squeeze(value), precision=3, separator=', ', threshold=8)}"
        for name, value in design.items()
    )


def check_surprises(scores: Sequence[float], history: History) -> Finding:
    """From each record's normal score under the prediction made before it; NaN where none was."""
    if np.isnan(scores).all():
        return Finding()
    order = np.arange(len(scores))
    p_values = 2 * ndtr(-np.abs(scores)) * (order + 10) * (order + 11) / 10
    faults = [
        f"experiment {k + 1} ({describe(history[k].design)}) came out {abs(scores[k]):.1f} "
        f"standard deviations {'above' if scores[k] > 0 else 'below'} its prediction"
        for k in np.argsort(p_values)[:3]
        if p_values[k] < _SURPRISE_LEVEL
    ]
    return Finding(min(1.0, float(np.nanmin(p_values))), "; ".join(faults))


def check_trend(
    history: History, replicates: np.ndarray, layout: Layout, rng: np.random.Generator
) -> Finding:
    """From replicates (repeats, draws, outputs) of the joined records, in that ``layout``."""
    replicates = replicates[:, ~np.isnan(replicates).any((0, 2))]
    if replicates.shape[1] < 20 or (table := _settings_by_row(history)) is None:
        return Finding()
    rows = len(table[0])
    labels, settings = table[1], table[0][-_MOST_ROWS:]
    simulated, observed, tests = layout.unpack(replicates), history.observed, []
    columns = [(name, k) for name, values in observed.items() for k in range(values.size // rows)]
    for name, k in columns[:: -(-len(columns) // _MOST_COLUMNS)]:
        runs = simulated[name].reshape(*replicates.shape[:2], rows, -1)[:, :, -_MOST_ROWS:, k]
        residual = _Residual(observed[name].reshape(rows, -1)[-_MOST_ROWS:, k], runs, rng)
        title = name if observed[name].size == rows else f"column {k} of {name}"
        for along, (weight, kernel) in _misfits(settings, labels, runs.mean((0, 1))).items():
            log_factor = residual.against(kernel) + np.log(weight)
            tests.append((log_factor, weight, title, along, residual.misses))
    log_factor = logsumexp([test[0] for test in tests]) - np.log(sum(test[1] for test in tests))
    _, _, title, along, misfit = max(tests, key=lambda test: test[0])
    if log_factor < np.log(_TREND_FACTOR):
        return Finding(float(np.exp(-max(log_factor, 0))), "", np.c_[settings, misfit])
    high, low = (
        describe(dict(zip(labels, settings[k], strict=True)))
        for k in (misfit.argmax(), misfit.argmin())
    )
    return Finding(
        float(np.exp(-log_factor)),
        f"the residuals of {title} {along}, from {misfit.max():+.1f} standard deviations of the "
        f"noise at {high} to {misfit.min():+.1f} at {low}",
        np.c_[settings, misfit],
    )


def _settings_by_row(history: History) -> tuple[np.ndarray, list[str]] | None:
    """The settings (rows, dials) of each row of the data, or else of each record; their names."""
    arrays = [record.design | record.observation for record in history]
    if all(len({len(values) for values in own.values()}) == 1 for own in arrays):
        rows = sum(len(next(iter(own.values()))) for own in arrays)
    elif len({tuple(values.shape for values in own.values()) for own in arrays}) == 1:
        rows = len(history)
    else:
        return None
    settings = {name: values.reshape(rows, -1) for name, values in sorted(history.settings.items())}
    if rows < 3 or not settings:
        return None
    slots = [Slot(name, v.shape[1:] if v.shape[1] > 1 else ()) for name, v in settings.items()]
    return np.hstack(list(settings.values())), Layout(slots).labels


def _views(settings: np.ndarray) -> np.ndarray:
    """Settings (n, d) as shares of each dial's range, shape (n, d, 2).

    In the second view, a positive dial that spans a wide range is on a logarithmic scale.
    """
    is_wide = (settings.min(0) > 0) & (settings.max(0) > 20 * settings.min(0))
    logs = np.where(is_wide, np.log(np.where(is_wide, settings, 1)), settings)
    views = np.stack([settings, logs], axis=-1)
    return views / np.maximum(np.ptp(views, axis=0), 1e-12 * abs(views).max(0) + 1e-300)


def _smooth(views: np.ndarray, length: float = _LENGTH) -> np.ndarray:
    """The kernel (n, n) of a smooth function of some dials."""
    points = views.reshape(len(views), -1)
    return np.exp(-0.5 * cdist(points, points, "sqeuclidean") / points.shape[1] / length**2)


def _misfits(
    settings: np.ndarray, labels: list[str], predictions: np.ndarray
) -> dict[str, tuple[float, np.ndarray]]:
    """The ways in which a hypothesis may miss, each with a prior weight and a kernel."""
    views, varied = _views(settings), np.flatnonzero(np.ptp(settings, axis=0))[:20]
    levels = rankdata(predictions)[:, None] + len(predictions)
    misfits = {
        "are too scattered": (0.1, np.eye(len(settings))),
        "follow its predicted size": (0.1, _smooth(_views(levels))),
    }
    for k in varied:
        misfits[f"follow a trend in {labels[k]}"] = (0.55 / len(varied), _smooth(views[:, k]))
    if len(varied):
        misfits["follow a trend in the settings"] = (0.25, _smooth(views[:, varied]))
    return misfits


class _Residual:
    """Of data (rows,) from their replicates (repeats, draws, rows), made standard normal."""

    def __init__(self, observed: np.ndarray, runs: np.ndarray, rng: np.random.Generator) -> None:
        from sklearn.covariance import ledoit_wolf

        repeats, draws, rows = runs.shape
        pooled = runs.reshape(-1, rows)
        ranks = np.lexsort([rng.random(pooled.shape), pooled], axis=0).argsort(0)
        scores = ndtri((ranks + 0.5) / len(pooled)).reshape(runs.shape)
        noise = (scores - scores.mean(0)).reshape(-1, rows) * np.sqrt(repeats / (repeats - 1))
        scales = noise.std(0) + 1e-6
        values, axes = np.linalg.eigh(ledoit_wolf(noise / scales, assume_centered=True)[0])
        whitener = axes / np.sqrt(np.maximum(values, 1e-6))
        means = scores.mean(0) / scales @ whitener
        spreads, axes = np.linalg.eigh(means.T @ means / draws)
        # Below this edge, a spread of the means is only the noise of the repeats.
        is_real = spreads > (1 + np.sqrt(rows / draws)) ** 2 / repeats
        left = np.sqrt(np.maximum(1 - is_real * (spreads - 1 / repeats), 0.1))
        self.misses = normal_scores(observed, pooled, rng) / scales  # in units of the noise
        self._score = self.misses @ whitener @ axes / left
        self._response = whitener @ axes * left  # of the score to a misfit, (rows, rows)

    def against(self, kernel: np.ndarray) -> float:
        """The log Bayes factor for a misfit with this kernel."""
        values, axes = np.linalg.eigh(self._response.T @ kernel @ self._response)
        added, score = np.outer(_SIZES**2, values.clip(0)), self._score @ axes
        logs = 0.5 * (score**2 * added / (1 + added) - np.log1p(added)).sum(1)
        return float(logsumexp(logs, b=1 / len(logs)))


def sharpest_test(
    designs: Sequence[Design], tried: Sequence[Design], misses: np.ndarray | None = None
) -> int:
    """The position of the design at which a smooth misfit is expected to be largest.

    Its variance is large where few designs were tried, and its mean where the ``misses`` of a
    `Finding` hint at one.
    """
    names = sorted(designs[0])

    def rows(design: Design) -> np.ndarray:
        """Up to four rows of a design, or the whole if its parts differ in length."""
        count = len(design[names[0]]) if len({len(design[k]) for k in names}) == 1 else 1
        return np.hstack([design[name].reshape(count, -1) for name in names])[:: -(-count // 4)]

    offered = [rows(design) for design in designs]
    made = [part for part in map(rows, tried) if part.shape[1] == offered[0].shape[1]]
    width, count = offered[0].shape[1], sum(map(len, offered))
    if misses is None or misses.shape[1] != width + 1:
        misses = np.empty((0, width + 1))
    points = np.vstack([*offered, *made, misses[:, :-1]])
    kernel = _PROBED_SIZE**2 * _smooth(_views(points), _PROBED_LENGTH)

    def regression(on: np.ndarray) -> np.ndarray:
        return np.linalg.solve(kernel[np.ix_(on, on)] + np.eye(len(on)), kernel[on, :count])

    seen, missed = np.split(np.arange(count, len(points)), [sum(map(len, made))])
    variance = _PROBED_SIZE**2 - (regression(seen) * kernel[seen, :count]).sum(0)
    mean = misses[:, -1] @ regression(missed)
    owners = np.repeat(np.arange(len(designs)), [len(part) for part in offered])
    return int(np.bincount(owners, mean**2 + variance).argmax())
