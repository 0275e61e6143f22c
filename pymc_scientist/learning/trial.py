"""The likelihood of one trial or site, fitted so that it can be multiplied over many.

If a learned score is off by b, the posterior mean from n trials is off by sqrt(n b' I^-1 b)
standard deviations, with I the Fisher information. Fits to halves of the runs estimate b, and so
the number of trials that the likelihood can be trusted for.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.trial import TrialDensity, TrialTraining
from pymc_scientist.learning.protocols import Learner, Likelihood, Parameters, Spec, TrainingSet

TOLERATED_ERROR = 0.5  # of a posterior mean, in standard deviations
_PAIRS_AT_ONCE = 4096  # so that the hidden layers stay in the processor's cache
_MOST_EXAMPLES = 1_000_000


@stored("trial_likelihood")
@dataclass(frozen=True, repr=False)
class TrialLikelihood(Likelihood):
    """A `TrialDensity`, multiplied over the ``trials`` of a run."""

    density: TrialDensity
    trials: int = 1

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self._by_member(0, parameters, x)

    def replicates(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        logs = np.array([self._by_member(k, parameters, x) for k in range(self.density.members)])
        # Pooling scales the spread of replicates up, as for resamples that share most runs.
        return logs[0] + (logs - logs.mean(0)) / np.sqrt(3)

    def _by_member(self, member: int, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        trials = x.reshape(len(x) * self.trials, -1)
        step, parts = max(1, _PAIRS_AT_ONCE // len(trials)), []
        for start in range(0, len(parameters), step):
            theta = parameters.values[start : start + step]
            pairs = theta.repeat(len(trials), 0).T, np.tile(trials.T, len(theta))
            logs = self.density.log_prob(NUMPY, *pairs, member=member)[0]
            parts.append(np.nan_to_num(logs, nan=-1e30, neginf=-1e30))
        return np.concatenate(parts).reshape(len(parameters), len(x), self.trials).sum(2)

    @property
    def is_normalised(self) -> bool:
        return True

    @property
    def terms(self) -> int:
        return self.trials

    @property
    def notes(self) -> dict[str, Any]:
        return {"training_loss": ("step", np.array(self.density.losses)), "trials": self.trials}


@dataclass
class SingleTrialLearner(Learner):
    """Fits a `TrialLikelihood` to runs of ``trials`` identical rows."""

    training: TrialTraining = field(default_factory=TrialTraining)
    trials: int = 1
    widest: int = 15  # each value has a network; more suit the elementwise learner
    name: str = "trial"

    def applies(self, spec: Spec) -> bool:
        return spec.is_raw and spec.length // self.trials <= self.widest

    def fit(
        self, data: TrainingSet, rng: np.random.Generator, *, final: bool, previous: Any
    ) -> TrialLikelihood:
        used = min(self.trials, max(1, _MOST_EXAMPLES // len(data)))
        x = data.x.reshape(len(data), self.trials, -1)[:, :used].reshape(len(data) * used, -1)
        run = np.arange(len(data)).repeat(used)
        training = self.training if final else self.training.rough(len(x))
        density = TrialDensity.fit(data.parameters.values[run], x, run, rng, training)
        return TrialLikelihood(density, self.trials)


def trusted_count(
    log_probs: Callable[[np.ndarray, np.ndarray], np.ndarray],
    sample: Callable[[np.ndarray], np.ndarray],
    theta: np.ndarray,
    draws: int,
) -> int:
    """How many independent outputs leave a posterior mean within `TOLERATED_ERROR`, typically.

    Parameters
    ----------
    log_probs : callable
        Maps one point (p,) and outputs (m, k) to log densities (1 + r, m): of the fit, and of r
        others that differ from it as it does from the truth.
    sample : callable
        Draws outputs (m, k) from the fit at points (m, p).
    theta : ndarray, shape (n, p)
        Points spread over the training range.
    draws : int
        Of outputs at each point.
    """
    spread = np.subtract(*np.quantile(theta, [0.9, 0.1], axis=0)) + 1e-12
    variances = []
    for point in theta:
        x = sample(np.tile(point, (draws, 1)))
        steps = np.diag(1e-3 * spread)
        scores = np.array([log_probs(point + h, x) - log_probs(point - h, x) for h in steps]) / 2e-3
        scores = np.nan_to_num(scores, posinf=0, neginf=0)
        # A parameter that the data hardly inform is held by its prior.
        covariance = np.linalg.inv(
            scores[:, 0] @ scores[:, 0].T / draws + 0.01 * np.eye(len(steps))
        )
        errors = np.einsum("pq,qrm->prm", covariance, scores[:, 1:] - scores[:, :1])
        squares = errors.mean(2) ** 2 - errors.var(2) / draws
        variances.append(np.max(squares.mean(1) / np.diag(covariance)))
    return int(np.clip(TOLERATED_ERROR**2 / max(np.median(variances), 1e-12), 1, 1e9))
