"""A density ratio at one point, by sparse logistic regression (Thomas and others, 2022).

With equal weight on two classes, the log odds of a classifier is the log ratio of their
densities. The L1 penalty picks the features, and an almost unpenalised refit on those removes
its shrinkage, which would widen the posterior.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit
from sklearn import config_context
from sklearn.linear_model import LogisticRegression

from pymc_scientist.numerics.ridge import with_products
from pymc_scientist.numerics.scaling import squash

MOST_EXPANDED = 16  # features, beyond which squares are added but no cross products
_PENALTIES = (0.03, 0.2, 1.0, 2.5)  # in units of the root of the number of runs
_FOLDS = 3
_REFERENCE_SHARE = 12  # reference runs used, for each run at the parameter value


@dataclass
class Contrast:
    """The runs at one parameter value, against the weighted reference runs near them."""

    features: np.ndarray  # (n, f)
    labels: np.ndarray  # (n,), True for runs at the value
    weights: np.ndarray  # (n,)
    observed: np.ndarray  # (f,)
    log_class_ratio: float
    excess: float  # of the data's squared distance from the runs' centre, over any run's

    @classmethod
    def between(
        cls,
        runs: np.ndarray,
        reference: np.ndarray,
        weights: np.ndarray,
        observed: np.ndarray,
        degree: int,
    ) -> "Contrast":
        """Runs (n, k) and reference (m, k), whose weights (m,) sum to one."""
        centre = runs.mean(0)
        spread = np.maximum(runs.std(0), np.where(np.ptp(runs, axis=0) > 0, 0, 0.3))
        runs, reference, observed = ((x - centre) / spread for x in (runs, reference, observed))
        own, others = np.square(runs).sum(1), np.square(reference).sum(1)
        # Weighting the classes alike where they overlap makes the most of both.
        overlap = max(np.median(own), np.sort(others)[min(20, len(others) - 1)])
        total = len(runs) / weights[others <= overlap].sum()
        # Distant reference runs only have to be told apart, so a few stand for all.
        near = weights * expit((np.quantile(own, 0.99) + 4 - others) / 4)
        interest = near / (near.sum() + 1e-300) + 0.1 * weights
        chance = np.minimum(1, _REFERENCE_SHARE * len(runs) * interest / interest.sum())
        rows = np.flatnonzero(np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0))
        weights = weights[rows] / chance[rows]
        points = squash(np.vstack([runs, reference[rows], observed]), knee=8)
        if degree == 2:
            points = with_products(points, MOST_EXPANDED)
        labels = np.arange(len(points) - 1) < len(runs)
        weights = np.r_[np.ones(len(runs)), np.minimum(total * weights, 1e4)]
        excess = observed @ observed - own.max()
        return cls(points[:-1], labels, weights, points[-1], np.log(len(runs) / total), excess)

    def fit(
        self, penalty: float, rows: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, float]:
        """Coefficients (f,) and intercept."""
        features, labels, weights = self.features[rows], self.labels[rows], self.weights[rows]
        sparse = LogisticRegression(
            C=1 / (5 * penalty * np.sqrt(labels.sum())),
            l1_ratio=1,
            solver="liblinear",
            intercept_scaling=30,
            tol=1e-2,
            random_state=0,
        )
        quick = config_context(assume_finite=True, skip_parameter_validation=True)
        with quick, warnings.catch_warnings(action="ignore"):
            coefficients = sparse.fit(features, labels, weights).coef_[0]
            if not (kept := coefficients != 0).any():
                return coefficients, float(np.log(weights[labels].sum() / weights[~labels].sum()))
            refit = LogisticRegression(C=10, solver="newton-cholesky", tol=1e-5)
            coefficients[kept] = refit.fit(features[:, kept], labels, weights).coef_[0]
        return coefficients, float(refit.intercept_[0])

    def held_out_loss(self, penalty: float) -> float:
        fold, loss = np.arange(len(self.labels)) % _FOLDS, 0.0
        for held in (fold == k for k in range(_FOLDS)):
            coefficients, intercept = self.fit(penalty, ~held)
            odds = self.features[held] @ coefficients + intercept
            loss -= self.weights[held] @ log_expit(np.where(self.labels[held], odds, -odds))
        return loss

    def estimate(self, penalty: float) -> tuple[float, float, np.ndarray]:
        """The log ratio at the data, the balanced accuracy, and which features survived."""
        coefficients, intercept = self.fit(penalty)
        intercept -= self.log_class_ratio
        right = (self.features @ coefficients + intercept > 0) == self.labels
        rates = [np.average(right[c], weights=self.weights[c]) for c in (self.labels, ~self.labels)]
        log_ratio = self.observed @ coefficients + intercept
        own = self.features[self.labels] @ coefficients + intercept
        # A fit of k coefficients to n runs is steeper than the ratio, by about k / n.
        steepness = 1 + np.count_nonzero(coefficients) / len(own)
        log_ratio = own.mean() + (log_ratio - own.mean()) / steepness
        if self.excess > 0:  # beyond the runs a parabola may turn up, where the ratio cannot
            log_ratio = min(log_ratio, min(own.max(), 30) - self.excess / 3)
        return log_ratio, float(np.mean(rates)), coefficients != 0


def cross_validate(contrasts: list[Contrast]) -> float:
    """The penalty with the least held-out loss over some contrasts."""
    return min(_PENALTIES, key=lambda penalty: sum(c.held_out_loss(penalty) for c in contrasts))


def feature_names(labels: list[str], degree: int) -> list[str]:
    """The names of a contrast's features."""
    if degree == 1:
        return labels
    pairs = zip(*np.triu_indices(len(labels)), strict=True)
    wanted = [(a, b) for a, b in pairs if a == b or len(labels) <= MOST_EXPANDED]
    return labels + [f"{labels[a]} * {labels[b]}" for a, b in wanted]
