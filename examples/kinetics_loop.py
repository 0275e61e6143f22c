"""Rival laws of enzyme kinetics, told apart at a bench where substrate is costly.

The world follows substrate inhibition. One rival is saturation (Michaelis and Menten). The other,
a simulator without a likelihood, is saturation by an enzyme that dies at random during the assay.
The study runs two assays at a time, until one law is convincing or the money is spent.
"""

import numpy as np
import pymc as pm

import pymc_scientist as pms

NOISE = 0.05
SPACE = pms.Space(substrate=pms.Space.log(0.03, 30))


def cost(design):
    return 1 + design["substrate"] / 10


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
study = pms.Study({name: law(name) for name in METHODS}, method=METHODS, random_seed=1)
study.run(world, SPACE, n=2, cost=cost, total_cost=40, probability=0.95, target="model")
print(study.report())
