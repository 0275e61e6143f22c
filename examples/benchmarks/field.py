"""`auto` on raw data, against the exact posterior: python field.py [BUDGET ...] [--sbi]

With `--sbi`, which needs `pip install sbi`, its NPE runs beside it with an embedding network.
"""

import argparse
from contextlib import chdir
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import QUIET, timed
from field_models import MODELS, build, spot

import pymc_scientist as pms


def columns(model, group):
    """The free variables of a result's group as a matrix (draws, parameters)."""
    return np.column_stack([group[rv.name].values.ravel() for rv in model.free_RVs])


def by_auto(model, simulations):
    result = pms.sample("auto", model=model, simulations=simulations, random_seed=0, **QUIET)
    return columns(model, result["posterior"]), result["posterior"].attrs.get("log_evidence")


def by_sbi(model, simulations, is_image):
    import torch
    from sbi.inference import NPE
    from sbi.neural_nets import posterior_nn
    from sbi.neural_nets.embedding_nets import CNNEmbedding

    torch.manual_seed(0)
    runs = pms.simulate(simulations, model=model, random_seed=0, **QUIET)
    names = [rv.name for rv in model.observed_RVs]
    x = np.hstack([runs["prior_predictive"][k].values.reshape(simulations, -1) for k in names])
    seen = np.hstack([runs["observed_data"][k].values.ravel() for k in names])
    theta, x, seen = (
        torch.tensor(values, dtype=torch.float32)
        for values in (columns(model, runs["prior"]), np.arcsinh(x), np.arcsinh(seen))
    )
    shape = runs["observed_data"][names[0]].shape if is_image else (len(seen),)
    network = posterior_nn("nsf", embedding_net=CNNEmbedding(shape, kernel_size=3))
    with TemporaryDirectory() as folder, chdir(folder):  # sbi writes logs where it stands
        inference = NPE(density_estimator=network, show_progress_bars=False)
        density = inference.append_simulations(theta, x).train()
    return density.sample((4000,), seen[None])[:, 0].detach().numpy(), None


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("budgets", nargs="*", type=int, default=[1000, 10_000])
parser.add_argument("--sbi", action="store_true")
arguments = parser.parse_args()

rows = []
for define in MODELS:
    model = build(define)
    reference = pms.sample("tempered", model=model, draws=2000, random_seed=0, **QUIET)["posterior"]
    exact = columns(model, reference)
    for budget in arguments.budgets:
        fits = {"auto": timed(by_auto, model, budget)}
        if arguments.sbi:
            fits["sbi"] = timed(by_sbi, model, budget, define is spot)
        for library, ((draws, evidence), seconds) in fits.items():
            rows.append(
                {
                    "model": define.__name__,
                    "simulations": budget,
                    "library": library,
                    "mean error": np.max(abs(draws.mean(0) - exact.mean(0)) / exact.std(0)),
                    "spread error": np.max(abs(draws.std(0) / exact.std(0) - 1)),
                    "evidence error": evidence and evidence - reference.attrs["log_evidence"],
                    "seconds": seconds,
                }
            )
            print(rows[-1], flush=True)
print(pd.DataFrame(rows).round(2).to_string(index=False))
