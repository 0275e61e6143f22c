"""NPE beside that of sbi. Needs `pip install sbi`, which we do not depend on.

The two-moons task is that of Lueckmann and others (2021). Its posterior is known exactly: undoing
the shift that the parameters cause turns each draw of the noise into two parameter values.
"""

import numpy as np
import torch
from common import QUIET, as_result, errors, polynomial, timed
from sbi.inference import NPE
from sbi.utils import BoxUniform
from simulators import crescent
from tasks import TASKS

import pymc_scientist as pms

SEEN = np.array([-0.64, 0.16])
DRAWS = 4000


def exact_moons(rng):
    shift = np.sqrt(2) * (SEEN - crescent(rng, 3 * DRAWS))
    along = shift[:, 0] * rng.choice([-1, 1], len(shift))
    theta = np.column_stack([along - shift[:, 1], along + shift[:, 1]]) / 2
    return as_result(theta[(shift[:, 0] < 0) & (abs(theta) < 1).all(1)])


def ours(model, simulations):
    result = pms.sample("npe", model=model, simulations=simulations, random_seed=0, **QUIET)
    return as_result(result["posterior"]["theta"].values.reshape(DRAWS, -1))


def theirs(model, simulations, prior, estimator):
    torch.manual_seed(0)
    runs = pms.simulate(simulations, model=model, random_seed=0, **QUIET)
    [name] = runs["observed_data"].data_vars
    theta, y, seen = (
        torch.tensor(values, dtype=torch.float32)
        for values in (
            runs["prior"]["theta"].values[0],
            runs["prior_predictive"][name].values[0],
            runs["observed_data"][name].values,
        )
    )
    inference = NPE(prior, density_estimator=estimator, show_progress_bars=False)
    inference.append_simulations(theta, y).train()
    return as_result(inference.build_posterior().sample((DRAWS,), x=seen, show_progress_bars=False))


moons = TASKS["two_moons"].model(SEEN)
line = polynomial(1)
exact_line = pms.sample("exact", model=line, draws=50_000, chains=1, **QUIET)["posterior"]["theta"]
wide = torch.distributions.MultivariateNormal(torch.zeros(2), 9 * torch.eye(2))
ours(line, 300), theirs(line, 100, wide, "maf")  # warms both
for name, model, budget, prior, estimator, exact in (
    ("LineWorld", line, 3000, wide, "maf", as_result(exact_line[0])),
    (
        "two moons",
        moons,
        10_000,
        BoxUniform(-torch.ones(2), torch.ones(2)),
        "nsf",
        exact_moons(np.random.default_rng(0)),
    ),
):
    fits = {
        "ours": timed(ours, model, budget),
        f"sbi ({estimator})": timed(theirs, model, budget, prior, estimator),
    }
    for who, (result, seconds) in fits.items():
        mean, spread = errors(result, exact)
        score = pms.agreement({who: result}, reference=exact, **QUIET)["c2st"].item()
        print(
            f"\n| {name} | {who} | {mean:.2f} | {spread:.0%} | {score:.2f} | {seconds:.1f} s |",
            flush=True,
        )
