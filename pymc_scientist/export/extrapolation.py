"""Refusing a posterior that is held back by the range that its likelihood was trained on."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.graph.traversal import ancestors

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.export.distribution import LearnedLikelihoodRV
from pymc_scientist.problem.problem import Problem
from pymc_scientist.results.datatree import Draws, resample_chains

_MOST_DRAWS = 2000
_VALUES_AT_ONCE = 2**24


def learned_likelihoods(problem: Problem) -> list[Apply]:
    """The model's nodes that `to_model` and `dist` have made."""
    variables = [*problem.structure.observed, *problem.structure.free]
    nodes = dict.fromkeys(v.owner for v in ancestors(variables) if v.owner is not None)
    return [node for node in nodes if isinstance(node.op, LearnedLikelihoodRV)]


def require_draws_in_range(problem: Problem, result: Draws) -> None:
    """`require_trained_range` for a method's answer."""
    if learned_likelihoods(problem):
        theta, _ = resample_chains(problem, result, _MOST_DRAWS, 1, np.random.default_rng(0))
        require_trained_range(problem, theta[0])


def require_trained_range(problem: Problem, draws: Any) -> None:
    """Check equally weighted draws of all the free variables: by name, or (n, parameters)."""
    for node in learned_likelihoods(problem):
        trained = node.op.portable.trained
        pressed = trained.is_pressed(_parameters(problem, node, problem.layout.as_matrix(draws)))
        if pressed.any():
            side, column = np.argwhere(pressed)[0]
            raise UnsupportedModel(
                f"The posterior of {node.op.labels[column]!r} presses against the "
                f"{('lower', 'upper')[side]} end of the range that its likelihood was trained on, "
                f"{trained.describe(column)}, and the prior does not end there. Train it under a "
                "wider prior, or keep your prior within that range."
            )


def _parameters(problem: Problem, node: Apply, theta: np.ndarray) -> np.ndarray:
    """What the likelihood is given at some of the draws: (draws, events, its parameters)."""
    columns = pt.broadcast_arrays(*node.op.dist_params(node)[1:])
    function = problem.structure.function([pt.stack(columns, axis=-1).reshape((-1, len(columns)))])

    def at(rows: np.ndarray) -> np.ndarray:
        return function(len(rows), *problem.layout.unpack(rows).values(), *problem.data.values())[0]

    count = np.clip(_VALUES_AT_ONCE // at(theta[:1]).size, 200, _MOST_DRAWS)
    return at(theta[:: -(-len(theta) // count)])
