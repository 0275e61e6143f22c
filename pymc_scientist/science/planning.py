"""A study's next experiments: some for what they should teach, and some to test the leader."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm

from pymc_scientist.base.validation import check_keywords, number_between, one_of
from pymc_scientist.problem.experiment import Design
from pymc_scientist.problem.fingerprint import array_digest
from pymc_scientist.science import doubt
from pymc_scientist.science import hypotheses as shared
from pymc_scientist.science.history import stream
from pymc_scientist.science.learned import runs_a_round
from pymc_scientist.science.notebook import Notebook
from pymc_scientist.science.pool import Pool
from pymc_scientist.science.search import TARGETS, Cost, Goal
from pymc_scientist.science.space import as_candidates, flat
from pymc_scientist.science.suggestion import Planner, rivals
from pymc_scientist.simulation.setup import WHERE

_GOAL = ("var_names", "at", "particles", "likelihood")
_UNTESTED = 2  # the first experiments, before there is anything to test
_PROBE_CANDIDATES = 256
_MOST_PROBES = 6  # that a hypothesis must survive


class Plan:
    """The choices of one call of `Study.ask` or `Study.run`, all checked before any is made."""

    def __init__(
        self,
        notebook: Notebook,
        pool: Pool,
        designs: Any,
        target: str,
        cost: Cost | None,
        explore: float,
        options: Mapping[str, Any],
        defaults: Mapping[str, Any],
        progressbar: bool,
    ) -> None:
        check_keywords("ask", options, extra=(*_GOAL, *WHERE, "simulations", "probabilities"))
        self._notebook, self._pool, self._state = notebook, pool, notebook.state
        self._is_random = one_of("target", target, (*TARGETS, "random")) == "random"
        aim: dict[str, Any] = {"var_names": defaults.get("var_names")} | {
            k: options[k] for k in _GOAL if k in options
        }
        self.goal = Goal("joint" if self._is_random else target, cost, **aim)
        self._explore = explore and number_between("explore", explore, 0, 1)
        self._probabilities = options.get("probabilities")
        is_complete = len(notebook.templates) == len(pool.hypotheses)
        if not is_complete and self._state.records:
            pool.update(None)
        self.candidates = as_candidates(
            designs, self._models().values() if is_complete or self._state.records else ()
        )
        options = {**defaults, "simulations": runs_a_round(defaults), **options}
        self._planner = Planner(self.goal, self.candidates, options, progressbar)
        examples = self._planner.examples(stream(self._state.seed, "examples"))
        self._examples = [notebook.arrays(design) for design in examples]
        if is_complete or self._state.records:
            shared.own_variables(self.goal.var_names, self._models())

    def _models(self) -> dict[str, pm.Model]:
        """A hypothesis that is a function has no model before the first record."""
        return {
            name: hypothesis
            if isinstance(hypothesis, pm.Model)
            else self._pool.trackers[name].model()
            for name, hypothesis in self._pool.hypotheses.items()
            if isinstance(hypothesis, pm.Model) or self._state.records
        }

    @property
    def probes_needed(self) -> int:
        """How many tests make a leading hypothesis credible."""
        return min(2 + self.candidates.size, _MOST_PROBES) if self.candidates.size else 0

    def spent(self) -> float:
        """The cost of the experiments that are made or pending."""
        designs = [record.design for record in self._state.records]
        designs += [entry.design for entry in self._state.pending]
        return sum(self.goal.price(self.candidates.as_given(design)) for design in designs)

    def extend(self, n: int, funds: float = np.inf, probes: int = 0) -> list[Design]:
        """Choose up to ``n`` designs, of which at least ``probes`` are tests, and note them."""
        state = self._state
        start = len(state.records) + len(state.pending)
        rng = stream(state.seed, "ask", len(state.records), len(state.pending))
        if self._is_random or not self._models():
            designs = self._at_random(n, funds, rng)
            self._notebook.add_pending(designs, [True] * len(designs))
            return designs
        due = np.floor(
            np.maximum(np.array([start, start + n]) - _UNTESTED, 0) * self._explore + 1e-9
        )
        probes = min(n, max(probes, int(due[1] - due[0]))) if self.candidates.size else 0
        pending: list[Design] = [entry.design for entry in state.pending]
        tests = self._tests(probes, pending, funds, rng)
        pending += map(self._notebook.arrays, tests)
        funds -= sum(map(self.goal.price, tests))
        chosen = self._informative(n - len(tests), pending, funds, rng) if n > len(tests) else []
        self._notebook.add_pending(chosen + tests, [False] * len(chosen) + [True] * len(tests))
        return chosen + tests

    def _at_random(self, n: int, funds: float, rng: np.random.Generator) -> list[Design]:
        designs = self.candidates.sample(n, rng)
        totals = np.cumsum([self.goal.price(design) for design in designs])
        return designs[: int((totals <= funds).sum())]

    def _tests(
        self, n: int, pending: list[Design], funds: float, rng: np.random.Generator
    ) -> list[Design]:
        if not n:
            return []
        offered = self.candidates.spread(_PROBE_CANDIDATES, rng, ())
        offered = [offered[k] for k in rng.permutation(len(offered))[:_PROBE_CANDIDATES]]
        tried, tests = [*(record.design for record in self._state.records), *pending], []
        misses = self._pool.trackers[self._pool.probabilities().idxmax()].misses()
        for _ in range(n):
            if not (offered := [d for d in offered if self.goal.price(d) <= funds]):
                break
            arrays = [self._notebook.arrays(design) for design in offered]
            best = doubt.sharpest_test(arrays, tried[-_PROBE_CANDIDATES:], misses)
            misses = None  # one test in a batch follows the hint
            tests.append(offered[best])
            tried.append(arrays[best])
            funds -= self.goal.price(offered[best])
        return tests

    def _informative(
        self, n: int, pending: list[Design], funds: float, rng: np.random.Generator
    ) -> list[Design]:
        models, probabilities = self._models(), self._pool.probabilities()
        if self._probabilities is not None:
            logs = shared.log_prior_probabilities(self._probabilities, self._pool.hypotheses)
            probabilities[:] = np.exp(logs)
        probabilities = probabilities[list(models)]
        probabilities = probabilities.iloc[rivals(probabilities.to_numpy(), self.goal.target)]
        interest = shared.own_variables(self.goal.var_names, models)
        trackers = [self._pool.trackers[name] for name in probabilities.index]
        offered = [flat(design) for design in self._examples]
        return self._planner.choose(
            [tracker.belief(self._examples, interest[tracker.name]) for tracker in trackers],
            probabilities.to_numpy(),
            n,
            rng,
            pending=pending,
            tried=[record.design for record in self._state.records],
            funds=funds,
            trainers=[tracker.trainer(self.goal.is_gaussian) for tracker in trackers],
            purpose=f"{len(self._state.records)} {array_digest(np.concatenate(offered))}",
        )
