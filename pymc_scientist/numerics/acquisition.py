"""Choosing where to simulate next, among candidates.

A batch is filled by kriging believer: each choice is taken as observed at its predicted mean,
which leaves the means alone and shrinks the variances near it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_scientist.base.validation import number_between, one_of
from pymc_scientist.numerics.gaussian_process import GaussianProcesses, Prediction

# Maps a prediction to the mean and standard deviation of what is minimised, each (n,).
Cost = Callable[[Prediction], tuple[np.ndarray, np.ndarray]]


@dataclass
class Acquisition:
    """A rule, with ``kappa`` for "lcb" and ``xi`` for "ei" and "pi"."""

    rule: str
    kappa: float
    xi: float

    def __post_init__(self) -> None:
        one_of("acquisition", self.rule, ("uncertainty", "lcb", "ei", "pi"))
        for name in ("kappa", "xi"):
            if getattr(self, name) != 0:
                number_between(name, getattr(self, name), 0)

    def optimism(self, mean: np.ndarray, sd: np.ndarray, best: float) -> np.ndarray:
        """How promising each point is as the minimum."""
        if self.rule == "lcb":
            return self.kappa * sd - mean
        z = (best - mean - self.xi) / (sd + 1e-300)
        if self.rule == "pi":
            return z
        return sd * (z * special.ndtr(z) + np.exp(-0.5 * z.clip(-40, 40) ** 2) / np.sqrt(2 * np.pi))

    def choose(
        self,
        process: GaussianProcesses,
        candidates: np.ndarray,
        cost: Cost,
        best: float,
        count: int,
    ) -> np.ndarray:
        """The indices of ``count`` candidates, which stand for the posterior.

        "uncertainty" takes the one that most shrinks the surrogate's variance, in units of its
        noise, summed over all candidates. ``best`` is the least cost among evaluated points.
        """
        prediction, noise = process.predict(candidates), process.noise(candidates)
        white = process.features(candidates) @ process.root / np.sqrt(noise)[..., None]
        # In these coordinates the weights' covariance starts as the identity. Each choice takes a
        # rank-one part from it, so all that the scores need is updated in linear time.
        covariance = np.tile(np.eye(white.shape[2]), (len(white), 1, 1))
        gram = white.mT @ white
        relative = np.einsum("knm,knm->kn", white, white)
        shared = np.einsum("knm,knm->kn", white @ gram, white)
        chosen: list[int] = []
        for _ in range(min(count, len(candidates))):
            if self.rule == "uncertainty":
                score = (shared / (1 + relative)).sum(0)
            else:
                score = self.optimism(*cost(prediction), best)
            score[chosen] = -np.inf
            chosen.append(pick := int(score.argmax()))
            step = covariance @ white[:, pick, :, None] / np.sqrt(1 + relative[:, pick, None, None])
            pull = gram @ step
            overlap, echo = np.moveaxis(white @ np.dstack([step, covariance @ pull]), 2, 0)
            shared = shared + overlap * (overlap * (step.mT @ pull)[:, 0] - 2 * echo)
            relative = (relative - overlap**2).clip(0)
            prediction.variance = (prediction.variance - overlap.T**2 * prediction.noise).clip(0)
            covariance -= step @ step.mT
        return np.array(chosen)
