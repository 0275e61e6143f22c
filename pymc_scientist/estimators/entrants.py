"""The candidates that can enter a contest, each as a function of the pool."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_scientist.estimators.candidate import Pool
from pymc_scientist.estimators.contest import Entrant
from pymc_scientist.estimators.neural_likelihood import NeuralLikelihood
from pymc_scientist.estimators.rivals import PosteriorRatio, ProcessLikelihood
from pymc_scientist.numerics.components import Components
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.numerics.exchangeability import exchangeable_trials
from pymc_scientist.numerics.reduction import Reduction, is_long, must_reduce
from pymc_scientist.problem.problem import Problem

_INTERIM_STEPS = 500  # a network that only proposes need not be polished
_MOST_VALUES_IN_TRIALS = 200  # more are slow to multiply, and are well served by summaries


@dataclass
class Entrants:
    """Its fitting methods are `Entrant`s. ``trials`` is how many the data are known to hold."""

    problem: Problem
    recipe: Recipe
    trials: int
    rng: np.random.Generator

    def likelihoods(self, seek_trials: bool = True) -> dict[str, Entrant]:
        """The forms of `NeuralLikelihood` that could suit this problem, the plain one first."""
        length, size = len(self.problem.observed), self.problem.layout.size
        entrants: dict[str, Entrant] = {"likelihood": self.likelihood}
        if callable(self.recipe.estimator):  # a user's module may fit one size only
            return entrants
        if seek_trials and self.trials == 1 and 1 < length <= _MOST_VALUES_IN_TRIALS:
            entrants["independent"] = self.independent
        if is_long(length, size) and not must_reduce(length // self.trials, size):
            entrants["reduced"] = self.reduced
        if self.trials == 1 and must_reduce(length, size):
            entrants["curve"] = self.curve
        return entrants

    def _recipe(self, final: bool) -> Recipe:
        steps = min(self.recipe.steps or _INTERIM_STEPS, _INTERIM_STEPS)
        return self.recipe if final else replace(self.recipe, steps=steps)

    def likelihood(self, pool: Pool, final: bool) -> NeuralLikelihood:
        """A density of the data given the parameters."""
        return NeuralLikelihood.fit(self.problem, pool, self.trials, self._recipe(final), self.rng)

    def independent(self, pool: Pool, final: bool) -> NeuralLikelihood | None:
        """The same for one trial, if the runs look like rows of trials."""
        trials = exchangeable_trials(pool.runs.summaries, pool.scaler(pool.runs.theta))
        if trials == 1:
            return None
        return NeuralLikelihood.fit(self.problem, pool, trials, self._recipe(final), self.rng)

    def reduced(self, pool: Pool, final: bool) -> NeuralLikelihood:
        """The same for a few learned summaries."""
        recipe = self._recipe(final)
        return NeuralLikelihood.fit(self.problem, pool, 1, recipe, self.rng, reducer=Reduction)

    def curve(self, pool: Pool, final: bool) -> NeuralLikelihood:
        """The same for the few ways in which the parameters move a long output's mean."""
        recipe = self._recipe(final)
        return NeuralLikelihood.fit(self.problem, pool, 1, recipe, self.rng, reducer=Components)

    def posterior(self, pool: Pool, final: bool) -> PosteriorRatio:
        """A density of the parameters given the data."""
        recipe = replace(self._recipe(final), default="mixture", curved=False)
        return PosteriorRatio.fit(self.problem, pool, recipe, self.rng)

    def process(self, pool: Pool, final: bool) -> ProcessLikelihood | None:
        """A Gaussian process for each summary."""
        return ProcessLikelihood.fit(self.problem, pool, 80 if final else 25, self.rng)
