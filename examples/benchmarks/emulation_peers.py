"""PyVBMC and GPry on the pelts, in an environment that has them and need not have PyMC.

python examples/benchmarks/emulation_peers.py {pyvbmc,gpry} CALLS SEED

Both model the log posterior of all eight parameters, so each of their calls is one solve.
"""

import sys
import time

import numpy as np
from pelts_posterior import errors, log_posterior, pelts_reference

# The logarithms of the prior's 16th and 84th percentiles, and of its 1st and 99th.
LIKELY = np.log(
    [[0.55, 0.021, 0.55, 0.021, 3.7, 3.7, 0.14, 0.14], [1.5, 0.11, 1.5, 0.11, 27, 27, 1, 1]]
)
WIDE = np.log(
    [[0.08, 0.0017, 0.08, 0.0017, 1, 1, 0.036, 0.036], [2.2, 0.17, 2.2, 0.17, 102, 102, 3.8, 3.8]]
)
calls = 0


def target(*logs):
    global calls
    calls += 1
    return float(log_posterior(np.ravel(logs)))


def pyvbmc(budget, seed):
    from pyvbmc import VBMC

    np.random.seed(seed)
    start, endless = np.random.uniform(*LIKELY)[None], np.full((1, 8), np.inf)
    options = {"max_fun_evals": budget, "display": "off"}
    fit, _ = VBMC(
        target, start, -endless, endless, LIKELY[:1], LIKELY[1:], options=options
    ).optimize()
    return fit.sample(20_000)[0]


def gpry(budget, seed):
    from gpry import Runner

    options = {"max_total": budget, "max_initial": budget}
    runner = Runner(lambda logs: target(logs), WIDE.T, options=options, seed=seed, verbose=1)
    runner.run()
    sample = runner.last_mc_samples()
    weights = np.ones(len(sample["X"])) if sample["w"] is None else sample["w"]
    return np.random.default_rng(seed).choice(sample["X"], 20_000, p=weights / weights.sum())


peer, budget, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
logs = {"pyvbmc": pyvbmc, "gpry": gpry}[peer](budget, seed)
mean, spread = errors(np.exp(logs), pelts_reference())
print(f"{peer}, {calls} solves: mean {mean:.2f}, spread {spread:.0%}, {time.process_time():.0f} s")
