"""The models whose forward draws, as PyMC makes them, do not follow their prior."""

from pymc.distributions.multivariate import CARRV, ICARRV

from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.compiled import CompiledModel
from pymc_scientist.problem.gaps import working_priors

_SPATIAL = (CARRV, ICARRV)


def require_forward_start(compiled: CompiledModel) -> None:
    """PyMC's SMC takes its forward draws to follow its prior density."""
    structure = compiled.structure
    causes = {
        "ignore the transform of": compiled.prior.constrained,
        "ignore the data above": structure.below_data,
        "do not follow the density of": [
            *working_priors(structure.free, structure.data),
            *(v for v in structure.free + structure.observed if isinstance(v.owner.op, _SPATIAL)),
        ],
    }
    for cause, variables in causes.items():
        if variables:
            raise UnsupportedModel(
                f"PyMC's SMC starts from forward draws, which {cause} {variables[0].name!r}. "
                "Use 'tempered' or 'nuts'."
            )
