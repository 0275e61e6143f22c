"""One likelihood over parameters and designs, learned from a black box's runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.base.validation import resolve_seed, whole_number
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.forward import run_forward
from pymc_scientist.problem.experiment import Design, Experiment, Setup, Shapes
from pymc_scientist.science.space import flat
from pymc_scientist.simulation.setup import EngineOptions

if TYPE_CHECKING:
    from pymc_scientist.science.outcome_network import OutcomeNetwork

SIMULATIONS = 2000
FEWEST_RUNS = 50
_RUNS_A_ROUND = (1000, 4000)
_ROUNDS_KEPT = 12  # in training


@stored("design_runs")
@dataclass(eq=False)
class DesignRuns:
    """Runs at many designs: parameters and design side by side in ``x``, and the outcomes."""

    x: np.ndarray
    outcomes: np.ndarray
    form: str  # of the designs
    purpose: str = ""  # equal for calls that these runs can serve


def runs_a_round(options: Mapping[str, Any]) -> int:
    """In a study: as many as a fit may make, but enough for the evidence and few enough to save."""
    given = options.get("simulations")
    return int(
        np.clip(
            SIMULATIONS if given is None else whole_number("simulations", given, 0), *_RUNS_A_ROUND
        )
    )


def inputs(setup: Setup, theta: np.ndarray) -> np.ndarray:
    """Each row of parameters, followed by the design."""
    design = flat(setup.design)
    return np.hstack([theta, np.broadcast_to(design, (len(theta), len(design)))])


def form(setup: Setup) -> str:
    """Equal for the designs that one network can serve."""
    design = {name: value.shape for name, value in setup.design.items()}
    return repr([setup.experiment.parameter_layout.describe(), design, dict(setup.shapes)])


class _AcrossDesigns:
    """A simulator whose last parameter picks the design, so one set of workers makes all runs."""

    def __init__(self, setups: Sequence[Setup]) -> None:
        self._simulators = [setup.simulator for setup in setups]
        first = self._simulators[0]
        self.parameters = Layout([*first.parameters.slots, Slot("design number", (), "int64")])
        self.outputs = first.outputs
        self.has_black_box, self.runs_singly = first.has_black_box, first.runs_singly

    def compile(self) -> None:
        for simulator in self._simulators:
            simulator.compile()

    def __call__(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        outcomes = np.empty((len(theta), self.outputs.size))
        for number in np.unique(theta[:, -1]):
            rows = theta[:, -1] == number
            outcomes[rows] = self._simulators[int(number)](theta[rows, :-1], rng)
        return outcomes


def simulate_across(
    setups: Sequence[Setup],
    counts: Sequence[int],
    theta: np.ndarray,
    rng: np.random.Generator,
    where: EngineOptions,
    purpose: str = "",
) -> DesignRuns:
    """So many runs at each design in turn, from the rows of ``theta`` in a random order."""
    theta = theta[np.resize(rng.permutation(len(theta)), sum(counts))]
    simulator, numbers = _AcrossDesigns(setups), np.repeat(np.arange(len(setups)), counts)
    where = where if simulator.has_black_box else EngineOptions()
    outcomes = run_forward(simulator, np.c_[theta, numbers], where, resolve_seed(rng), False)  # type: ignore[arg-type]
    outcomes[~np.isfinite(outcomes).all(1)] = np.nan
    x = [inputs(setup, theta[numbers == k]) for k, setup in enumerate(setups)]
    return DesignRuns(np.vstack(x), outcomes, form(setups[0]), purpose)


def shared_out(total: int, parts: int) -> list[int]:
    """Whole numbers that add up to ``total`` and differ by at most one."""
    return np.diff(np.arange(parts + 1) * total // max(parts, 1)).tolist()


@dataclass
class Trainer:
    """A network for each `form` of design, trained on batch after batch of ``runs``.

    Only the runs need saving, as the same batches always give the same networks.
    """

    seed: int
    runs: list[DesignRuns] = field(default_factory=list)
    gaussian: bool = False
    networks: dict[str, "OutcomeNetwork"] = field(default_factory=dict, init=False)
    _learned: int = field(default=0, init=False)

    def recent(self, count: int) -> list[DesignRuns]:
        """The batches that the network learns from, once there are ``count`` in all."""
        alike = [runs for runs in self.runs[:count] if runs.form == self.runs[count - 1].form]
        return alike[-_ROUNDS_KEPT:]

    def learn(self, count: int) -> None:
        """Catch up with the first ``count`` batches."""
        from pymc_scientist.science.outcome_network import OutcomeNetwork  # imports torch

        for position in range(self._learned, count):
            batches, kind = self.recent(position + 1), self.runs[position].form
            x, y = np.vstack([b.x for b in batches]), np.vstack([b.outcomes for b in batches])
            if (good := np.isfinite(y[:, 0]).sum()) < FEWEST_RUNS:
                raise UnsupportedModel(
                    f"Only {good} of {len(y)} runs succeeded, too few to learn a likelihood from. "
                    "Raise `simulations`."
                )
            # The latest runs are the nearest to the posterior.
            ages = np.repeat(np.arange(len(batches))[::-1], [len(b.x) for b in batches])
            self.networks[kind] = OutcomeNetwork.fit(
                x,
                y,
                0.8**ages,
                np.random.default_rng([self.seed, position]),
                start=self.networks.get(kind),
                gaussian=self.gaussian,
            )
            self._learned = position + 1

    def cover(
        self,
        setups: Sequence[Setup],
        theta: np.ndarray,
        simulations: int,
        where: EngineOptions,
        purpose: str = "",
    ) -> None:
        """Share new runs among some designs and learn from them, unless that was just done."""
        if not self.runs or self.runs[-1].purpose != purpose:
            whole_number("simulations", simulations, FEWEST_RUNS)
            rng = np.random.default_rng([self.seed, len(self.runs), 1])
            shares = list(zip(setups, shared_out(simulations, len(setups)), strict=True))
            groups = [
                [s for s in shares if form(s[0]) == kind]
                for kind in dict.fromkeys(map(form, setups))
            ]
            self.runs += [
                simulate_across(*zip(*group, strict=True), theta, rng, where, purpose)  # type: ignore
                for group in groups
            ]
        self.learn(len(self.runs))


@dataclass
class LearnedSetup:
    """Stands in for a `Setup`, at no more simulations."""

    real: Setup
    network: "OutcomeNetwork"

    @property
    def shapes(self) -> Shapes:
        return self.real.shapes

    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.network.sample(inputs(self.real, theta), rng)

    def log_likelihood(
        self, theta: np.ndarray, outcomes: np.ndarray, paired: bool = False
    ) -> np.ndarray:
        return self.network.log_prob(inputs(self.real, theta), outcomes, paired)

    def log_success(self, theta: np.ndarray) -> np.ndarray:
        """The log chance that a run succeeds, which the likelihood includes."""
        failures = np.full((len(theta), self.real.layout.size), np.nan)
        return np.log(-np.expm1(self.log_likelihood(theta, failures, paired=True)))


class LearnedExperiment:
    """Stands in for an `Experiment`, at designs like those that a `Trainer` has covered."""

    def __init__(self, experiment: Experiment, trainer: Trainer) -> None:
        self._experiment, self._networks = experiment, trainer.networks
        self.settings, self.has_own_length = experiment.settings, experiment.has_own_length

    def at(self, design: Design, shapes: Shapes | None = None) -> LearnedSetup:
        real = self._experiment.at(design, shapes)
        if form(real) not in self._networks:
            raise UnsupportedModel(
                "A setting changes the shape of a black box's outcome. Give a menu, not a space."
            )
        return LearnedSetup(real, self._networks[form(real)])
