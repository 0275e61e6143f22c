"""How often a study doubts its pool: falsely, with the true law in it, and rightly, without.

    python examples/benchmarks/doubt.py true|missing EXPERIMENTS STUDIES

The pool holds a linear law and a saturating one. With `true` the world saturates. With `missing` it
is also inhibited by its substrate, which bends the curve by about four standard deviations.
"""

import sys

import numpy as np
import pymc as pm

import pymc_scientist as pms

NOISE = 0.05
LAWS = {
    "linear": lambda s, top, half, block: top * s / half,
    "saturating": lambda s, top, half, block: top * s / (half + s),
    "inhibited": lambda s, top, half, block: top * s / (half + s + s**2 / block),
}


def hypothesis(name):
    with pm.Model() as model:
        top, half = pm.LogNormal("top", 0, 1), pm.LogNormal("half", 0, 1)
        block = pm.LogNormal("block", 3, 1) if name == "inhibited" else None
        pm.Normal("rate", LAWS[name](pm.Data("s", [1.0]), top, half, block), NOISE, observed=[0.5])
    return model


MODELS = {name: hypothesis(name) for name in LAWS}


def study(truth, experiments, seed, **options):
    """Whether the proposer was called, and whether the true law ends above 0.9."""
    rng = np.random.default_rng([seed, 2])
    constants = rng.lognormal(0, 1, 3) if truth == "saturating" else (1, 0.7, 25)
    constants = constants * rng.lognormal(0, 0.1, 3)
    study = pms.Study(
        {name: MODELS[name] for name in ("linear", "saturating")},
        proposer=lambda history, beliefs, report: {
            name: model for name, model in MODELS.items() if name not in beliefs.index
        },
        random_seed=rng,
        progressbar=False,
    )
    beliefs = study.run(
        lambda design, rng: rng.normal(LAWS[truth](design["s"], *constants), NOISE),
        pms.Space(s=(0.05, 20)),
        budget=experiments,
        **options,
    )
    return bool(study.proposals), beliefs["probability"].get(truth, 0) > 0.9, study


if __name__ == "__main__":
    truth = {"true": "saturating", "missing": "inhibited"}[sys.argv[1]]
    experiments, studies = int(sys.argv[2]), int(sys.argv[3])
    called, right = np.sum([study(truth, experiments, seed)[:2] for seed in range(studies)], axis=0)
    print(f"Of {studies} studies, {called} called the proposer, and {right} ended on the true law.")
