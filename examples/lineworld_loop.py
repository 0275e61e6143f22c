"""The whole loop in LineWorld, under exact, SMC and neural inference.

The study starts with a constant alone. That cannot produce the data, so a proposer raises the
degree. The study then chooses the measurements that best tell its hypotheses apart.
"""

from pathlib import Path

import numpy as np
from models import NOISE, X, Y, polynomial

import pymc_scientist as pms

OUTPUT = Path("output")
OUTPUT.mkdir(exist_ok=True)
MENU = [{"x": x} for x in np.arange(-3.0, 4.0)]


def world(design, rng):
    return 2 * design["x"] + 1 + rng.normal(0, NOISE)


def raise_the_degree(history, beliefs, report):
    return {f"degree {k}": polynomial(k) for k in (len(beliefs), len(beliefs) + 1)}


for method, options in {"exact": {}, "tempered": {}, "npe": {"simulations": 3000}}.items():
    study = pms.Study(
        {"degree 0": polynomial(0)},
        [({"x": x}, y) for x, y in zip(X, Y, strict=True)],
        method=method,
        proposer=raise_the_degree,
        random_seed=1,
        progressbar=False,
        **options,
    )
    first_ranking = study.rank(MENU, target="model")
    beliefs = study.run(world, MENU, budget=8, target="model")
    print(f"\n{method}: chose x = {study.history.settings['x'][len(X) :]}")
    print(beliefs[["log_evidence", "log_evidence_se", "probability", "fits"]].round(3).to_string())

    if method == "exact":
        print(f"The proposer was told:\n{study.proposals[0].report}")
        bands = study.predict({"x": np.linspace(-4, 4, 33)})
        pms.plot_predictive(bands, study.results["degree 1"]).savefig(OUTPUT / "loop_bands.png")
        pms.plot_designs(first_ranking, MENU).savefig(OUTPUT / "loop_designs.png")
        pms.plot_probabilities(study).savefig(OUTPUT / "loop_probabilities.png")
