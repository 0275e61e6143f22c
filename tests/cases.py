"""Models whose posterior is known without a sampler, and the comparison with it."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

import arviz as az
import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_scientist as pms
from pymc_scientist.learning.protocols import Parameters, Spec, TrainingSet

EXACT = {"size": 20_000, "random_state": 0}  # how SciPy makes reference draws


def fit(method, model, seed=0, **options):
    return pms.sample(method, model=model, random_seed=seed, progressbar=False, **options)


def train(method, model, seed=0, **options):
    return pms.train(method, model=model, random_seed=seed, progressbar=False, **options)


def flat(result, name):
    values = result["posterior"][name].values
    return values.reshape(values.shape[0] * values.shape[1], -1)


def training_set(theta, y, observed=None):
    """What a learner is given for runs y (n, ...) from the prior. By default one is the data."""
    x, parameters = y.reshape(len(y), -1).astype(float), Parameters(theta, theta)
    columns = {"y": np.arange(x.shape[1]).reshape(y.shape[1:])}
    observed = x[0] if observed is None else observed.ravel()
    labels, is_integer = list(map(str, range(x.shape[1]))), np.zeros(theta.shape[1], bool)
    spec = Spec(observed, labels, columns, True, {}, parameters, is_integer, len(x))
    return TrainingSet(parameters, x, x[:, :0], spec)


@dataclass
class Case:
    model: pm.Model
    moments: dict  # name -> (mean, sd)
    log_evidence: float | None = None
    reference: dict | None = None  # name -> exact draws, with the draw axis first

    def check(self, result, bias=0.0):
        """Means and spreads lie within four Monte Carlo errors, plus an approximation's `bias`.

        `bias` is in exact standard deviations for a mean, and relative for a spread. With
        reference draws, the joint shape must agree too.
        """
        for name, (mean, sd) in self.moments.items():
            draws, mean, sd = flat(result, name), np.ravel(mean), np.ravel(sd)
            ess = np.minimum(np.ravel(az.ess(result, var_names=name)[name]), len(draws))
            assert np.all(ess > 100), f"{name}: an ESS of {ess} proves nothing"
            kurtosis = stats.kurtosis(draws, fisher=False).clip(max=9)
            mean_error, sd_error = abs(draws.mean(0) - mean) / sd, abs(draws.std(0) / sd - 1)
            assert np.all(mean_error < 4 / np.sqrt(ess) + bias), f"{name}: mean off {mean_error}"
            sd_limit = 2 * np.sqrt((kurtosis - 1) / ess) + bias
            assert np.all(sd_error < sd_limit), f"{name}: spread off {sd_error}"
        if self.reference is not None:
            self.check_shape(result, bias)

    def check_shape(self, result, bias=0.0):
        """Each parameter, and each sum and difference of two, has the exact distribution.

        The measure is the Wasserstein distance in exact standard deviations, which is the error
        of the mean for a shifted posterior. Correlations are compared as well.
        """
        ours = np.hstack([flat(result, name) for name in self.reference])
        exact = np.hstack([draws.reshape(len(draws), -1) for draws in self.reference.values()])
        ours, exact = ((draws - exact.mean(0)) / exact.std(0) for draws in (ours, exact))
        ess = min(az.ess(result, var_names=name)[name].min().item() for name in self.reference)
        error = np.sqrt(1 / min(ess, len(ours)) + 1 / len(exact))
        axes = np.eye(exact.shape[1])
        pairs = [(a + sign * b) / 2**0.5 for a, b in combinations(axes, 2) for sign in (1, -1)]
        for direction in (*axes, *pairs):
            distance = stats.wasserstein_distance(ours @ direction, exact @ direction)
            limit = (4 * error + 1.2 * bias) * max(1, np.std(exact @ direction))
            assert distance < limit, f"shape off {distance:.3f} along {direction}"
        gap = abs(np.corrcoef(ours.T) - np.corrcoef(exact.T)).max()
        assert gap < 4 * error + bias, f"correlation off {gap:.3f}"


def on_grid(log_density, **axes):
    """Moments and log integral of a density, by brute force on an even grid."""
    mesh = np.meshgrid(*axes.values(), indexing="ij")
    logs = log_density(*mesh)
    weights, moments = special.softmax(logs), {}
    for name, values in zip(axes, mesh, strict=True):
        mean = (weights * values).sum()
        moments[name] = (mean, np.sqrt((weights * (values - mean) ** 2).sum()))
    return moments, special.logsumexp(logs) + sum(np.log(a[1] - a[0]) for a in axes.values())


def grid_case(model, log_density, vector=None, **axes):
    """A case from a density on a grid. With `vector`, the axes are that variable's elements."""
    moments, evidence = on_grid(log_density, **axes)
    mesh = np.meshgrid(*axes.values(), indexing="ij")
    weights = special.softmax(log_density(*mesh)).ravel()
    cells = np.random.default_rng(0).choice(len(weights), EXACT["size"], p=weights)
    draws = {name: values.ravel()[cells] for name, values in zip(axes, mesh, strict=True)}
    if vector is not None:
        moments = {vector: tuple(zip(*moments.values(), strict=True))}
        draws = {vector: np.column_stack(list(draws.values()))}
    return Case(model, moments, evidence, draws)


X = np.array([-2.0, -1.0, 0.0, 1.0])
Y = 2 * X + 1 + np.random.default_rng(7).normal(0, 0.2, 4)


def polynomial_moments(degree, x=X, y=Y):
    design = np.vander(x, degree + 1, increasing=True)
    covariance = np.linalg.inv(design.T @ design / 0.04 + np.eye(degree + 1) / 9)
    evidence = stats.multivariate_normal.logpdf(
        y, cov=9 * design @ design.T + 0.04 * np.eye(len(x))
    )
    return covariance @ design.T @ y / 0.04, covariance, evidence


def polynomial(degree=1, x=X, y=Y):
    with pm.Model(coords={"power": range(degree + 1)}) as model:
        setting, theta = pm.Data("x", x), pm.Normal("theta", 0, 3, dims="power")
        mean = (theta * setting[:, None] ** np.arange(degree + 1)).sum(1)
        pm.Normal("y", mean, 0.2, observed=y, shape=setting.shape)
    mean, covariance, evidence = polynomial_moments(degree, x, y)
    draws = stats.multivariate_normal(mean, covariance).rvs(**EXACT)
    return Case(model, {"theta": (mean, np.sqrt(np.diag(covariance)))}, evidence, {"theta": draws})


line = cache(polynomial)

SIGNAL = np.random.RandomState(3).normal(1.5, 0.8, 50)
mean_and_sd = pms.batched(lambda x: np.column_stack([x.mean(1), x.std(1, ddof=1)]))


@cache
def signal():
    with pm.Model() as model:
        pm.Normal("x", pm.Uniform("mu", 0, 3), pm.Uniform("sigma", 0.1, 2.5), observed=SIGNAL)
    case = grid_case(
        model,
        lambda m, s: -50 * np.log(s) - 25 * (SIGNAL.var() + (SIGNAL.mean() - m) ** 2) / s**2,
        mu=np.linspace(0, 3, 400),
        sigma=np.linspace(0.1, 2.5, 400),
    )
    return replace(case, log_evidence=None)


@cache
def mixed():
    """Wildly different units, an edge, two observed variables, dims and a Deterministic."""
    with pm.Model(coords={"site": ["east", "west"]}) as model:
        level = pm.Normal("level", 0, [1e5, 1e-5], dims="site")
        rate = pm.Beta("rate", 2, 10)
        pm.Deterministic("percent", 100 * rate)
        pm.Normal("y", level, [1e5, 1e-5], observed=[1e5, -2e-5], dims="site")
        pm.Binomial("hits", 30, rate, observed=3)
    rate = stats.beta(5, 37)
    moments = {
        "level": ([5e4, -1e-5], np.array([1e5, 1e-5]) / np.sqrt(2)),
        "rate": (rate.mean(), rate.std()),
        "percent": (100 * rate.mean(), 100 * rate.std()),
    }
    evidence = stats.norm.logpdf([1, -2], 0, np.sqrt(2)).sum() + stats.betabinom.logpmf(
        3, 30, 2, 10
    )
    level = stats.norm(*moments["level"]).rvs((EXACT["size"], 2), random_state=1)
    return Case(model, moments, evidence, {"level": level, "rate": rate.rvs(**EXACT)})


@cache
def nested_bounds():
    with pm.Model() as model:
        inner = pm.Uniform("inner", 0, pm.Uniform("outer", 1, 3))
        pm.Normal("y", inner, 0.4, observed=1.8)
    return grid_case(
        model,
        lambda o, i: np.where(i < o, stats.norm.logpdf(1.8, i, 0.4) - np.log(2 * o), -np.inf),
        outer=np.arange(1.001, 3, 0.002),
        inner=np.arange(0.00075, 3, 0.0015),
    )


@cache
def simplex():
    counts = np.array([2, 9, 4])
    with pm.Model() as model:
        pm.Multinomial("counts", 15, pm.Dirichlet("w", np.full(3, 1.5)), observed=counts)
    posterior = stats.dirichlet(counts + 1.5)
    evidence = stats.dirichlet_multinomial.logpmf(counts, np.full(3, 1.5), 15)
    moments = {"w": (posterior.mean(), np.sqrt(posterior.var()))}
    return Case(model, moments, evidence, {"w": posterior.rvs(**EXACT)})


@cache
def integer():
    with pm.Model() as model:
        pm.Normal("y", pm.Poisson("n", 4), 1.0, observed=6.3)
    return grid_case(
        model, lambda n: stats.poisson.logpmf(n, 4) + stats.norm.logpdf(6.3, n), n=np.arange(40)
    )


@cache
def two_modes():
    """The prior tilts the balance, so lost or misweighted modes show in the mean."""
    with pm.Model() as model:
        pm.Normal("y", abs(pm.Normal("theta", 0.3, 1.5)), 0.15, observed=2.0)
    return grid_case(
        model,
        lambda t: stats.norm.logpdf(t, 0.3, 1.5) + stats.norm.logpdf(2, abs(t), 0.15),
        theta=np.linspace(-5, 5, 5001),
    )


@cache
def speck():
    """A curved, wavy response, whose posterior fills a ten-thousandth of the prior."""

    def response(a, b, xp=np):
        return [a + b**2 / 4 + xp.sin(2 * b) / 4, b + xp.sin(2 * a) / 3]

    seen = np.array(response(1.0, 0.7))
    with pm.Model() as model:
        theta = pm.Uniform("theta", -4, 4, shape=2)
        pm.Normal("y", pm.math.stack(response(*theta, pm.math)), 0.02, observed=seen)
    axis = np.linspace(-0.2, 0.2, 401)
    case = grid_case(
        model,
        lambda a, b: stats.norm.logpdf(seen[:, None, None], response(a, b), 0.02).sum(0),
        "theta",
        a=1 + axis,
        b=0.7 + axis,
    )
    return replace(case, log_evidence=None)


@cache
def ordered():
    with pm.Model() as model:
        pair = pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered)
        pm.Normal("y", pair, 1, observed=[0.5, -0.5])
    axis = np.linspace(-5, 5, 1001)
    return grid_case(
        model,
        lambda a, b: (
            np.where(a < b, np.log(2), -np.inf)
            + sum(map(stats.norm.logpdf, (a, b, a - 0.5, b + 0.5)))
        ),
        "pair",
        a=axis,
        b=axis + 0.005,
    )


@cache
def failing():
    """Runs die out more often at small theta; one output is constant, and one a copy."""

    @pms.batched
    def simulate(rng, theta, size):
        value = rng.normal(theta, 1)
        value[rng.random(value.shape) > special.expit(2.5 * theta)] = np.nan
        return np.hstack([value, 2 * value, np.full_like(value, 3)])

    with pm.Model() as model:
        pm.Simulator("y", simulate, pm.Normal("theta"), observed=[-0.5, -1.0, 3.0])
    case = grid_case(
        model,
        lambda t: stats.norm.logpdf(t) + stats.norm.logpdf(-0.5, t) + special.log_expit(2.5 * t),
        theta=np.linspace(-6, 6, 2001),
    )
    return replace(case, log_evidence=None)


def noisy(rng, theta, size):
    return rng.normal(theta, 0.5, size)


def black_box(simulator=noisy, observed=(1.0,), prior_sd=1.0):
    """With the default arguments, theta has the posterior Normal(0.8, sqrt(0.2))."""
    with pm.Model() as model:
        pm.Simulator("y", simulator, pm.Normal("theta", 0, prior_sd), observed=np.array(observed))
    draws = stats.norm(0.8, np.sqrt(0.2)).rvs(**EXACT)
    return Case(model, {"theta": (0.8, np.sqrt(0.2))}, reference={"theta": draws})


class Counted:
    """A simulator that counts its runs, and can be interrupted at one of them."""

    def __init__(self, interrupt_at=None):
        self.calls, self.interrupt_at = 0, interrupt_at

    def __call__(self, rng, theta, size):
        self.calls += 1
        if self.calls == self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        return noisy(rng, theta, size)
