"""What a posterior predicts at any settings."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_scientist.base.layout import Layout
from pymc_scientist.base.validation import Seed, resolve_seed, whole_number
from pymc_scientist.forward import run_forward
from pymc_scientist.problem.compiled import compile_model
from pymc_scientist.problem.experiment import Design, Experiment
from pymc_scientist.results.datatree import named_dataset
from pymc_scientist.simulation.setup import EngineOptions


@dataclass
class Belief:
    """A model's experiment, and draws (n, parameters) of the parameters that it needs."""

    experiment: Experiment
    theta: np.ndarray

    @classmethod
    def of(cls, model: pm.Model, result: xr.DataTree) -> "Belief":
        """From any result. Latent variables that it lacks are simulated."""
        posterior = result["posterior"].to_dataset().transpose("chain", "draw", ...)
        if "dataset" in posterior.dims and "dataset" not in model.coords:
            raise ValueError(
                "The result is for many data sets; select one with `.isel(dataset=k)`."
            )
        names = [rv.name for rv in model.free_RVs if rv.name in posterior]
        if not names:
            raise ValueError("The result holds none of the model's free variables.")
        compiled = compile_model(model, names, simulate_latents=True)
        return cls(compiled.experiment, compiled.structure.layout.as_matrix(posterior))

    def thinned(self, count: int, rng: np.random.Generator) -> "Belief":
        """At most ``count`` draws, evenly spaced and then shuffled."""
        rows = np.linspace(0, len(self.theta) - 1, min(count, len(self.theta))).astype(int)
        return Belief(self.experiment, self.theta[rng.permutation(rows)])

    def simulate(
        self,
        design: Design,
        repeats: int,
        seed: int,
        options: EngineOptions | None = None,
        progressbar: bool = False,
    ) -> np.ndarray:
        """Outcomes (repeats, n, outputs); NaN where a run failed."""
        simulator, theta = self.experiment.simulator(design), np.tile(self.theta, (repeats, 1))
        if (
            options is None or not simulator.has_black_box
        ):  # a graph is quicker than a worker's start
            options = EngineOptions()
        outcomes = run_forward(simulator, theta, options, seed, progressbar)
        outcomes[~np.isfinite(outcomes).all(1)] = np.nan
        return outcomes.reshape(repeats, len(self.theta), -1)


def predict(
    result: xr.DataTree,
    data: Mapping[str, Any] | None = None,
    *,
    model: pm.Model | None = None,
    draws: int | None = None,
    repeats: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
    **where: Any,
) -> xr.DataTree:
    """Predict the observed variables, with and without their noise.

    Each posterior draw is simulated several times. What the repeats share is the noise-free
    prediction, so black boxes need nothing more. Failed runs are left out.

    Parameters
    ----------
    result : ArviZ data
        From any method.
    data : mapping, optional
        New values of ``pm.Data``; by default the model's own.
    model : pm.Model, optional
    draws, repeats : int, optional
        Posterior draws, and runs of each: by default 4000 and 32, or 500 and 4 for a black box.
    random_seed, progressbar
        As for `sample`.
    **where
        ``cores``, ``executor``, ``timeout`` and ``failures``, as for `sample`.

    Returns
    -------
    xarray.DataTree
        Groups ``mean``, ``variance`` (of a new observation), ``noise_free_variance`` (of its
        expected value), ``predictions`` (draws), and the settings in ``constant_data``.
    """
    rng, design = np.random.default_rng(resolve_seed(random_seed)), data if data is not None else {}
    belief = Belief.of(pm.modelcontext(model), result)
    experiment = belief.experiment
    usual = (500, 4) if experiment.has_black_box else (4000, 32)
    draws, repeats = (
        whole_number("draws", draws or usual[0], 2),
        whole_number("repeats", repeats or usual[1], 2),
    )
    belief = belief.thinned(draws, rng)
    outcomes = belief.simulate(
        design, repeats, resolve_seed(rng), EngineOptions(**where), progressbar
    )
    if np.isnan(outcomes).all():
        raise ValueError("Every simulation at these settings failed.")
    with warnings.catch_warnings(action="ignore"):  # of draws with fewer than two good runs
        mean, variance = np.nanmean(outcomes, (0, 1)), np.nanvar(outcomes, (0, 1))
        good = (~np.isnan(outcomes)).sum(0)
        noise = np.nansum(good * np.nanvar(outcomes, 0, ddof=1), 0) / (good * (good > 1)).sum(0)
    layout = Layout.from_description(
        [[s.name, s.shape, "float64"] for s in experiment.layout(design).slots]
    )
    settings = experiment.settings
    values = settings.under(design)
    stale, structure = settings.changed_dims(values), experiment.structure

    def group(arrays: Mapping[str, np.ndarray], *leading: str) -> xr.Dataset:
        coords = {dim: labels for dim, labels in structure.coords.items() if dim not in stale}
        return named_dataset(structure, arrays, leading, coords)

    read = {name: values[settings.data[name]] for name in structure.constant_data}
    tree = xr.DataTree.from_dict(
        {
            "mean": group(layout.unpack(mean)),
            "variance": group(layout.unpack(variance)),
            "noise_free_variance": group(layout.unpack((variance - noise).clip(0))),
            "predictions": group(layout.unpack(outcomes[:1]), "chain", "draw"),
            "constant_data": group(read),
        }
    )
    tree.attrs["simulations"] = outcomes.shape[0] * outcomes.shape[1]
    return tree
