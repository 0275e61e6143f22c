"""Networks of the parameters given the data: the estimators of "npe" and "nre"."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from pymc_scientist.base.archive import stored
from pymc_scientist.base.validation import check_keywords, require_memory
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.estimators.likelihood import LikelihoodEstimator
from pymc_scientist.estimators.rounds import successful
from pymc_scientist.numerics.density import ConditionalDensity, Pairs, Recipe
from pymc_scientist.numerics.exchangeability import exchangeable_trials, sort_trials
from pymc_scientist.numerics.features import Features
from pymc_scientist.numerics.gaussianiser import Gaussianiser
from pymc_scientist.numerics.linear_gaussian import LinearGaussian
from pymc_scientist.numerics.reduction import must_reduce
from pymc_scientist.numerics.scaling import Scaler
from pymc_scientist.problem.problem import Problem
from pymc_scientist.results.datatree import Draws
from pymc_scientist.simulation.engine import Runs

_REDRAWS = 8
_CELL_POINTS = 32


@stored("posterior_model")
@dataclass
class PosteriorModel:
    """A density of the unconstrained parameters, made Gaussian under the prior, given features."""

    features: Features
    gaussianiser: Gaussianiser
    density: ConditionalDensity
    keeps_raw: bool  # whether the network sees a long output beside its reduction
    raw_shape: tuple[int, ...]  # of one data set as the embedding takes it, or ()
    raw_scaler: Scaler | None
    trials: int = 1  # exchangeable blocks of the summaries, which are sorted first

    @staticmethod
    def check(problem: Problem, recipe: Recipe) -> None:
        """Try the prior and the user's modules before any simulation is spent."""
        problem.compiled.prior.require_density()
        if callable(recipe.check().estimator) or callable(recipe.embedding):
            from pymc_scientist.numerics.neural.building import build

            config = recipe.config(1, len(problem.is_integer), 1, _raw_shape(problem))
            build(config, recipe.modules)

    @classmethod
    def fit(
        cls, problem: Problem, runs: Runs, recipe: Recipe, rng: np.random.Generator
    ) -> "PosteriorModel":
        """Failed runs are left out: the posterior is conditional on a run that succeeded."""
        runs, width = successful(runs), len(problem.observed)
        prior = problem.prior_points(20_000, np.random.default_rng(0))
        gaussianiser = Gaussianiser.fit(prior, keep_affine=problem.is_integer)
        y = gaussianiser(problem.to_unconstrained(runs.theta, rng))
        long = must_reduce(width, y.shape[1]) or recipe.embedding is not None
        trials = 1 if long else _trials_to_sort(runs.summaries, y)
        features, held_out = Features.fit(sort_trials(runs.summaries, trials), y, reduce=long)
        keeps_raw = long and recipe.embedding is None and width <= min(200, len(y) / 50)
        shape: tuple[int, ...] = ()
        scaler = None
        if recipe.embedding is not None:  # all rows share one scale, so that they stay alike
            shape = _raw_shape(problem)
            scaler = Scaler.fit(runs.summaries[:2000].reshape(-1, width // shape[0]))
        self = cls(features, gaussianiser, None, keeps_raw, shape, scaler, trials)  # type: ignore[arg-type]
        pairs = self.pairs(runs.summaries, y)
        # Beside the raw values, a held-out prediction would give its own row's target away.
        if not (keeps_raw or shape):
            pairs.x = held_out
        with problem.progress("Training", None) as advance:
            self.density = ConditionalDensity.fit(pairs, recipe, rng, advance=advance)
        return self

    def pairs(self, summaries: np.ndarray, y: np.ndarray) -> Pairs:
        """Summaries (n, k) as the density's context, beside Gaussianised points ``y``."""
        pairs = Pairs(self.features(sort_trials(summaries, self.trials)), y)
        if self.keeps_raw:  # scaled down, so that the network turns to them only with cause
            pairs.extra = 0.2 * self.features.scaler(summaries)
        if self.raw_scaler is not None:
            rows = summaries.reshape(len(summaries), self.raw_shape[0], -1)
            pairs.raw = self.raw_scaler(rows).reshape(-1, *self.raw_shape)
        return pairs

    def sample(self, summaries: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Unconstrained points (n, count, d) for summaries (n, k)."""
        given = self.pairs(summaries, np.empty((0, 0, 0)))
        return self.gaussianiser.inverse(self.density.sample(given, count, rng))

    def log_density(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        """In the parameters' own units, for ``problem.observed``: (n, parameters) to (n,)."""
        centres = problem.to_unconstrained(theta)
        points = centres[:, None]
        if (integers := problem.is_integer).any():  # their mass is the mean density of a cell
            strata = np.tile(
                (np.arange(_CELL_POINTS) + 0.5) / _CELL_POINTS - 0.5, (len(integers), 1)
            )
            points = points + integers * np.random.default_rng(0).permuted(strata, axis=1).T
        logs = self.density.log_prob(self.pairs(problem.observed[None], self.gaussianiser(points)))
        logs = logsumexp(
            logs + self.gaussianiser.log_jacobian(points), axis=1, b=1 / points.shape[1]
        )
        return logs - problem.compiled.prior.space.backward(centres)[1]


def _trials_to_sort(summaries: np.ndarray, y: np.ndarray) -> int:
    """The order of like trials says nothing, so they are sorted if a held-out fit gains by it."""
    if (trials := exchangeable_trials(summaries, y)) < 3:  # the halves of a series look alike too
        return 1
    plain, ordered = (
        LinearGaussian.fit(Scaler.fit(values)(values), y).log_determinant
        for values in (summaries, sort_trials(summaries, trials))
    )
    return trials if ordered < plain - 0.02 else 1


def _raw_shape(problem: Problem) -> tuple[int, ...]:
    slots = problem.structure.data_layout.slots
    whole = problem.summary.is_raw and len(slots) == 1 and slots[0].shape
    return slots[0].shape if whole else (len(problem.observed),)


@stored("neural_posterior")
@dataclass(repr=False)
class NeuralPosterior(Estimator):
    """What ``train("npe")`` returns."""

    posterior: PosteriorModel

    def restore_network(self, **modules: Any) -> None:
        self.posterior.density.restore(**modules)

    def draw(
        self, problem: Problem, draws: int, chains: int, rng: np.random.Generator, **options: Any
    ) -> Draws:
        check_keywords("npe", options)
        theta = self.draw_inside(problem, problem.observed[None], draws * chains, rng)
        return Draws(theta.reshape(chains, draws, -1))

    def draw_many(
        self, data: np.ndarray, count: int, rng: np.random.Generator, **options: Any
    ) -> np.ndarray:
        check_keywords("npe", options)
        self.require_amortised()
        problem = self.problem_for(None)
        require_memory(4 * len(data) * count * problem.layout.size, "So many draws")
        summaries = problem.summary.of_data(problem.structure.data_layout.unpack(data))
        step = max(1, 2**22 // (count * (problem.layout.size + 4) ** 2))
        parts = (summaries[start : start + step] for start in range(0, len(data), step))
        return np.concatenate([self.draw_inside(problem, part, count, rng) for part in parts])

    def _attempt(
        self, problem: Problem, summaries: np.ndarray, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        points = self.posterior.sample(summaries, count, rng).reshape(len(summaries) * count, -1)
        theta, log_prior = problem.prior_at(points)
        return theta.reshape(len(summaries), count, -1), np.isfinite(log_prior).reshape(-1, count)

    def draw_inside(
        self, problem: Problem, summaries: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draws (n, count, parameters) in the prior's support, for summaries (n, k).

        The transforms keep most draws inside. Any others are drawn again a few times, and then
        replaced by the nearest prior draw.
        """
        theta, inside = self._attempt(problem, summaries, count, rng)
        for _ in range(_REDRAWS):
            if not len(rows := np.flatnonzero(~inside.all(1))):
                return theta
            again, valid = self._attempt(problem, summaries[rows], count, rng)
            for row, draws, good in zip(rows, again, valid, strict=True):
                gaps = np.flatnonzero(~inside[row])[: good.sum()]
                theta[row, gaps], inside[row, gaps] = draws[good][: len(gaps)], True
        if not inside.all():
            from scipy.spatial import KDTree

            prior = problem.sample_prior(20_000, rng)
            scale = prior.std(0) + 1e-300
            strays = np.nan_to_num(theta[~inside] / scale).clip(-1e100, 1e100)
            theta[~inside] = prior[KDTree(prior / scale).query(strays)[1]]
        return theta

    def log_density(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        kept = self._attempt(problem, problem.observed[None], 20_000, np.random.default_rng(0))[1]
        density, inside = np.full(len(theta), -np.inf), np.isfinite(problem.log_prior(theta))
        if inside.any():
            density[inside] = self.posterior.log_density(problem, theta[inside])
        return density - np.log(max(kept.mean(), 1 / kept.size))

    @property
    def gaussian(self) -> xr.Dataset:
        """The linear-Gaussian fit: ``weights``, ``bias`` and ``covariance``.

        The mean of the unconstrained parameters is ``weights @ summaries + bias``. Where a
        column was bent to make it Gaussian, or trials were sorted, this is the tangent at the
        observed data.
        """
        model, at = self.posterior, self.provenance.summaries
        if model.features.reduction is not None:
            raise UnsupportedModel("The fit to a reduced output is not linear in that output.")
        linear, undo = model.density.linear, model.gaussianiser.inverse
        steps = 1e-5 * np.maximum(abs(at), 1e-3 * abs(at).max() + 1e-12)
        z = linear.mean(model.pairs(at + np.vstack([0 * steps, np.diag(steps)]), np.empty(0)).x)
        weights = ((undo(z[1:]) - undo(z[0])) / steps[:, None]).T
        root = (undo(z[0] + 1e-6) - undo(z[0]))[:, None] / 1e-6 * linear.root
        return xr.Dataset(
            {
                "weights": (("parameter", "summary"), weights),
                "bias": ("parameter", undo(z[0]) - weights @ at),
                "covariance": (("parameter", "other_parameter"), root @ root.T),
            },
            {"parameter": self.problem.compiled.prior.space.layout.labels},
        )


@stored("neural_ratio")
@dataclass(repr=False)
class NeuralRatio(LikelihoodEstimator):
    """What ``train("nre")`` returns; `log_likelihood` is the likelihood-to-evidence ratio."""

    posterior: PosteriorModel

    def restore_network(self, **modules: Any) -> None:
        self.posterior.density.restore(**modules)

    def surrogate(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        ratio, log_prior = np.full(len(theta), -np.inf), problem.log_prior(theta)
        if (inside := np.isfinite(log_prior)).any():
            ratio[inside] = self.posterior.log_density(problem, theta[inside]) - log_prior[inside]
        return ratio
