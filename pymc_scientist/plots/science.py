"""Plots of predictions, beliefs and designs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scientist.base.validation import one_of
from pymc_scientist.plots import canvas
from pymc_scientist.science.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_predictive(
    prediction: xr.DataTree | Mapping[str, xr.DataTree],
    observed: xr.DataTree | None = None,
    *,
    x: str | None = None,
    var_name: str | None = None,
) -> "Figure":
    """The mean prediction in a 90% band, with a darker band for the noise-free prediction.

    Parameters
    ----------
    prediction : DataTree, or mapping of names to them
        From `predict`; or from `predict_average`, which gets a panel for each hypothesis.
    observed : ArviZ data, optional
        A result whose data are drawn on top.
    x : str, optional
        The ``pm.Data`` along the horizontal axis. By default the only one of the right length,
        or else the variable's own coordinate.
    var_name : str, optional
        A one-dimensional observed variable; by default the first.
    """
    parts = _parts(prediction) if isinstance(prediction, xr.DataTree) else dict(prediction)
    names = [str(name) for name in next(iter(parts.values()))["mean"].data_vars]
    name = one_of("variable", var_name or names[0], names)
    figure, axes = canvas.panels(len(parts))
    part: Any
    for axis, (title, part) in zip(axes, parts.items(), strict=True):
        if (mean := part["mean"][name]).ndim != 1:
            raise ValueError(f"A band needs a one-dimensional variable, and {name!r} is not.")
        label, along = _horizontal(part, mean, x)
        order, mean = np.argsort(along), mean.to_numpy()
        noisy, pure = (
            mean + np.outer([-1.645, 1.645], np.sqrt(part[group][name]))
            for group in ("variance", "noise_free_variance")
        )
        if "predictions" in part.children:
            noisy = np.nanquantile(part["predictions"][name][0], [0.05, 0.95], axis=0)
        handles = {
            "new observation": axis.fill_between(
                along[order], *noisy[:, order], alpha=0.2, color="C0", linewidth=0
            ),
            "noise-free": axis.fill_between(
                along[order], *pure[:, order], alpha=0.45, color="C0", linewidth=0
            ),
        }
        axis.plot(along[order], mean[order])
        if observed is not None:
            data = observed["observed_data"][name]
            handles["data"] = axis.plot(
                _horizontal(observed, data, x)[1], data, "ko", markersize=4
            )[0]
        axis.set(xlabel=canvas.text(label), ylabel=canvas.text(name), title=canvas.text(title))
    canvas.legend(figure, handles)
    return figure


def _parts(prediction: xr.DataTree) -> dict[str, xr.DataTree]:
    if "probability" not in prediction.children:
        return {"": prediction}
    parts = {}
    for name, share in prediction["probability"].to_dataset()["probability"].to_series().items():
        groups = {
            group: prediction[f"hypothesis_{group}"].to_dataset().sel(hypothesis=name, drop=True)
            for group in ("mean", "variance", "noise_free_variance")
        }
        groups["constant_data"] = prediction["constant_data"].to_dataset()
        parts[f"{name} (p = {share:.2g})"] = xr.DataTree.from_dict(groups)
    return parts


def _horizontal(tree: xr.DataTree, values: Any, x: str | None) -> tuple[str, np.ndarray]:
    settings = tree["constant_data"].data_vars if "constant_data" in tree.children else {}
    fitting = {str(k): v.to_numpy() for k, v in settings.items() if v.shape == values.shape}
    if x is not None or len(fitting) == 1:
        name = one_of("pm.Data", x or next(iter(fitting)), fitting)
        return name, fitting[name]
    labels = values[values.dims[0]].to_numpy()
    return values.dims[0], labels if labels.dtype.kind in "iufM" else np.arange(len(labels))


def plot_probabilities(study: Study) -> "Figure":
    """The probability of each hypothesis as a study's records grew."""
    figure, ((axis,),) = canvas.grid(1, 1, (6, 3.6))
    table = study.probabilities
    handles = {
        name: axis.plot(table.index, values, marker="o")[0] for name, values in table.items()
    }
    axis.set(xlabel="experiments", ylabel="probability", ylim=(-0.03, 1.03))
    axis.xaxis.get_major_locator().set_params(integer=True)
    canvas.legend(figure, handles)
    return figure


def plot_designs(
    ranking: pd.DataFrame, designs: Sequence[Mapping[str, Any]] | None = None
) -> "Figure":
    """The scores from `rank_designs`, with two standard errors.

    They are drawn against the setting where each of ``designs`` is a single number, and else
    against its position.
    """
    figure, ((axis,),) = canvas.grid(1, 1, (6, 3.6))
    label, along, score = "design", ranking.index.to_numpy(float), ranking.columns[0]
    if designs and all(len(d) == 1 and np.size(*d.values()) == 1 for d in designs):
        label, along = (
            next(iter(designs[0])),
            np.array([np.ravel(*designs[k].values())[0] for k in ranking.index]),
        )
    order = np.argsort(along)
    axis.errorbar(
        along[order], ranking[score].iloc[order], 2 * ranking["se"].iloc[order], marker="o"
    )
    best = axis.plot(along[0], ranking[score].iloc[0], "*", color="C3", markersize=15, zorder=3)[0]
    axis.set(
        xlabel=canvas.text(label), ylabel=score.replace("_", " ") + " (nats)" * ("gain" in score)
    )
    canvas.legend(figure, {"best": best})
    return figure
