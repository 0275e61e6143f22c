"""The lynx and hares in plain NumPy: data, solver, log posterior and reference draws."""

from functools import cache

import numpy as np
from scipy import optimize, special, stats

# Hare and lynx pelts, in thousands, that the Hudson's Bay Company collected from 1900 to 1920.
# The figures, the model and its priors are those of `lotka_volterra` in posteriordb.
PELTS = np.array(
    [
        [30, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22, 25.4, 27.1,
         40.3, 57, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7],
        [4, 6.1, 9.8, 35.2, 59.4, 41.7, 19, 13, 8.3, 9.1, 7.4,
         8, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6],
    ]
).T  # fmt: skip


def populations(x):
    """Lotka-Volterra by Runge-Kutta steps in the logarithms: (..., 6) to (..., 21, 2)."""
    growth, predation, death, uptake = np.moveaxis(x[..., :4], -1, 0)

    def slope(logs):
        hares, lynx = np.exp(logs.clip(-30, 30))
        return np.array([growth - predation * lynx, uptake * hares - death])

    path, step = [np.log(np.moveaxis(x[..., 4:], -1, 0))], 0.25
    for _ in range(80):
        a = slope(path[-1])
        b = slope(path[-1] + step / 2 * a)
        c = slope(path[-1] + step / 2 * b)
        d = slope(path[-1] + step * c)
        path.append(path[-1] + step / 6 * (a + 2 * b + 2 * c + d))
    return np.exp(np.moveaxis(np.array(path[::4]), (0, 1), (-2, -1)).clip(-30, 30))


def log_posterior(logs):
    """Of the logarithms (..., 8) of four rates, two populations and two noise scales."""
    theta = np.exp(logs)
    rates = stats.norm.logpdf(theta[..., :4], [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05])
    rest = stats.norm.logpdf(logs[..., 4:], [np.log(10), np.log(10), -1, -1])
    misses = np.log(PELTS / populations(theta[..., :6]))
    fit = stats.norm.logpdf(misses, scale=theta[..., None, 6:]).sum((-2, -1))
    return (rates + logs[..., :4]).sum(-1) + rest.sum(-1) + fit


@cache
def pelts_reference():
    """Draws (n, 8), by adaptive importance sampling around the highest mode."""
    start = np.log([0.55, 0.028, 0.8, 0.024, 34, 6, 0.25, 0.25])
    peak = optimize.minimize(lambda logs: -log_posterior(logs), start)
    centre, covariance, rng = peak.x, peak.hess_inv, np.random.default_rng(0)
    for count in (10_000, 50_000):
        proposal = stats.multivariate_t(centre, covariance, df=5, seed=rng)
        logs = proposal.rvs(count)
        weights = special.softmax(log_posterior(logs) - proposal.logpdf(logs))
        centre, covariance = weights @ logs, np.cov(logs.T, aweights=weights)
    return np.exp(rng.choice(logs, 50_000, p=weights))


def errors(draws, reference):
    """The worst error of a mean, in reference standard deviations, and of a spread."""
    mean = abs(draws.mean(0) - reference.mean(0)) / reference.std(0)
    return float(mean.max()), float(abs(draws.std(0) / reference.std(0) - 1).max())
