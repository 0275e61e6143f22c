"""What can be done with a random variable: drawing it, and evaluating its density."""

from collections.abc import Iterable, Sequence

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.distributions.multivariate import CARRV, ICARRV
from pymc.distributions.simulator import SimulatorRV
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph import Variable, graph_replace, rewrite_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Join, MakeVector
from scipy.sparse.csgraph import connected_components

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.graphs import inputs_read, is_draw, scalar_op, variables_read
from pymc_scientist.problem.linking import LazyFunction

_ROUNDING = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.Sign)
_CHOOSING = (ps.Clip, ps.Maximum, ps.Minimum, ps.Switch)


def has_density(rv: Variable) -> bool:
    """Whether PyMC knows a true density; that of ``pm.Simulator`` is only a stand-in."""
    if isinstance(rv.owner.op, PartialObservedRV):
        return has_density(rv.owner.inputs[0])
    if isinstance(rv.owner.op, CustomDistRV | CustomSymbolicDistRV):
        try:
            pm.logp(rv, rv.type(), warn_rvs=False)
        except (NotImplementedError, RuntimeError):
            return False
    return not isinstance(rv.owner.op, SimulatorRV)


def has_point_mass(rv: Variable, named: Iterable[Variable]) -> bool:
    """Whether a real variable takes some one value with a chance above zero.

    The values of the other ``named`` variables are taken as given.
    """
    return rv.dtype.startswith("float") and not _is_diffuse(rv, set(named) - {rv})


def _is_diffuse(variable: Variable, given: set[Variable]) -> bool:
    node = variable.owner
    if node is None or variable in given or not variable.dtype.startswith("float"):
        return False
    if isinstance(node.op, CustomSymbolicDistRV):
        return _is_diffuse(node.op.inner_outputs[variable.index], set())
    if isinstance(node.op, _BaseMixtureRV):
        return all(_is_diffuse(component, given) for component in node.inputs[2:])
    if isinstance(node.op, CensoredRV):
        return _is_diffuse(node.inputs[0], given) and not any(map(_binds, node.inputs[1:]))
    if is_draw(variable):
        return True
    if isinstance(scalar_op(node), _ROUNDING):
        return False
    parts = node.inputs[1:] if isinstance(scalar_op(node), ps.Switch) else inputs_read(node)
    if isinstance(scalar_op(node), _CHOOSING) or isinstance(node.op, Join | MakeVector):
        return all(_is_diffuse(part, given) for part in parts)
    return any(_is_diffuse(part, given) for part in parts)


def _binds(limit: Variable) -> bool:
    value = pt.get_underlying_scalar_constant_value(limit, raise_not_constant=False)
    return isinstance(value, Variable) or bool(np.isfinite(value))


def unnamed_draws(variables: Iterable[Variable], named: Iterable[Variable]) -> set[Variable]:
    """The draws that ``variables`` read, other than the ``named`` ones and those behind them."""
    named = set(named)
    return set(filter(is_draw, variables_read(variables, named) - named))


def can_draw(rv: Variable) -> bool:
    """False for a ``pm.CustomDist`` that was given only a density, and an improper ICAR."""
    if isinstance(rv.owner.op, ICARRV):
        # PyMC leaves out the normalising constant, which matters if it depends on a parameter.
        adjacency, *scales = rv.owner.op.dist_params(rv.owner)
        if any(map(is_draw, ancestors([adjacency, *scales]))):
            return False
        return connected_components(LazyFunction([], [adjacency])()[0].squeeze())[0] == 1
    random = getattr(rv.owner.op, "_random_fn", None)
    return not getattr(random, "__qualname__", "").startswith("default_not_implemented")


def require_draws(variables: Iterable[Variable]) -> None:
    """Refuse variables that cannot be drawn from."""
    for rv in variables:
        if not can_draw(rv):
            advice = "Give it `random`"
            if isinstance(rv.owner.op, ICARRV):
                advice = "Give it a connected graph and a fixed `sigma`, and scale it afterwards"
            raise UnsupportedModel(f"{rv.name!r} cannot be drawn from. {advice}, or use 'nuts'.")


def log_density_graph(
    known: Sequence[Variable], variables: Sequence[Variable], potentials: Sequence[Variable] = ()
) -> tuple[Variable, dict[Variable, Variable]]:
    """The summed log density, in terms of a placeholder for each of the ``known`` variables."""
    values = {rv: rv.type() for rv in known}
    # A twin of a variable stays random when the variable itself is replaced by its value.
    twins = [rv.owner.clone().outputs[rv.index] for rv in variables]
    terms = graph_replace([*twins, *potentials], values, strict=False)
    for k, rv in enumerate(variables):
        # The observed and missing parts of one variable are outputs of one node.
        outputs = zip(rv.owner.outputs, terms[k].owner.outputs, strict=True)
        together = {twin: values[output] for output, twin in outputs if output in values}
        density = conditional_logp(together, warn_rvs=False)[values[rv]]
        terms[k] = density + _omitted_constant(rv)
    total = sum((term.sum() for term in terms), pt.zeros(()))
    checks = in2out(local_check_parameter_to_ninf_switch)
    return rewrite_graph(total, include=(), custom_rewrite=checks, clone=False), values


def _omitted_constant(rv: Variable) -> Variable | float:
    """What PyMC leaves out of the log density of a CAR. The evidence needs it."""
    if not isinstance(rv.owner.op, CARRV):
        return 0
    adjacency = rv.owner.op.dist_params(rv.owner)[1]
    neighbours = adjacency.sum(axis=adjacency.ndim - 1)
    return pt.log(neighbours / (2 * np.pi)).sum() / 2
