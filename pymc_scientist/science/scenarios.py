"""The worth of any set of designs, from one matrix for each.

Particles j stand for the hypotheses and their parameters, with weights w_j. A scenario i takes one
of them for the truth and simulates an outcome y_i of the design. The design's matrix holds
log p(y_i | particle j), and experiments are independent given a particle, so the matrices of a
batch add up. Each row then gives the weights after that scenario. The expected information gain is
the mean fall in their entropy, over particles, over hypotheses, or over the variables of interest.

A few hundred particles cannot resolve more than a few nats. Beyond that every design would tie, so
the likelihood is raised to a power below one, which is like designing for a noisier instrument.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import entr, ndtri
from scipy.stats import rankdata

from pymc_scientist.base.validation import resolve_seed
from pymc_scientist.diagnostics.prediction import Belief
from pymc_scientist.problem.axis_labels import by_name
from pymc_scientist.problem.experiment import Design

_FEWEST_PARTICLES = 64  # of a hypothesis
_CELLS = 6  # into which the range of a variable of interest is cut


def setups_at(design: Design, experiments: Sequence[Any]) -> list[Any]:
    """Each hypothesis at its part of a design; those that it does not size follow the others."""
    design, setups, shapes = by_name(design, "A design"), {}, None
    for k in sorted(range(len(experiments)), key=lambda k: not experiments[k].has_own_length):
        own = {name: v for name, v in design.items() if name in experiments[k].settings.data}
        setups[k] = experiments[k].at(own, shapes)
        shapes = setups[k].shapes
    return [setups[k] for k in range(len(experiments))]


class Scenarios:
    """About ``count`` particles, of which half serve as the truth of a scenario."""

    def __init__(
        self,
        beliefs: Sequence[Belief],
        probabilities: np.ndarray,
        target: str,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        # A rare hypothesis gets more than its share, as its scenarios are the ones that surprise.
        shares = np.sqrt(probabilities) / np.sqrt(probabilities).sum()
        self.beliefs = [
            belief.thinned(max(_FEWEST_PARTICLES, int(share * count)), rng)
            for belief, share in zip(beliefs, shares, strict=True)
        ]
        sizes = np.array([len(belief.theta) for belief in self.beliefs])
        self.target, self.probabilities, self.power = target, probabilities, 1.0
        self._starts, self._truths = np.cumsum(sizes) - sizes, -(-sizes // 2)
        self._log_weights = np.repeat(np.log(probabilities / sizes), sizes).astype("float32")
        self._chances = np.repeat(probabilities / self._truths, self._truths)
        self._seed = resolve_seed(rng)
        self.nothing = np.zeros((self._truths.sum(), sizes.sum()), "float32")
        is_focused = target != "variance" and any(b.interest is not None for b in self.beliefs)
        self._interests = [_Interest(b.interest) for b in self.beliefs] if is_focused else []

    def _simulate(self, design: Design, slot: int) -> tuple[list[Any], list[np.ndarray]]:
        """Rivals for one ``slot`` of a batch share their noise, which sharpens their contrast."""
        setups = setups_at(design, [belief.experiment for belief in self.beliefs])
        return setups, [
            setup.draw(belief.theta[:truths], np.random.default_rng([self._seed, slot, k]))
            for k, (setup, belief, truths) in enumerate(
                zip(setups, self.beliefs, self._truths, strict=True)
            )
        ]

    def matrix(self, design: Design, slot: int) -> np.ndarray:
        """Log likelihoods (scenarios, particles), up to a constant in each row."""
        setups, runs = self._simulate(design, slot)
        outcomes = np.vstack(runs)
        ok = np.isfinite(outcomes).all(1)
        matrix = np.zeros_like(self.nothing)  # a failed experiment teaches nothing
        if ok.any():
            pairs = zip(setups, self.beliefs, strict=True)
            logs = np.hstack([s.log_likelihood(b.theta, outcomes[ok]) for s, b in pairs])
            logs = logs.clip(-1e30, 1e30)
            matrix[ok] = logs - logs.max(1, keepdims=True)
        return matrix

    def disagreement(self, design: Design) -> float:
        """The variance between the hypotheses' mean outcomes."""
        means = np.array([np.nanmean(runs, 0) for runs in self._simulate(design, 0)[1]])
        return float(np.sum(self.probabilities @ (means - self.probabilities @ means) ** 2))

    def _updated(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each scenario's weights, their sum, and their entropy."""
        logs = np.float32(self.power) * matrix + self._log_weights
        logs -= logs.max(1, keepdims=True)
        weights = np.exp(np.maximum(logs, -60, out=logs))
        total = weights.sum(1)
        return weights, total, np.log(total) - np.einsum("ij,ij->i", weights, logs) / total

    def soften(self, matrices: Sequence[np.ndarray]) -> None:
        """Lower the power until these leave the scenarios enough particles to tell them apart."""
        left = 0.6 if self._interests else 0.35
        wanted, self.power = left * self._updated(self.nothing)[2][0], 1.0
        for matrix in matrices:
            while self.power > 1e-20 and self._chances @ self._updated(matrix)[2] < wanted:
                self.power /= 2

    def value(self, matrix: np.ndarray) -> float:
        """What is known after the experiments of a matrix, up to a constant."""
        weights, total, entropy = self._updated(matrix)
        if self.target == "variance":  # the fall in a variance is the variance of the new mean
            expected = np.vstack([belief.interest for belief in self.beliefs])  # type: ignore[misc]
            means = weights @ (expected - expected.mean(0)) / total[:, None]
            return float(self._chances @ np.square(means).mean(1))
        shares = np.add.reduceat(weights, self._starts, axis=1) / total[:, None]
        between = self._chances @ entr(shares).sum(1)
        if self.target == "model":
            return float(-between)
        within = self._chances @ entropy - between
        if self._interests:
            parts = zip(
                self._interests, np.split(weights, self._starts[1:], 1), shares.T, strict=True
            )
            within = sum(own.entropy(part, self._chances * share) for own, part, share in parts)
        return float(-within - between * (self.target == "joint"))


class _Interest:
    """The entropy of some variables under weights on the particles, less that under equal ones.

    Two estimates can only miss information, so the sharper one counts: that of a Gaussian in normal
    scores, and that of a histogram of one variable, which also sees a change in shape.
    """

    def __init__(self, values: np.ndarray | None) -> None:
        self._is_all = values is None
        values = np.empty((1, 0)) if values is None else values[:, np.ptp(values, axis=0) > 0]
        ranks = (rankdata(values, axis=0) - 0.5) / len(values)
        scores = ndtri(ranks) - ndtri(ranks).mean(0)
        axes, lengths, _ = np.linalg.svd(scores, full_matrices=False)
        self._scores = axes[:, lengths > 1e-6 * lengths.max(initial=0)] * np.sqrt(len(values))
        self._products = np.einsum("nj,nk->njk", *[self._scores] * 2).reshape(len(values), -1)
        self._cells = np.eye(_CELLS)[(ranks * _CELLS).astype(int)]

    def entropy(self, weights: np.ndarray, chances: np.ndarray) -> float:
        """For weights (scenarios, particles), summed over the scenarios by their ``chances``."""
        weights = weights / weights.sum(1, keepdims=True)
        if self._is_all:
            return float(chances @ (entr(weights).sum(1) - np.log(weights.shape[1])))
        if not (size := self._scores.shape[1]):
            return 0.0
        # Few particles understate a spread. They are topped up with the spread before.
        scarcity = np.square(weights).sum(1)
        means = weights @ self._scores
        spreads = (weights @ self._products).reshape(-1, size, size)
        spreads += scarcity[:, None, None] * np.eye(size) - means[:, :, None] * means[:, None]
        gaussian = 0.5 * chances @ np.linalg.slogdet(spreads)[1]
        after = entr(np.tensordot(weights, self._cells, 1)).sum(-1)
        after += (_CELLS - 1) / 2 * scarcity[:, None]
        histogram = chances @ (after - entr(self._cells.mean(0)).sum(-1))
        return float(min(gaussian, histogram.min()))
