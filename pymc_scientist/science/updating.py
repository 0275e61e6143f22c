"""Bringing one hypothesis up to date with a study's history.

A method without evidence still gives it, by the chain rule: the evidence is the product of each
observation's predictive density given those before it. That density is of one record alone, so
simulations from the earlier posterior estimate it well.
"""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import logsumexp

from pymc_scientist.base.validation import resolve_seed
from pymc_scientist.diagnostics.prediction import Belief
from pymc_scientist.errors import MisspecificationWarning
from pymc_scientist.inference import sample
from pymc_scientist.numerics.mixture import GaussianMixture
from pymc_scientist.problem.compiled import compile_model
from pymc_scientist.registry import find_method
from pymc_scientist.science import hypotheses as pool
from pymc_scientist.science.comparison import evidence_row
from pymc_scientist.science.history import History, Hypothesis, Record, model_of
from pymc_scientist.simulation.setup import EngineOptions

_PREDICTIVE_RUNS = 4000
_IMPOSSIBLE = -1e6


def stream(seed: int, *labels: object) -> np.random.Generator:
    """A generator that depends on the labels alone, so a resumed study repeats its choices."""
    return np.random.default_rng([seed, *hashlib.sha256(repr(labels).encode()).digest()[:16]])


@dataclass
class Tracker:
    """One hypothesis, with its fit to the first ``seen`` records."""

    name: str
    hypothesis: Hypothesis
    method: str
    options: Mapping[str, Any]
    seed: int
    progressbar: bool
    scores: list[tuple[float, float]]  # each record's log predictive density, and its variance
    seen: int = 0
    model: pm.Model | None = None
    result: xr.DataTree | None = None
    row: Mapping[str, Any] | None = None

    def update(self, history: History) -> None:
        """Refit, unless the fit is already to this history."""
        if self.seen == len(history) and self.row is not None:
            return
        gives_evidence = find_method(self.method).evidence
        while not gives_evidence and (known := len(self.scores)) < len(history):
            self.scores.append(self._score(History(history[:known]), history[known]))
        model, result = self._fit(history)
        attrs, rng = result["posterior"].attrs, stream(self.seed, self.name, len(history), "check")
        total, variance = np.sum(self.scores, axis=0) if self.scores else (0, 0)
        self.row = evidence_row(
            attrs["log_evidence"] if gives_evidence else total,
            attrs.get("log_evidence_se", np.nan) if gives_evidence else np.sqrt(variance),
            pool.predictive_check(model, result, rng, EngineOptions.where(self.options)),
            "the data" if gives_evidence else "simulated predictions of the data",
        )

    def _fit(self, history: History) -> tuple[pm.Model, xr.DataTree]:
        if self.seen != len(history) or self.result is None:
            model = model_of(self.hypothesis, history)
            seed = resolve_seed(stream(self.seed, self.name, len(history)))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", MisspecificationWarning)  # the beliefs report it
                options = pool.store_apart(self.options, str(seed))
                result = sample(
                    self.method,
                    model=model,
                    random_seed=seed,
                    progressbar=self.progressbar,
                    **options,
                )
            self.model, self.result, self.seen, self.row = model, result, len(history), None
        return self.model, self.result

    def _score(self, before: History, record: Record) -> tuple[float, float]:
        rng = stream(self.seed, self.name, len(before), "score")
        if before:
            model, result = self._fit(before)
            read = {v.name for v in model.data_vars}
            designs = [{k: v for k, v in record.design.items() if k in read}]
            belief = Belief.of(model, result, designs).thinned(_PREDICTIVE_RUNS, rng)
        else:
            compiled = compile_model(model_of(self.hypothesis, History([record])), None, True)
            belief = Belief(compiled.experiment, compiled.prior.sample(_PREDICTIVE_RUNS, rng))
        experiment = belief.experiment
        design = {k: v for k, v in record.design.items() if k in experiment.settings.data}
        repeats = -(-_PREDICTIVE_RUNS // len(belief.theta))
        runs = np.concatenate(
            belief.simulate(design, repeats, resolve_seed(rng), EngineOptions.where(self.options))
        )
        observed = experiment.layout(design).as_matrix(record.observation)[0]
        halves = [_log_density_at(observed, half, rng) for half in (runs[::2], runs[1::2])]
        return float(logsumexp(halves, b=0.5)), float(np.var(halves) + 2 / len(runs))


def _log_density_at(observed: np.ndarray, runs: np.ndarray, rng: np.random.Generator) -> float:
    """The density, or for counts the probability, of an outcome (k,) among runs (n, k)."""
    ok = runs[~np.isnan(runs[:, 0])]
    if len(ok) < 20:
        return _IMPOSSIBLE
    cell = np.all(ok % 1 == 0, axis=0) * 1.0
    if cell.all() and (hits := np.all(ok == observed, axis=1).sum()) >= 50:
        return float(np.log(hits / len(runs)))
    mixture = GaussianMixture.select(
        ok + cell * rng.uniform(-0.5, 0.5, ok.shape), np.ones(len(ok)), rng
    )
    points = observed + cell * rng.uniform(-0.5, 0.5, (64, len(cell)))
    # A little mass further out keeps one surprise from ruling a hypothesis out for good.
    logs = mixture.widened(2, share=0.01).log_density(points)
    return max(float(logsumexp(logs, b=1 / len(logs)) + np.log(len(ok) / len(runs))), _IMPOSSIBLE)
