"""The record of a study's experiments, and a hypothesis's model of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from pymc_scientist.base.archive import stored
from pymc_scientist.base.layout import as_floats
from pymc_scientist.problem.compiled import compile_model
from pymc_scientist.problem.rebuilding import rebuild


@stored("record")
@dataclass(eq=False)
class Record:
    """One experiment: arrays by ``pm.Data`` name, and by observed variable."""

    design: dict[str, np.ndarray]
    observation: dict[str, np.ndarray]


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


def _joined(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts or [{}])[0]}


def as_arrays(values: Mapping[str, Any], what: str) -> dict[str, np.ndarray]:
    """Finite float arrays with at least one axis."""
    arrays = {}
    for name in values:
        array = np.array(as_floats(values[name]), ndmin=1)
        if not array.size or not np.isfinite(array).all():
            raise ValueError(
                f"The {what}'s {name!r} must hold finite numbers, not {values[name]!r}."
            )
        arrays[name] = np.asarray(array)
    return arrays


type Hypothesis = pm.Model | Callable[[History], pm.Model]


def model_of(hypothesis: Hypothesis, history: History) -> pm.Model:
    """The hypothesis as a model of exactly these records."""
    if isinstance(hypothesis, pm.Model):
        read = {variable.name for variable in hypothesis.data_vars}
        settings = {name: values for name, values in history.settings.items() if name in read}
        model = rebuild(hypothesis, settings, history.observed)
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
