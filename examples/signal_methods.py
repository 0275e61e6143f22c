"""NUTS, ABC, BOLFI and LFIRE on one model, and then BOLFI's acquisitions and repeats."""

from pathlib import Path

import numpy as np
import pandas as pd
from models import errors, mean_and_sd, signal

import pymc_scientist as pms

OUTPUT = Path("output")
OUTPUT.mkdir(exist_ok=True)
SEEDS = range(5)
shared = {"model": signal(), "progressbar": False}
free = {**shared, "summary": mean_and_sd}

surrogates = {
    "bolfi": pms.train("bolfi", simulations=100, random_seed=1, **free),
    "lfire": pms.train("lfire", simulations=5000, mode="grid", random_seed=1, **free),
}
results = {
    "nuts": pms.sample("nuts", random_seed=1, **shared),
    "abc": pms.sample("abc", simulations=30_000, random_seed=1, **free),
}
for name, surrogate in surrogates.items():
    results[name] = surrogate.sample(random_seed=1, progressbar=False)
    pms.plot_surrogate(surrogate).savefig(OUTPUT / f"signal_{name}.png")

rows = {}
for name, result in results.items():
    posterior = result["posterior"]
    rows[name] = {"simulations": posterior.attrs["simulations"]}
    for variable in ("mu", "sigma"):
        rows[name][f"{variable} mean"] = posterior[variable].mean().item()
        rows[name][f"{variable} sd"] = posterior[variable].std().item()
print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string())

print(f"\nBOLFI with 100 simulations, medians of {len(SEEDS)} seeds:")
variants = [{"acquisition": rule} for rule in ("uncertainty", "lcb", "ei", "pi")]
for variant in [*variants, {"repeats": 2}, {"repeats": 5}]:
    fits = [pms.sample("bolfi", simulations=100, random_seed=s, **variant, **free) for s in SEEDS]
    mean, spread = np.median([errors(fit, results["nuts"]) for fit in fits], axis=0)
    print(f"  {variant}: mean off by {mean:.2f} sd, spread by {spread:.0%}")
