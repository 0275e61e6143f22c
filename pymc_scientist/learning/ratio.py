"""The likelihood-to-evidence ratio at each simulated point, smoothed by a Gaussian process.

At each point, a logistic regression between its runs and reference runs from the prior predictive
gives log p(x | theta) / p(x) at the observed x.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_scientist.learning.gaussian_process import Inputs, ProcessLikelihood, fit_process
from pymc_scientist.learning.links import RatioLink
from pymc_scientist.learning.protocols import Learner, TrainingSet
from pymc_scientist.numerics.features import Features

FEWEST_RUNS = 10  # that succeed at a point, for a classifier


@dataclass(frozen=True)
class Estimate:
    """What the classifier at one point found."""

    theta: np.ndarray
    log_ratio: float
    accuracy: float
    survivors: np.ndarray  # which features the penalty kept


@dataclass
class RatioLearner(Learner):
    """Classifies the runs at each new point once, and fits the process to all the estimates."""

    features: Features
    reference: np.ndarray  # the features of the reference runs
    weights: np.ndarray  # that make those a sample of the prior predictive
    log_success: float  # of the prior predictive
    inputs: Inputs
    degree: int
    trusted_depth: float = 5.0  # nats under the peak, beyond the usual fall of one a parameter
    easing: float = 15.0  # nats, the scale on which deeper estimates are drawn up
    name: str = "ratio"
    penalty: float | None = None
    estimates: dict[int, Estimate] = field(default_factory=dict)  # by the first row of each

    def _classify(self, data: TrainingSet) -> None:
        from pymc_scientist.numerics.logistic_ratio import Contrast, cross_validate

        theta, observed = data.parameters.values, self.features(data.spec.observed[None])[0]
        changes, contrasts = np.flatnonzero(np.any(theta[1:] != theta[:-1], axis=1)) + 1, {}
        for rows in np.split(np.arange(len(data)), changes):
            key = int(rows[0])  # the training set only grows, so a row keeps its number
            if len(rows) >= FEWEST_RUNS and key not in self.estimates:
                own = self.features(data.x[rows])
                contrast = Contrast.between(
                    own, self.reference, self.weights, observed, self.degree
                )
                contrasts[key] = theta[rows[0]], contrast
        if contrasts and self.penalty is None:
            nearest = sorted(
                (c for _, c in contrasts.values()), key=lambda c: abs(c.observed).sum()
            )
            self.penalty = cross_validate(nearest[:3])
        for key, (point, contrast) in contrasts.items():
            self.estimates[key] = Estimate(point, *contrast.estimate(self.penalty or 0))

    def fit(
        self,
        data: TrainingSet,
        rng: np.random.Generator,
        *,
        final: bool,
        previous: ProcessLikelihood | None,
    ) -> ProcessLikelihood | None:
        self._classify(data)
        size, estimates = data.spec.size, list(self.estimates.values())
        if len(estimates) < size + 3:
            return None
        log_ratio = np.array([estimate.log_ratio for estimate in estimates])
        # Far below the peak, a classifier is extrapolating: all it knows is that the ratio is low.
        depth = np.maximum(np.quantile(log_ratio, 0.9) - log_ratio - self.trusted_depth - size, 0)
        eased = self.easing * np.log1p(depth / self.easing)
        y, doubt = (log_ratio + depth - eased - self.log_success)[:, None], 1 + eased**2 / 2
        theta = np.array([estimate.theta for estimate in estimates])
        if not final and previous and previous.is_current(len(data)):
            return previous.conditioned(theta, y, doubt)
        process = fit_process(self.inputs(theta), size, y, rng, final, doubt)
        return ProcessLikelihood(
            self.inputs, process, RatioLink(), ["log ratio"], learned_from=len(data)
        )

    def notes(self, labels: list[str]) -> dict[str, Any]:
        """The record of the classifiers."""
        from pymc_scientist.numerics.logistic_ratio import feature_names

        estimates = self.estimates.values()
        return {
            "parameters": (("point", "parameter"), np.array([e.theta for e in estimates])),
            "log_ratio": ("point", np.array([e.log_ratio for e in estimates])),
            "accuracy": ("point", np.array([e.accuracy for e in estimates])),
            "feature": ("feature", feature_names(self.features.names(labels), self.degree)),
            "survival": ("feature", np.mean([e.survivors for e in estimates], axis=0)),
            "penalty": self.penalty,
        }
