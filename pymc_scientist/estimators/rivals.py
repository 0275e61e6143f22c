"""Two more likelihoods from a pool of runs: by a posterior network, and by a Gaussian process."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_scientist.estimators.candidate import Candidate, Pool
from pymc_scientist.estimators.posterior import PosteriorModel
from pymc_scientist.estimators.readings import SummaryReading, far_from_gaussian, noise_near
from pymc_scientist.estimators.surfaces import Inputs
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.numerics.features import Features
from pymc_scientist.numerics.gaussian_process import GaussianProcesses
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.reduction import is_long
from pymc_scientist.problem.problem import Problem


@dataclass(repr=False)
class PosteriorRatio(Candidate):
    """A network's posterior, divided by the density of the pool that served as its prior."""

    posterior: PosteriorModel
    proposal: GaussianMixture  # in the space of the posterior's Gaussianiser
    floor: float  # of its log density, so that dividing by a thin tail cannot make a mode

    @classmethod
    def fit(
        cls, problem: Problem, pool: Pool, recipe: Recipe, rng: np.random.Generator
    ) -> "PosteriorRatio":
        posterior = PosteriorModel.fit(problem, pool.runs, recipe, rng)
        posterior.density.unblend()
        points = posterior.gaussianiser(problem.to_unconstrained(pool.runs.theta, rng))
        proposal = GaussianMixture.select(points, np.ones(len(points)), rng)
        floor = float(np.quantile(proposal.log_density(points), 0.01))
        return cls(posterior, proposal, floor, **pool.scope)

    def table(self, problem: Problem, theta: np.ndarray, summaries: np.ndarray) -> np.ndarray:
        points = self.posterior.gaussianiser(problem.to_unconstrained(theta))
        logs = self.posterior.density.log_prob(self.posterior.pairs(summaries, points[None]))
        return (logs - np.maximum(self.proposal.log_density(points), self.floor)).T


@dataclass(repr=False)
class ProcessLikelihood(Candidate):
    """The likelihood of "bolfi": a Gaussian process for each summary, and Gaussian noise."""

    inputs: Inputs
    features: Features
    process: GaussianProcesses
    reading: SummaryReading

    @classmethod
    def fit(
        cls, problem: Problem, pool: Pool, iterations: int, rng: np.random.Generator
    ) -> "ProcessLikelihood | None":
        """None if no output varies, or if the noise is far from Gaussian."""
        from pymc_scientist.numerics.gp_fitting import fit_gaussian_processes

        runs, size = pool.runs, problem.layout.size
        inputs = Inputs.of(problem, focus=runs.theta)
        x, long = inputs(runs.theta), is_long(len(problem.observed), size)
        features, y = Features.fit(runs.summaries, x[:, :size], reduce=long)
        if not y.size:
            return None
        process = fit_gaussian_processes(x, size, y, rng, iterations=iterations)
        observed = features(problem.observed[None])[0]
        near, residuals = noise_near(process, x, y, observed)
        if far_from_gaussian(residuals):
            return None
        reading = SummaryReading.of(observed, near, residuals)
        return cls(inputs, features, process, reading, **pool.scope)

    def table(self, problem: Problem, theta: np.ndarray, summaries: np.ndarray) -> np.ndarray:
        prediction = self.process.predict(self.inputs(theta))
        readings = (replace(self.reading, observed=row) for row in self.features(summaries))
        return np.column_stack([reading.log_likelihood(prediction) for reading in readings])
