"""NPE beside that of sbi. Needs `pip install sbi`, which we do not depend on.

The two-moons task is that of Lueckmann and others (2021). Its posterior is known exactly: undoing
the shift that the parameters cause turns each draw of the noise into two parameter values.
"""

import arviz as az
import numpy as np
import pymc as pm
import torch
from common import QUIET, errors, polynomial, timed
from sbi.inference import NPE
from sbi.utils import BoxUniform

import pymc_scientist as pms

SEEN = np.array([-0.64, 0.16])
DRAWS = 4000


def crescent(rng, count):
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, count), rng.normal(0.1, 0.01, count)
    return np.column_stack([0.25 + radius * np.cos(angle), radius * np.sin(angle)])


@pms.batched
def two_moons(rng, theta, size):
    along, across = theta.sum(1), np.diff(theta)[:, 0]
    return crescent(rng, len(theta)) + np.column_stack([-abs(along), across]) / np.sqrt(2)


def as_result(theta):
    return az.from_dict({"posterior": {"theta": np.asarray(theta, float)[None]}})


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
    runs, name = pms.simulate(simulations, model=model, random_seed=0, **QUIET), "y"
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


with pm.Model() as moons:
    pm.Simulator("y", two_moons, pm.Uniform("theta", -1, 1, shape=2), observed=SEEN)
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
