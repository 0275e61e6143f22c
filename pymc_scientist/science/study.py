"""The scientist's loop: update beliefs, choose a design, observe, propose hypotheses."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_scientist.base.validation import (
    Seed,
    check_keywords,
    number_between,
    one_of,
    resolve_seed,
    whole_number,
)
from pymc_scientist.diagnostics.draws import posterior_table
from pymc_scientist.errors import warn
from pymc_scientist.problem.compiled import compile_model
from pymc_scientist.problem.experiment import Design
from pymc_scientist.registry import find_method
from pymc_scientist.science import hypotheses as pool
from pymc_scientist.science.averaging import predict_average
from pymc_scientist.science.comparison import evidence_table
from pymc_scientist.science.design import COLUMNS, rank_designs
from pymc_scientist.science.history import History, Hypothesis, Record, as_record
from pymc_scientist.science.study_file import Proposal, StudyFile, StudyState
from pymc_scientist.science.updating import Tracker, stream
from pymc_scientist.simulation.setup import WHERE

Proposer = Callable[[History, pd.DataFrame, str], Mapping[str, Hypothesis] | None]
World = Callable[[Design, np.random.Generator], Any]


class Study:
    """Hypotheses, the experiments so far, and what to believe.

    Parameters
    ----------
    hypotheses : mapping
        Names to models, whose ``pm.Data`` and observed values are placeholders that the study
        replaces in a copy; or to functions from a `History` to a model of it.
    history : iterable of (design, observation), optional
        Experiments already made.
    method : str, or mapping of names to str
        Any registered method. Proposed hypotheses use the first one named.
    prior : mapping of names to float, optional
        Prior probabilities. A proposed hypothesis gets their mean.
    proposer : callable, optional
        Called as ``proposer(history, beliefs, report)`` when no hypothesis fits; returns new
        hypotheses by name.
    path : str or Path, optional
        A new file, saved after each observation. `Study.load` resumes from it.
    random_seed, progressbar, **options
        As for `sample`.
    """

    def __init__(
        self,
        hypotheses: Mapping[str, Hypothesis],
        history: Iterable[tuple[Design, Any]] = (),
        *,
        method: pool.Methods = "tempered",
        prior: Any = None,
        proposer: Proposer | None = None,
        path: str | os.PathLike[str] | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
        **options: Any,
    ) -> None:
        if not hypotheses or not all(isinstance(name, str) for name in hypotheses):
            raise ValueError("`hypotheses` must map at least one name, a string, to a model.")
        if path is not None and Path(path).exists():
            raise FileExistsError(
                f"{path} exists. Resume it with `Study.load`, or name a new file."
            )
        methods = pool.for_each(method, hypotheses, "method")
        weights = np.exp(pool.log_prior_probabilities(prior, hypotheses)).tolist()
        self._state = StudyState(
            list(hypotheses),
            methods,
            next(iter(methods.values())),
            dict(zip(hypotheses, weights, strict=True)),
            resolve_seed(random_seed),
        )
        self.proposer, self.progressbar, self._options = proposer, progressbar, options
        self._trackers = {name: self._tracker(name, h) for name, h in hypotheses.items()}
        self._file: StudyFile | None = None
        for design, observation in history:
            self.tell(design, observation)
        self._file = None if path is None else StudyFile(path)
        self._save()

    def _tracker(self, name: str, hypothesis: Hypothesis) -> Tracker:
        state = self._state
        method = state.methods.get(name, state.default_method)
        options = pool.options_for(method, self._options, state.methods)
        options.pop("var_names", None)  # they are the aim of designs; a fit keeps every variable
        find_method(method).check_options(
            {k: v for k, v in options.items() if k not in ("draws", "chains")}
        )
        scores = state.scores.setdefault(name, [])
        return Tracker(name, hypothesis, method, options, state.seed, self.progressbar, scores)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        hypotheses: Mapping[str, Hypothesis],
        *,
        proposer: Proposer | None = None,
        progressbar: bool = True,
        **options: Any,
    ) -> "Study":
        """Resume a saved study. Models are code, so they are given again, as are ``options``.

        A proposed hypothesis that is not in ``hypotheses`` is asked of the ``proposer`` again,
        with what that was given before.
        """
        state = (file := StudyFile(path)).read()
        given = {one_of("hypothesis", name, state.names): h for name, h in hypotheses.items()}
        for proposal in state.proposals:
            if proposer is not None and not set(proposal.accepted) <= set(given):
                history = History(state.records[: proposal.records])
                beliefs = pd.DataFrame.from_dict(proposal.beliefs, orient="tight")
                again = proposer(history, beliefs, proposal.report) or {}
                given = {name: again[name] for name in proposal.accepted if name in again} | given
        if missing := [name for name in state.names if name not in given]:
            raise ValueError(
                f"The study also has the hypotheses {missing}; pass them, or their proposer."
            )
        self = cls.__new__(cls)
        self._state, self._file = state, file
        self.proposer, self.progressbar, self._options = proposer, progressbar, options
        self._trackers = {name: self._tracker(name, given[name]) for name in state.names}
        return self

    def _save(self) -> None:
        if self._file is not None:
            self._file.write(self._state)

    @property
    def history(self) -> History:
        """The records so far."""
        return History(self._state.records)

    @property
    def proposals(self) -> list[Proposal]:
        """Each call of the proposer: the names accepted, and why others were rejected."""
        return list(self._state.proposals)

    def tell(self, design: Design, observation: Any) -> None:
        """Record, and save, what was measured. Beliefs are updated when they are next needed.

        ``observation`` maps observed variables to values; with one such variable it may be
        the value alone.
        """
        templates = [
            t.hypothesis for t in self._trackers.values() if isinstance(t.hypothesis, pm.Model)
        ]
        names = list(self.history.observed) or [
            rv.name for t in templates[:1] for rv in t.observed_RVs
        ]
        record, columns = as_record(design, observation, names, templates, self._state.columns)
        self._check(record, templates)
        self._state.records.append(record)
        self._state.columns |= columns
        try:
            self._save()
        except Exception:  # so that telling it again does not count it twice
            self._state.records.pop()
            raise

    def _check(self, record: Record, templates: list[pm.Model]) -> None:
        """Refuse a record that would spoil the history."""
        for first in self._state.records[:1]:
            for ours, theirs in (
                (record.design, first.design),
                (record.observation, first.observation),
            ):
                if {k: v.shape[1:] for k, v in ours.items()} != {
                    k: v.shape[1:] for k, v in theirs.items()
                }:
                    raise ValueError(
                        f"Each record needs the names {list(theirs)}, with rows of one shape."
                    )
        if len(templates) == len(self._trackers):
            pool.own_settings(record.design, templates[0], dict(enumerate(templates)))  # type: ignore[arg-type]
        for template in templates:
            experiment = compile_model(template, None, simulate_latents=True).experiment
            read = {k: v for k, v in record.design.items() if k in experiment.settings.data}
            expected = {slot.name: slot.shape for slot in experiment.layout(read).slots}
            shapes = {name: values.shape for name, values in record.observation.items()}
            if set(shapes) != set(expected) or (read and shapes != expected):
                raise ValueError(
                    f"This design gives an observation of shapes {expected}, not {shapes}."
                )

    def _current(self) -> dict[str, Tracker]:
        """The trackers, up to date; the proposer is asked once for each history that none fits."""
        state, history = self._state, self.history
        if not history:
            raise ValueError("The study has no observation yet. `tell` it one.")
        for tracker in self._trackers.values():
            tracker.update(history)
        asked = any(proposal.records == len(history) for proposal in state.proposals)
        if self.proposer is not None and not asked and not self._table()["fits"].any():
            self._grow(self.proposer)
        probabilities = self._table()["probability"].to_dict()
        if state.probabilities.get(str(len(history))) != probabilities:
            state.probabilities[str(len(history))] = probabilities
            self._save()
        return self._trackers

    def _table(self) -> pd.DataFrame:
        rows = {name: tracker.row or {} for name, tracker in self._trackers.items()}
        return evidence_table(rows, pool.log_prior_probabilities(self._state.prior, rows))

    def _grow(self, proposer: Proposer) -> None:
        state, history, beliefs = self._state, self.history, self._table()
        proposal = Proposal(len(history), beliefs.to_dict("tight"), self._report())
        for name, hypothesis in (proposer(history, beliefs, proposal.report) or {}).items():
            try:
                if not isinstance(name, str) or name in self._trackers:
                    raise ValueError("its name must be a new string")
                (tracker := self._tracker(name, hypothesis)).update(history)
            except Exception as error:
                proposal.rejected[str(name)] = repr(error)
                state.scores = {k: v for k, v in state.scores.items() if k in self._trackers}
                warn(f"The proposed hypothesis {name!r} is skipped: {error!r}")
                continue
            self._trackers[name], state.prior[name] = (
                tracker,
                float(np.mean(list(state.prior.values()))),
            )
            state.names.append(name)
            proposal.accepted.append(name)
        state.proposals.append(proposal)
        self._save()

    @property
    def beliefs(self) -> pd.DataFrame:
        """The table of `compare`, for the history so far."""
        self._current()
        return self._table()

    @property
    def models(self) -> dict[str, pm.Model]:
        """Each hypothesis as a model of the history so far."""
        return {name: tracker.model for name, tracker in self._current().items()}

    @property
    def results(self) -> dict[str, xr.DataTree]:
        """Each hypothesis's posterior."""
        return {name: t.result for name, t in self._current().items() if t.result is not None}

    @property
    def probabilities(self) -> pd.DataFrame:
        """Each hypothesis's probability at every update, by the number of records then."""
        self._current()
        table = pd.DataFrame.from_dict(self._state.probabilities, orient="index")
        return table.set_axis(table.index.astype(int).rename("records")).sort_index()

    def report(self) -> str:
        """The history, the beliefs and each hypothesis's estimates, as text."""
        self._current()
        return self._report()

    def _report(self) -> str:
        lines = ["Experiments:"]
        for record in self.history:
            pairs = (record.design | record.observation).items()
            lines.append("  " + ", ".join(f"{name} = {values.tolist()}" for name, values in pairs))
        for name, row in self._table().iterrows():
            tracker = self._trackers[str(name)]
            assert tracker.row is not None and tracker.result is not None
            faults = f"cannot produce the data, missing {tracker.row['faults']}"
            lines.append(
                f"{name}: probability {row['probability']:.3g}; {'fits' if row['fits'] else faults}"
            )
            draws = posterior_table(tracker.result).iloc[:, :20]
            lines += [f"  {k} = {v.mean():.4g} +/- {v.std():.2g}" for k, v in draws.items()]
        return "\n".join(lines)

    def _as_believed(self, purpose: str) -> dict[str, Any]:
        where = {name: self._options[name] for name in WHERE if name in self._options}
        return where | {
            "results": self.results,
            "probabilities": self.beliefs["probability"],
            "random_seed": stream(self._state.seed, purpose, len(self.history)),
            "progressbar": self.progressbar,
        }

    def rank(
        self, designs: Sequence[Design], target: str = "joint", **options: Any
    ) -> pd.DataFrame:
        """`rank_designs` under the current beliefs."""
        check_keywords("rank", options, rank_designs, extra=WHERE)
        aim = {"var_names": self._options.get("var_names")}
        return rank_designs(
            self.models, designs, target=target, **aim | self._as_believed("rank") | options
        )

    def ask(self, designs: Sequence[Design], target: str = "joint", **options: Any) -> Design:
        """The best of ``designs``, by `rank`. With no observation yet, a random one."""
        check_keywords("ask", options, rank_designs, extra=WHERE)
        if not self.history and one_of("target", target, COLUMNS):
            return self._at_random(designs)
        return designs[self.rank(designs, target, **options).index[0]]

    def _at_random(self, designs: Sequence[Design]) -> Design:
        rng = stream(self._state.seed, "random", len(self.history))
        return designs[int(rng.integers(len(designs)))]

    def predict(self, data: Design | None = None) -> xr.DataTree:
        """`predict_average` under the current beliefs."""
        return predict_average(self.models, data, **self._as_believed("predict"))

    def run(
        self,
        world: World,
        designs: Sequence[Design],
        *,
        budget: int,
        probability: float | None = None,
        target: str = "joint",
        **options: Any,
    ) -> pd.DataFrame:
        """Ask, observe and tell, in a loop; returns the final beliefs.

        Parameters
        ----------
        world : callable
            ``world(design, rng)`` returns an observation.
        designs : sequence of mappings
        budget : int
            Stop when the history has this many records, so that a resumed run ends alike.
        probability : float, optional
            Or stop when a hypothesis that fits is this probable.
        target, **options
            As for `rank_designs`; "random" picks designs at random.
        """
        one_of("target", target, [*COLUMNS, "random"])
        check_keywords("run", options, rank_designs, extra=WHERE)
        if probability is not None:
            number_between("probability", probability, 0, 1)
        for count in range(len(self.history), whole_number("budget", budget)):
            if count:
                beliefs = self.beliefs
                if (
                    probability
                    and (beliefs["fits"] & (beliefs["probability"] >= probability)).any()
                ):
                    break
            if target == "random":
                design = self._at_random(designs)
            else:
                design = self.ask(designs, target, **options)
            self.tell(design, world(design, stream(self._state.seed, "world", count)))
        return self.beliefs
