"""A density fitted to samples, for use as a prior."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from scipy import stats

from pymc_scientist.base.archive import stored, write_archive
from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.base.progress import progress_bar
from pymc_scientist.base.validation import (
    Seed,
    number_between,
    one_of,
    require_memory,
    resolve_seed,
    whole_number,
)
from pymc_scientist.densities.conditional import ConditionalDensity, NetworkSettings, Pairs
from pymc_scientist.densities.mixture_flow import MixtureFlow
from pymc_scientist.numerics.gaussianiser import Gaussianiser
from pymc_scientist.numerics.weights import effective_size, systematic_resample
from pymc_scientist.priors.in_model import Factor, LearnedRV
from pymc_scientist.priors.samples import FEWEST_SAMPLES, MOST_COLUMNS, Samples, merge_repeats
from pymc_scientist.priors.supports import Support, bounds_in_model, parse_support

_FRESH_SAMPLES = 20_000
_ROWS_AT_ONCE = 10_000


@stored("learned_prior")
@dataclass(repr=False, eq=False)
class LearnedPrior:
    """A joint density of named variables, in their own units. Make one with `fit`."""

    supports: dict[str, Support]
    dims: dict[str, list[str]]
    coords: dict[str, np.ndarray]
    gaussianiser: Gaussianiser
    flow: MixtureFlow
    losses: dict[str, Any]

    @classmethod
    def fit(
        cls,
        samples: Any,
        *,
        bounds: Mapping[str, Any] | None = None,
        model: pm.Model | None = None,
        var_names: Sequence[str] | None = None,
        weights: Any = None,
        validation: Any = None,
        estimator: str = "flow",
        steps: int | None = None,
        device: str = "cpu",
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> "LearnedPrior":
        """Fit a density to samples.

        Parameters
        ----------
        samples : mapping, DataFrame, ArviZ data or callable
            Arrays (n, ...) by name; or a function ``(n, rng)`` that returns fresh ones.
        bounds : mapping, optional
            For each bounded variable ``(lower, upper)``, with None for no bound, or "simplex".
        model : pm.Model, optional
            The model that the draws came from: its free variables are fitted, on its supports.
        var_names : sequence of str, optional
            The variables to fit.
        weights : array, shape (n,), optional
        validation : optional
            Held-out samples; by default a part of ``samples``.
        estimator : {"flow", "mixture", "gaussian"}
            The first two fall back to the Gaussian unless they beat it on held-out samples.
        steps, device
            As for the method ``npe``.
        random_seed, progressbar
            As for `sample`.
        """
        kinds = {"flow": "autoregressive", "mixture": "mixture", "gaussian": "gaussian"}
        kind = kinds[one_of("estimator", estimator, kinds)]
        settings = NetworkSettings(
            "gaussian" if kind == "gaussian" else "auto", kind, None, steps, device, False
        ).check()
        rng = np.random.default_rng(resolve_seed(random_seed))
        names = [var_names] if isinstance(var_names, str) else var_names
        if names is None and model is not None:
            names = [rv.name for rv in model.free_RVs]
        if callable(samples) and weights is not None:
            raise ValueError("`weights` cannot go with a function that draws fresh samples.")
        given = Samples.read(samples(_FRESH_SAMPLES, rng) if callable(samples) else samples, names)
        supports = _supports(given, bounds or {}, model)
        points = given.points(supports, rng)
        given.require_variety(points, supports)
        points, weights, groups = merge_repeats(points, _checked_weights(weights, len(points)))
        if effective_size(weights) < FEWEST_SAMPLES / 2:
            raise ValueError(f"The weighted samples of {list(supports)} are worth too few to fit.")
        even = points[systematic_resample(weights, int(effective_size(weights)), rng)]
        gaussianiser = Gaussianiser.fit(even, keep_affine=np.zeros(points.shape[1], bool))

        def read(source: Any) -> np.ndarray:
            return Samples.read(source, list(supports)).points(supports, rng)

        def pairs(points: np.ndarray, **rest: Any) -> Pairs:
            return Pairs(np.empty((len(points), 0)), gaussianiser(points), **rest)

        held = points[:0] if validation is None else read(validation)
        weights = np.r_[weights / weights.mean(), np.ones(len(held))]
        with progress_bar("Training", None, progressbar, transient=True) as advance:
            density = ConditionalDensity.fit(
                pairs(np.vstack([points, held]), weights=weights, groups=groups),
                settings,
                rng,
                advance=advance,
                held_out=len(held),
                refresh=(lambda: pairs(read(samples(_FRESH_SAMPLES, rng))))
                if callable(samples)
                else None,
            )
        self = cls(supports, given.dims, given.coords, gaussianiser, MixtureFlow.of(density), {})
        # Losses are on the flow's scale; the mean Jacobian puts them in the user's units.
        log_jacobian = self._forward(self._backward(gaussianiser(even)))[1]
        shift = log_jacobian[np.isfinite(log_jacobian)].mean()
        for name, values in density.losses.items():
            if name in ("step", "training_loss", "validation_loss"):
                self.losses[name] = ("step", values[1] - shift * (name != "step"))
        return self

    def __repr__(self) -> str:
        return f"<LearnedPrior of {', '.join(self.supports)}>"

    @property
    def layout(self) -> Layout:
        """The variables' names and shapes."""
        return Layout([Slot(name, support.shape) for name, support in self.supports.items()])

    @property
    def record(self) -> xr.Dataset:
        """The training and validation risk at each check, in the user's units."""
        return xr.Dataset(self.losses)

    def _factors(self) -> dict[str, Factor]:
        factors, start = {}, 0
        for name, support in self.supports.items():
            columns = slice(start, start := start + support.size)
            factors[name] = Factor(support, self.gaussianiser[columns], self.flow, columns)
        return factors

    def _forward(self, values: Any) -> tuple[np.ndarray, np.ndarray]:
        """The flow's coordinates (n, d), and the log Jacobian (n,): minus infinity outside."""
        if isinstance(values, xr.DataTree | xr.Dataset):
            values = Samples.read(values, list(self.supports)).arrays
        arrays = self.layout.unpack(matrix := self.layout.as_matrix(values))
        for label in np.array(self.layout.labels)[np.isnan(matrix).any(0)]:
            raise ValueError(f"The values of {label!s} hold NaN.")
        with np.errstate(all="ignore"):
            parts = [factor.forward(np, arrays[name]) for name, factor in self._factors().items()]
            z, log_jacobian = np.hstack([part[0] for part in parts]), sum(part[1] for part in parts)
        inside = (abs(z) < 1e100).all(1) & np.isfinite(log_jacobian)
        return np.where(inside[:, None], z, 0), np.where(inside, log_jacobian, -np.inf)

    def _backward(self, z: np.ndarray) -> dict[str, np.ndarray]:
        return {name: f.backward(z[:, f.columns]) for name, f in self._factors().items()}

    def log_prob(self, values: Any) -> np.ndarray:
        """The log density, shape (n,), of values (n, ...) by name; minus infinity outside."""
        z, log_jacobian = self._forward(values)
        return np.concatenate([self.flow.log_terms(np, p).sum(1) for p in _parts(z)]) + log_jacobian

    def to_latent(self, values: Any) -> np.ndarray:
        """Map values (n, ...) by name to standard normal latents (n, d); infinite outside."""
        z, log_jacobian = self._forward(values)
        latent = np.vstack([self.flow.to_latent(part) for part in _parts(z)])
        return np.where(np.isfinite(log_jacobian)[:, None], latent, np.inf)

    def from_latent(self, latent: Any) -> dict[str, np.ndarray]:
        """The inverse of `to_latent`: latents (n, d) to values (n, ...) by name."""
        latent, size = np.atleast_2d(np.asarray(latent, float)), len(self.flow.mean)
        if latent.shape[1:] != (size,) or not np.isfinite(latent).all():
            raise ValueError(f"Latents must be finite, of shape (n, {size}), not {latent.shape}.")
        return self._backward(np.vstack([self.flow.extend(p[:, :0], p) for p in _parts(latent)]))

    def sample(self, n: int = 1000, *, random_seed: Seed = None) -> dict[str, np.ndarray]:
        """Independent draws: arrays (n, ...) by name."""
        shape = (whole_number("n", n), len(self.flow.mean))
        require_memory(6 * shape[0] * shape[1], f"{n:,} draws")
        return self.from_latent(
            np.random.default_rng(resolve_seed(random_seed)).standard_normal(shape)
        )

    def is_unusual(self, values: Any, level: float = 0.999) -> np.ndarray:
        """Whether each latent's squared norm passes the chi-square quantile ``level``; (n,)."""
        limit = stats.chi2.ppf(number_between("level", level, 0, 1), len(self.flow.mean))
        return np.square(self.to_latent(values)).sum(1) > limit

    def assess(self, samples: Any) -> pd.Series:
        """The ``risk`` (mean negative log density) on independent test samples, with its ``se``.

        No density can have a risk below the entropy of the samples' own distribution.
        """
        losses = -self.log_prob(samples)
        finite = np.isfinite(losses).all()
        return pd.Series({"risk": losses.mean(), "se": stats.sem(losses) if finite else np.nan})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to one file, which `pymc_scientist.load` reads. The file holds no code."""
        write_archive(path, self)

    def to_model(self, model: pm.Model | None = None) -> dict[str, pt.TensorVariable]:
        """Add the variables to a model, by default the one in context, and return them by name."""
        model = pm.modelcontext(model)
        for dim, labels in self.coords.items():
            model.add_coord(dim, labels)
        size = len(self.flow.mean)
        typical, earlier, variables = self.from_latent(np.zeros(size)), pt.zeros(size), {}
        for name, factor in self._factors().items():
            rng = pt.random.shared_rng(seed=None)
            _, rv = LearnedRV(factor)(earlier, typical[name][0], rng=rng, return_next_rng=True)
            variables[name] = model.register_rv(
                rv, name, dims=tuple(self.dims.get(name, ())) or None
            )
            earlier = (
                earlier + factor.forward(pt, variables[name])[0] @ np.eye(size)[factor.columns]
            )
        return variables


def _parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)


def _supports(
    given: Samples, bounds: Mapping[str, Any], model: pm.Model | None
) -> dict[str, Support]:
    if given.layout.size > MOST_COLUMNS:
        raise ValueError(
            f"A learned prior takes up to {MOST_COLUMNS} columns, not {given.layout.size}."
        )
    for name in bounds:
        one_of("variable", name, given.arrays)
    free = [rv.name for rv in model.free_RVs] if model is not None else []
    supports = {}
    for name, values in given.arrays.items():
        from_model = name in free and name not in bounds
        own = bounds_in_model(model, name) if from_model else bounds.get(name, (None, None))
        supports[name] = parse_support(name, own, values.shape[1:])
    return supports


def _checked_weights(weights: Any, count: int) -> np.ndarray:
    weights = np.ones(count) if weights is None else np.asarray(weights, float).ravel()
    if (
        len(weights) != count
        or not np.all((weights >= 0) & (weights < np.inf))
        or not weights.any()
    ):
        raise ValueError(
            f"`weights` must be {count} finite numbers, none negative and not all zero."
        )
    return weights / weights.max()
