"""One likelihood over parameters and designs, learned from a black box's runs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.base.validation import resolve_seed
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.forward import run_forward
from pymc_scientist.problem.experiment import Design, Experiment, Setup, Shapes
from pymc_scientist.simulation.setup import EngineOptions

if TYPE_CHECKING:
    from pymc_scientist.science.outcome_network import OutcomeNetwork

SIMULATIONS = 2000
FEWEST_RUNS = 50


@stored("design_runs")
@dataclass(eq=False)
class DesignRuns:
    """Runs at many designs: parameters and design side by side in ``x``, and the outcomes."""

    x: np.ndarray
    outcomes: np.ndarray


def inputs(setup: Setup, theta: np.ndarray) -> np.ndarray:
    """Each row of parameters, followed by the values of the model's ``pm.Data``."""
    values = setup.values[: len(setup.experiment.settings.data)]
    design = np.concatenate([[], *map(np.ravel, values)])
    return np.hstack([theta, np.broadcast_to(design, (len(theta), len(design)))])


def form(setup: Setup) -> Hashable:
    """Equal for the designs that one network can serve."""
    return (*(value.shape for value in setup.values), *setup.shapes.values())


class _AcrossDesigns:
    """A simulator whose last parameter picks the design, so one set of workers makes all runs."""

    def __init__(self, setups: Sequence[Setup]) -> None:
        self._simulators = [setup.simulator for setup in setups]
        first = self._simulators[0]
        self.parameters = Layout([*first.parameters.slots, Slot("design number", (), "int64")])
        self.outputs = first.outputs
        self.has_black_box, self.runs_singly = first.has_black_box, first.runs_singly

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
) -> DesignRuns:
    """So many runs at each design in turn, from the rows of ``theta`` in a random order."""
    theta = theta[np.resize(rng.permutation(len(theta)), sum(counts))]
    simulator, numbers = _AcrossDesigns(setups), np.repeat(np.arange(len(setups)), counts)
    where = where if simulator.has_black_box else EngineOptions()
    outcomes = run_forward(simulator, np.c_[theta, numbers], where, resolve_seed(rng), False)  # type: ignore[arg-type]
    outcomes[~np.isfinite(outcomes).all(1)] = np.nan
    x = [inputs(setup, theta[numbers == k]) for k, setup in enumerate(setups)]
    return DesignRuns(np.vstack(x), outcomes)


def shared_out(total: int, parts: int) -> list[int]:
    """Whole numbers that add up to ``total`` and differ by at most one."""
    return np.diff(np.arange(parts + 1) * total // max(parts, 1)).tolist()


def train(
    runs: Sequence[DesignRuns],
    rng: np.random.Generator,
    start: "OutcomeNetwork | None" = None,
    gaussian: bool = False,
) -> "OutcomeNetwork":
    """A network fitted to all these runs."""
    from pymc_scientist.science.outcome_network import OutcomeNetwork  # imports torch

    x, y = np.vstack([part.x for part in runs]), np.vstack([part.outcomes for part in runs])
    if (good := np.isfinite(y[:, 0]).sum()) < FEWEST_RUNS:
        raise UnsupportedModel(
            f"Only {good} of {len(y)} runs succeeded, too few to learn a likelihood from. "
            "Raise `simulations`."
        )
    return OutcomeNetwork.fit(x, y, rng, start=start, gaussian=gaussian)


@dataclass
class Learning:
    """A network for designs of one `form`, and the runs that it last learned from."""

    form: Hashable
    network: "OutcomeNetwork"
    runs: list[DesignRuns]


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
    """Stands in for an `Experiment`, at designs like those of the ``setups`` that it learns from.

    Parameters
    ----------
    setups : sequence of Setup
        ``simulations`` runs are shared among them.
    theta : ndarray, shape (n, parameters)
    earlier : Learning, optional
        What a study has learned so far, to go on from.
    """

    def __init__(
        self,
        experiment: Experiment,
        setups: Sequence[Setup],
        theta: np.ndarray,
        simulations: int,
        rng: np.random.Generator,
        where: EngineOptions,
        *,
        gaussian: bool = False,
        earlier: Learning | None = None,
    ) -> None:
        self._experiment, self.settings = experiment, experiment.settings
        self.has_own_length = experiment.has_own_length
        self._networks: dict[Hashable, OutcomeNetwork] = {}
        counts = shared_out(simulations, len(setups))
        for kind in dict.fromkeys(map(form, setups)):
            alike = [k for k, setup in enumerate(setups) if form(setup) == kind]
            new = simulate_across(
                [setups[k] for k in alike], [counts[k] for k in alike], theta, rng, where
            )
            if earlier is not None and earlier.form == kind:
                runs = [*earlier.runs[-3:], new]
                self._networks[kind] = train(runs, rng, earlier.network, gaussian)
            else:
                self._networks[kind] = train([new], rng, None, gaussian)

    def at(self, design: Design, shapes: Shapes | None = None) -> LearnedSetup:
        return self.standing_in(self._experiment.at(design, shapes))

    def standing_in(self, real: Setup) -> LearnedSetup:
        if form(real) not in self._networks:
            raise UnsupportedModel(
                "A setting changes the shape of a black box's outcome. Give a menu, not a space."
            )
        return LearnedSetup(real, self._networks[form(real)])
