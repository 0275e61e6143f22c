"""Influenza at an English boarding school in 1978, fitted with and without a likelihood.

Data: "Influenza in a boarding school", British Medical Journal, 4 March 1978.
"""

from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_scientist as pms

BOYS = 763
IN_BED = np.array([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4])
DAYS = np.arange(1, len(IN_BED) + 1)
STEPS = 4  # a day
OUTPUT = Path("output")


def rates():
    """Infections caused, and recoveries, a day for each ill boy."""
    contact = pm.LogNormal("contact", np.log(1.5), 0.5)
    recovery = pm.LogNormal("recovery", np.log(0.5), 0.5)
    pm.Deterministic("R0", contact / recovery)
    return contact, recovery


def epidemic(contact, recovery, exp, affected):
    """The number ill on each day; `affected(boys, chance)` says how many an event hits."""
    susceptible, ill, daily = BOYS - 1, 1, []
    for _ in DAYS:
        for _ in range(STEPS):
            infected = affected(susceptible, 1 - exp(-contact * ill / BOYS / STEPS))
            recovered = affected(ill, 1 - exp(-recovery / STEPS))
            susceptible, ill = susceptible - infected, ill + infected - recovered
        daily.append(ill)
    return daily


def count_in_bed(ill):
    pm.NegativeBinomial("in_bed", mu=ill + 0.1, alpha=10, observed=IN_BED, dims="day")


@pms.batched
def chance_epidemic(rng, contact, recovery, size):
    """Each infection and recovery is a chance event, so the counts have no tractable density."""
    return np.hstack(epidemic(contact, recovery, np.exp, rng.binomial))


with pm.Model(coords={"day": DAYS}) as deterministic:
    count_in_bed(pt.stack(epidemic(*rates(), pt.exp, lambda boys, chance: boys * chance)))

with pm.Model(coords={"day": DAYS}) as stochastic:
    count_in_bed(pm.Simulator("ill", chance_epidemic, *rates(), dims="day"))

free = {"simulations": 2000, "random_seed": 1}
results = {
    "deterministic, grid (reference)": pms.sample("grid", model=deterministic, random_seed=1),
    "deterministic, auto": pms.sample("auto", model=deterministic, **free),
    "stochastic, auto": pms.sample("auto", model=stochastic, **free),
}
for name, result in results.items():
    print(f"\n{name}: {result['posterior'].attrs['simulations']:,} simulations")
    print(az.summary(result))

# The stochastic band is wide because about a quarter of its epidemics die out at once.
reference, chance = results["deterministic, grid (reference)"], results["stochastic, auto"]
predictions = {
    "deterministic": pms.predict(reference, model=deterministic, random_seed=1),
    "stochastic": pms.predict(chance, model=stochastic, random_seed=1),
}
OUTPUT.mkdir(exist_ok=True)
posterior = pms.plot_posteriors(results, reference="deterministic, grid (reference)")
posterior.savefig(OUTPUT / "influenza_posterior.png")
pms.plot_predictive(predictions, reference).savefig(OUTPUT / "influenza_predictive.png")
print(f"\nSaved influenza_posterior.png and influenza_predictive.png in {OUTPUT}/")
