"""The estimator of ``emulate``."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import pymc as pm

from pymc_scientist.base.archive import stored
from pymc_scientist.base.validation import check_keywords
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.estimators.likelihood import SurrogateEstimator
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.typicality import Typicality
from pymc_scientist.problem.compiled import compile_model
from pymc_scientist.problem.emulated import SolverProblem
from pymc_scientist.problem.problem import Problem
from pymc_scientist.results.datatree import Draws, Spending
from pymc_scientist.samplers.piloted import piloted_draws
from pymc_scientist.samplers.posterior import LogLikelihood, default_particles, run_tempering
from pymc_scientist.sequential.emulation import PILOT_SWEEPS, Emulation, Verdict

_SWEEPS = 40
_WORST_UNTESTED_SPREAD = 0.5  # nats, of a log likelihood's error that no new solve can check


@stored("emulator_estimator")
@dataclass(kw_only=True, repr=False)
class EmulatorEstimator(SurrogateEstimator):
    """What ``train("emulate")`` returns."""

    emulation: Emulation
    guide: GaussianMixture  # covers the posterior
    mean_errors: np.ndarray  # (parameters,), in posterior standard deviations
    evidence_error: float
    witnesses: np.ndarray  # (n, parameters), some posterior draws
    witness_logs: np.ndarray  # (n,), their log likelihoods, by which the rest of the model is known
    typicality: Typicality | None = None  # of data that the posterior predicts
    pilot: np.ndarray | None = None  # (n, dimensions), posterior draws in the unconstrained space

    def learned(self, problem: Any, theta: np.ndarray) -> np.ndarray:
        return self.emulation.log_likelihood(problem, theta)

    def log_factor(self, problem: Any) -> LogLikelihood:
        """The emulated likelihood, flattened so that the posterior's spread has its error."""
        power, level = 1 / (1 + self.mean_errors.max() ** 2), self.witness_logs.mean()
        return lambda theta: level + power * (self.learned(problem, theta) - level)

    def draw(
        self, problem: Any, draws: int, chains: int, rng: np.random.Generator, **options: Any
    ) -> Draws:
        check_keywords(self.provenance.method, options, extra=[])
        factor, particles = self.log_factor(problem), default_particles(draws, chains)
        pilot = self.guide.sample(1000, rng) if self.pilot is None else self.pilot
        result = piloted_draws(
            problem, factor, chains, particles, rng, pilot, self.guide, max_sweeps=_SWEEPS
        )
        result.approximation_error, result.includes_potentials = self.mean_errors, True
        result.log_evidence_se = float(np.hypot(result.log_evidence_se or 0, self.evidence_error))
        if not problem.has_evidence:
            result.log_evidence = result.log_evidence_se = None
        return result

    def _has_other_length(self, observed: Any) -> bool:
        return False

    def _answer_other(
        self,
        model: Any,
        observed: Any,
        draws: int,
        chains: int,
        rng: np.random.Generator,
        options: dict[str, Any],
    ) -> tuple[SolverProblem, Draws]:
        """Under another prior or noise model, if the emulators are accurate where that leads."""
        problem = self.provenance.solver_problem(model)
        problem.solvers.require_emulable()
        self.provenance.require_same_simulator(problem)
        problem.emulate_with(self.emulation.emulators.members)
        if observed is not None:
            self.require_amortised()
        unbounded = partial(replace(self.emulation, reach=None).log_likelihood, problem)
        pilot = run_tempering(problem, unbounded, 1, 1000, rng, max_sweeps=PILOT_SWEEPS)
        points = rng.permutation(pilot.points[0])
        theta = problem.from_unconstrained(points)
        verdict = Verdict.on(self.emulation, problem, theta, None, rng)
        is_beyond = self.learned(problem, theta) < unbounded(theta) - 1
        if verdict.spread > _WORST_UNTESTED_SPREAD or is_beyond.mean() > 0.01:
            raise UnsupportedModel(
                "This model's posterior lies where the solver was not emulated well. Train a new "
                "estimator on it."
            )
        other = replace(
            self,
            guide=GaussianMixture.select(points, np.ones(len(points)), rng).widened(2, share=0.3),
            pilot=points,
            mean_errors=verdict.mean_errors,
            evidence_error=verdict.evidence_error,
            witness_logs=self.learned(problem, theta[:8]),
        )
        return problem, other.answer(problem, draws, chains, rng, **options)

    def bind(self, problem: Any, method: str, seconds: float, spending: Spending) -> None:
        # The solves have no noise, so the data are judged among the posterior's predictions.
        spending.typicality, spending.reach = self.typicality, None
        super().bind(problem, method, seconds, spending)

    def restore(self, model: pm.Model, summary: Callable[..., Any] | None) -> None:
        if summary is not None:
            raise ValueError("This estimator emulates a solver, and takes no `summary`.")
        problem = self.provenance.solver_problem(model)
        self.provenance.require_same_model(problem)
        problem.emulate_with(self.emulation.emulators.members)
        if not np.allclose(self.learned(problem, self.witnesses), self.witness_logs, 1e-6, 0.01):
            raise ValueError(
                "This estimator was trained for another model: its data, noise or Potentials are "
                "different. Train a new one, which can reuse the solves if they are in a `store`."
            )
        self.problem = problem

    def _current(self, progressbar: bool) -> Problem:
        solvers = cast(SolverProblem, self._bound()).solvers
        if compile_model(solvers.model, solvers.var_names, False) is not solvers.plain:
            self.restore(solvers.model, None)
        self.provenance.require_same_model(self.problem)
        problem = copy(self.problem)
        problem.progressbar = progressbar
        return problem
