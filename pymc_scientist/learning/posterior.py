"""Neural posterior estimation: a density q(theta | x), fitted by maximum likelihood.

It is the posterior under whatever distribution the runs' parameters came from. Divided by the
density of those parameters, it is a likelihood ratio, and can then compete with likelihoods.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.conditional import ConditionalDensity, NetworkSettings, Pairs
from pymc_scientist.learning.protocols import Learner, Likelihood, Parameters, Spec, TrainingSet
from pymc_scientist.learning.vector import LONGEST
from pymc_scientist.numerics.exchangeability import exchangeable_trials, sort_trials
from pymc_scientist.numerics.features import Features
from pymc_scientist.numerics.gaussianiser import Gaussianiser
from pymc_scientist.numerics.linear_gaussian import LinearGaussian
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.reduction import is_long
from pymc_scientist.numerics.scaling import Scaler


@stored("posterior_inputs")
@dataclass(frozen=True)
class PosteriorInputs:
    """How outputs (n, k) become the context of a posterior density."""

    features: Features
    trials: int  # exchangeable blocks of the outputs, which are sorted first
    raw_weight: float  # of a long output beside its reduction; 0 leaves it out
    raw_shape: tuple[int, ...]  # of one data set as the embedding takes it, or ()
    raw_scaler: Scaler | None

    def pairs(self, x: np.ndarray, y: np.ndarray) -> Pairs:
        """Outputs (n, k) beside Gaussianised points ``y``."""
        pairs = Pairs(self.features(sort_trials(x, self.trials)), y)
        if self.raw_weight:
            pairs.extra = self.raw_weight * self.features.scaler(x)
        if self.raw_scaler is not None:
            rows = x.reshape(len(x), self.raw_shape[0], -1)
            pairs.raw = self.raw_scaler(rows).reshape(-1, *self.raw_shape)
        return pairs


@stored("posterior_density")
@dataclass(frozen=True)
class PosteriorDensity:
    """A density of the unconstrained parameters, made Gaussian under the prior, given outputs.

    ``in_model_units``, it is one of the parameters as they are, and may reach past their bounds.
    """

    inputs: PosteriorInputs
    gaussianiser: Gaussianiser
    density: ConditionalDensity
    in_model_units: bool = False

    def sample(self, x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points (n, count, d) for outputs (n, k)."""
        given = self.inputs.pairs(x, np.empty((0, 0, 0)))
        return self.gaussianiser.inverse(self.density.sample(given, count, rng))

    def log_prob(self, points: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The log density (n, t) of points (n, t, d), for one output (1, k)."""
        logs = self.density.log_prob(self.inputs.pairs(x, self.gaussianiser(points)))
        return logs + self.gaussianiser.log_jacobian(points)


@dataclass
class PosteriorLearner(Learner):
    """Fits a `PosteriorDensity`. It is conditional on a run that succeeded, as the data are."""

    network: NetworkSettings
    raw_weight: float = 0.2  # small, so that the network turns to raw values only with cause
    longest_raw: int = 200  # values that it can read beside their reduction
    runs_a_raw_value: int = 50  # below which reading them only overfits
    tries_model_units: bool = False
    few_runs: int = 2500  # from more, a network undoes the bend of a transform
    name: str = "posterior"

    def check(self, spec: Spec) -> None:
        """Try the user's modules before any simulation is spent."""
        if callable(self.network.estimator) or callable(self.network.embedding):
            from pymc_scientist.densities.neural.building import build

            config = self.network.config(1, len(spec.is_integer), 1, _raw_shape(spec))
            build(config, self.network.modules)

    def fit(
        self, data: TrainingSet, rng: np.random.Generator, *, final: bool, previous: Any
    ) -> Any:
        spec, points, values = data.spec, data.parameters.unconstrained, data.parameters.values
        gaussianiser = Gaussianiser.fit(spec.prior.unconstrained, keep_affine=spec.is_integer)
        fitted = self._fit(data, gaussianiser, points, rng, final)
        has_choice = self.network.estimator == "auto" and self.network.embedding is None
        is_tried = self.tries_model_units and has_choice and final and len(data) < self.few_runs
        if not (is_tried and _is_only_bent(spec)):
            return fitted
        # A transform bends what is linear in the model's units, which few runs cannot make up for.
        scaler = Gaussianiser.fit(spec.prior.values, keep_affine=np.ones(spec.size, bool))
        plain = replace(self._fit(data, scaler, values, rng, final), in_model_units=True)
        return plain if _gain(plain, values) > _gain(fitted, points) else fitted

    def _fit(
        self,
        data: TrainingSet,
        gaussianiser: Gaussianiser,
        points: np.ndarray,
        rng: np.random.Generator,
        final: bool,
    ) -> PosteriorDensity:
        spec, embeds, y = data.spec, self.network.embedding is not None, gaussianiser(points)
        reduce = embeds or is_long(spec.length, y.shape[1], LONGEST)
        trials = 1 if reduce else _trials_to_sort(data.x, y)
        features, held_out = Features.fit(sort_trials(data.x, trials), y, reduce=reduce)
        inputs = PosteriorInputs(features, trials, 0.0, (), None)
        if embeds:  # all rows share one scale, so that they stay alike
            shape = _raw_shape(spec)
            scaler = Scaler.fit(data.x[:2000].reshape(-1, spec.length // shape[0]))
            inputs = replace(inputs, raw_shape=shape, raw_scaler=scaler)
        elif reduce and spec.length <= min(self.longest_raw, len(y) / self.runs_a_raw_value):
            inputs = replace(inputs, raw_weight=self.raw_weight)
        pairs = inputs.pairs(data.x, y)
        # Beside the raw values, a held-out prediction would give its own row's target away.
        if not (inputs.raw_weight or embeds):
            pairs.x = held_out
        density = ConditionalDensity.fit(pairs, self.network.at(final), rng)
        return PosteriorDensity(inputs, gaussianiser, density)


def _is_only_bent(spec: Spec) -> bool:
    """Whether the prior's transforms do something, and keep the order of each parameter."""
    values, points = spec.prior.values[:1000], spec.prior.unconstrained[:1000]
    if spec.is_integer.any() or values.shape != points.shape or np.array_equal(values, points):
        return False
    return np.array_equal(values.argsort(0), points.argsort(0))


def _gain(fitted: PosteriorDensity, points: np.ndarray) -> float:
    """Its held-out log density over that of the marginals of points (n, d), so in any units."""
    losses = fitted.density.losses
    loss = losses["validation_loss"][1].min() if fitted.density.share else losses["linear_loss"]
    return float(stats.differential_entropy(fitted.gaussianiser(points)).sum() - loss)


def _trials_to_sort(x: np.ndarray, y: np.ndarray) -> int:
    """The order of like trials says nothing, so they are sorted if a held-out fit gains by it."""
    trials = exchangeable_trials(x, y)
    if trials < 3:  # the halves of a series look alike too
        return 1
    plain, ordered = (
        LinearGaussian.fit(Scaler.fit(values)(values), y).log_determinant
        for values in (x, sort_trials(x, trials))
    )
    return trials if ordered < plain - 0.02 else 1


def _raw_shape(spec: Spec) -> tuple[int, ...]:
    """The shape of the one observed array if it has no gaps, and otherwise that of a vector."""
    first = next(iter(spec.columns.values()))
    is_whole = len(spec.columns) == 1 and first.ndim > 0 and first.size == spec.length
    return first.shape if is_whole else (spec.length,)


@stored("posterior_ratio")
@dataclass(frozen=True, repr=False)
class PosteriorRatio(Likelihood):
    """A network's posterior, divided by the density of the parameters that it was trained on."""

    posterior: PosteriorDensity
    proposal: GaussianMixture  # in the space of the posterior's Gaussianiser
    floor: float  # of its log density, so that dividing by a thin tail cannot make a mode

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        posterior = self.posterior
        points = posterior.gaussianiser(parameters.unconstrained)
        logs = posterior.density.log_prob(posterior.inputs.pairs(x, points[None]))
        return (logs - np.maximum(self.proposal.log_density(points), self.floor)).T

    def with_modules(self, **modules: Any) -> None:
        self.posterior.density.restore(**modules)


@dataclass
class PosteriorRatioLearner(Learner):
    """Fits a `PosteriorRatio`."""

    posterior: PosteriorLearner
    fewest_runs: int = 500  # from fewer, a likelihood is always the better thing to learn
    fewest_to_aim: int = 250  # runs in hand, for a fit that aims a round
    name: str = "posterior"

    def applies(self, spec: Spec) -> bool:
        if self.posterior.network.embedding is not None:
            return True
        return spec.simulations >= self.fewest_runs and not is_long(spec.length, spec.size, LONGEST)

    def fit(
        self, data: TrainingSet, rng: np.random.Generator, *, final: bool, previous: Any
    ) -> Likelihood | None:
        is_early = not final and len(data) < self.fewest_to_aim
        if is_early and self.posterior.network.embedding is None:
            return None
        posterior = self.posterior.fit(data, rng, final=final, previous=None)
        posterior = replace(posterior, density=posterior.density.unblended())
        points = posterior.gaussianiser(data.parameters.unconstrained)
        proposal = GaussianMixture.select(points, np.ones(len(points)), rng)
        floor = float(np.quantile(proposal.log_density(points), 0.01))
        return PosteriorRatio(posterior, proposal, floor)
