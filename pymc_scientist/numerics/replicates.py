"""Standing in for fits to resampled runs, where a fit knows its own error."""

import numpy as np

REPLICATES = 4
_SHARE = 2 / 3  # fits to overlapping runs scatter less than the error does


def replicate_shocks(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Errors (replicates, *shape) that sum to zero, in units of the fit's standard errors."""
    shocks = rng.standard_normal((REPLICATES, *shape))
    return _SHARE * (shocks - shocks.mean(0))
