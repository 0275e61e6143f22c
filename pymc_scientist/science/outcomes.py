"""One hypothesis's simulated outcomes of one design, and their likelihood."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.interpolate import PchipInterpolator

from pymc_scientist.diagnostics.prediction import Belief
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.numerics.density import ConditionalDensity, Pairs, Recipe
from pymc_scientist.numerics.ridge import with_products
from pymc_scientist.numerics.scaling import Scaler
from pymc_scientist.numerics.success import SuccessModel
from pymc_scientist.problem.experiment import Design

_KNOTS = 48  # of each of two kinds, at which the density of a scalar outcome is evaluated
_FLOOR = -700.0
_PAIRS_AT_ONCE = 2**21


class Outcomes:
    """Runs (repeats, draws, outputs) of a belief at a design. A failure is an outcome too.

    Where the model has no likelihood, one is learned from these runs.
    """

    def __init__(
        self,
        belief: Belief,
        design: Design,
        runs: np.ndarray,
        recipe: Recipe,
        rng: np.random.Generator,
        of_interest: bool = False,
    ) -> None:
        self._focused = None
        if belief.interest is not None and not of_interest:
            self._focused = partial(Outcomes, belief, design, runs, recipe, rng, True)
        self.theta, self.shape, self.values = (
            belief.interest if of_interest else belief.theta,
            runs.shape[:2],
            runs.reshape(-1, runs.shape[2]),
        )
        self._success: SuccessModel | None = None
        self._density: Callable[..., np.ndarray] = partial(belief.experiment.log_likelihood, design)
        ok, theta = ~np.isnan(self.values[:, 0]), np.tile(self.theta, (len(runs), 1))
        if ok.sum() < 50:
            raise UnsupportedModel(f"Nearly all runs of the design {dict(design)} failed.")
        self._scaler = Scaler.fit(self.theta)
        if of_interest or not belief.experiment.has_likelihood:
            self._density = self._learn(theta[ok], self.values[ok], recipe, rng)
            self._success = SuccessModel.fit(self._scaler(theta), ok, rng)
        self._failure_rate = 1 - ok.mean()

    def _learn(
        self, theta: np.ndarray, values: np.ndarray, recipe: Recipe, rng: np.random.Generator
    ) -> Callable[..., np.ndarray]:
        """A density in the outcomes' own units, so that hypotheses can be compared."""
        half_cell = 0.5 * np.all(values % 1 == 0, axis=0)

        def pairs(theta: np.ndarray, y: np.ndarray) -> Pairs:
            cells = np.broadcast_to(half_cell, y.shape)
            x = with_products(self._scaler(theta), most=4)
            return Pairs(x, y, cells=(cells, cells) if half_cell.any() else None)

        training = pairs(theta, values + half_cell * rng.uniform(-1e-3, 1e-3, values.shape))
        fitted = ConditionalDensity.fit(training, recipe, rng)

        def density(theta: np.ndarray, outcomes: np.ndarray, paired: bool) -> np.ndarray:
            logs = fitted.log_prob(pairs(theta, outcomes[:, None] if paired else outcomes[None]))
            # A cell's mass is a probability, to which the scale of its column does not apply.
            logs = logs + np.log(np.diag(fitted.linear.root))[half_cell > 0].sum()
            return logs[:, 0] if paired else logs.T

        return density

    def _log_success(self) -> np.ndarray:
        if self._success is None:
            return np.zeros(len(self.theta))
        return self._success.log_chance(self._scaler(self.theta))

    def log_own(self) -> np.ndarray:
        """The log likelihood of each run under the draw that made it, shape (n,)."""
        ok, repeats = ~np.isnan(self.values[:, 0]), self.shape[0]
        success = np.tile(self._log_success(), repeats)
        logs = np.log(-np.expm1(success)) if self._success else np.zeros(len(ok))
        theta = np.tile(self.theta, (repeats, 1))
        logs[ok] = success[ok] + self._density(theta[ok], self.values[ok], paired=True)
        return logs

    def parameter_gains(self) -> np.ndarray:
        """What each run tells of the variables of interest, in nats, shape (n,)."""
        if self._focused is None:
            return self.log_own() - self.marginal(self.values)[:, 0]
        if not self._focused.args[0].interest.size:
            return np.zeros(len(self.values))
        return self._focused().parameter_gains()

    def likelihoods(self, outcomes: np.ndarray) -> np.ndarray:
        """The log likelihood of successful outcomes (n, outputs) under each draw, (n, draws)."""
        logs = self._density(self.theta, outcomes, paired=False)
        return logs + self._log_success() if self._success else logs

    def marginal(self, outcomes: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """For outcomes (n, outputs): their log predictive density, as the first column.

        With ``values`` (draws, k), the next columns are their means given each outcome.
        """
        values = np.empty((len(self.theta), 0)) if values is None else values
        ok = ~np.isnan(outcomes[:, 0])
        result = np.empty((len(outcomes), 1 + values.shape[1]))
        failing = -np.expm1(self._log_success()) + 1e-300
        result[~ok] = np.r_[np.log(self._failure_rate + 1e-300), failing @ values / failing.sum()]
        distinct, copies = outcomes[ok], np.arange(ok.sum())
        if not np.any(distinct % 1):
            distinct, copies = np.unique(distinct, axis=0, return_inverse=True)
        elif outcomes.shape[1] == 1 and (knots := self._knots(distinct[:, 0])) is not None:
            # A scalar outcome's density is smooth, so a few knots serve any number of runs.
            result[ok] = PchipInterpolator(knots, self._average(knots[:, None], values))(
                distinct[:, 0]
            )
            return result
        result[ok] = self._average(distinct, values)[copies]
        return result

    def _knots(self, outcomes: np.ndarray) -> np.ndarray | None:
        own = np.sort(self.values[~np.isnan(self.values[:, 0]), 0])
        if len(outcomes) < 4 * _KNOTS or np.mean(np.diff(own) == 0) > 1e-3:  # an atom is not smooth
            return None
        ends = np.sin(np.linspace(0, np.pi / 2, _KNOTS)) ** 2
        knots = np.r_[
            own[(ends * (len(own) - 1)).astype(int)],
            np.linspace(outcomes.min(), outcomes.max(), _KNOTS // 2),
        ]
        return np.unique(knots)

    def _average(self, outcomes: np.ndarray, values: np.ndarray) -> np.ndarray:
        parts = []
        for part in np.array_split(outcomes, 1 + len(outcomes) * len(self.theta) // _PAIRS_AT_ONCE):
            logs = np.maximum(self.likelihoods(part), -1e300)
            top = logs.max(1, keepdims=True)
            weights = np.exp(np.maximum(logs - top, _FLOOR))
            total = weights.sum(1, keepdims=True)
            log_mean = np.maximum(top + np.log(total / len(self.theta)), -1e6)
            parts.append(np.hstack([log_mean, weights @ values / total]))
        return np.vstack(parts)
