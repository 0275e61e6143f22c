"""Rival laws of enzyme kinetics: how many experiments do chosen designs save over random ones?

    python examples/kinetics_loop.py [SEEDS]

The world follows substrate inhibition. One rival is saturation (Michaelis and Menten). The other,
a simulator without a likelihood, is saturation by an enzyme that dies at random during the assay.
"""

import sys

import numpy as np
import pymc as pm

import pymc_scientist as pms

NOISE = 0.05
MENU = [{"substrate": s} for s in np.geomspace(0.03, 30, 10)]
START = (0.3, 3.0)
BUDGET, CONVINCED = 30, 0.95


def world(design, rng):
    s = design["substrate"]
    return s / (1 + s + s**2 / 60) + rng.normal(0, NOISE)


@pms.batched
def dying_enzyme(rng, top, half, substrate, size):
    """Each of 100 molecules works until it dies, or the assay ends."""
    worked = np.minimum(rng.exponential(3, (*size, 100)), 1).mean(-1)
    return rng.normal(worked * top * substrate / (half + substrate), NOISE)


def law(name):
    with pm.Model() as model:
        s = pm.Data("substrate", [1.0])
        top, half = pm.LogNormal("top", 0, 0.4), pm.LogNormal("half", 0, 0.7)
        if name == "dying enzyme":
            pm.Simulator("rate", dying_enzyme, top, half, s, observed=[0.5])
        else:
            brake = s**2 / pm.LogNormal("brake", np.log(40), 0.7) if name == "inhibition" else 0
            pm.Normal("rate", top * s / (half + s + brake), NOISE, observed=[0.5])
    return model


METHODS = {"saturation": "tempered", "inhibition": "tempered", "dying enzyme": "smc_abc"}
HYPOTHESES = {name: law(name) for name in METHODS}


def experiments_needed(seed, target):
    """The number of experiments after the first two, and the hypothesis that then leads."""
    rng = np.random.default_rng(seed)
    start = [({"substrate": s}, world({"substrate": s}, rng)) for s in START]
    study = pms.Study(
        HYPOTHESES, start, method=METHODS, simulations=4000, random_seed=seed, progressbar=False
    )
    beliefs = study.run(
        world,
        MENU,
        budget=len(START) + BUDGET,
        probability=CONVINCED,
        target=target,
        likelihood="gaussian",
    )
    return len(study.history) - len(START), beliefs["probability"].idxmax()


seeds = range(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
for target in ("model", "random"):
    needed, winners = zip(*(experiments_needed(seed, target) for seed in seeds), strict=True)
    print(
        f"{'chosen' if target == 'model' else 'random'} designs: {np.mean(needed):.1f} experiments "
        f"on average {needed}; right in {winners.count('inhibition')} of {len(seeds)}",
        flush=True,
    )
