"""A posterior that follows a study's records one at a time, without being fitted again.

A record reweights the particles, and the mean weight is its share of the evidence. When the weights
grow uneven, the particles are tempered across the records since they last moved. They start again
from the prior only if that fails, or to look for a mode that they have lost.

For a black box the likelihood is learned. Each record brings new runs from the current posterior,
at its own design and the earlier ones, and the particles are tempered from the network as it was to
the network as it is. The evidence and the surprise come from the runs at the record's own design.
"""

import itertools
from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from pymc_scientist.numerics.tempering import Tempered, temper
from pymc_scientist.numerics.weights import effective_size, normalise, systematic_resample
from pymc_scientist.problem.experiment import Experiment, Setup
from pymc_scientist.problem.problem import Problem
from pymc_scientist.problem.structure import can_draw
from pymc_scientist.science import learned
from pymc_scientist.science.history import History, Record, own_part
from pymc_scientist.science.learned import Trainer
from pymc_scientist.science.scoring import predictive_score, surprise
from pymc_scientist.simulation.setup import EngineOptions

LogLikelihood = Callable[[np.ndarray], np.ndarray]  # (n, parameters) to (n,)
Streams = Callable[..., np.random.Generator]  # a generator for some labels

PARTICLES = 2000
RULED_OUT = -1e300  # a log evidence below any other, that still gives probabilities
_SWEEPS = 8  # a stage at most, for a few parameters
_MOST_STAGES = 20  # from one posterior to the next
_STUCK = 0.9  # a correlation with the start, at which the particles have hardly moved
_SHOCK = 3.5  # standard deviations from a prediction
_SECOND_LOOKS = (16, 64, 256, 1024, 4096)  # numbers of records


class Particles:
    """Weighted points in a problem's unconstrained space, given the first ``seen`` records."""

    def __init__(
        self, problem: Problem, experiment: Experiment, count: int, streams: Streams
    ) -> None:
        self.problem, self.experiment, self._streams = problem, experiment, streams
        self._settle(problem.prior_points(count, streams("prior")))
        self.seen, self.log_evidence, self.variance = 0, 0.0, 0.0
        self.surprises: list[float] = []  # each record's signed normal score, before it was seen

    def _settle(self, points: np.ndarray) -> None:
        self._points, self._theta = points, self.problem.from_unconstrained(points)
        self._log_weights = np.zeros(len(points))

    def follow(self, history: History) -> None:
        """Take in the records that are new."""
        for seen in range(self.seen, len(history)):
            self.surprises += [self._add(History(history[: seen + 1]), self._streams(seen))]
            self.seen = seen + 1

    def _add(self, history: History, rng: np.random.Generator) -> float:
        raise NotImplementedError

    def _rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return systematic_resample(normalise(self._log_weights), count, rng)

    def draws(self, rng: np.random.Generator) -> np.ndarray:
        """Equally weighted, shape (particles, parameters)."""
        return self._theta[self._rows(len(self._theta), rng)]

    def _at(self, record: Record) -> tuple[Setup, np.ndarray]:
        """The experiment at a record's design, and its outcome as a row (1, outputs)."""
        setup = self.experiment.at(own_part(record.design, self.problem.users_model), record.shapes)
        return setup, setup.layout.as_matrix(record.observation)

    def _temper(
        self,
        start: np.ndarray,
        before: LogLikelihood,
        after: LogLikelihood,
        rng: np.random.Generator,
        sweeps: int | None = None,
    ) -> Tempered | None:
        """From one likelihood's posterior to another's; None if that is out of reach.

        From the prior, the stages grow with the log of the precision. From a posterior, they grow
        with the distance in its standard deviations, so the attempt is cut short.
        """
        stages = itertools.count(1)

        def advance(step: float) -> None:
            if next(stages) > _MOST_STAGES and before is not _no_data:
                raise _OutOfReach

        def target(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            theta, log_prior = self.problem.prior_at(points)
            inside, change = np.isfinite(log_prior), np.full(len(points), -np.inf)
            if inside.any():
                logs = before(theta[inside])
                log_prior[inside] += logs
                change[inside] = after(theta[inside]) - np.maximum(logs, -1e300)
            return log_prior, change

        if not np.isfinite(after(self.problem.from_unconstrained(start))).any():
            return None
        sweeps = sweeps or max(_SWEEPS, 3 * start.shape[1] - 6)
        try:
            return temper(target, start[None], rng, max_sweeps=sweeps, advance=advance)
        except _OutOfReach:
            return None


class _OutOfReach(Exception):
    """Ends a tempering that has taken too many stages."""


def _no_data(theta: np.ndarray) -> np.ndarray:
    return np.zeros(len(theta))


class ExactParticles(Particles):
    """Under the model's own likelihood."""

    def __init__(
        self, problem: Problem, experiment: Experiment, count: int, streams: Streams
    ) -> None:
        super().__init__(problem, experiment, count, streams)
        self._moved = (0, 0.0, 0.0)  # the records, log evidence and its variance at the last move
        self._are_independent, self._checks = True, 0

    def _likelihood(self, records: tuple[Record, ...]) -> LogLikelihood:
        if not records:
            return _no_data
        setup, outcome = self._at(History(records).joined)
        step = max(16, 2**17 // outcome.size)
        return lambda theta: np.concatenate(
            [
                setup.log_likelihood(theta[k : k + step], outcome)[0]
                for k in range(0, len(theta), step)
            ]
        )

    def _of_last(self, history: History, theta: np.ndarray, alone: bool) -> np.ndarray:
        """The likelihood of the last record, taken alone or given those before it."""
        if alone:
            return self._likelihood(history[-1:])(theta)
        earlier = np.maximum(self._likelihood(history[:-1])(theta), -1e300)
        return self._likelihood(history)(theta) - earlier

    def start_at(self, history: History) -> None:
        """Take in at once the records that a hypothesis was made up to fit. None surprises it."""
        self._start_again(history, self._streams(len(history), "start"), must=True)
        self.seen, self.surprises = len(history), [np.nan] * len(history)

    def _add(self, history: History, rng: np.random.Generator) -> float:
        count, score = len(history), np.nan
        if self.log_evidence == RULED_OUT:
            return score
        theta = self.draws(rng)
        # The rows of a time series are not independent. A few records are enough to tell.
        if self._are_independent and (self._checks < 8 or count.bit_count() == 1):
            few = theta[:: len(theta) // 8]
            alone, given = (self._of_last(history, few, alone) for alone in (True, False))
            self._are_independent = np.allclose(alone, given, 1e-6, 1e-6)
            self._checks += 1
        if self._are_independent and all(map(can_draw, self.experiment.structure.observed)):
            setup, outcome = self._at(history[-1])
            score = surprise(outcome[0], setup.draw(theta, rng), rng)
        log_weights = self._log_weights + self._of_last(history, self._theta, self._are_independent)
        correlation = self._reweight(history, log_weights, rng)
        is_lost, is_stuck = correlation is None, correlation is not None and correlation > _STUCK
        # A first shock may mean that the truth lies in a mode that was once too faint to keep.
        was_shocked = any(abs(earlier) > _SHOCK for earlier in self.surprises)
        is_suspect = count > 2 and not was_shocked and (abs(score) > _SHOCK or is_stuck)
        if is_lost or is_suspect or count in _SECOND_LOOKS:
            self._start_again(history, rng, must=is_lost)
        return score

    def _reweight(
        self, history: History, log_weights: np.ndarray, rng: np.random.Generator
    ) -> float | None:
        """Returns the correlation that any moves left, or None if the posterior is out of reach."""
        if not np.isfinite(log_weights).any():
            return None
        records, log_evidence, variance = self._moved
        size, count = effective_size(normalise(log_weights)), len(log_weights)
        if size >= count / 2:
            self._log_weights = log_weights
            self.log_evidence = log_evidence + float(logsumexp(log_weights, b=1 / count))
            self.variance = variance + max(0.0, 1 / size - 1 / count)
            return 0.0
        before, after = self._likelihood(history[:records]), self._likelihood(history)
        run = self._temper(self._points, before, after, rng)
        if run is None:
            return None
        self._accept(run, len(history), log_evidence, variance)
        return run.correlation[-1]

    def _accept(self, run: Tempered, records: int, log_evidence: float, variance: float) -> None:
        self._settle(run.points[0])
        self.log_evidence = float(log_evidence + run.log_evidence)
        self.variance = variance + run.log_evidence_se**2
        self._moved = (records, self.log_evidence, self.variance)

    def _start_again(self, history: History, rng: np.random.Generator, must: bool) -> None:
        """Fit from the prior. Either way of fitting errs by missing mass, so the more is kept."""
        start = self.problem.prior_points(len(self._points), rng)
        run = self._temper(start, _no_data, self._likelihood(history), rng)
        if run is None:
            self.log_evidence = RULED_OUT if must else self.log_evidence
            return
        doubt = 2 * np.sqrt(self.variance + run.log_evidence_se**2)
        if must or run.log_evidence > self.log_evidence + doubt:
            self._accept(run, len(history), 0.0, 0.0)

    def mixed(self, history: History, count: int, rng: np.random.Generator) -> np.ndarray:
        """Nearly independent draws, shape (count, parameters)."""
        likelihood = self._likelihood(history)
        run = self._temper(self._points[self._rows(count, rng)], likelihood, likelihood, rng, 200)
        assert run is not None
        return self.problem.from_unconstrained(run.points[0])


class LearnedParticles(Particles):
    """Under a learned likelihood. The ``trainer`` has one batch of runs for each record."""

    def __init__(
        self,
        problem: Problem,
        experiment: Experiment,
        streams: Streams,
        trainer: Trainer,
        simulations: int,
        where: EngineOptions,
    ) -> None:
        super().__init__(problem, experiment, PARTICLES // 2, streams)
        self._trainer, self._simulations, self._where = trainer, simulations, where
        self._before: LogLikelihood = _no_data

    def _add(self, history: History, rng: np.random.Generator) -> float:
        setups, outcomes = zip(*map(self._at, history), strict=True)
        count, batches = len(history), self._trainer.runs
        if len(batches) < count:
            earlier = self._simulations // 2 if count > 1 else 0
            counts = [*learned.shared_out(earlier, count - 1), self._simulations - earlier]
            own = self._streams(count, "runs")
            batches.append(learned.simulate_across(setups, counts, self._theta, own, self._where))
        designs = np.vstack([learned.inputs(setup, np.empty((1, 0))) for setup in setups])
        runs = batches[count - 1]
        at_design = runs.outcomes[np.all(runs.x[:, self._theta.shape[1] :] == designs[-1], axis=1)]
        log_density, variance, score = predictive_score(outcomes[-1][0], at_design, rng)
        self._trainer.learn(count)
        after = self._likelihood(count, designs, np.vstack(outcomes))
        run = self._temper(self._points, self._before, after, rng, _SWEEPS // 2)
        if run is None:
            run = self._temper(
                self.problem.prior_points(len(self._points), rng), _no_data, after, rng
            )
        if run is not None:
            self._settle(run.points[0])
            self._before = after
        self.log_evidence, self.variance = self.log_evidence + log_density, self.variance + variance
        return score

    def _likelihood(self, count: int, designs: np.ndarray, outcomes: np.ndarray) -> LogLikelihood:
        """Of all records. It falls away outside the parameters that the network was trained at."""
        batches = self._trainer.recent(count)
        network = self._trainer.networks[batches[-1].form]
        trained = np.vstack([runs.x[:, : self._theta.shape[1]] for runs in batches])
        low, high, spread = trained.min(0), trained.max(0), trained.std(0) + 1e-150

        def log_likelihood(theta: np.ndarray) -> np.ndarray:
            x = np.hstack([np.repeat(theta, count, 0), np.tile(designs, (len(theta), 1))])
            logs = network.log_prob(x, np.tile(outcomes, (len(theta), 1)), paired=True)
            beyond = (abs(theta - theta.clip(low, high)) / spread).clip(max=1e6)
            return logs.reshape(-1, count).sum(1) - 2 * np.square(beyond).sum(1)

        return log_likelihood
