"""Keeping finished runs after an edit to the simulator."""

import os
from pathlib import Path

import pymc as pm

from pymc_scientist.base.archive import read_archive, write_archive
from pymc_scientist.estimators.emulator import EmulatorEstimator
from pymc_scientist.estimators.estimator import Estimator
from pymc_scientist.problem.emulated import SolverProblem
from pymc_scientist.problem.problem import Problem
from pymc_scientist.problem.solvers import Solvers
from pymc_scientist.simulation.identity import refuse
from pymc_scientist.simulation.setup import store_lock
from pymc_scientist.simulation.store import PENDING, Store


def accept_edit(
    target: str | os.PathLike[str] | Estimator, *, model: pm.Model | None = None
) -> None:
    """State that an edit to the simulator leaves the finished runs valid.

    From then on the store or estimator belongs to the edited simulator. Nothing is simulated,
    and the statement is not checked. Another prior, shape or ``pm.Data`` is still refused.

    Parameters
    ----------
    target : str, Path or Estimator
        A store's folder, a saved estimator's file, or an estimator in memory.
    model : pm.Model, optional
        The model with the edited simulator; by default the one in context.
    """
    model = pm.modelcontext(model)
    if isinstance(target, EmulatorEstimator):
        target.provenance.accept_edit(target.provenance.solver_problem(model))
    elif isinstance(target, Estimator):
        target.provenance.accept_edit(Problem(model, var_names=target.provenance.var_names))
    elif Path(target).is_dir():
        _accept_in_store(Store(target), model)
    else:
        estimator = read_archive(target)
        if not isinstance(estimator, Estimator):
            raise ValueError(f"{target} holds neither a store nor an estimator.")
        accept_edit(estimator, model=model)
        write_archive(target, estimator)


def _accept_in_store(store: Store, model: pm.Model) -> None:
    source = _problem_of(store, model).source
    identity, fingerprint = source.identity(), source.fingerprint(store.about)
    if reason := identity.difference(store.about):
        raise refuse(store, reason)
    with store_lock(store.path):
        # A valid edit may draw its random numbers in another order, so old runs are not replayed.
        [(last,)] = store.query("SELECT coalesce(max(id), -1) FROM runs WHERE status != ?", PENDING)
        store.amend(
            {
                "source": identity.source,
                "fingerprint": fingerprint.describe(),
                "replay_from": last + 1,
            }
        )


def _problem_of(store: Store, model: pm.Model) -> Problem:
    """The model as the store's runs saw it: they are either its data or its solvers' outputs."""
    if not store.query("SELECT 1 FROM calls WHERE method = 'emulate'"):
        return Problem(model, var_names=store.parameters.names)
    solvers = Solvers(model, None)
    layout = solvers.layout(solvers.shapes_in_store(store))
    if layout is None or not solvers.each:
        raise refuse(store, "its solvers have other outputs")
    return SolverProblem(solvers, layout)
