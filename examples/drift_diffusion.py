"""Does caffeine speed up the evidence, or make people less careful? A drift-diffusion study.

Eight subjects make unequal numbers of two-way decisions, with and without caffeine. The simulator
of one decision has no likelihood here. It is learned once, and then used in two rival hierarchies.
docs/learned-likelihoods.md walks through this script, which takes a few minutes.
"""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pymc_scientist as pms

STEP = 0.002  # seconds
LONGEST = 15.0


def diffuse(drift, boundary, delay, rng, size=None):
    """Evidence drifts and diffuses from zero to plus or minus half the boundary.

    Returns (..., 2): the reaction time, and 1 for the upper side. An undecided trial is NaN.
    """
    drift, boundary, delay = np.broadcast_arrays(drift, boundary, delay)
    evidence, time = np.zeros(drift.size), np.full(drift.size, np.nan)
    waiting = np.arange(drift.size)
    for step in range(round(LONGEST / STEP)):
        evidence[waiting] += rng.normal(drift.flat[waiting] * STEP, STEP**0.5)
        is_done = abs(evidence[waiting]) >= boundary.flat[waiting] / 2
        time[waiting[is_done]] = (step + rng.random(is_done.sum())) * STEP
        waiting = waiting[~is_done]
        if not waiting.size:
            break
    return np.stack([time + delay.ravel(), evidence > 0], -1).reshape(*drift.shape, 2)


def learn_one_trial(simulations=50_000):
    """The priors here only set the range that is learned, and the observed trial only its shape."""
    with pm.Model():
        pm.CustomDist(
            "trial",
            pm.Uniform("drift", -1, 4),
            pm.Uniform("boundary", 0.7, 2.5),
            pm.Uniform("delay", 0.1, 0.6),
            random=pms.batched(diffuse),
            signature="(),(),()->(2)",
            observed=[0.8, 1.0],
        )
        return pms.train("nle", simulations=simulations, rounds=1, random_seed=0)


def run_experiment(rng):
    """Made-up data in which caffeine adds 0.7 to the drift."""
    subject = np.repeat(np.arange(8), rng.integers(30, 90, 8))
    caffeine = rng.integers(2, size=len(subject))
    drift = rng.normal(1.0, 0.4, 8)[subject] + 0.7 * caffeine
    time, correct = diffuse(drift, 1.5, 0.3, rng).T
    return pd.DataFrame(
        {"subject": subject, "caffeine": caffeine, "time": time, "correct": correct}
    )


def hypothesis(learned, data, caffeine_changes):
    """Subjects differ in their drift, and caffeine changes the "drift" or the "boundary"."""
    coords = {"subject": range(8), "trial": data.index, "part": ["time", "correct"]}
    with pm.Model(coords=coords) as model:
        mean, spread = pm.Normal("mean", 1, 0.7), pm.HalfNormal("spread", 0.5)
        ability = pm.Normal("ability", mean, spread, dims="subject")
        parameters = {
            "drift": ability[data["subject"].to_numpy()],
            "boundary": pm.Uniform("boundary", 1, 2.2),
            "delay": pm.Uniform("delay", 0.1, 0.6),
        }
        parameters[caffeine_changes] += pm.Normal("effect", 0, 0.5) * data["caffeine"].to_numpy()
        learned.to_model(
            "y", parameters, observed=data[["time", "correct"]], dims=("trial", "part")
        )
    return model


if __name__ == "__main__":
    learned, data = learn_one_trial(), run_experiment(np.random.default_rng(1))
    print(f"{len(data)} trials; the likelihood can be trusted for {learned.trusted_trials}")
    results = {}
    for rival in ("drift", "boundary"):
        with hypothesis(learned, data, rival):
            results[rival] = pms.sample("nuts", draws=500, tune=500, chains=2, random_seed=0)
            pm.compute_log_likelihood(results[rival])
    print(az.compare(results))
    print(az.summary(results["drift"], var_names=["mean", "effect", "boundary", "delay"]))
