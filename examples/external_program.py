"""Wrapping an external program: a folder for each run, and an output whose length varies.

Run it twice: the second time, the store answers.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

import pymc_scientist as pms

# Stands in for your binary. It reads input.txt, and writes the time of each decay in ten seconds.
PROGRAM = """
import random
rate, seed = open("input.txt").read().split()
random.seed(int(seed))
with open("events.txt", "w") as events:
    time = random.expovariate(float(rate))
    while time < 10:
        print(time, file=events)
        time += random.expovariate(float(rate))
"""
COMMAND = [sys.executable, "-S", "-c", PROGRAM]
OBSERVED_EVENTS = [0.3, 0.9, 1.1, 2.4, 2.6, 3.3, 4.8, 5.0, 5.9, 6.1, 7.7, 8.2, 9.0, 9.6]


def describe(events):
    """A vector of fixed length, however many events there are."""
    return np.histogram(events, bins=2, range=(0, 10))[0]


def decays(rng, rate, size):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.txt").write_text(f"{rate.item()!r} {rng.integers(2**31)}")
        subprocess.run(COMMAND, cwd=folder, check=True, timeout=60)
        return describe([float(line) for line in Path(folder, "events.txt").read_text().split()])


with pm.Model():
    pm.Simulator("counts", decays, pm.Gamma("rate", 2, 1), observed=describe(OBSERVED_EVENTS))
    result = pms.sample("bolfi", simulations=150, cores=2, store="output/decays", random_seed=1)

print(az.summary(result))
print(f"Exact: mean {16 / 11:.2f}, sd {4 / 11:.2f}")
print(f"{result['posterior'].attrs['simulations_reused']} runs came from the store.")
