"""Errors and warm times on the signal and LineWorld problems: medians of five seeds."""

import numpy as np
from common import QUIET, errors, mean_and_sd, polynomial, signal, timed

import pymc_scientist as pms

exact = pms.sample("grid", model=signal(), draws=50_000, random_seed=0, **QUIET)
model = signal(black_box=True)
pms.sample("bolfi", model=model, simulations=20, summary=mean_and_sd, **QUIET)  # imports torch
for method, budget, summary in (
    ("auto", 100, mean_and_sd),
    ("auto", 1000, None),
    ("bolfi", 100, mean_and_sd),
    ("bolfi", 400, mean_and_sd),
    ("lfire", 5000, mean_and_sd),
    ("lfire", 25_500, mean_and_sd),
    ("abc", 3000, mean_and_sd),
    ("smc_abc", 10_000, mean_and_sd),
    ("npe", 20_000, None),
):
    options = {"model": model, "simulations": budget, "summary": summary, **QUIET}
    fits = [timed(pms.sample, method, random_seed=seed, **options) for seed in range(5)]
    mean, spread, seconds = np.median([(*errors(fit, exact), took) for fit, took in fits], axis=0)
    print(f"| `{method}` | {budget:,} | {mean:.2f} | {spread:.0%} | {seconds:.1f} s |", flush=True)

pool = {f"degree {degree}": polynomial(degree) for degree in range(3)}
designs = [{"x": [x]} for x in np.linspace(-3, 3, 100)]
for target in ("model", "model", "parameters", "joint"):
    _, seconds = timed(pms.rank_designs, pool, designs, target=target, **QUIET)
    print(f"100 designs, 3 hypotheses, target {target}: {seconds:.1f} s")
