"""``emulate`` against reference posteriors: the worst error of a mean, and of a spread.

python examples/benchmarks/emulation.py [--seeds N] [PROBLEM ...]

The problems are those of solvers.py. "pelts" runs several budgets. emulation_peers.py runs other
libraries.
"""

import argparse
import time

import numpy as np
import solvers
from common import QUIET
from pelts_posterior import errors, pelts_reference

import pymc_scientist as pms


def matrix(result, model):
    """The draws (n, parameters)."""
    posterior = result["posterior"].to_dataset().stack(sample=("chain", "draw"))
    return np.column_stack([np.atleast_2d(posterior[rv.name]).T for rv in model.free_RVs])


def report(name, model, reference, budget, seeds):
    for seed in seeds:
        start = time.process_time()
        try:
            result = pms.sample(
                "emulate", model=model, simulations=budget, random_seed=seed, **QUIET
            )
        except pms.UnsupportedModel:
            print(f"{name}, {budget} solves, seed {seed}: refused", flush=True)
            continue
        mean, spread = errors(matrix(result, model), reference)
        stated = max(float(error.max()) for error in result["approximation_error"].values())
        print(
            f"{name}, {budget} solves, seed {seed}: mean {mean:.2f} (stated {stated:.2f}), "
            f"spread {spread:.0%}, {time.process_time() - start:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    makers = {make.__name__: make for make in solvers.BUDGETS}
    parser = argparse.ArgumentParser()
    parser.add_argument("problems", nargs="*", default=["pelts", *makers])
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    for name in arguments.problems:
        if name == "pelts":
            for budget in (150, 300):
                report(name, solvers.pelts(), pelts_reference(), budget, seeds)
        else:
            exact = makers[name](opaque=False)
            reference = matrix(pms.sample("tempered", model=exact, random_seed=0, **QUIET), exact)
            report(name, makers[name](opaque=True), reference, solvers.BUDGETS[makers[name]], seeds)
