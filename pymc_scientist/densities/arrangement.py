"""Part of an output as rows of a few columns, and the context of each of its elements."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities import context as features
from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.measurement import Measurement

_MOST_CHOICE_MEANS = 12  # categories times columns
_GOLDEN = (5**0.5 - 1) / 2


@stored("arrangement")
@dataclass(frozen=True)
class Arrangement:
    """t rows of c columns. An element reads those before it in its row, and perhaps the past.

    With ``gaps``, only those elements are modelled, and each also reads the others after it.
    """

    index: np.ndarray  # (t, c), into the output's values; -1 where one is missing
    covariates: np.ndarray  # (t, f), known features of each row
    grid: tuple[int, ...] = ()  # the rows' shape, if they are the pixels of an image
    has_past: bool = False
    gaps: np.ndarray | None = None  # (t, c), boolean
    fades_in: bool = False  # whether a series' moving means start from zero
    reads_choices: bool = False  # whether a series has moving means for each category too
    blocks: int = 1  # the length of the output's first axis, if its rows come from several
    restarts: bool = False  # whether each block is a series of its own
    share: float = 1.0  # of the rows, whose product stands in for that of a very long output

    @property
    def seen(self) -> np.ndarray:
        """Which elements have a value, shape (t, c)."""
        return self.index >= 0

    @property
    def modelled(self) -> np.ndarray:
        """Which elements get a density, shape (t, c)."""
        return self.seen if self.gaps is None else self.gaps

    @property
    def evaluated(self) -> np.ndarray:
        """Which of those are in the product, shape (t, c). Golden steps miss any period."""
        ranks = np.cumsum(self.modelled, axis=0) - 1
        return self.modelled & (ranks * _GOLDEN % 1 < self.share)

    @property
    def seen_before(self) -> np.ndarray:
        """How much of each row's past has been seen, at several time scales: (t, f)."""
        return self._joined(features.series_gaps(self.apart(self.seen)))

    def transposed(self) -> "Arrangement":
        """A grid, read column by column."""
        order = np.arange(len(self.index)).reshape(self.grid).T.ravel()
        return replace(
            self,
            index=self.index[order],
            covariates=self.covariates[order],
            gaps=None if self.gaps is None else self.gaps[order],
            grid=self.grid[::-1],
            blocks=self.grid[1],
        )

    def apart(self, values: np.ndarray) -> np.ndarray:
        """Rows (..., t, f) as series side by side, (..., length, series, f)."""
        series, (*runs, rows, width) = self.blocks if self.restarts else 1, values.shape
        return values.reshape(*runs, series, rows // series, width).swapaxes(-2, -3)

    def _joined(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `apart`."""
        return values.swapaxes(-2, -3).reshape(*values.shape[:-3], len(self.index), -1)

    def signals(self, measurements: list[Measurement], x: np.ndarray) -> list[np.ndarray]:
        """For each column, its values in x (n, k) as inputs (n, t, s)."""
        return [
            (m.signals(NUMPY, x[:, None, index]).mT * (index >= 0)[:, None]).astype(np.float32)
            for m, index in zip(measurements, self.index.T, strict=True)
        ]

    def seen_signals(self, signals: list[np.ndarray]) -> np.ndarray:
        """`seen` for all the columns' signals side by side, shape (t, s)."""
        return np.repeat(self.seen, [part.shape[2] for part in signals], axis=1)

    def contexts(self, measurements: list[Measurement], x: np.ndarray) -> list[np.ndarray]:
        """For each column, the context (n, t, f) of its elements."""
        before = self._before(measurements, x)
        if self.gaps is None:
            return before
        others = np.where(self.gaps, -1, self.index)[::-1, ::-1]
        backwards = replace(self, index=others, covariates=self.covariates[:, :0])
        after = backwards._before(measurements[::-1], x)[::-1]
        return [np.dstack([a, b[:, ::-1]]) for a, b in zip(before, after, strict=True)]

    def _by_choice(
        self, measurements: list[Measurement], x: np.ndarray, signals: list[np.ndarray]
    ) -> list[np.ndarray]:
        """For each category of a column, the recent values of the others where it was chosen."""
        means = []
        for k, (measurement, index) in enumerate(zip(measurements, self.index.T, strict=True)):
            others = [part[..., :1] for part in signals[:k] + signals[k + 1 :]]
            if measurement.has_scale or not others:
                continue
            outcomes = self.apart(np.concatenate(others, axis=2))
            for atom in measurement.atoms:
                chosen = self.apart(((x[:, index] == atom) & (index >= 0))[..., None])
                means.append(self._joined(features.means_where(outcomes, chosen)))
        return means[: _MOST_CHOICE_MEANS // len(signals)]

    def _before(self, measurements: list[Measurement], x: np.ndarray) -> list[np.ndarray]:
        signals, seen = self.signals(measurements, x), self.seen
        fixed, past = self.covariates, []
        if self.has_past:
            joined, known = np.concatenate(signals, axis=2), self.seen_signals(signals)
            if self.grid:
                past.append(features.grid_past(joined, known, self.grid))
                fixed = np.hstack([fixed, features.grid_gaps(known, self.grid)])
            else:
                joined, known = self.apart(joined), self.apart(known)
                past.append(self._joined(features.series_past(joined, known, self.fades_in)))
                past += self._by_choice(measurements, x, signals) if self.reads_choices else []
                fixed = np.hstack([fixed, self.seen_before])
                if self.fades_in:
                    shares = features.start_shares(self.apart(seen).any(-1))
                    fixed = np.hstack([fixed, self._joined(np.moveaxis(shares, 0, -1))])
            # Counts often use up a stock, so their total so far is read too.
            for m, index in zip(measurements, self.index.T, strict=True):
                if m.is_count:
                    counts = np.where((index >= 0) & ~np.isin(x[:, index], m.atoms), x[:, index], 0)
                    counts = self.apart(counts[..., None])
                    past.append(self._joined(np.cumsum(counts, 1) - counts))
        contexts = []
        for column in range(len(signals)):
            static = np.hstack([fixed, seen[:, :column][:, ~seen[:, :column].all(0)]])
            parts = [np.broadcast_to(static, (len(x), *static.shape)), *past, *signals[:column]]
            contexts.append(np.concatenate(parts, axis=2, dtype=np.float32))
        return contexts
