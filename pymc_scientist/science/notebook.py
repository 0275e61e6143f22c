"""A study's experiments, made and pending: checked on the way in, and saved at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import pymc as pm

from pymc_scientist.base.validation import one_of
from pymc_scientist.problem.axis_labels import by_name
from pymc_scientist.problem.compiled import compile_model
from pymc_scientist.problem.experiment import Design
from pymc_scientist.science.history import Hypothesis, Record, as_record, own_part
from pymc_scientist.science.space import flat
from pymc_scientist.science.study_file import PendingDesign, StudyFile, StudyState

_ROUNDING = 0.02  # by which a design that is told may differ from the one that was asked for


class Notebook:
    """Keeps a `StudyState` and its file in step. ``hypotheses`` is shared with the study's pool."""

    def __init__(
        self, state: StudyState, hypotheses: Mapping[str, Hypothesis], file: StudyFile | None = None
    ) -> None:
        self.state, self.hypotheses, self.file = state, hypotheses, file

    @property
    def templates(self) -> list[pm.Model]:
        return [model for model in self.hypotheses.values() if isinstance(model, pm.Model)]

    def save(self) -> None:
        if self.file is not None:
            self.file.write(self.state)

    @contextmanager
    def _saving(self) -> Iterator[StudyState]:
        """A change that cannot be saved is undone, so that trying again does not count it twice."""
        parts = ("records", "pending", "probes", "columns")
        before = {name: copy(getattr(self.state, name)) for name in parts}
        try:
            yield self.state
            self.save()
        except Exception:
            vars(self.state).update(before)
            raise

    def arrays(self, design: Design) -> dict[str, np.ndarray]:
        """A design as a record holds it; refused if no record could."""
        arrays = as_record(design, {}, self.templates, self.state.columns)[0].design
        self._check_design(arrays)
        return arrays

    def add_record(self, design: Design, observation: Any) -> None:
        record, columns = as_record(
            design, self._by_variable(observation), self.templates, self.state.columns
        )
        self._check_design(record.design)
        self._check_observation(record)
        with self._saving() as state:
            if (asked := self._asked_for(record.design)) is not None:
                state.pending.remove(asked)
                state.probes += [len(state.records)] * asked.is_probe
            state.records.append(record)
            state.columns |= columns

    def add_pending(self, designs: Sequence[Design], are_probes: Sequence[bool]) -> None:
        with self._saving() as state:
            state.pending += map(PendingDesign, map(self.arrays, designs), are_probes)

    def cancel(self, design: Design | None) -> None:
        asked = None if design is None else self._asked_for(self.arrays(design))
        if design is not None and asked is None:
            raise ValueError(f"The design {design!r} is not pending.")
        with self._saving() as state:
            state.pending = [other for other in state.pending if asked not in (None, other)]

    def _asked_for(self, design: Mapping[str, np.ndarray]) -> PendingDesign | None:
        """The pending design nearest to this one, if it is the same but for rounding."""
        told, gaps = flat(design), {}
        for pending in self.state.pending:
            asked = flat(pending.design)
            if asked.shape == told.shape and np.allclose(told, asked, _ROUNDING, 0):
                gaps[pending] = abs(told - asked).sum()
        return min(gaps, key=gaps.__getitem__, default=None)

    def _by_variable(self, observation: Any) -> dict[str, Any]:
        records, templates = self.state.records, self.templates
        names = [rv.name for model in templates[:1] for rv in model.observed_RVs]
        names = list(records[0].observation) if records else names
        is_table = hasattr(observation, "keys") and set(observation.keys()) == set(names)
        if isinstance(observation, Mapping) or is_table:
            return by_name(observation, "An observation")
        if len(names) != 1:
            raise ValueError("Give the observation as a mapping from observed variables to values.")
        return {names[0]: observation}

    def _check_design(self, design: Mapping[str, np.ndarray]) -> None:
        for first in self.state.records[:1]:
            _require_alike(design, first.design)
        if len(self.templates) == len(self.hypotheses):
            known = {variable.name for model in self.templates for variable in model.data_vars}
            for name in design:
                one_of("pm.Data", name, known)

    def _check_observation(self, record: Record) -> None:
        for first in self.state.records[:1]:
            _require_alike(record.observation, first.observation)
        for template in self.templates:
            experiment = compile_model(template, None, simulate_latents=True).experiment
            design = own_part(record.design, template)
            names = [rv.name for rv in template.observed_RVs]
            if set(record.observation) != set(names):
                raise ValueError(f"An observation needs the names {names}.")
            experiment = experiment.holding(experiment.lasting([design]))
            if design:
                experiment.at(design, record.shapes)


def _require_alike(values: Mapping[str, np.ndarray], first: Mapping[str, np.ndarray]) -> None:
    if {k: v.shape[1:] for k, v in values.items()} != {k: v.shape[1:] for k, v in first.items()}:
        raise ValueError(f"Each record needs the names {list(first)}, with rows of one shape.")
