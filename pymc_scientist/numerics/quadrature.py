"""The midpoint rule on a product grid whose lines gather where the mass is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_scientist.numerics.weights import normalise, systematic_resample

_PASSES = 4


@dataclass
class Quadrature:
    """Cell edges for each axis, the share of the mass in each cell, and the log integral."""

    edges: list[np.ndarray]
    mass: np.ndarray
    log_integral: float

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points (count, d) spread evenly within their cells, and those cells' centres."""
        cells = rng.permutation(systematic_resample(self.mass.ravel(), count, rng))
        pairs = list(zip(self.edges, np.unravel_index(cells, self.mass.shape), strict=True))
        low = np.column_stack([edges[k] for edges, k in pairs])
        high = np.column_stack([edges[k + 1] for edges, k in pairs])
        return rng.uniform(low, high), (low + high) / 2

    def marginal(self, axis: int) -> np.ndarray:
        return self.mass.sum(tuple(k for k in range(self.mass.ndim) if k != axis))


def integrate(
    log_density: Callable[[np.ndarray], np.ndarray],
    pilot: np.ndarray,
    is_integer: np.ndarray,
    cells: int,
) -> tuple[Quadrature, float]:
    """Integrate a density that ``pilot`` (n, d) roughly samples.

    Integer axes get edges at half-integers. Returns the last grid, and the change in the log
    integral from the grid before it, which has 30% fewer lines.
    """
    edges = []
    for column, integer in zip(pilot.T, is_integer, strict=True):
        knots = np.quantile(column, np.linspace(0, 1, 41))
        reach = 0.5 * np.ptp(column) + 1e-300
        knots = np.r_[knots[0] - reach, knots, knots[-1] + reach]
        edges.append(_place(knots, np.r_[0.01, np.ones(40), 0.01], cells // 2, integer))
    grid = _evaluate(log_density, edges)
    for resolution in [cells // 2] * (_PASSES - 3) + [int(0.7 * cells), cells]:
        previous = grid.log_integral
        edges = [
            _place(*_extended(grid.edges[axis], grid.marginal(axis)), resolution, integer)
            for axis, integer in enumerate(is_integer)
        ]
        grid = _evaluate(log_density, edges)
    return grid, abs(grid.log_integral - previous)


def _extended(edges: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut off empty ends, and add a cell beyond any end that still holds mass."""
    held = np.flatnonzero(mass > 1e-9)
    first, last = max(held[0] - 1, 0), min(held[-1] + 2, len(mass))
    edges, mass = edges[first : last + 1], mass[first:last]
    reach = (edges[-1] - edges[0]) / 2
    if mass[0] > 1e-6:
        edges, mass = np.r_[edges[0] - reach, edges], np.r_[mass[0] / 100, mass]
    if mass[-1] > 1e-6:
        edges, mass = np.r_[edges, edges[-1] + reach], np.r_[mass, mass[-1] / 100]
    return edges, mass


def _place(edges: np.ndarray, mass: np.ndarray, cells: int, integer: bool) -> np.ndarray:
    """New edges, spaced as density ** (-1/3), which balances the midpoint rule's error."""
    if integer and edges[-1] - edges[0] <= cells:
        return np.arange(np.floor(edges[0] + 0.5), np.ceil(edges[-1] - 0.5) + 2) - 0.5
    need = (np.diff(edges) ** 2 * mass) ** (1 / 3)
    # A wide cell's midpoint underrates a tail's mass, so a share of the lines is spread evenly.
    total = np.r_[0, np.cumsum(need / need.sum() + 0.4 * np.diff(edges) / np.ptp(edges))]
    placed = np.interp(np.linspace(0, total[-1], cells + 1), total, edges)
    return np.unique(np.round(placed + 0.5) - 0.5 if integer else placed)


def _evaluate(
    log_density: Callable[[np.ndarray], np.ndarray], edges: list[np.ndarray]
) -> Quadrature:
    centres = np.meshgrid(*((e[1:] + e[:-1]) / 2 for e in edges), indexing="ij")
    log_volume = sum(np.meshgrid(*(np.log(np.diff(e)) for e in edges), indexing="ij", sparse=True))
    points = np.column_stack([axis.ravel() for axis in centres])
    log_mass = log_density(points) + np.ravel(log_volume)
    mass = normalise(log_mass)
    log_integral = float(log_mass[mass.argmax()] - np.log(mass.max()))
    return Quadrature(edges, mass.reshape(centres[0].shape), log_integral)
