"""Estimators whose posterior is the prior times a learned likelihood or ratio."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pymc_scientist.base.archive import stored
from pymc_scientist.base.layout import Layout, as_floats
from pymc_scientist.base.validation import check_keywords
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators import reuse
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.estimators.many_datasets import PARTICLES, adapted_guide, quick_draws
from pymc_scientist.estimators.pooling import Pooled, pool
from pymc_scientist.estimators.trials import pointwise, with_trials
from pymc_scientist.export.distribution import LearnedDistribution
from pymc_scientist.export.portable import PortableLikelihood
from pymc_scientist.learning.elementwise import ElementwiseLearner
from pymc_scientist.learning.ensemble import Ensemble, weighted_members
from pymc_scientist.learning.imputation import Imputer
from pymc_scientist.learning.protocols import Likelihood
from pymc_scientist.learning.truncation import Truncation
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.problem import Problem
from pymc_scientist.results.datatree import Draws, resample_chains
from pymc_scientist.samplers.posterior import LogLikelihood, posterior_target, run_tempering
from pymc_scientist.samplers.surrogate import Effort, draw_from
from pymc_scientist.sequential.arrays import SideTerms, parameters_of
from pymc_scientist.sequential.loop import Outcome


@dataclass(kw_only=True, repr=False)
class SurrogateEstimator(Estimator):
    """An estimator that is sampled: its posterior is the prior times `log_factor`."""

    sampler: str = "tempered"
    terms: SideTerms = field(default_factory=SideTerms)

    def learned(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        """What was learned, for ``problem.observed``: (n, parameters) to (n,)."""
        raise NotImplementedError

    def log_likelihood(self, values: Any, observed: Any = None) -> np.ndarray:
        """The learned log likelihood, up to a constant; for ratio methods, the log ratio.

        It includes the chance that a run succeeds. Far from the posterior it is an extrapolation,
        unless the estimator was trained in one round.

        Parameters
        ----------
        values : mapping of names to arrays (n, ...), or array (n, parameters)
        observed : mapping, optional

        Returns
        -------
        ndarray, shape (n,)
        """
        theta = self._bound().layout.as_matrix(values)
        return self.learned(self.problem_for(observed), theta) + self.terms.log_success(theta)

    def log_factor(self, problem: Problem) -> LogLikelihood:
        """The log of all that multiplies the prior, the truncation included."""

        def total(theta: np.ndarray) -> np.ndarray:
            side = self.terms.log_weight(problem, parameters_of(problem, theta))
            return self.learned(problem, theta) + side

        return total

    def draw(
        self, problem: Problem, draws: int, chains: int, rng: np.random.Generator, **options: Any
    ) -> Draws:
        factor, cover = self.log_factor(problem), self.terms.cover
        sampler = self._sampler(options)
        return draw_from(sampler, problem, factor, draws, chains, rng, cover, Effort.of(1))

    def _sampler(self, options: dict[str, Any]) -> str:
        check_keywords(self.provenance.method, options, extra=["sampler"])
        return options.get("sampler", self.sampler)

    def log_density(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        factor, rng = self.log_factor(problem), np.random.default_rng(0)
        pilot = run_tempering(problem, factor, 1, 2000, rng, self.terms.cover, max_sweeps=40)
        guide = GaussianMixture.select(pilot.points[0], np.ones(2000), rng).widened(2, share=0.3)
        return _normalised(problem, factor, guide, theta, rng)

    def _answer_under(
        self,
        old: Problem,
        new: Problem,
        draws: int,
        chains: int,
        rng: np.random.Generator,
        **options: Any,
    ) -> Draws:
        reuse.require_overlap(old, new, rng)
        result = self._transferred(old, new).answer(new, draws, chains, rng, **options)
        if not isinstance(self, LikelihoodEstimator):  # only it knows its own error
            result.approximation_error = None
        theta = resample_chains(new, result, 2000, 1, rng)[0][0]
        reuse.require_support(old, new, theta, rng)
        reuse.require_coverage(old, self._covered(old, rng), theta)
        return result

    def _transferred(self, old: Problem, new: Problem) -> "LikelihoodEstimator":
        """An estimator of the same likelihood that can be sampled under the new prior."""
        if reuse.is_resized(old, new):
            raise reuse.not_of_trials()
        return LikelihoodEstimator(
            likelihood=reuse.OfSurrogate(partial(self.learned, old)),
            runs=sys.maxsize,  # its error is not known, so the posterior is not widened by it
            terms=reuse.OldTerms.of(self.terms, old),
            provenance=self.provenance,
            notes=self.notes,
        )

    def _covered(self, old: Problem, rng: np.random.Generator) -> Truncation:
        """The region of the runs."""
        return self.terms.truncation or Truncation.around(old.prior_points(4000, rng), rng)


def _normalised(
    problem: Problem,
    factor: LogLikelihood,
    guide: GaussianMixture,
    theta: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The log posterior at theta, with its constant found by importance sampling."""
    points = guide.sample(20_000, rng)
    log_weights = np.add(*posterior_target(problem, factor)(points)) - guide.log_density(points)
    density = problem.log_prior(theta) - np.logaddexp.reduce(log_weights) + np.log(len(points))
    inside = np.isfinite(density)
    if inside.any():
        density[inside] += factor(theta[inside])
    return density


@stored("likelihood_estimator")
@dataclass(kw_only=True, repr=False)
class LikelihoodEstimator(SurrogateEstimator):
    """What ``train("auto")`` and ``train("nle")`` return."""

    likelihood: Likelihood
    runs: int  # that it learned from
    evidence_from: Likelihood | None = None  # a normalised one, if ``likelihood`` has none
    imputer: Imputer | None = None
    portable: PortableLikelihood | None = None

    @classmethod
    def after(
        cls, outcome: Outcome, likelihood: Likelihood, rng: np.random.Generator, **fields: Any
    ) -> "LikelihoodEstimator":
        """The estimator of a likelihood that some rounds have fitted."""
        return cls(
            likelihood=likelihood,
            runs=len(outcome.data),
            evidence_from=outcome.spare_normalised,
            imputer=Imputer.fit(outcome.data, ElementwiseLearner(), rng),
            terms=outcome.terms,
            **fields,
        )

    def learned(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        return self.likelihood.log_prob(parameters_of(problem, theta), problem.observed[None])[:, 0]

    def compute_log_likelihood(self, result: xr.DataTree) -> xr.DataTree:
        """Add the learned log likelihood of each trial to one of its results, for ``az.loo``.

        It needs a likelihood that is a normalised product over independent rows of the data. The
        group ``log_likelihood`` gets the attribute ``learned``. Returns the result.
        """
        problem, posterior = self._bound(), result["posterior"].to_dataset()
        data, (slot, *others) = result["observed_data"], problem.structure.data_layout.slots
        values = data[slot.name]
        if others or not problem.is_raw or values.ndim != len(slot.shape) or not slot.shape:
            raise UnsupportedModel("Pointwise values need one observed array of trials, as it is.")
        parameters = parameters_of(problem, problem.layout.as_matrix(posterior))
        logs = pointwise(self.likelihood, parameters, values.to_numpy(), slot.shape[0])
        rows, shape = str(values.dims[0]), (posterior.sizes["chain"], posterior.sizes["draw"], -1)
        coords = {"chain": posterior["chain"], "draw": posterior["draw"], rows: values[rows]}
        result["log_likelihood"] = xr.Dataset(
            {slot.name: (list(coords), logs.reshape(shape))}, coords, {"learned": 1}
        )
        return result

    def _other_trials(self, observed: Any) -> np.ndarray | None:
        slot, *others = self.problem.structure.data_layout.slots
        given = observed.get(slot.name) if isinstance(observed, Mapping) else observed
        if given is None or others or not slot.shape or not self.amortised:
            return None
        values, portable = as_floats(given), self.portable
        if values.ndim != len(slot.shape) or values.shape[1:] != slot.shape[1:]:
            return None
        likelihoods = [self.likelihood, *([portable.likelihood] if portable else [])]
        is_product = any(with_trials(own, slot.shape[0], 1) for own in likelihoods)
        return values if is_product and len(values) != slot.shape[0] else None

    def _transferred(self, old: Problem, new: Problem) -> "LikelihoodEstimator":
        weights, members = zip(*weighted_members(self.likelihood), strict=True)
        spare = self.evidence_from
        if reuse.is_resized(old, new):
            members, spare = tuple(self._resized(member, old, new) for member in members), None
        wrapped = {str(k): reuse.InOldCoordinates(member, old) for k, member in enumerate(members)}
        return replace(
            self,
            likelihood=Ensemble(dict(wrapped), np.array(weights)),
            evidence_from=spare and reuse.InOldCoordinates(spare, old),
            terms=reuse.OldTerms.of(self.terms, old),
        )

    def _resized(self, member: Likelihood, old: Problem, new: Problem) -> Likelihood:
        (before, *others), (after, *_) = old.data.values(), new.data.values()
        if others or before.shape[1:] != after.shape[1:] or not (old.is_raw and new.is_raw):
            raise reuse.not_of_trials()
        if self.terms.success is not None or np.isnan(before).any() or np.isnan(after).any():
            raise UnsupportedModel(
                "With failed runs or missing values, an estimator serves only the number of trials "
                "that it was trained for. Train one on a single trial, and use its `to_model`."
            )
        resized = with_trials(member, len(before), len(after))
        if resized is None and self.portable is not None:
            resized = with_trials(self.portable.likelihood, len(before), len(after))
        if resized is None:
            raise reuse.not_of_trials()
        return resized

    def _distribution(self) -> LearnedDistribution:
        if self.portable is None:
            return super()._distribution()
        layouts = (self.provenance.model[part] for part in ("parameters", "outputs"))
        return LearnedDistribution(self.portable, *map(Layout.from_description, layouts))

    def restore_network(self, **modules: Any) -> None:
        for likelihood in (self.likelihood, self.evidence_from):
            if likelihood is not None:
                likelihood.with_modules(**modules)

    def _pooled(self, problem: Problem, rng: np.random.Generator) -> Pooled:
        return pool(problem, self.likelihood, self.terms, self.runs, rng, self.evidence_from)

    def draw(
        self, problem: Problem, draws: int, chains: int, rng: np.random.Generator, **options: Any
    ) -> Draws:
        sampler, pooled = self._sampler(options), self._pooled(problem, rng)
        effort = Effort.of(self.likelihood.terms)
        result = draw_from(
            sampler, problem, pooled.log_factor, draws, chains, rng, pooled.guide, effort
        )
        pooling = "mixture" if pooled.is_mixed else "geometric mean"
        result.record = {**result.record, "disagreement": pooled.disagreement, "pooling": pooling}
        result.approximation_error = pooled.error
        if self.imputer is not None:
            result.impute = partial(self.imputer.sample, observed=problem.observed, rng=rng)
        if pooled.evidence is not None and problem.is_raw:
            result.log_evidence, result.log_evidence_se = pooled.evidence
        return result

    def _draw_one_of_many(
        self, problem: Problem, count: int, rng: np.random.Generator, options: dict[str, Any]
    ) -> np.ndarray:
        if self._sampler(options) != "tempered":
            return super()._draw_one_of_many(problem, count, rng, options)
        guide = adapted_guide(problem, self.terms.target(problem, self.likelihood), rng)
        pooled = pool(
            problem, self.likelihood, self.terms, self.runs, rng, guide=guide, count=PARTICLES
        )
        return quick_draws(problem, pooled, Effort.of(self.likelihood.terms), count, rng)

    def log_density(self, problem: Problem, theta: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(0)
        pooled = self._pooled(problem, rng)
        return _normalised(problem, pooled.log_factor, pooled.guide, theta, rng)
