"""What the parts of a learned likelihood say about one data set, and how they are pooled.

The parts are the learners of an ensemble, each fitted to several resamples of the runs. Their
disagreement measures the error that is due to the finite simulations. Parts that agree are pooled
by their geometric mean, tempered so that the posterior's variance takes in that error. Between
parts that disagree, that mean would be sure of a compromise which none of them believes, so their
posteriors are mixed, which is wider.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_scientist.learning.ensemble import weighted_members
from pymc_scientist.learning.protocols import Likelihood, Parameters
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.weights import effective_size
from pymc_scientist.problem.problem import Problem
from pymc_scientist.samplers.posterior import LogLikelihood
from pymc_scientist.sequential.arrays import SideTerms, parameters_of
from pymc_scientist.sequential.proposals import draw_roughly

_TOLERATED = 1.0  # standard deviations between the parts' means
_POINTS = 2000  # at which every part is evaluated


@dataclass(frozen=True)
class Pooled:
    """A posterior's log factor beside the prior, a density that covers it, and its errors."""

    log_factor: LogLikelihood
    guide: GaussianMixture
    disagreement: float  # the widest gap between the parts' means, in standard deviations
    error: np.ndarray  # (parameters,), of the posterior mean, in standard deviations
    evidence: tuple[float, float] | None  # its log, and that log's standard error

    @property
    def is_mixed(self) -> bool:
        return self.disagreement > _TOLERATED


def pool(
    problem: Problem,
    likelihood: Likelihood,
    terms: SideTerms,
    runs: int,
    rng: np.random.Generator,
    evidence_from: Likelihood | None = None,
    guide: GaussianMixture | None = None,
    count: int = _POINTS,
) -> Pooled:
    """Weigh every part on common points near the posterior. ``runs`` were learned from.

    That ``count`` of points come from a ``guide`` that covers the posterior; by default pilot
    runs find one.
    """
    members, x = weighted_members(likelihood), problem.observed[None]
    guide = guide or _cover(problem, [member for _, member in members], terms, 3 * count // 4, rng)
    points = guide.sample(count, rng)
    theta, log_prior = problem.prior_at(points)
    inside = np.isfinite(log_prior)
    parameters = parameters_of(problem, theta[inside])
    log_base = (log_prior - guide.log_density(points))[inside] - np.log(count)
    log_base += terms.log_weight(problem, parameters)

    def replicates_at(parameters: Parameters) -> list[np.ndarray]:
        return [member.replicates(parameters, x)[..., 0] for _, member in members]

    def powered(replicates: list[np.ndarray]) -> np.ndarray:
        pairs = zip(members, replicates, strict=True)
        return np.vstack([member.power * logs for (_, member), logs in pairs])

    replicates = replicates_at(parameters)
    pairs = list(zip(members, replicates, strict=True))
    shares = np.concatenate([np.full(len(logs), weight / len(logs)) for (weight, _), logs in pairs])
    log_weights = powered(replicates) + log_base
    log_totals, weights = logsumexp(log_weights, axis=1), softmax(log_weights, axis=1)
    means, spread = _moments(parameters.values, weights)
    disagreement = float(np.max(np.ptp(means, axis=0) / (shares @ spread)))
    between = shares @ (means - shares @ means) ** 2
    is_mixed = disagreement > _TOLERATED
    variance = (shares @ spread) ** 2 + is_mixed * between
    # Resamples share most of their runs, so their spread is scaled up as in the jackknife. The
    # second term is the error of a regression on the parameters, which they all have in common.
    error = np.sqrt(3 * between / variance + (problem.layout.size + 2) / runs)
    widening = 1 + np.mean(error**2)

    def geometric(theta: np.ndarray) -> np.ndarray:
        parameters = parameters_of(problem, theta)
        logs = [w * m.power * m.log_prob(parameters, x)[:, 0] for w, m in members]
        return sum(logs) / widening + terms.log_weight(problem, parameters)

    def mixed(theta: np.ndarray) -> np.ndarray:
        parameters = parameters_of(problem, theta)
        logs = powered(replicates_at(parameters)) - log_totals[:, None]
        return logsumexp(logs, axis=0, b=shares[:, None]) + terms.log_weight(problem, parameters)

    normalised = [logs for (_, member), logs in pairs if member.is_normalised]
    if not normalised and evidence_from is not None:
        normalised = [evidence_from.replicates(parameters, x)[..., 0]]
    evidence = _evidence(np.vstack(normalised), log_base, error) if normalised else None
    return Pooled(mixed if is_mixed else geometric, guide, disagreement, error, evidence)


def _cover(
    problem: Problem,
    members: list[Likelihood],
    terms: SideTerms,
    particles: int,
    rng: np.random.Generator,
) -> GaussianMixture:
    """A density that covers each member's posterior, and any mode that its pilot run lost."""
    share = particles // len(members)
    points = np.vstack([draw_roughly(problem, m, terms, 0.85, share, rng) for m in members])
    near = GaussianMixture.select(points, np.ones(len(points)), rng).widened(1.8, share=0.15)
    far = terms.cover
    if far is None:
        return near
    return GaussianMixture(
        np.r_[0.9 * near.weights, 0.1 * far.weights],
        np.r_[near.means, far.means],
        np.r_[near.roots, far.roots],
    )


def _moments(theta: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and standard deviations (parts, parameters) under weights (parts, n)."""
    centred = theta - np.median(theta, axis=0)
    means = weights @ centred
    floor = 1e-3 * np.median(abs(centred), axis=0) + 1e-150
    return means, np.sqrt(np.maximum(weights @ centred**2 - means**2, floor**2))


def _evidence(logs: np.ndarray, log_base: np.ndarray, error: np.ndarray) -> tuple[float, float]:
    """From replicates (r, n) of a normalised likelihood, at points with log weights (n,)."""
    log_weights = logsumexp(logs, axis=0, b=1 / len(logs)) + log_base
    sampling = 1 / effective_size(softmax(log_weights))
    fitting = 3 * np.var(logsumexp(logs + log_base, axis=1)) + np.sum(error**2)
    return float(logsumexp(log_weights)), float(np.sqrt(sampling + fitting))
