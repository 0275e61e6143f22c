"""A network of the data given the parameters: the estimator of "nle"."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.candidate import Candidate, Pool
from pymc_scientist.numerics.density import ConditionalDensity, Pairs, Recipe
from pymc_scientist.numerics.features import Features, Reducer
from pymc_scientist.numerics.reduction import Reduction, must_reduce
from pymc_scientist.problem.problem import Problem

_MOST_TRIALS = 300_000


@stored("neural_likelihood")
@dataclass(repr=False)
class NeuralLikelihood(Candidate):
    """What ``train("nle")`` returns."""

    features: Features  # of one trial
    trials: int
    counts: np.ndarray  # which features are counts
    limits: np.ndarray  # (2, features): ends at which values pile up, as a zero count or a censor
    density: ConditionalDensity

    @classmethod
    def fit(
        cls,
        problem: Problem,
        pool: Pool,
        trials: int,
        recipe: Recipe,
        rng: np.random.Generator,
        *,
        reducer: Reducer | None = None,
    ) -> "NeuralLikelihood":
        """Learn from runs that each hold ``trials`` independent trials.

        A long trial is reduced to a few summaries, and with a ``reducer`` any is.
        """
        scaler, ok = pool.scaler, pool.runs
        used = min(trials, max(1, _MOST_TRIALS // len(ok)))
        width = len(problem.observed) // trials
        # Trial by trial, so that any leading rows cover all the runs.
        values = (
            ok.summaries.reshape(len(ok), trials, width)[:, :used].swapaxes(0, 1).reshape(-1, width)
        )
        x, groups = np.tile(scaler(ok.theta), (used, 1)), np.tile(np.arange(len(ok)), used)
        long = reducer is not None or must_reduce(width, problem.layout.size)
        features, y = Features.fit(values, x, reduce=long, by=reducer or Reduction)
        if not y.size:
            raise UnsupportedModel("No output varies between runs, so there is nothing to learn.")
        counts, limits = (
            np.zeros(y.shape[1], bool),
            np.outer([-np.inf, np.inf], np.ones(y.shape[1])),
        )
        if not long:
            kept = values[:, features.columns]
            counts = np.all(kept % 1 == 0, axis=0)
            for side, end in enumerate((kept.min(0), kept.max(0))):
                piled = (kept == end).sum(0) > 2 + 0.01 * len(kept)
                limits[side, piled] = end[piled]
        self = cls(features, trials, counts, limits, None, **pool.scope)  # type: ignore[arg-type]
        cells = self._cells(values)
        if trials > 1 and cells is None:  # one pass of this network serves all the trials
            recipe = replace(recipe, default="mixture")
        with problem.progress("Training", None) as advance:
            pairs = Pairs(x, y, cells=cells, groups=groups)
            self.density = ConditionalDensity.fit(pairs, recipe, rng, advance=advance)
        self.density.unblend()
        return self

    def _cells(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """How far each value's cell reaches down and up; one at a limit takes in all beyond it."""
        if not self.counts.any() and np.isinf(self.limits).all():
            return None
        scale, values = self.features.scaler, values[..., self.features.columns]
        below = scale(values) - scale(values - 0.5 * self.counts)
        above = scale(values + 0.5 * self.counts) - scale(values)
        below[values == self.limits[0]], above[values == self.limits[1]] = np.inf, np.inf
        return below, above

    def restore_network(self, **modules: Any) -> None:
        self.density.restore(**modules)

    def table(self, problem: Problem, theta: np.ndarray, summaries: np.ndarray) -> np.ndarray:
        # Counts repeat, and each distinct trial need be evaluated only once.
        trials = summaries.reshape(len(summaries) * self.trials, -1)
        values, which = np.unique(trials, axis=0, return_inverse=True)
        pairs = Pairs(
            self.scaler(theta), self.features(values)[None], cells=self._cells(values[None])
        )
        repeats = np.zeros((len(values), len(summaries)))
        np.add.at(repeats, (which, np.arange(len(trials)) // self.trials), 1)
        return self.density.log_prob(pairs) @ repeats
