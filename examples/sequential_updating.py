"""Yesterday's posterior as today's prior gives the posterior of all the data."""

from pathlib import Path

import numpy as np
import pymc as pm

import pymc_scientist as pms

OUTPUT = Path("output")
OUTPUT.mkdir(exist_ok=True)
SEEDED = {"random_seed": 1, "progressbar": False}
waits = np.random.default_rng(0).gamma(3, 2, 24)


def first_prior():
    return {"shape": pm.HalfNormal("shape", 5), "rate": pm.Exponential("rate", 1)}


def fit(prior, data):
    with pm.Model() as model:
        variables = prior()
        pm.Gamma("wait", variables["shape"], variables["rate"], observed=data)
        return model, pms.sample("tempered", draws=5000, **SEEDED)


model, yesterday = fit(first_prior, waits[:12])
learned = pms.LearnedPrior.fit(yesterday, model=model, **SEEDED)
results = {
    "all at once": fit(first_prior, waits)[1],
    "first half": yesterday,
    "half, then half": fit(learned.to_model, waits[12:])[1],
}
print(pms.agreement(results, reference="all at once", **SEEDED).round(3).to_string())
pms.plot_posteriors(results, reference="all at once").savefig(OUTPUT / "updating.png")
pms.plot_prior(learned, yesterday).savefig(OUTPUT / "updating_prior.png")
