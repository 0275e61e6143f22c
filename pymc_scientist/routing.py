"""Which models go to ``emulate``, and the `SolverProblem` that it gets."""

from collections.abc import Mapping
from typing import Any

from pymc_scientist.base.validation import whole_number
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.emulated import SolverProblem
from pymc_scientist.problem.solvers import Solvers
from pymc_scientist.simulation.seeds import WATCHED_RUNS
from pymc_scientist.simulation.setup import EngineOptions

REASON = "The black box has no noise, so only it is emulated and the rest of the model is exact."
_ONLY_FOR_LEARNERS = ("summary", "learners", "embedding", "sampler")


def fewest_solves(solvers: Solvers) -> int:
    """Enough for a first fit, a few rounds and a test."""
    return 3 * solvers.inputs + 15


def could_emulate(solvers: Solvers, options: Mapping[str, Any], engine: EngineOptions) -> bool:
    """Whether a call of "auto" suits "emulate", if its black boxes prove to have no noise."""
    if any(options.get(name) for name in _ONLY_FOR_LEARNERS) or not solvers.states_its_error:
        return False
    try:
        solvers.require_emulable()
    except UnsupportedModel:
        return False
    store, table = engine.existing_store(), options.get("table")
    if store is not None and not solvers.has_simulator and not is_emulated_in(engine):
        return False  # it holds data with noise, and no solves
    if table is not None:
        return solvers.shapes_in(table).keys() == solvers.outputs.keys()
    if engine.is_external:  # the user's program expects to return data
        return is_emulated_in(engine)
    return options["simulations"] >= fewest_solves(solvers) + WATCHED_RUNS


def is_emulated_in(engine: EngineOptions) -> bool:
    """Whether the store has served "emulate" before."""
    store = engine.existing_store()
    return store is not None and bool(store.query("SELECT 1 FROM calls WHERE method = 'emulate'"))


def solver_problem(
    solvers: Solvers, budget: int, table: Any, engine: EngineOptions, seed: int, progressbar: bool
) -> tuple[SolverProblem, int]:
    """The problem, and the solves that it took to learn the shapes of the solvers' outputs."""
    solvers.require_emulable()
    shapes, spent = {}, 0
    if table is not None:
        shapes = solvers.shapes_in(table)
        if missing := solvers.outputs.keys() - shapes.keys():
            raise ValueError(
                f"The table lacks the solver's output {min(missing)!r}. It goes by the name of a "
                "`pm.Deterministic` that is only that output, if there is one."
            )
    else:
        whole_number("simulations", budget, fewest_solves(solvers))
    if solvers.layout(shapes) is None:
        # A resumed call is charged as the first was, so that it asks for the same rounds.
        shapes, spent = solvers.shapes_in_store(engine.existing_store()), 1
    if solvers.layout(shapes) is None:
        shapes, spent = solvers.measure_shapes(engine, seed)
    layout = solvers.layout(shapes)
    assert layout is not None
    return SolverProblem(solvers, layout, progressbar=progressbar, table=table), spent
