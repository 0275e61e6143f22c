"""An emulated posterior: fitting it to the solves so far, drawing from it, and testing it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import log_expit

from pymc_scientist.base.archive import stored
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.learning.emulated_likelihood import Emulators
from pymc_scientist.learning.emulator import EmulatorLearner, from_logs
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.numerics.scaling import squash
from pymc_scientist.numerics.success import SuccessModel
from pymc_scientist.numerics.weights import merge_copies
from pymc_scientist.problem.emulated import SolverProblem
from pymc_scientist.samplers.posterior import run_tempering
from pymc_scientist.simulation.engine import Runs

_SHARPNESS = 5  # on the log odds of success: a solver's failure is not a matter of chance
_REACH = 3  # times the larger errors among the particles at which the last solves were aimed
_STEEPNESS = 20  # beyond that, the likelihood falls as this power of the error
_BOLD_DIRECTIONS = 4  # of the errors, which may matter far away though they do not nearby
_FEWEST_SWEEPS = 4
PILOT_SWEEPS = 30  # a rung, where the particles stand for the posterior in its test
_LONG_OUTPUT = 5000  # values, beyond which the time goes to the model's likelihood


@stored("emulation")
@dataclass(frozen=True, repr=False)
class Emulation:
    """All that stands in for the solvers."""

    emulators: Emulators
    directions: np.ndarray  # (r, outputs), of the errors that the likelihood is averaged over
    success: SuccessModel | None
    most_gain: float  # as for `Emulators.averaged`
    reach: np.ndarray | None = (
        None  # (solvers,), the size of error beyond which nothing is believed
    )

    def log_likelihood(
        self, problem: SolverProblem, theta: np.ndarray, power: float = 1.0
    ) -> np.ndarray:
        """What multiplies the prior: (n, parameters) to (n,)."""
        inputs = problem.solver_inputs(theta)
        logs = self.averaged(problem, theta, inputs, power) - problem.log_latents(theta)
        if self.success is not None:
            odds = self.success.log_odds(_whitened(self.emulators, inputs))
            logs += log_expit(odds * (_SHARPNESS if power == 1 else 1))
        if self.reach is not None:
            excess = np.log(self.emulators.doubts(inputs) / self.reach).clip(0)
            logs -= _STEEPNESS * excess.sum(1)
        return logs

    def averaged(
        self, problem: SolverProblem, theta: np.ndarray, inputs: list[np.ndarray], power: float
    ) -> np.ndarray:
        """`Emulators.averaged` of the problem's likelihood to a power."""
        given = partial(problem.log_likelihood_given, power=power)
        return self.emulators.averaged(given, theta, inputs, self.directions, self.most_gain)


def _whitened(emulators: Emulators, inputs: list[np.ndarray]) -> np.ndarray:
    pairs = zip(emulators.members, inputs, strict=True)
    return squash(np.hstack([member.inputs(x) / member.inputs.spread for member, x in pairs]))


@dataclass(frozen=True)
class Verdict:
    """The true log likelihood less the emulated one, at posterior draws that were not fitted."""

    gaps: np.ndarray  # (n,)
    mean_errors: np.ndarray  # (parameters,), of the posterior means, in standard deviations
    output_error: np.ndarray  # (solvers,), in units of the outputs' posterior spread

    @classmethod
    def on(
        cls,
        emulation: Emulation,
        problem: SolverProblem,
        posterior: np.ndarray,
        tests: Runs | None,
        rng: np.random.Generator,
    ) -> "Verdict":
        """Given draws (m, parameters). Without ``tests``, leave-one-out errors stand in."""
        emulators, theta = emulation.emulators, posterior[:100]
        mean, sd = emulators.predict(problem.solver_inputs(theta))
        usual = from_logs(mean.copy(), emulators.is_log)
        if tests is None:
            errors = rng.standard_normal((len(mean), len(emulators.errors))) @ emulators.errors
            outputs = from_logs(mean + sd * errors, emulators.is_log)
        else:
            theta, outputs = tests.theta, tests.summaries
        inputs, true = problem.solver_inputs(theta), problem.log_likelihood_given(theta, outputs)
        possible = np.isfinite(true) & np.isfinite(outputs).all(1)
        if possible.mean() < 0.5:
            raise UnsupportedModel(
                "The solver fails, or the data are impossible, at most draws from the emulated "
                "posterior. Raise `simulations`, or keep the prior to where the solver works."
            )
        gaps = true[possible] - emulation.averaged(problem, theta, inputs, 1.0)[possible]
        misses = (outputs - from_logs(emulators.predict(inputs)[0], emulators.is_log))[possible]
        output_error = [
            np.sqrt(np.mean(misses[:, own] ** 2) / (usual[:, own].var(0).mean() + 1e-300))
            for own in problem.output_columns
        ]
        # To first order, the true likelihood moves a mean by its covariance with the gap.
        standard = (theta[possible] - posterior.mean(0)) / np.maximum(posterior.std(0), 1e-300)
        shift = standard.T @ (gaps - gaps.mean()) / (len(gaps) - 1)
        variance = shift**2 + gaps.var(ddof=1) / len(gaps) + (1 - possible.mean()) ** 2
        return cls(gaps, np.sqrt(variance), np.array(output_error))

    @property
    def spread(self) -> float:
        """Of the gaps. No posterior mean can be off by many more standard deviations."""
        return float(np.nan_to_num(self.gaps.std(ddof=1), nan=np.inf))

    @property
    def evidence_error(self) -> float:
        """Of the log evidence."""
        return float(np.sqrt(np.mean(self.gaps**2)))


class Search:
    """Particles from an emulated posterior, and the emulation that is fitted for them.

    Parameters
    ----------
    problem : SolverProblem
    history : list of Runs
        The solves so far, which searches may share.
    most_gain : float
        As for `Emulators.averaged`.
    rng : numpy.random.Generator
    """

    def __init__(
        self,
        problem: SolverProblem,
        history: list[Runs],
        most_gain: float,
        rng: np.random.Generator,
    ) -> None:
        self.problem, self.history, self.most_gain, self.rng = problem, history, most_gain, rng
        self.is_costly = problem.output_columns[-1].stop > _LONG_OUTPUT
        each, fewest = (20, 100) if self.is_costly else (30, 300)
        self.particles = int(np.clip(each * len(problem.is_integer), fewest, 2000))
        self.theta = problem.sample_prior(self.particles, rng)
        self._prior_inputs = problem.solver_inputs(problem.sample_prior(2000, rng))
        self.cover: GaussianMixture | None = None  # of the particles
        self.log_evidence = -np.inf
        self.emulation = self._fitted()

    def _fitted(self) -> Emulation:
        problem, runs = self.problem, Runs.join(self.history)
        inputs, focus = problem.solver_inputs(runs.theta), problem.solver_inputs(self.theta)
        parts = zip(inputs, problem.output_columns, self._prior_inputs, focus, strict=True)
        members = [
            EmulatorLearner().fit(x[runs.ok], runs.summaries[runs.ok, own], prior, near, self.rng)
            for x, own, prior, near in parts
        ]
        problem.emulate_with(members)
        emulators = Emulators(members)
        success = SuccessModel.fit(_whitened(emulators, inputs), runs.ok, self.rng)
        return Emulation(emulators, np.empty((0, len(emulators.is_log))), success, self.most_gain)

    def advance(self, power: float, guide: GaussianMixture | None) -> None:
        """Refit, and move the particles to the prior times a power of the emulated likelihood.

        At a power of one no solve will follow, so a good fit that is only an extrapolation could
        never be disproved. The posterior is then kept within reach of the present particles.
        """
        problem, theta = self.problem, self.theta[:60]
        emulation = self._fitted()
        if power == 1:
            doubts = emulation.emulators.doubts(problem.solver_inputs(self.theta))
            emulation = replace(emulation, reach=_REACH * np.quantile(doubts, 0.99, axis=0))
        directions = emulation.emulators.directions(
            partial(problem.log_likelihood_given, power=power),
            theta,
            problem.solver_inputs(theta),
            fewest=_BOLD_DIRECTIONS if self.most_gain == np.inf else 0,
        )
        if self.is_costly and power < 1:
            directions = directions[:2]  # each costs two more evaluations of the likelihood
        self.emulation = replace(emulation, directions=directions)
        target = partial(self.emulation.log_likelihood, problem, power=power)
        sweeps = self._sweeps(power)
        run = run_tempering(problem, target, 1, self.particles, self.rng, guide, max_sweeps=sweeps)
        self.log_evidence = run.log_evidence
        points = self.rng.permutation(run.points[0])
        self.theta = problem.from_unconstrained(points)
        fitted = GaussianMixture.fit(points, np.ones(len(points)), 4, self.rng)
        self.cover = fitted.widened(1.2).widened(2, share=0.3)

    def _sweeps(self, power: float) -> int:
        """A rung. Particles that miss the tails leave the emulators untaught there."""
        if power == 1:
            return PILOT_SWEEPS
        if self.most_gain == np.inf:
            return _FEWEST_SWEEPS
        return max(_FEWEST_SWEEPS, 3 * self.problem.most_inputs // 4)

    def proposals(self, count: int) -> np.ndarray:
        """Distinct particles (count, parameters), or where they are too few, points like them."""
        theta, _ = merge_copies(self.theta, np.ones(len(self.theta)))
        if count <= len(theta) // 2:
            return theta[:count]
        return self.problem.from_unconstrained(self._more_particles(count))

    def least_known(self, count: int) -> np.ndarray:
        """The proposals (count, parameters), out of some more, that the emulators know least."""
        offered = self.proposals(4 * count + 1)
        doubts = self.emulation.emulators.doubts(self.problem.solver_inputs(offered))
        return offered[np.argsort(-(doubts / doubts.mean(0)).sum(1))[:count]]

    def _more_particles(self, count: int) -> np.ndarray:
        """Points like the particles, without their copies."""
        points = self.problem.to_unconstrained(self.theta, self.rng)
        more = GaussianMixture.select(points, np.ones(len(points)), self.rng)
        drawn = more.sample(4 * count, self.rng)
        inside = drawn[np.isfinite(self.problem.prior_at(drawn)[1])]
        return np.vstack([inside, np.resize(points, (count, points.shape[1]))])[:count]

    def test(self, count: int) -> Verdict:
        """Solve at ``count`` particles, if any, to judge the emulation."""
        runs = None
        if count:
            runs = self.problem.run_round(self.theta[:count], "emulate test")
            self.history.append(runs)
        return Verdict.on(self.emulation, self.problem, self.theta, runs, self.rng)
