"""PyMC's sequential Monte Carlo."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.distributions.multivariate import CARRV, ICARRV
from scipy.special import logsumexp

from pymc_scientist.base.validation import check_keywords
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.gaps import working_priors
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register

_SPATIAL = (CARRV, ICARRV)


@register("smc", needs="likelihood", evidence=True)
def smc(
    problem: Problem, *, draws: int, chains: int, rng: np.random.Generator, **options: Any
) -> xr.DataTree:
    """PyMC's SMC, with the evidence and its error from the spread between chains.

    Parameters
    ----------
    **options
        Passed to ``pm.sample_smc``, such as ``kernel``, ``threshold`` and ``cores``.
    """
    kernel = options.get("kernel", pm.smc.kernels.IMH)
    check_keywords("smc", options, pm.sample_smc, kernel, pm.smc.kernels.SMC_KERNEL)
    _require_faithful_draws(problem)
    result = pm.sample_smc(
        draws,
        chains=chains,
        model=problem.model,
        random_seed=rng,
        progressbar=problem.progressbar,
        **options,
    )
    # The stage statistics come as ragged object arrays, which netCDF cannot hold.
    stages = {
        name: _padded(values.values, chains) for name, values in result["sample_stats"].items()
    }
    by_chain = np.array([row[np.isfinite(row)][-1] for row in stages["log_marginal_likelihood"]])
    result["smc"] = xr.Dataset({name: (("chain", "stage"), v) for name, v in stages.items()})
    result["sample_stats"] = xr.Dataset(
        {"log_marginal_likelihood": ("chain", by_chain)}, attrs=result["sample_stats"].attrs
    )
    if problem.var_names:
        result["posterior"] = result["posterior"].to_dataset()[problem.var_names]
    result["posterior"].attrs.update(
        log_evidence=float(logsumexp(by_chain) - np.log(chains)),
        log_evidence_se=float(by_chain.std(ddof=1) / np.sqrt(chains)) if chains > 1 else np.nan,
    )
    return result


def _require_faithful_draws(problem: Problem) -> None:
    """PyMC's SMC takes its forward draws to follow its prior density."""
    structure = problem.structure
    structure.require_no_point_mass()
    causes = {
        "ignore the transform of": problem.compiled.prior.constrained,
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


def _padded(values: np.ndarray, chains: int) -> np.ndarray:
    rows = [np.hstack(np.atleast_1d(row)).astype(float) for row in values.reshape(chains, -1)]
    longest = max(map(len, rows))
    return np.array([np.pad(row, (0, longest - len(row)), constant_values=np.nan) for row in rows])
