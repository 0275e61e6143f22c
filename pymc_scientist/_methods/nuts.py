"""PyMC's No-U-Turn sampler."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.hmc.base_hmc import BaseHMC

from pymc_scientist.base.validation import check_keywords
from pymc_scientist.export.extrapolation import learned_likelihoods, require_trained_range
from pymc_scientist.problem.problem import Problem
from pymc_scientist.registry import register

_STEP_NAMES = [step.name for step in STEP_METHODS]  # pm.sample takes a dict for each


@register("nuts", needs="likelihood")
def nuts(
    problem: Problem, *, draws: int, chains: int, rng: np.random.Generator, **options: Any
) -> xr.DataTree:
    """PyMC's NUTS, the reference where the likelihood has a gradient.

    Parameters
    ----------
    **options
        Passed to ``pm.sample``, such as ``tune``, ``target_accept`` and ``cores``.
    """
    check_keywords("nuts", options, pm.sample, pm.NUTS, BaseHMC, extra=_STEP_NAMES)
    problem.require_pymc_sampler(from_prior_draws=False)
    # The range of a learned likelihood is checked on all the free variables.
    unasked = set(problem.layout.names) - set(problem.var_names or problem.layout.names)
    extra = sorted(unasked) if learned_likelihoods(problem) else []
    result = pm.sample(
        draws,
        chains=chains,
        model=problem.model,
        random_seed=rng,
        var_names=[*problem.var_names, *extra] or None,
        progressbar=problem.progressbar,
        **options,
    )
    posterior = result["posterior"].to_dataset()
    require_trained_range(problem, posterior)
    result["posterior"] = posterior.drop_vars(extra)
    return result
