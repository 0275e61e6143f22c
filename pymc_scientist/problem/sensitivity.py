"""Finding a summary that ignores the data, before any simulation is spent."""

import warnings
from collections.abc import Mapping

import numpy as np

from pymc_scientist.base.layout import Layout
from pymc_scientist.errors import UnsupportedModel
from pymc_scientist.problem.summaries import Summary

_SIZES = np.geomspace(1e-2, 1e4, 32)  # of the disturbances, relative to the data


def require_sensitive_summary(
    summary: Summary, layout: Layout, data: Mapping[str, np.ndarray]
) -> None:
    """Refuse a summary that no disturbance of the data moves. Most pass at the first."""
    if summary.is_raw:
        return
    values, rng = layout.as_matrix(data), np.random.default_rng(0)
    observed, scale = summary(values), np.nanmax(abs(values)) or 1.0
    for size in _SIZES:
        noise = size * scale * rng.exponential(size=values.shape)
        for disturbed in (
            values + noise,
            values - noise,
            noise,
            noise * rng.integers(-1, 2, noise.shape),
        ):
            try:
                with warnings.catch_warnings(action="ignore"):
                    moved = not np.array_equal(summary(disturbed), observed)
            except Exception:  # it reads data that no run could give, so it does read them
                moved = True
            if moved:
                return
    raise UnsupportedModel(
        "The summary is the same whatever the data are, so the posterior would be the prior. "
        "Give a `summary` that depends on the data."
    )
