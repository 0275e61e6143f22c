"""Each kind of learned likelihood as a density of whole outputs, in PyTensor.

Here n runs lie side by side: theta has shape (parameters, n), and x (values, n).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op

from pymc_scientist.densities.backends import NUMPY
from pymc_scientist.densities.elementwise import ElementwiseDensity
from pymc_scientist.export.backend import PYTENSOR, Rows
from pymc_scientist.learning.elementwise import ElementwiseLikelihood, Whitener
from pymc_scientist.learning.protocols import Likelihood, Parameters
from pymc_scientist.learning.trial import TrialLikelihood, trusted_count
from pymc_scientist.numerics.scaling import KNEE

_LEAST_POWER = 0.7  # a product that needs more flattening misses a dependence, and is no density


@dataclass
class TrialOutput:
    """One trial, or any number of identical ones."""

    likelihood: TrialLikelihood

    @property
    def trials(self) -> int:
        return self.likelihood.trials

    def log_density(self, theta: Rows, x: Any) -> Rows:
        density = self.likelihood.density
        if self.trials == 1:
            return density.log_prob(PYTENSOR, theta, Rows([x], len(density.order)))
        width = len(density.order)
        count = x.shape[0] // width
        trials = Rows([x.T.reshape((-1, width)).T], width)
        return _summed(density.log_prob(PYTENSOR, _repeated(theta, count), trials), count)

    def sample(self, theta: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
        """Outputs (n, length) at theta (n, parameters)."""
        density = self.likelihood.density
        each = theta.repeat(length // len(density.order), 0)
        return density.sample(each.T, rng).T.reshape(len(theta), length)

    def trusted_trials(self, theta: np.ndarray, length: int, rng: np.random.Generator) -> int:
        density = self.likelihood.density

        def log_probs(point: np.ndarray, x: np.ndarray) -> np.ndarray:
            each, members = np.tile(point[:, None], len(x)), range(density.members)
            return np.array([density.log_prob(NUMPY, each, x.T, member=k)[0] for k in members])

        return trusted_count(log_probs, lambda at: density.sample(at.T, rng).T, theta, 500)


@dataclass
class ElementwiseOutput:
    """A long output of fixed length, by the mean log density of an ensemble."""

    likelihood: ElementwiseLikelihood
    trials = 1

    @property
    def factors(self) -> list[ElementwiseDensity]:
        return [f for f in self.likelihood.factors if isinstance(f, ElementwiseDensity)]

    def log_density(self, theta: Rows, x: Any) -> Rows:
        scaled, terms = _whitened(self.likelihood.whitener, theta), []
        for factor in self.factors:
            index = factor.arrangement.index
            for k, column in enumerate(factor.columns):
                assert column is not None  # as no value is missing
                network, values = column.network, Rows([x[index[:, k]].T.reshape((1, -1))])
                encoded = network.measurement.encode(PYTENSOR, values)
                for member in range(column.members):
                    weights = column.member(member)
                    of_theta, start = column.parameter_terms(PYTENSOR, weights, scaled)
                    of_context, rest = _ContextTerms(factor, k, member)(x)
                    joined = network.meet(
                        _repeated(of_theta, len(index)), Rows([of_context], of_theta.height)
                    )
                    head = network.head(PYTENSOR, weights, joined)
                    baseline = _repeated(start, len(index)) + Rows([rest], start.height)
                    logs = network.log_prob(PYTENSOR, head, baseline, encoded)
                    terms.append(_summed(logs, len(index)) / column.members)
        return sum(terms[1:], terms[0])

    def sample(self, theta: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
        """Outputs (n, length) at theta (n, parameters)."""
        x = np.ones((len(theta), length))
        for factor in self.factors:
            x = factor.sample(self.likelihood.whitener(theta), x, rng)
        return x

    def trusted_trials(self, theta: np.ndarray, length: int, rng: np.random.Generator) -> int:
        def log_probs(point: np.ndarray, x: np.ndarray) -> np.ndarray:
            logs = self.likelihood.replicates(Parameters(point[None], point[None]), x)[:, 0]
            # Members share most of their runs, so their spread is scaled up as in the jackknife.
            return logs.mean(0) + np.sqrt(3) * np.vstack([0 * logs[0], logs - logs.mean(0)])

        return trusted_count(log_probs, lambda at: self.sample(at, length, rng), theta[:8], 100)


def output_of(likelihood: Likelihood) -> TrialOutput | ElementwiseOutput | None:
    """The likelihood's form in PyTensor, if it has one."""
    if isinstance(likelihood, TrialLikelihood):
        return TrialOutput(likelihood)
    if isinstance(likelihood, ElementwiseLikelihood) and likelihood.power >= _LEAST_POWER:
        output = ElementwiseOutput(likelihood)
        return output if len(output.factors) == len(likelihood.factors) else None
    return None


class _ContextTerms(Op):
    """What one member takes from one column's context. It reads only data, so is computed once."""

    def __init__(self, factor: ElementwiseDensity, column: int, member: int) -> None:
        self.factor, self.column, self.member = factor, column, member

    def make_node(self, x: Any) -> Apply:
        return Apply(self, [pt.as_tensor(x)], [pt.dmatrix(), pt.dmatrix()])

    def perform(self, node: Apply, inputs: list[Any], storage: list[list[Any]]) -> None:
        factor, x = self.factor, inputs[0].T.astype(float)
        column = factor.columns[self.column]
        assert column is not None
        context = np.concatenate(factor.arrangement.contexts(factor.measurements, x)[self.column])
        weights = column.member(self.member)
        embedded = np.tile(weights["embedding"], (len(x), 1))
        terms = column.context_terms(NUMPY, weights, context.T, embedded.T)
        storage[0][0], storage[1][0] = (term.astype(float) for term in terms)


def _repeated(values: Rows, count: Any) -> Any:
    """From a column for each run to one for each of its ``count`` rows."""
    return Rows([pt.repeat(part, count, 1) for part in values.parts], values.height)


def _summed(logs: Rows, count: Any) -> Any:
    """The reverse, for one row of log densities."""
    return Rows([logs.matrix.reshape((-1, count)).sum(1)[None]])


def _whitened(whitener: Whitener, theta: Rows) -> Rows:
    def squashed(values: Any, knee: float) -> Any:
        inside = pt.clip(values, -knee, knee)
        return inside + pt.sign(values) * pt.log1p(abs(values - inside))

    scaler, values = whitener.scaler, theta.matrix.T
    positive = pt.maximum(pt.where(scaler.power == 1, 1.0, values + scaler.offset), 1e-300)
    bent = pt.where(scaler.power == 0, pt.log(positive), pt.sqrt(positive))
    scaled = (pt.where(scaler.power == 1, values, bent) - scaler.centre) / scaler.scale
    white = squashed((squashed(scaled, scaler.knee) - whitener.centre) @ whitener.matrix, KNEE)
    return Rows([white.T], theta.height)
