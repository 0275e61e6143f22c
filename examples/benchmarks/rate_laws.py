"""Hidden rate laws, none of them in the starting pool: how soon does a study find each one?

    python examples/benchmarks/rate_laws.py chosen|random EXPERIMENTS [NOISE [SEEDS]]

A study starts with one hypothesis, a power law in all inputs, and has the stock proposer. A law
counts as recovered when the most probable hypothesis has exactly its terms and factors.
"""

import sys
import time

import numpy as np
import pymc as pm

import pymc_scientist as pms

NOISE = float(sys.argv[3]) if len(sys.argv) > 3 else 0.03  # relative
RANGES = {"s": (0.02, 50), "b": (0.02, 50), "i": (0.02, 50), "e": (0.1, 10), "t": (0.1, 10)}

# Each takes three constants k that are drawn for each study, and then its inputs.
LAWS = {
    "linear(e) * saturation(s)":
        lambda k, e, s: e * s / (k[0] + s),
    "linear(e) * cooperativity(s)":
        lambda k, e, s: e * s**2.5 / (k[0] ** 2.5 + s**2.5),
    "linear(e) * substrate inhibition(s)":
        lambda k, e, s: e * s / (k[0] + s + s**2 / (10 * k[1])),
    "competitive inhibition(s, i)":
        lambda k, s, i: s / (k[0] * (1 + i / k[1]) + s),
    "uncompetitive inhibition(s, i)":
        lambda k, s, i: s / (k[0] + s * (1 + i / k[1])),
    "inhibition(i) * saturation(s)":
        lambda k, s, i: s / (k[0] + s) / (1 + i / k[1]),
    "saturation(b) * saturation(s) + constant":
        lambda k, b, s: 0.05 + b / (k[1] + b) * s / (k[0] + s),
    "linear(e) * saturation(s) * decay(t)":
        lambda k, e, s, t: e * s / (k[0] + s) * np.exp(-t / (4 * k[2])),
    "activation(b) * inhibition(i) * cooperativity(s)":
        lambda k, b, i, s: (1 + b / (5 * k[2])) / (1 + i / k[1]) * s**2 / (k[0] ** 2 + s**2),
    "saturation(b) * power(e) * saturation(s)":
        lambda k, b, e, s: b / (k[1] + b) * e**1.5 * s / (k[0] + s),
    "linear(e) * competitive inhibition(s, i) * decay(t)":
        lambda k, e, s, i, t: e * s / (k[0] * (1 + i / k[1]) + s) * np.exp(-t / (4 * k[2])),
    "saturation(b) * linear(e) * inhibition(i) * saturation(s)":
        lambda k, b, e, i, s: e * b / (k[2] + b) * s / (k[0] + s) / (1 + i / k[1]),
}  # fmt: skip


def power_law(inputs):
    with pm.Model() as model:
        log_rate = pm.Normal("log_scale", 0, 3)
        for name in inputs:
            log_rate += pm.Normal(f"order_{name}", 0, 1.5) * pm.math.log(pm.Data(name, [1.0]))
        pm.LogNormal("rate", log_rate, NOISE, observed=[1.0])
    return model


def recovered(name, seed, target, experiments):
    """Whether the true law leads, after each experiment."""
    law, rng = LAWS[name], np.random.default_rng([seed, list(LAWS).index(name)])
    inputs = law.__code__.co_varnames[1:]
    constants, scale = rng.lognormal(0, 0.5, 3), rng.lognormal(0, 1)
    study = pms.Study(
        {"power law": power_law(inputs)},
        proposer=pms.LawProposer(noise=NOISE, relative=True),
        random_seed=rng,
        progressbar=False,
    )
    study.run(
        lambda design, rng: scale * law(constants, **design) * rng.lognormal(0, NOISE),
        pms.Space(**{key: pms.Space.log(*RANGES[key]) for key in inputs}),
        budget=experiments,
        target=target,
    )
    return study.probabilities.idxmax(axis=1) == name, study


if __name__ == "__main__":
    target = {"chosen": "joint", "random": "random"}[sys.argv[1]]
    experiments, seeds = int(sys.argv[2]), int(sys.argv[4]) if len(sys.argv) > 4 else 1
    results = []
    for seed in range(seeds):
        for name in LAWS:
            start = time.process_time()
            leads, study = recovered(name, seed, target, experiments)
            results.append(leads)
            marks = "".join(".#"[int(lead)] for lead in leads)
            print(f"{marks} {time.process_time() - start:3.0f} s  {name}", flush=True)
    shares = np.mean(results, axis=0)
    needed = [max(np.flatnonzero(~leads), default=-1) + 2 for leads in results]
    print(f"The true law led for good after {np.mean(needed):.1f} experiments, on average.")
    print(", ".join(f"{n}: {shares[n - 1]:.0%}" for n in range(4, experiments + 1, 2)))
