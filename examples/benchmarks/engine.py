"""The cost of the simulation engine: speed-up, overhead, and memory at ten million runs."""

import resource
import time
import warnings

import numpy as np
import pymc as pm
from common import QUIET, polynomial, signal, timed

import pymc_scientist as pms

summary = pms.batched(lambda x: np.column_stack([x.mean(1), x.std(1, ddof=1)]))
for runs in (10**6, 3 * 10**6, 10**7):
    _, seconds = timed(
        pms.sample, "abc", model=signal(), simulations=runs, summary=summary, **QUIET
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # in kilobytes on Linux
    print(f"abc, {runs:,} runs: {seconds:.1f} s, peak memory {peak:.2f} GB", flush=True)

warnings.filterwarnings("ignore", "Numba will use object mode")
for name, model, draws in (("graph", polynomial(1), 100_000), ("black box", signal(True), 20_000)):
    pm.sample_prior_predictive(10, model=model), pms.simulate(10, model=model, **QUIET)
    theirs = timed(pm.sample_prior_predictive, draws, model=model)[1]
    ours = timed(pms.simulate, draws, model=model, **QUIET)[1]
    print(f"{name}, {draws:,} draws: {ours:.2f} s, against PyMC's {theirs:.2f} s", flush=True)


def slow(rng, theta, size):
    """Keeps a core busy for 50 ms."""
    end = time.process_time() + 0.05
    while time.process_time() < end:
        pass
    return rng.normal(theta, 1, size)


with pm.Model():
    pm.Simulator("y", slow, pm.Normal("theta"), observed=[0.0])
    one, two = (timed(pms.sample, "abc", simulations=1200, cores=k, **QUIET)[1] for k in (1, 2))
print(f"1,200 runs of 50 ms: {one:.1f} s on one core, {two:.1f} s on two: {one / two:.2f} times")
