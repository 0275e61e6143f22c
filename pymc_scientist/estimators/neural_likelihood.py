"""A network of the data given the parameters: the estimator of "nle"."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm

from pymc_scientist.archive import stored
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.likelihood import LikelihoodEstimator
from pymc_scientist.estimators.rounds import Region, successful
from pymc_scientist.numerics.density import ConditionalDensity, Pairs, Recipe
from pymc_scientist.numerics.features import Features
from pymc_scientist.numerics.scaling import Scaler
from pymc_scientist.numerics.success import SuccessModel
from pymc_scientist.problem.problem import Problem
from pymc_scientist.simulation.engine import Runs

_MOST_SUMMARIES = 32  # beyond which they are reduced
_MOST_TRIALS = 300_000


@stored
@dataclass(repr=False)
class NeuralLikelihood(LikelihoodEstimator):
    """What ``train("nle")`` returns."""

    scaler: Scaler  # of the parameters
    features: Features  # of one trial
    trials: int
    counts: np.ndarray  # which features are counts
    limits: np.ndarray  # (2, features): ends at which values pile up, as a zero count or a censor
    density: ConditionalDensity
    success: SuccessModel | None
    region: Region | None  # outside which it was not trained

    @classmethod
    def fit(
        cls,
        problem: Problem,
        runs: Runs,
        trials: int,
        region: Region | None,
        recipe: Recipe,
        rng: np.random.Generator,
    ) -> "NeuralLikelihood":
        """Learn from runs that each hold ``trials`` independent trials."""
        scaler, ok = Scaler.fit(runs.theta), successful(runs)
        used = min(trials, max(1, _MOST_TRIALS // len(ok)))
        width = len(problem.observed) // trials
        # Trial by trial, so that any leading rows cover all the runs.
        values = (
            ok.summaries.reshape(len(ok), trials, width)[:, :used].swapaxes(0, 1).reshape(-1, width)
        )
        x, groups = np.tile(scaler(ok.theta), (used, 1)), np.tile(np.arange(len(ok)), used)
        long = width > max(_MOST_SUMMARIES, 2 * problem.layout.size)
        features, y = Features.fit(values, x, reduce=long)
        if not y.size:
            raise UnsupportedModel("No output varies between runs, so 'nle' has nothing to learn.")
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
        success = SuccessModel.fit(scaler(runs.theta), runs.ok, rng)
        self = cls(scaler, features, trials, counts, limits, None, success, region)  # type: ignore[arg-type]
        cells = self._cells(values)
        if trials > 1 and cells is None:  # one pass of this network serves all the trials
            recipe = replace(recipe, default="mixture")
        with problem.progress("Training", None) as advance:
            pairs = Pairs(x, y, cells=cells, groups=groups)
            self.density = ConditionalDensity.fit(pairs, recipe, rng, advance=advance)
        # A blend would put a floor under the likelihood, which a wide prior multiplies.
        self.density.share = float(self.density.share > 0)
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

    def restore(self, model: pm.Model, summary: Callable[..., Any] | None, **modules: Any) -> None:
        super().restore(model, summary)
        self.density.restore(**modules)

    def surrogate(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        values, repeats = np.unique(
            problem.observed.reshape(self.trials, -1), axis=0, return_counts=True
        )
        x = self.scaler(theta)
        pairs = Pairs(x, self.features(values)[None], cells=self._cells(values[None]))
        total = self.density.log_prob(pairs) @ repeats
        if self.success is not None:
            total += self.success.log_chance(x)
        if self.region is not None:
            total += self.region.log_weight(problem, theta)
        return total
