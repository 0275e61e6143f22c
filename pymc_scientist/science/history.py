"""The record of a study's experiments, and a hypothesis's model of it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from pymc_scientist.base.archive import stored
from pymc_scientist.problem.axis_labels import ROWS, align, by_name
from pymc_scientist.problem.compiled import compile_model
from pymc_scientist.problem.experiment import Design
from pymc_scientist.problem.rebuilding import rebuild


@stored("record")
@dataclass(eq=False)
class Record:
    """One experiment: arrays by ``pm.Data`` name, and by observed variable."""

    design: dict[str, np.ndarray]
    observation: dict[str, np.ndarray]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the observation."""
        return {name: values.shape for name, values in self.observation.items()}


class History(tuple[Record, ...]):
    """Records in order. Repeats of one design are separate records."""

    @property
    def settings(self) -> dict[str, np.ndarray]:
        """The designs, joined along their first axis."""
        return _joined([record.design for record in self])

    @property
    def observed(self) -> dict[str, np.ndarray]:
        """The observations, joined along their first axis."""
        return _joined([record.observation for record in self])

    @property
    def joined(self) -> Record:
        """All experiments as one."""
        return Record(self.settings, self.observed)


def _joined(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts or [{}])[0]}


def as_record(
    design: Any,
    observation: Mapping[str, Any],
    models: Sequence[pm.Model],
    columns: Mapping[str, list[Any]],
) -> tuple[Record, dict[str, list[Any]]]:
    """An experiment as finite arrays, and the labels of columns that no model labels.

    Labelled values are put in the order of the ``models``, or else of the earlier ``columns``.
    """
    design = by_name(design, "A design")
    if both := design.keys() & observation.keys():
        raise ValueError(f"The names {sorted(both)} are in both the design and the observation.")
    dims = {k: v for model in models for k, v in model.named_vars_to_dims.items()}
    coords = {k: v for model in models for k, v in model.coords.items() if v is not None}
    values = {**design, **observation}
    # A design's rows and its outcomes are the same units, even if only one of them names them.
    rows = {dims[name][0] for name in values if dims.get(name)}
    if len(rows) == 1:
        dims = dict.fromkeys(values, tuple(rows)) | dims
    arrays, labels = align(values, dims, {**columns, **coords})
    for name, array in arrays.items():
        if not array.size or not np.isfinite(array).all():
            raise ValueError(f"{name!r} must hold finite numbers, not {values[name]!r}.")
    parts = ({k: np.array(arrays[k], ndmin=1) for k in part} for part in (design, observation))
    return Record(*parts), {
        dim: index.tolist()
        for dim, index in labels.items()
        if dim not in {ROWS, *rows, *coords} and index.inferred_type in ("string", "floating")
    }


def own_part(design: Design, model: pm.Model) -> dict[str, Any]:
    """The settings that a model has a ``pm.Data`` for."""
    return {
        variable.name: design[variable.name]
        for variable in model.data_vars
        if variable.name in design
    }


def stream(seed: int, *labels: object) -> np.random.Generator:
    """A generator that depends on the labels alone, so a resumed study repeats its choices."""
    return np.random.default_rng([seed, *hashlib.sha256(repr(labels).encode()).digest()[:16]])


type Hypothesis = pm.Model | Callable[[History], pm.Model]


def model_of(hypothesis: Hypothesis, history: History) -> pm.Model:
    """The hypothesis as a model of exactly these records."""
    if isinstance(hypothesis, pm.Model):
        model = rebuild(hypothesis, own_part(history.settings, hypothesis), history.observed)
    elif not isinstance(model := hypothesis(history), pm.Model):
        raise TypeError(f"A hypothesis must be a PyMC model or return one, not {model!r}.")
    data = compile_model(model, None, simulate_latents=False).structure.data
    told = history.observed
    if set(data) != set(told) or not all(
        data[name].shape == values.shape and np.allclose(data[name], values, rtol=2e-7, atol=0)
        for name, values in told.items()
    ):
        raise ValueError(f"A hypothesis must observe exactly the study's data, {list(told)}.")
    return model
