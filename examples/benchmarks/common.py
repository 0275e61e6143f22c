"""What the benchmarks share."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from models import errors, mean_and_sd, polynomial, signal

__all__ = ["QUIET", "errors", "mean_and_sd", "polynomial", "signal", "timed"]
QUIET = {"progressbar": False}


def timed(function, *args, **kwargs):
    """The function's result, and its seconds."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start
