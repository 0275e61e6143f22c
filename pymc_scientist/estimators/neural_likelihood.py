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
    natural: np.ndarray  # which of those are never negative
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
        counts = natural = np.zeros(y.shape[1], bool)
        if not long:
            kept = values[:, features.columns]
            counts = np.all(kept % 1 == 0, axis=0)
            natural = counts & (kept.min(0) >= 0)
        success = SuccessModel.fit(scaler(runs.theta), runs.ok, rng)
        self = cls(scaler, features, trials, counts, natural, None, success, region)  # type: ignore[arg-type]
        if trials > 1 and not counts.any():  # one pass of this network serves all the trials
            recipe = replace(recipe, default="mixture")
        with problem.progress("Training", None) as advance:
            pairs = Pairs(x, y, cells=self._cells(values), groups=groups)
            self.density = ConditionalDensity.fit(pairs, recipe, rng, advance=advance)
        # A blend would put a floor under the likelihood, which a wide prior multiplies.
        self.density.share = float(self.density.share > 0)
        return self

    def _cells(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """How far each count's cell reaches down and up; that of a zero has no lower end."""
        if not self.counts.any():
            return None
        scale, values = self.features.scaler, values[..., self.features.columns]
        below = scale(values) - scale(values - 0.5 * self.counts)
        below[self.natural & (values == 0)] = np.inf
        return below, scale(values + 0.5 * self.counts) - scale(values)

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
