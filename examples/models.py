"""The two small problems that the examples and benchmarks share."""

import numpy as np
import pymc as pm

X = np.array([-2.0, -1.0, 0.0, 1.0])
NOISE = 0.2
Y = 2 * X + 1 + np.random.default_rng(7).normal(0, NOISE, len(X))
DEGREES = {"constant": 0, "line": 1, "quadratic": 2}


def polynomial(degree: int) -> pm.Model:
    """A hypothesis about LineWorld, where in truth y = 2x + 1 plus noise."""
    with pm.Model(coords={"power": range(degree + 1)}) as model:
        x = pm.Data("x", X)
        theta = pm.Normal("theta", 0, 3, dims="power")
        pm.Normal("y", sum(theta[k] * x**k for k in range(degree + 1)), NOISE, observed=Y)
    return model


def signal(black_box: bool = False) -> pm.Model:
    """Fifty Gaussian draws of unknown mean and spread."""
    data = np.random.RandomState(3).normal(1.5, 0.8, 50)
    with pm.Model() as model:
        mu, sigma = pm.Uniform("mu", 0, 3), pm.Uniform("sigma", 0.1, 2.5)
        if black_box:
            pm.Simulator(
                "x", lambda rng, m, s, size: rng.normal(m, s, size), mu, sigma, observed=data
            )
        else:
            pm.Normal("x", mu, sigma, observed=data)
    return model


def mean_and_sd(x: np.ndarray) -> list[float]:
    """The signal's sufficient statistics."""
    return [x.mean(), x.std(ddof=1)]


def errors(result, reference) -> tuple[float, float]:
    """The worst error of a mean, in reference standard deviations, and of a spread, relative."""
    ours, exact = (r["posterior"].to_dataset() for r in (result, reference))
    over = ("chain", "draw")
    mean = abs(ours.mean(over) - exact.mean(over)) / exact.std(over)
    spread = abs(ours.std(over) / exact.std(over) - 1)
    return tuple(max(values.max().item() for values in each.values()) for each in (mean, spread))
