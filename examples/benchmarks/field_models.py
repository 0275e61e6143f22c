"""Models of data as they come from the field. Each has a likelihood, which gives the reference.

A likelihood-free method only simulates from them. Covariates are constants inside the graph, so
it must find their effect by itself. The data are simulated, from the stated values.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import signal, special

import pymc_scientist as pms


def counts_with_covariate(rng):
    """200 zero-inflated counts whose rate follows a covariate."""
    x = rng.normal(size=200)
    y = rng.poisson(np.exp(1 + 0.6 * x)) * (rng.random(200) < 0.7)
    rate = pt.exp(pm.Normal("level", 0.5, 1) + pm.Normal("slope", 0, 0.5) * x)
    pm.ZeroInflatedPoisson("y", pm.Beta("present", 2, 2), rate, observed=y)


def heavy_tails(rng):
    """300 draws of Student's distribution."""
    tails, centre, scale = (
        pm.Uniform("tails", 1, 10),
        pm.Normal("centre", 0, 3),
        pm.LogNormal("scale"),
    )
    pm.StudentT("y", tails, mu=centre, sigma=scale, observed=1 + 0.7 * rng.standard_t(3, 300))


def autoregression(rng):
    """200 steps of a second-order autoregression."""

    def draw(first, second, noise, rng=None, size=None):
        rows = zip(first.ravel(), second.ravel(), noise.ravel(), strict=True)
        return np.array(
            [signal.lfilter([s], [1, -a, -b], rng.normal(size=200)) for a, b, s in rows]
        )

    def log_density(y, first, second, noise):
        before = pt.concatenate([pt.zeros(2), y])
        return pm.logp(pm.Normal.dist(first * before[1:-1] + second * before[:-2], noise), y)

    y = signal.lfilter([0.5], [1, -0.6, 0.4], rng.normal(size=200))
    parameters = pm.Uniform("first", -1, 1), pm.Uniform("second", -0.9, 0), pm.LogNormal("noise")
    pm.CustomDist("y", *parameters, random=pms.batched(draw), logp=log_density, observed=y)


def drug_level(rng):
    """A dose's absorption and elimination at 30 times, under proportional noise."""
    times = np.geomspace(0.1, 24, 30)

    def log_level(xp, height, loss, uptake):
        return xp.log(height * -xp.expm1(-uptake * times)) - loss * times

    y = rng.lognormal(log_level(np, 8, 0.15, 1.2), 0.15)
    rates = pm.LogNormal("height", 2, 1), pm.LogNormal("loss", -2, 0.7), pm.LogNormal("uptake")
    pm.LogNormal("y", log_level(pt, *rates), pm.LogNormal("noise", -1.5, 0.5), observed=y)


def choices_and_times(rng):
    """150 trials with two observed variables: a choice, and a time that depends on it."""
    x = rng.uniform(-1, 1, 150)
    chosen = rng.random(150) < special.expit(2 * x)
    choice = pm.Bernoulli("choice", logit_p=pm.Uniform("gain", 0, 4) * x, observed=chosen)
    mean = pm.Normal("pace", -0.5, 0.5) + pm.Normal("cost", 0, 0.5) * choice
    times = rng.lognormal(-0.7 + 0.3 * chosen, 0.3)
    pm.LogNormal("time", mean, pm.Uniform("spread", 0.1, 1), observed=times)


def survival(rng):
    """120 lifetimes that depend on a dose, and are censored at 2."""
    dose = rng.uniform(0, 1, 120)
    y = np.minimum(np.exp(0.8 - dose) * rng.weibull(1.5, 120), 2)
    scale = pt.exp(pm.Normal("level", 0.5, 0.5) + pm.Normal("effect") * dose)
    pm.Censored("y", pm.Weibull.dist(pm.Uniform("shape", 0.5, 4), scale), upper=2, observed=y)


def spot(rng):
    """A 16 by 16 image of photon counts around a source."""
    rows, columns = np.indices((16, 16))

    def rate(xp, row, column, height):
        return 1 + height * xp.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 10)

    source = pm.Uniform("row", 2, 13), pm.Uniform("column", 2, 13), pm.LogNormal("height", 1.5, 0.5)
    pm.Poisson("y", rate(pt, *source), observed=rng.poisson(rate(np, 6.3, 9.6, 5)))


def batch_effect(rng):
    """80 measurements that share one hidden offset, so are alike but not independent."""

    def draw(level, noise, rng=None, size=None):
        offset = 0.2 * rng.normal(size=(len(level), 1))
        return level.reshape(-1, 1) + offset + noise.reshape(-1, 1) * rng.normal(size=size)

    def log_density(y, level, noise):
        of_mean = pm.logp(pm.Normal.dist(level, pt.sqrt(0.04 + noise**2 / 80)), y.mean())
        spread = -79 * pt.log(noise) - 40 * y.var() / noise**2
        return pt.ones_like(y) * (of_mean + spread - np.log(80) / 2 - 39.5 * np.log(2 * np.pi)) / 80

    parameters = pm.Normal("level", 0, 2), pm.Uniform("noise", 0.3, 3)
    y = rng.normal(0.7, 1.0, 80)
    pm.CustomDist("y", *parameters, random=pms.batched(draw), logp=log_density, observed=y)


def follow_up(rng):
    """100 lifetimes, each censored at the end of its own follow-up."""
    ends, treated = rng.uniform(0.5, 4, 100), np.arange(100) % 2
    y = np.minimum(rng.lognormal(0.3 + 0.5 * treated, 0.8), ends)
    mean = pm.Normal("level") + pm.Normal("effect") * treated
    pm.Censored("y", pm.LogNormal.dist(mean, pm.Uniform("spread", 0.2, 2)), upper=ends, observed=y)


def hidden_trend(rng):
    """60 noisy readings of a level whose slope drifts at random."""
    response = np.tri(60) @ np.tri(60)
    y = response @ rng.normal(0, 0.05, 60) + rng.normal(0, 1, 60)
    drift, noise = pm.LogNormal("drift", -3, 0.7), pm.LogNormal("noise", 0, 0.5)
    pm.MvNormal("y", 0, drift**2 * (response @ response.T) + noise**2 * np.eye(60), observed=y)


def survey(rng):
    """A smooth Gaussian process at 45 scattered sites."""
    sites = rng.uniform(0, 10, (45, 2))
    distances = np.linalg.norm(sites[:, None] - sites, axis=2)

    def covariance(xp, length, size, noise):
        r = 5**0.5 * distances / length
        return size**2 * (1 + r + r**2 / 3) * xp.exp(-r) + noise**2 * np.eye(45)

    y = rng.multivariate_normal(np.full(45, 0.5), covariance(np, 3, 1, 0.3))
    scales = (
        pm.LogNormal("length", 1, 0.5),
        pm.LogNormal("size", 0, 0.5),
        pm.Uniform("noise", 0.1, 1),
    )
    pm.MvNormal("y", pm.Normal("level") * np.ones(45), covariance(pt, *scales), observed=y)


MODELS = (
    counts_with_covariate,
    heavy_tails,
    autoregression,
    drug_level,
    choices_and_times,
    survival,
    spot,
    batch_effect,
    follow_up,
    hidden_trend,
    survey,
)


def build(define):
    with pm.Model() as model:
        define(np.random.default_rng(0))
    return model
