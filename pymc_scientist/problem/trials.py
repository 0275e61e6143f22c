"""Recognising data whose rows are independent trials."""

from pymc.distributions.custom import CustomDistRV
from pymc.distributions.simulator import SimulatorRV
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_scientist.problem.batch_ops import is_generator
from pymc_scientist.problem.structure import Structure


def independent_trials(structure: Structure, is_raw: bool, declared: bool | None) -> int:
    """How many identically distributed, independent rows the data have; 1 if they have none."""
    slots = structure.data_layout.slots
    possible = is_raw and len(slots) == 1 and len(slots[0].shape) > 0 and not structure.incomplete
    if declared and not possible:
        raise ValueError(
            "`iid=True` needs one observed array, with no missing value, `summary` or `sum_stat`."
        )
    if declared is None:
        declared = possible and _rows_share_their_parameters(structure)
    return slots[0].shape[0] if declared else 1


def _rows_share_their_parameters(structure: Structure) -> bool:
    (rv,) = structure.observed
    op = rv.owner.op
    return (
        isinstance(op, RandomVariable)
        and not isinstance(op, SimulatorRV | CustomDistRV)  # these may couple their rows
        and op.batch_ndim(rv.owner) > 0
        and all(parameter.type.shape[0] == 1 for parameter in op.dist_params(rv.owner))
        # A simulated latent, or noise inside a parameter, would be common to all the rows.
        and not any(
            variable.owner and any(map(is_generator, variable.owner.inputs))
            for variable in ancestors(op.dist_params(rv.owner), blockers=structure.parameters)
            if variable not in structure.parameters
        )
    )
