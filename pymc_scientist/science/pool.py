"""A study's hypotheses together: their probabilities, their faults, and new ones."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from pymc_scientist.base.validation import one_of
from pymc_scientist.diagnostics.draws import posterior_table
from pymc_scientist.errors import warn
from pymc_scientist.science import hypotheses as shared
from pymc_scientist.science.comparison import evidence_row, evidence_table
from pymc_scientist.science.history import History, Hypothesis
from pymc_scientist.science.study_file import Proposal, StudyState
from pymc_scientist.science.tracker import Tracker

Proposer = Callable[[History, pd.DataFrame, str], Mapping[str, Hypothesis] | None]
_CREDIBLE = 0.01  # a hypothesis this probable that fits keeps the proposer away


class Pool:
    """A `Tracker` for each hypothesis of a study's state."""

    def __init__(
        self,
        state: StudyState,
        hypotheses: Mapping[str, Hypothesis],
        options: Mapping[str, Any],
        progressbar: bool,
    ) -> None:
        shared.check_options(options, state.methods)
        self._state, self._options, self._progressbar = state, options, progressbar
        self.hypotheses = {name: hypotheses[name] for name in state.names}
        joined = {name: p.records for p in state.proposals for name in p.accepted}
        self.trackers = {
            k: self._tracker(k, h, joined.get(k, 0)) for k, h in self.hypotheses.items()
        }

    def _tracker(self, name: str, hypothesis: Hypothesis, joined: int) -> Tracker:
        state = self._state
        if not callable(hypothesis) and not hasattr(hypothesis, "observed_RVs"):
            raise TypeError(f"A hypothesis must be a PyMC model or return one, not {hypothesis!r}.")
        method = state.methods.get(name, state.default_method)
        options = shared.options_for(method, self._options, state.methods)
        options.pop("var_names", None)  # they are the aim of designs; a fit keeps every variable
        return Tracker(name, hypothesis, method, options, state, self._progressbar, joined)

    def update(self, proposer: Proposer | None) -> None:
        """Take in new records. The proposer is asked once for each history that the pool fails."""
        history = History(self._state.records)
        for tracker in self.trackers.values():
            tracker.update(history)
        asked = any(proposal.records == len(history) for proposal in self._state.proposals)
        if proposer is not None and history and not asked and not self._has_a_fit():
            self._grow(proposer, history)

    def _has_a_fit(self) -> bool:
        ranked = self.probabilities().sort_values(ascending=False)
        credible = ranked.index[ranked >= min(_CREDIBLE, ranked.iloc[0])]
        return any(not self.trackers[name].check()[1] for name in credible)

    def _log_prior(self) -> np.ndarray:
        return shared.log_prior_probabilities(self._state.prior, self.trackers)

    def probabilities(self) -> pd.Series:
        """From the running evidence, which needs no fit where a hypothesis has particles."""
        logs = np.zeros(len(self.trackers))
        if self._state.records and len(self.trackers) > 1:
            logs += [tracker.running_evidence()[0] for tracker in self.trackers.values()]
        return pd.Series(softmax(logs + self._log_prior()), list(self.trackers))

    def table(self) -> pd.DataFrame:
        """As `compare` gives it."""
        rows = {}
        for name, tracker in self.trackers.items():
            log_evidence, error, basis = tracker.evidence()
            rows[name] = evidence_row(log_evidence, error, tracker.check(), basis)
        return evidence_table(rows, self._log_prior())

    def probes_survived(self, name: str) -> int:
        """How many tests a hypothesis has faced since it joined the pool."""
        return sum(record >= self.trackers[name].joined for record in self._state.probes)

    def _grow(self, proposer: Proposer, history: History) -> None:
        state, beliefs = self._state, self.table()
        proposal = Proposal(len(history), beliefs.to_dict("tight"), self.report())
        for name, hypothesis in (proposer(history, beliefs, proposal.report) or {}).items():
            try:
                if not isinstance(name, str) or name in self.trackers:
                    raise ValueError("its name must be a new string")
                tracker = self._tracker(name, hypothesis, len(history))
                tracker.update(history)
                tracker.running_evidence()
            except Exception as error:
                proposal.rejected[str(name)] = repr(error)
                if name not in self.trackers:
                    state.forget(name)
                warn(f"The proposed hypothesis {name!r} is skipped: {error!r}")
                continue
            self.trackers[name], self.hypotheses[name] = tracker, hypothesis
            state.prior[name] = float(np.mean(list(state.prior.values())))
            state.names.append(name)
            proposal.accepted.append(name)
        state.proposals.append(proposal)

    def report(self) -> str:
        """The experiments, and for each hypothesis its probability, faults and estimates."""
        lines = ["Experiments:"]
        for record in self._state.records:
            pairs = (record.design | record.observation).items()
            lines.append("  " + ", ".join(f"{name} = {values.tolist()}" for name, values in pairs))
        for name, probability in self.table()["probability"].items():
            tracker = self.trackers[str(name)]
            faults = tracker.check()[1]
            verdict = f"cannot produce the data: {faults}" if faults else "fits"
            lines.append(f"{name}: probability {probability:.3g}; {verdict}")
            if not tracker.is_impossible:
                lines += _estimates(tracker)
        return "\n".join(lines)


def _estimates(tracker: Tracker) -> list[str]:
    if tracker.particles is None:
        draws = posterior_table(tracker.result())
    else:
        belief = tracker.belief([])
        draws = pd.DataFrame(belief.theta, columns=belief.experiment.parameter_layout.labels)
    return [f"  {k} = {v.mean():.4g} +/- {v.std():.2g}" for k, v in draws.iloc[:, :20].items()]


def recall(
    state: StudyState, given: Mapping[str, Hypothesis], proposer: Proposer | None
) -> dict[str, Hypothesis]:
    """All of a saved study's hypotheses. Those not given are asked of the proposer as before."""
    known = {one_of("hypothesis", name, state.names): h for name, h in given.items()}
    for proposal in state.proposals:
        if proposer is not None and not set(proposal.accepted) <= set(known):
            history = History(state.records[: proposal.records])
            beliefs = pd.DataFrame.from_dict(proposal.beliefs, orient="tight")
            again = proposer(history, beliefs, proposal.report) or {}
            known = {name: again[name] for name in proposal.accepted if name in again} | known
    if missing := [name for name in state.names if name not in known]:
        raise ValueError(
            f"The study also has the hypotheses {missing}; pass them, or their proposer."
        )
    return known
