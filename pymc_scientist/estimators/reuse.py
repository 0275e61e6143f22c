"""Answering for the same simulator under another prior, or with another number of trials.

A likelihood does not depend on the prior, but it was learned only where the runs were. So the new
posterior must lie inside the old prior's support, and among those runs.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pymc as pm

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.estimators.hierarchy import HierarchyEstimator
from pymc_scientist.estimators.likelihood import LikelihoodEstimator, SurrogateEstimator
from pymc_scientist.estimators.posterior import PosteriorEstimator, RatioEstimator
from pymc_scientist.estimators.trials import with_trials
from pymc_scientist.learning.ensemble import Ensemble, weighted_members
from pymc_scientist.learning.protocols import Likelihood, Parameters
from pymc_scientist.learning.truncation import Truncation
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.problem import Problem
from pymc_scientist.problem.rebuilding import rebuild
from pymc_scientist.results.datatree import Draws, resample_chains
from pymc_scientist.sequential.arrays import SideTerms, parameters_of

_MOST_CUT_OFF = 0.03  # of small steps from the posterior, that leave the old prior's support
_MOST_UNCOVERED = 0.1  # of the posterior, where the runs were at their thinnest thousandth
_ADVICE = "Train a new estimator on this model; with a `store` it reuses the runs made so far."


def answer_other(
    estimator: Estimator,
    model: pm.Model,
    observed: Any,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    options: dict[str, Any],
) -> tuple[Problem, Draws]:
    """The other model's problem, and draws from its posterior."""
    old = estimator.problem_for(None)
    new = _problem_of(estimator, model, observed)
    if not _is_resized(old, new):
        old = estimator.problem_for(new.data)
        new.summary, new.observed = old.summary, old.observed
    else:
        estimator.require_amortised()
    if isinstance(estimator, HierarchyEstimator):  # it knows its own range, and no coordinates
        return new, estimator.answer(new, draws, chains, rng, **options)
    _require_overlap(old, new, rng)
    result = _transferred(estimator, old, new).answer(new, draws, chains, rng, **options)
    if not isinstance(estimator, LikelihoodEstimator):
        result.approximation_error = None
    theta = resample_chains(new, result, 2000, 1, rng)[0][0]
    _require_support(old, new, theta, rng)
    _require_coverage(old, _covered(estimator, old, rng), theta)
    return new, result


def _is_resized(old: Problem, new: Problem) -> bool:
    return [x.shape for x in old.data.values()] != [x.shape for x in new.data.values()]


def _problem_of(estimator: Estimator, model: pm.Model, observed: Any) -> Problem:
    """Refuses another simulator. For that, data of another length are swapped for the old."""
    old, origin = estimator.problem, estimator.provenance
    new = same_shape = Problem(model, var_names=origin.var_names)
    ranks = [{name: values.ndim for name, values in own.data.items()} for own in (old, new)]
    if ranks[0] == ranks[1] and _is_resized(old, new):
        same_shape = Problem(rebuild(model, {}, old.data), var_names=origin.var_names)
    origin.require_same_simulator(same_shape)
    new.require_prior_density()
    return new if observed is None else new.with_data(observed)


@dataclass(frozen=True)
class _InOldCoordinates(Likelihood):
    """Another prior has other transforms, and so another unconstrained space."""

    likelihood: Likelihood
    old: Problem

    def _translated(self, parameters: Parameters) -> Parameters:
        own = parameters_of(self.old, parameters.values)
        return Parameters(own.values, np.nan_to_num(own.unconstrained))

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self.likelihood.log_prob(self._translated(parameters), x)

    def replicates(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self.likelihood.replicates(self._translated(parameters), x)

    @property
    def is_normalised(self) -> bool:
        return self.likelihood.is_normalised

    @property
    def power(self) -> float:
        return self.likelihood.power

    @property
    def terms(self) -> int:
        return self.likelihood.terms


@dataclass(frozen=True)
class _OfSurrogate(Likelihood):
    """What any other surrogate has learned of the old problem's data."""

    estimator: SurrogateEstimator
    old: Problem

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self.estimator.learned(self.old, parameters.values).clip(-1e30)[:, None]


@dataclass(frozen=True)
class _OldTerms(SideTerms):
    """The old support and truncation, with the new model's Potentials."""

    old: Problem = field(kw_only=True)

    def log_weight(self, problem: Problem, parameters: Parameters) -> np.ndarray:
        logs = super().log_weight(problem, parameters_of(self.old, parameters.values))
        return np.where(np.isfinite(self.old.log_prior(parameters.values)), logs, -np.inf)

    @property
    def cover(self) -> GaussianMixture | None:
        return None


def _transferred(estimator: Estimator, old: Problem, new: Problem) -> LikelihoodEstimator:
    """An estimator of the same likelihood that can be sampled under the new prior."""
    if isinstance(estimator, PosteriorEstimator):
        surrogate: Estimator = RatioEstimator(posterior=estimator.posterior)
    else:
        surrogate = estimator
    if not isinstance(surrogate, SurrogateEstimator):
        raise UnsupportedModel(f"This estimator cannot answer under another prior. {_ADVICE}")
    own = surrogate.terms
    terms = _OldTerms(own.success, own.truncation, own.box, old=old)
    is_resized = _is_resized(old, new)
    if not isinstance(estimator, LikelihoodEstimator):
        if is_resized:
            raise _not_of_trials()
        shared: dict[str, Any] = {"provenance": estimator.provenance, "notes": estimator.notes}
        likelihood = _OfSurrogate(surrogate, old)
        return LikelihoodEstimator(likelihood=likelihood, runs=1, terms=terms, **shared)
    weights, members = zip(*weighted_members(estimator.likelihood), strict=True)
    if is_resized:
        members = tuple(_resized(estimator, member, old, new) for member in members)
    wrapped = {str(k): _InOldCoordinates(member, old) for k, member in enumerate(members)}
    spare = None if is_resized else estimator.evidence_from
    return replace(
        estimator,
        likelihood=Ensemble(dict(wrapped), np.array(weights)),
        evidence_from=spare and _InOldCoordinates(spare, old),
        terms=terms,
    )


def _resized(
    estimator: LikelihoodEstimator, member: Likelihood, old: Problem, new: Problem
) -> Likelihood:
    (before, *others), (after, *_) = old.data.values(), new.data.values()
    if others or before.shape[1:] != after.shape[1:] or not (old.is_raw and new.is_raw):
        raise _not_of_trials()
    if estimator.terms.success is not None or np.isnan(before).any() or np.isnan(after).any():
        raise UnsupportedModel(
            "With failed runs or missing values, an estimator serves only the number of trials "
            "that it was trained for. Train one on a single trial, and use its `to_model`."
        )
    resized = with_trials(member, len(before), len(after))
    if resized is None and estimator.portable is not None:
        resized = with_trials(estimator.portable.likelihood, len(before), len(after))
    if resized is None:
        raise _not_of_trials()
    return resized


def _not_of_trials() -> UnsupportedModel:
    return UnsupportedModel(
        "The data have another shape than those of the training model, and this estimator is not "
        "a product over identical trials. If they are independent and alike, train "
        "`pms.train('nle', rounds=1, iid=True)`."
    )


def _require_overlap(old: Problem, new: Problem, rng: np.random.Generator) -> None:
    """Refuse a prior that lies nearly all outside the old one's support."""
    theta, usual = new.sample_prior(2000, rng), old.sample_prior(2000, rng)
    if np.isfinite(old.log_prior(theta)).mean() < 0.01:
        outside = np.mean((theta < usual.min(0)) | (theta > usual.max(0)), axis=0)
        raise UnsupportedModel(
            f"The prior of {old.layout.labels[outside.argmax()]!r} lies outside the one that the "
            f"estimator was trained under, where no run was made. {_ADVICE}"
        )


def _require_support(
    old: Problem, new: Problem, theta: np.ndarray, rng: np.random.Generator
) -> None:
    """Refuse draws (n, parameters) that press against an end of the old prior, but not the new."""
    steps = (rng.permutation(theta) - rng.permutation(theta)) / 2
    steps = np.where(new.layout.is_integer, np.sign(steps), steps)
    for name, columns in new.layout.columns.items():
        moved = theta.copy()
        moved[:, columns] += steps[:, columns]
        is_cut_off = np.isfinite(new.log_prior(moved)) & ~np.isfinite(old.log_prior(moved))
        if is_cut_off.mean() > _MOST_CUT_OFF:
            raise UnsupportedModel(
                f"The posterior of {name!r} presses against an end of the prior that the "
                f"estimator was trained under, and no run was made beyond it. {_ADVICE}"
            )


def _covered(estimator: Estimator, old: Problem, rng: np.random.Generator) -> Truncation:
    """The region of the runs. A ratio of densities holds only where the old posterior has mass."""
    if isinstance(estimator, PosteriorEstimator | RatioEstimator):
        return Truncation.around(estimator.posterior.sample(old.observed[None], 4000, rng)[0], rng)
    assert isinstance(estimator, SurrogateEstimator)
    return estimator.terms.truncation or Truncation.around(old.prior_points(4000, rng), rng)


def _require_coverage(old: Problem, covered: Truncation, theta: np.ndarray) -> None:
    """Refuse draws (n, parameters) of which too many lie where runs were rare."""
    points, usual = (
        old.to_unconstrained(theta),
        covered.mixture.sample(4000, np.random.default_rng(0)),
    )
    thinnest = np.quantile(covered.mixture.log_density(usual), 0.001)
    share = np.mean(~(covered.mixture.log_density(points) >= thinnest))
    if share > _MOST_UNCOVERED:
        usual = old.from_unconstrained(usual)
        shifts = abs(np.median(theta, 0) - np.median(usual, 0)) / (usual.std(0) + 1e-300)
        raise UnsupportedModel(
            f"{share:.0%} of the posterior lies outside the region that the runs covered, most "
            f"of all along {old.layout.labels[shifts.argmax()]!r}. {_ADVICE}"
        )
