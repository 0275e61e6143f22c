"""Models with a deterministic solver, for the benchmark of ``emulate``.

Each takes ``opaque``. If it is false, the same equations are written in PyTensor, so that
``tempered`` can give the reference posterior.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pelts_posterior import PELTS, populations


def solved(function, x, opaque):
    """``function(xp, x)``, behind a wrapper that hides it from PyTensor if ``opaque``."""
    if not opaque:
        return function(pt, x)
    ndim = function(np, np.ones(x.type.shape)).ndim
    output = pt.TensorType("float64", (None,) * ndim)
    return pytensor.wrap_py([pt.dvector], [output])(lambda values: function(np, values))(x)


def noisy(values, sd):
    return np.random.default_rng(1).normal(values, sd)


def pelts():
    with pm.Model() as model:
        centres, spreads = [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]
        rates = pm.TruncatedNormal("rates", centres, spreads, lower=0)
        start = pm.LogNormal("start", np.log(10), 1, shape=2)
        solve = pytensor.wrap_py([pt.dvector], [pt.TensorType("float64", (21, 2))])(populations)
        mean = pt.log(solve(pt.concatenate([rates, start])))
        pm.LogNormal("pelts", mean, pm.LogNormal("noise", -1, 1, shape=2), observed=PELTS)
    return model


def chain(opaque):
    """Three solvers: a drug's level feeds its effect, and a third gives counts of cells."""
    times = np.linspace(0.5, 12, 12)

    def level(xp, x):
        return 10 * (xp.exp(-x[0] * times) - xp.exp(-(x[0] + x[1]) * times))

    def effect(xp, x):
        return x[:-2] ** x[-1] / (x[-2] ** x[-1] + x[:-2] ** x[-1])

    def cells(xp, x):
        return 200 / (1 + 20 * xp.exp(-x[0] * times)) * xp.exp(-0.2 * x[1] * times)

    true_level = level(np, [0.25, 1.2])
    with pm.Model() as model:
        rates = pm.LogNormal("rates", [-1, 0], 0.7)
        shape = pm.LogNormal("shape", [1, 0.3], [0.7, 0.3])
        growth = pm.LogNormal("growth", 0, 0.5)
        levels = pt.specify_shape(solved(level, rates, opaque), 12)
        effects = solved(effect, pt.concatenate([levels, shape]), opaque)
        counts = solved(cells, pt.stack([growth, rates[0]]), opaque)
        pm.LogNormal(
            "level", pt.log(levels), 0.15, observed=np.exp(noisy(np.log(true_level), 0.15))
        )
        seen = noisy(effect(np, np.r_[true_level, 3, 1.7]), 0.04)
        pm.StudentT("effect", 4, effects, sigma=pm.HalfNormal("noise", 0.1), observed=seen)
        pm.Poisson(
            "cells", counts, observed=np.random.default_rng(2).poisson(cells(np, [0.8, 0.25]))
        )
    return model


def plume(opaque, points=2000):
    """A long output: a pulse that drifts and spreads, on a grid of places and times."""
    place, time = np.meshgrid(np.linspace(0, 10, points // 20), np.linspace(1, 4, 20))

    def field(xp, x):
        width = 4 * x[2] * time
        return x[0] * xp.exp(-((place - x[3] - x[1] * time) ** 2) / width) / xp.sqrt(width)

    with pm.Model() as model:
        x = pm.LogNormal("x", [1, 0, -1, 0.5], 0.5)
        seen = noisy(field(np, [3, 1.3, 0.3, 2]), 0.3)
        pm.Normal("y", solved(field, x, opaque), pm.HalfNormal("noise", 1), observed=seen)
    return model


def failing(opaque):
    """The solver fails beyond a curved boundary that cuts through the posterior."""
    times = np.linspace(0, 3, 8)

    def decay(xp, x):
        return xp.where(x[0] * x[1] > 1.65, np.nan, x[0] * xp.exp(-x[1] * times))

    with pm.Model() as model:
        x = pm.Uniform("x", 0.1, [4, 3])
        pm.Normal("y", solved(decay, x, opaque), 0.15, observed=noisy(decay(np, [2, 0.8]), 0.15))
    return model


def two_modes(opaque):
    """A source that a nearly straight row of sensors can hardly tell from its mirror image."""
    along = np.linspace(-2, 2, 9)

    def signal(xp, x):
        return x[2] / (0.5 + (along - x[0]) ** 2 + (0.004 * along**2 - x[1]) ** 2)

    with pm.Model() as model:
        x = pt.concatenate([pm.Normal("place", [0, 0.2], 1.2), pm.LogNormal("power", [1], 0.5)])
        seen = noisy(signal(np, [0.6, 1.1, 3]), 0.04)
        pm.Normal("y", solved(signal, x, opaque), 0.04, observed=seen)
    return model


def twenty_inputs(opaque):
    """The pressure along a rod of twenty unknown conductivities, under two loads."""
    loads = np.array([np.linspace(1, 2, 20), np.cos(np.linspace(0, 5, 20))])

    def pressure(xp, x):
        return xp.cumsum(loads * xp.exp(-x), axis=1)

    with pm.Model() as model:
        x = pm.Normal("x", 0, 0.5, shape=20)
        seen = noisy(pressure(np, np.random.default_rng(3).normal(0, 0.5, 20)), 0.2)
        pm.Normal("y", solved(pressure, x, opaque), 0.2, observed=seen)
    return model


BUDGETS = {chain: 150, plume: 150, failing: 150, two_modes: 150, twenty_inputs: 600}
