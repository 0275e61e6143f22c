"""What the benchmarks share."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import arviz as az
import numpy as np
from models import errors, mean_and_sd, polynomial, signal

__all__ = ["QUIET", "as_result", "errors", "mean_and_sd", "polynomial", "signal", "timed"]
QUIET = {"progressbar": False}


def as_result(theta):
    """Draws (n, parameters) as ArviZ data."""
    return az.from_dict({"posterior": {"theta": np.asarray(theta, float)[None]}})


def timed(function, *args, **kwargs):
    """The function's result, and its seconds."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start
