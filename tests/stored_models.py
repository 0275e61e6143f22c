"""The models of the samples in `stored/`. Editing one would orphan its files."""

import numpy as np
import pymc as pm

import pymc_scientist as pms

TIMES = np.linspace(0, 6, 60)


def two_modes():
    with pm.Model() as model:
        pm.Normal("y", abs(pm.Normal("theta", 0.3, 1.5)), 0.15, observed=2.0)
    return model


def curve():
    with pm.Model() as model:
        wave = pm.math.sin(pm.Uniform("theta", 0.5, 4) * TIMES)
        pm.Normal("y", wave, 0.3, observed=np.sin(2 * TIMES) + 0.3 * np.cos(40 * TIMES))
    return model


def counts():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("theta", 2, 1), observed=[0, 3, 1, 2, 2, 5])
    return model


@pms.batched
def sometimes_fails(rng, theta, size):
    return np.where(rng.normal(theta) < 0, np.nan, rng.normal(theta, 0.5, size))


def failing():
    with pm.Model() as model:
        pm.Simulator("y", sometimes_fails, pm.Normal("theta", 1, 1), observed=np.array([1.0]))
    return model


# For each estimator's file: its model, method and options.
ESTIMATORS = {
    "nle_components": (curve, "nle", {"simulations": 300, "steps": 100}),
    "nle_reduction": (curve, "nle", {"simulations": 100, "rounds": 1, "steps": 100}),
    "nle_trials": (counts, "nle", {"simulations": 300, "estimator": "autoregressive"}),
    "nle_failing": (failing, "nle", {"simulations": 200, "steps": 100}),
    "npe_flow": (two_modes, "npe", {"simulations": 300, "estimator": "flow", "steps": 100}),
    "npe_set": (counts, "npe", {"simulations": 300, "embedding": "set", "estimator": "mixture"}),
    "npe_series": (
        curve,
        "npe",
        {"simulations": 100, "embedding": "series", "estimator": "mixture", "steps": 100},
    ),
    "bolfi_discrepancy": (two_modes, "bolfi", {"simulations": 30, "form": "discrepancy"}),
    "bolfi_kernel": (
        two_modes,
        "bolfi",
        {"simulations": 30, "form": "discrepancy", "kernel": "gaussian"},
    ),
    "bolfi_failing": (failing, "bolfi", {"simulations": 50}),
    "lfire_grid": (failing, "lfire", {"simulations": 1000, "mode": "grid"}),
}
THETA = {"theta": [0.6, 1.0, 1.9, 2.1]}
SHARES = {"shares": [[0.2, 0.3, 0.5], [0.7, 0.1, 0.2]], "size": [0.4, 2.0]}
