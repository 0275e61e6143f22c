"""How the error of a learned likelihood grows with the observed trials, on a race of two walkers.

For each number of trials it prints the median, over data sets, of the worst shift of the maximum
in exact posterior standard deviations. Arguments: the simulations, and a seed.
"""

import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_scientist as pms
from pymc_scientist.problem.linking import PYTHON_MODE


def race(lead, bound, delay, rng, size=None):
    times = [rng.wald(bound / np.exp(0.4 + side * lead / 2), bound**2) for side in (1, -1)]
    return np.stack([delay + np.minimum(*times), times[0] < times[1]], -1)


def exact(theta, trials):
    lead, bound, delay = theta
    time, side = trials[:, 0] - delay, 2 * trials[:, 1] - 1
    winner, loser = (1 / (bound * np.exp(0.4 + s * lead / 2)) for s in (side, -side))
    scale = bound**2
    return stats.invgauss.logpdf(time, winner, scale=scale) + stats.invgauss.logsf(
        time, loser, scale=scale
    )


def scores(log_density, theta, trials):
    steps = 1e-5 * np.eye(len(theta))
    pairs = [(log_density(theta + h, trials), log_density(theta - h, trials)) for h in steps]
    return np.array([up - down for up, down in pairs]) / 2e-5


def worst_shift(learned, rng, count):
    """By one Newton step of each likelihood from the true values."""
    theta = rng.uniform([-1.5, 0.9, 0.2], [1.5, 2.1, 0.5])
    trials, usual = (race(*np.tile(theta[:, None], n), rng) for n in (count, 3000))
    covariance = np.linalg.inv(count * np.cov(scores(exact, theta, usual)))
    gap = (scores(learned, theta, trials) - scores(exact, theta, trials)).sum(1)
    return np.max(abs(covariance @ gap) / np.sqrt(np.diag(covariance)))


if __name__ == "__main__":
    simulations, seed = map(int, sys.argv[1:])
    with pm.Model():
        bounds = {"lead": (-3.5, 3.5), "bound": (0.5, 2.5), "delay": (0.1, 0.6)}
        ranges = [pm.Uniform(name, *ends) for name, ends in bounds.items()]
        simulator = pms.batched(race)
        pm.CustomDist("y", *ranges, random=simulator, signature="(),(),()->(2)", observed=[1.0, 1])
        options = {"simulations": simulations, "rounds": 1, "progressbar": False}
        estimator = pms.train("nle", random_seed=seed, **options)
    theta, trials = pt.dvector(), pt.dmatrix()
    logs = pm.logp(estimator.dist({name: theta[k] for k, name in enumerate(bounds)}), trials)
    learned, rng = pm.compile([theta, trials], logs, mode=PYTHON_MODE), np.random.default_rng(seed)
    print("trusted for", estimator.trusted_trials)
    for count in (100, 1000, 10_000):
        print(count, np.median([worst_shift(learned, rng, count) for _ in range(12)]).round(2))
