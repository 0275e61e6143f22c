"""Rewriting a raw output, without loss, so that weights can be shared among its elements.

- Values that the others fix are dropped: a known start, the mirror half of a symmetric matrix, the
  last share of a whole. A product over the elements would count their information twice.
- Running totals of counts become the counts themselves.
- Values that are censored at a limit of their own place, as at the end of each patient's follow-up,
  are measured from that limit. All places then have the same point mass and the same edge.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.learning.protocols import Learner, Likelihood, Parameters, Spec, TrainingSet
from pymc_scientist.learning.tables import WIDEST, tables
from pymc_scientist.numerics.scaling import is_count

_MOST_VALUES = 2**20  # of the latest runs, that are searched
_FEWEST_TIES = 2  # runs at a place's extreme, that make it a limit
_LEAST_CENSORED = 0.1  # of the places
_ROUNDING = 1e-6  # relative; single precision passes


@stored("recoding")
@dataclass(frozen=True)
class Recoding:
    """Maps outputs x (n, k) to x[kept] - x[earlier], measured from any limits: (n, kept)."""

    kept: np.ndarray
    earlier: np.ndarray  # -1 where nothing is subtracted
    limits: np.ndarray  # NaN at a place that is not censored
    is_ratio: np.ndarray  # whether a value is divided by its limit; else that is subtracted
    is_exact: bool  # whether the other values fix the dropped ones in the data too

    @classmethod
    def fit(cls, data: TrainingSet) -> "Recoding | None":
        """None if the output is best read as it is."""
        spec = data.spec
        x, is_exact = data.x[-max(50, _MOST_VALUES // spec.length) :], True
        with_data = np.vstack([x, spec.observed])
        is_kept, earlier = np.ones(spec.length, bool), np.full(spec.length, -1)
        limits, is_ratio = np.full(spec.length, np.nan), np.zeros(spec.length, bool)
        for index in spec.columns.values():
            redundant = _redundant(index, x)
            is_kept[redundant] = False
            if redundant.size:
                is_exact &= np.array_equal(redundant, _redundant(index, with_data))
        for table in tables(spec):
            for column in table.index.T:
                places = column[(column >= 0) & is_kept[column]]
                if _is_running_total(with_data[:, places]):
                    earlier[places[1:]] = places[:-1]
                elif (own := _limits(x[:, places])) is not None:
                    limits[places], is_ratio[places] = own, x[:, places].min() > 0
        is_plain = is_kept.all() and earlier.max() < 0 and np.isnan(limits).all()
        if is_plain or not is_kept.any():
            return None
        kept = np.flatnonzero(is_kept)
        return cls(kept, earlier[kept], limits[kept], is_ratio[kept], is_exact)

    @property
    def _scale(self) -> np.ndarray:
        return np.where(self.is_ratio, self.limits, 1.0)

    def _is_censored(self, x: np.ndarray) -> np.ndarray:
        return np.isclose(x[:, self.kept], self.limits, rtol=_ROUNDING, atol=0)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        values = x[:, self.kept] - np.where(self.earlier >= 0, x[:, self.earlier], 0)
        values = np.where(self._is_censored(x), self.limits, values)
        return (values - np.nan_to_num(self.limits) * ~self.is_ratio) / self._scale

    def log_slope(self, x: np.ndarray) -> np.ndarray:
        """The log Jacobian (n,). A value at its limit has a probability, and needs none."""
        return ~self._is_censored(x) @ -np.log(self._scale)

    def of_runs(self, data: TrainingSet) -> TrainingSet:
        """The same runs, with dropped values as missing ones.

        Columns of limits, or of constants such as a stimulus, become covariates of their rows.
        """
        spec, covariates = data.spec, dict(data.spec.covariates)
        position = np.full(spec.length + 1, -1)  # the last entry is that of a missing value
        position[self.kept] = np.arange(len(self.kept))
        levels = np.append(np.where(np.ptp(data.x, axis=0) == 0, data.x[0], np.nan), np.nan)
        levels[self.kept] = np.where(self.is_ratio, np.log(self._scale), self.limits)
        for k, table in enumerate(tables(spec)):
            known = levels[table.index]
            known = known[:, np.isfinite(known).mean(0) > 0.5]
            if known.size:
                covariates[f"levels {k}"] = known.reshape(*(table.grid or [len(known)]), -1)
        recoded = replace(
            spec,
            observed=self(spec.observed[None])[0],
            labels=[spec.labels[k] for k in self.kept],
            columns={name: position[index] for name, index in spec.columns.items()},
            covariates=covariates,
        )
        return replace(data, x=self(data.x), spec=recoded)


def _redundant(index: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The columns of x (n, k) that the rest of one variable fixes."""
    values, seen = np.where(index >= 0, x[:, index], np.nan), index >= 0
    tolerance = _ROUNDING * np.median(abs(x[:, index[seen]])) if seen.any() else 0
    is_constant = np.ptp(values, axis=0) == 0
    # A count may be constant by chance, and its density has no trouble with that.
    is_fixed = is_constant & ~is_count(x[:, index[seen]]).all()
    if index.ndim == 2 and len(index) == index.shape[1] and _is_mirrored(values, tolerance):
        is_lower, is_diagonal = np.tri(len(index), k=-1, dtype=bool), np.eye(len(index), dtype=bool)
        is_fixed |= (is_lower & seen.T) | (is_diagonal & is_constant[is_diagonal].all())
    elif index.ndim > 1:
        for axis in (axis for axis, size in enumerate(index.shape) if 1 < size <= WIDEST):
            totals = values.sum(axis + 1)
            is_whole, allowed = np.isfinite(totals[0]), tolerance + _ROUNDING * abs(totals[0])
            if np.all((np.ptp(totals, axis=0) <= allowed)[is_whole]):
                np.moveaxis(is_fixed, axis, 0)[-1] |= is_whole
                break
    return index[is_fixed & seen]


def _is_mirrored(matrices: np.ndarray, tolerance: float) -> bool:
    """Whether matrices (n, t, t) are all symmetric, or all antisymmetric, where they were seen."""
    gaps = [abs(matrices - sign * matrices.mT) for sign in (1, -1)]
    return any(not np.any(gap > tolerance) for gap in gaps)


def _is_running_total(values: np.ndarray) -> bool:
    """Whether values (n, t) are counts that never fall."""
    return values.shape[1] > WIDEST and bool(is_count(values).all() and np.diff(values).min() >= 0)


def _limits(values: np.ndarray) -> np.ndarray | None:
    """Where each place (t,) of continuous values (n, t) is censored, if that differs by place."""
    if values.shape[1] <= WIDEST:
        return None
    for sign in (1, -1):
        signed = sign * values
        ends = signed.max(0)
        is_limit = np.sum(signed == ends, axis=0) >= _FEWEST_TIES
        if is_limit.mean() < _LEAST_CENSORED or not np.ptp(ends[is_limit]):
            continue
        others = values[-200:][signed[-200:] < ends]
        if len(np.unique(others)) < 0.99 * len(others):  # the ties are only due to rounding
            return None
        # A place that no run has reached the limit of gets one beyond them all.
        beyond = sign * ends * 1.5**sign if values.min() > 0 else sign * (ends + signed.std())
        return np.where(is_limit, sign * ends, beyond)
    return None


@stored("recoded_likelihood")
@dataclass(frozen=True, repr=False)
class RecodedLikelihood(Likelihood):
    """A likelihood of the recoded output, as one of the raw output."""

    recoding: Recoding
    inner: Likelihood

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self.inner.log_prob(parameters, self.recoding(x)) + self.recoding.log_slope(x)

    def replicates(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self.inner.replicates(parameters, self.recoding(x)) + self.recoding.log_slope(x)

    @property
    def is_normalised(self) -> bool:
        return self.inner.is_normalised and self.recoding.is_exact

    @property
    def power(self) -> float:
        return self.inner.power

    @property
    def proposal_variance(self) -> float:
        return self.inner.proposal_variance

    @property
    def terms(self) -> int:
        return self.inner.terms

    @property
    def notes(self) -> dict[str, Any]:
        return self.inner.notes


@dataclass
class RecodedLearner(Learner):
    """Gives another learner the recoded runs."""

    learner: Learner

    def __post_init__(self) -> None:
        self.name = self.learner.name

    def applies(self, spec: Spec) -> bool:
        return self.learner.applies(spec)

    def is_quick(self, spec: Spec) -> bool:
        return self.learner.is_quick(spec)

    def starts_slowly(self, spec: Spec) -> bool:
        return self.learner.starts_slowly(spec)

    def fit(
        self, data: TrainingSet, rng: np.random.Generator, *, final: bool, previous: Any
    ) -> Likelihood | None:
        recoding = Recoding.fit(data)
        before = previous.recoding if isinstance(previous, RecodedLikelihood) else None
        if recoding is None:
            return self.learner.fit(data, rng, final=final, previous=None if before else previous)
        is_alike = before is not None and np.array_equal(before(data.x[-1:]), recoding(data.x[-1:]))
        inner = self.learner.fit(
            recoding.of_runs(data), rng, final=final, previous=previous.inner if is_alike else None
        )
        return None if inner is None else RecodedLikelihood(recoding, inner)
