"""PyMC's sequential Monte Carlo."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import logsumexp

from pymc_scientist.base.validation import check_keywords
from pymc_scientist.export.extrapolation import require_trained_range
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register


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
    problem.require_pymc_sampler(from_prior_draws=True)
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
    require_trained_range(problem, result["posterior"].to_dataset())
    if problem.var_names:
        result["posterior"] = result["posterior"].to_dataset()[problem.var_names]
    result["posterior"].attrs.update(
        log_evidence=float(logsumexp(by_chain) - np.log(chains)),
        log_evidence_se=float(by_chain.std(ddof=1) / np.sqrt(chains)) if chains > 1 else np.nan,
    )
    return result


def _padded(values: np.ndarray, chains: int) -> np.ndarray:
    rows = [np.hstack(np.atleast_1d(row)).astype(float) for row in values.reshape(chains, -1)]
    longest = max(map(len, rows))
    return np.array([np.pad(row, (0, longest - len(row)), constant_values=np.nan) for row in rows])
