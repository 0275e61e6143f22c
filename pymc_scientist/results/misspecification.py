"""Recording, and warning of, data that a hypothesis cannot produce."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pymc_scientist.errors import MisspecificationWarning, warn
from pymc_scientist.numerics.typicality import Typicality

_NAMED = 5


def culprits(misses: np.ndarray, labels: Sequence[str]) -> str:
    """The outputs that miss by most, given their misses (k,) in standard deviations."""
    worst = [
        k for k in np.argsort(-abs(misses))[:_NAMED] if abs(misses[k]) >= abs(misses).max() / 2
    ]
    return ", ".join(f"{labels[k]} (too {'high' if misses[k] > 0 else 'low'})" for k in worst)


def check_data(typicality: Typicality, summaries: np.ndarray, labels: Sequence[str]) -> xr.Dataset:
    """A result's group ``misspecification``, for one data set (k,) or many (n, k)."""
    verdict = typicality.judge(np.atleast_2d(summaries))
    if verdict.flagged.any():
        first = int(verdict.flagged.argmax())
        which = f" in {verdict.flagged.sum()} data sets, first in {first}" * (summaries.ndim - 1)
        warn(
            f"The observed data do not look like anything that the model simulates{which} "
            f"(p <= {verdict.p_value[first]:.2g}), so the posterior cannot be trusted. "
            f"Most at fault: {culprits(verdict.misses[first], labels)}.",
            MisspecificationWarning,
        )
    group = xr.Dataset(
        {
            "p_value": ("dataset", verdict.p_value),
            "flagged": ("dataset", verdict.flagged),
            "miss": (("dataset", "output"), verdict.misses),
        },
        {"output": list(labels)},
    )
    return group if summaries.ndim == 2 else group.isel(dataset=0)
