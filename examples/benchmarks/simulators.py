"""The simulators of the benchmarks. Each maps parameters (n, d) to outputs (n, k).

All but the first follow the descriptions in Lueckmann and others (2021).
"""

from collections.abc import Callable

import numpy as np

Generator = np.random.Generator
Simulator = Callable[[Generator, np.ndarray], np.ndarray]


def for_pymc(simulator: Simulator) -> Callable[..., np.ndarray]:
    """As `pm.Simulator` calls it, with each parameter apart; for one run, or for a batch."""

    def black_box(rng: Generator, *arguments: np.ndarray) -> np.ndarray:
        *parameters, size = arguments
        return simulator(rng, np.reshape(parameters, (len(parameters), -1)).T).reshape(size)

    return black_box


def signal(rng: Generator, theta: np.ndarray) -> np.ndarray:
    """The mean and spread of fifty Gaussian draws."""
    values = rng.normal(theta[:, :1], theta[:, 1:], (len(theta), 50))
    return np.column_stack([values.mean(1), values.std(1, ddof=1)])


def crescent(rng: Generator, count: int) -> np.ndarray:
    angle = rng.uniform(-np.pi / 2, np.pi / 2, count)
    radius = rng.normal(0.1, 0.01, count)
    return np.column_stack([0.25 + radius * np.cos(angle), radius * np.sin(angle)])


def two_moons(rng: Generator, theta: np.ndarray) -> np.ndarray:
    along, across = theta.sum(1), np.diff(theta)[:, 0]
    return crescent(rng, len(theta)) + np.column_stack([-abs(along), across]) / np.sqrt(2)


def gaussian_mixture(rng: Generator, theta: np.ndarray) -> np.ndarray:
    spreads = rng.choice([1.0, 0.1], len(theta))
    return theta + spreads[:, None] * rng.standard_normal(theta.shape)


def gaussian_linear(rng: Generator, theta: np.ndarray) -> np.ndarray:
    return theta + np.sqrt(0.1) * rng.standard_normal(theta.shape)


def slcp(rng: Generator, theta: np.ndarray) -> np.ndarray:
    """Four points from a plane Gaussian, whose mean, spreads and correlation are the parameters."""
    noise = np.moveaxis(rng.standard_normal((2, len(theta), 4)), 0, -1)
    correlation = np.tanh(theta[:, 4, None])
    noise[..., 1] = correlation * noise[..., 0] + np.sqrt(1 - correlation**2) * noise[..., 1]
    points = theta[:, None, :2] + theta[:, None, 2:4] ** 2 * noise
    return (points + 1e-3 * rng.standard_normal(points.shape)).reshape(len(theta), -1)


def trajectory(
    rates: Callable[..., list[np.ndarray]], start: np.ndarray, step: float, every: int
) -> np.ndarray:
    """Ten states (n, variables, 10), ``every`` Runge-Kutta steps apart, from (variables, n)."""
    state, kept = start, []
    for count in range(9 * every):
        if count % every == 0:
            kept.append(state)
        slopes = [np.array(rates(*state))]
        for reach in (step / 2, step / 2, step):
            slopes.append(np.array(rates(*(state + reach * slopes[-1]))))
        state = state + step / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
    return np.transpose([*kept, state])


def sir(rng: Generator, theta: np.ndarray) -> np.ndarray:
    """Positive tests among a thousand people, every 17 days of an epidemic."""
    contact, recovery = theta.T

    def rates(susceptible: np.ndarray, infected: np.ndarray) -> list[np.ndarray]:
        new_cases = contact * susceptible * infected
        return [-new_cases, new_cases - recovery * infected]

    shares = trajectory(rates, np.outer([1 - 1e-6, 1e-6], np.ones(len(theta))), 17 / 68, 68)
    return 1.0 * rng.binomial(1000, np.clip(shares[:, 1], 0, 1))


def lotka_volterra(rng: Generator, theta: np.ndarray) -> np.ndarray:
    """Noisy numbers of prey, then of predators; solved for their logarithms."""
    birth, predation, death, growth = theta.T

    def rates(prey: np.ndarray, predators: np.ndarray) -> list[np.ndarray]:
        return [birth - predation * np.exp(predators), growth * np.exp(prey) - death]

    logs = trajectory(rates, np.outer(np.log([30, 1]), np.ones(len(theta))), 2.1 / 84, 84)
    return rng.lognormal(np.clip(logs.reshape(len(theta), -1), *np.log([1e-10, 1e4])), 0.1)
