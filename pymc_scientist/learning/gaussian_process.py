"""Likelihoods through a Gaussian process of the summaries, a discrepancy or a log ratio.

The synthetic likelihood is N(x; mean(theta), noise(theta) + the process's own variance). It keeps
the direction of each miss, which a discrepancy throws away.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.learning.links import (
    DiscrepancyLink,
    Link,
    SyntheticLink,
    far_from_gaussian,
    noise_near,
)
from pymc_scientist.learning.protocols import Learner, Likelihood, Parameters, Spec, TrainingSet
from pymc_scientist.numerics.features import Features
from pymc_scientist.numerics.gaussian_process import GaussianProcesses
from pymc_scientist.numerics.reduction import is_long
from pymc_scientist.numerics.scaling import Scaler, squash

GROWTH = 1.35  # of the runs, between one learning of the hyperparameters and the next
_FEWEST_VALUES = 4  # of an output; a test of its residuals may miss that it is only a choice
Kernel = str | Callable[[np.ndarray], np.ndarray]


@stored("gp_inputs")
@dataclass(frozen=True)
class Inputs:
    """Scaled parameters, then the logs of the positive ones.

    Only the noise reads the logs: it is often a power of one parameter.
    """

    scaler: Scaler
    positive: np.ndarray
    log_scaler: Scaler

    @classmethod
    def of(cls, prior: np.ndarray, focus: np.ndarray) -> "Inputs":
        """Shaped by prior draws (n, p). Values in ``focus`` set the scale, if theirs is finer."""
        scaler = Scaler.fit(prior)
        near = Scaler.fit(scaler.powered(focus), powers=False)
        scaler = replace(scaler, centre=near.centre, scale=np.minimum(near.scale, scaler.scale))
        positive = (prior.min(0) > 0) & (scaler.power > 0)
        return cls(scaler, positive, Scaler.fit(np.log(prior[:, positive]), powers=False))

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(theta[:, self.positive], 1e-300))
        return np.hstack([self.scaler(theta), squash(self.log_scaler(logs), knee=3)])


@stored("gp_likelihood")
@dataclass(frozen=True, repr=False)
class ProcessLikelihood(Likelihood):
    """A Gaussian process, and the link from its prediction to a likelihood.

    Without ``features`` it knows only the data that it was fitted for.
    """

    inputs: Inputs
    process: GaussianProcesses
    link: Link
    outputs: list[str]  # the names of the modelled quantities
    units: Scaler | None = None  # how those were scaled
    features: Features | None = None
    learned_from: int = 0  # the runs behind its hyperparameters
    not_gaussian: list[str] | None = None  # the outputs whose noise is far from Gaussian

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        prediction = self.process.predict(self.inputs(parameters.values))
        if self.features is None or not isinstance(self.link, SyntheticLink):
            return self.link.log_likelihood(prediction)[:, None]
        links = (replace(self.link, observed=row) for row in self.features(x))
        return np.column_stack([link.log_likelihood(prediction) for link in links])

    def is_current(self, runs: int) -> bool:
        """Whether its hyperparameters will do for that many runs."""
        return runs < GROWTH * self.learned_from

    def conditioned(
        self, theta: np.ndarray, y: np.ndarray, noise_factor: np.ndarray | float = 1.0
    ) -> "ProcessLikelihood":
        """Given outputs y (n, k) at theta (n, parameters), with the hyperparameters unchanged."""
        from pymc_scientist.numerics.gp_fitting import condition

        return replace(self, process=condition(self.process, self.inputs(theta), y, noise_factor))


def fit_process(
    inputs: np.ndarray,
    size: int,
    y: np.ndarray,
    rng: np.random.Generator,
    final: bool,
    noise_factor: np.ndarray | float = 1.0,
) -> GaussianProcesses:
    """Learn the hyperparameters in full for a final fit, and roughly for any other."""
    from pymc_scientist.numerics.gp_fitting import fit_gaussian_processes

    iterations = 80 if final else 15
    return fit_gaussian_processes(
        inputs, size, y, rng, noise_factor=noise_factor, iterations=iterations
    )


def _spans(theta: np.ndarray, prior: np.ndarray) -> bool:
    """Whether runs range as widely as the middle half of the prior, in every parameter."""
    return bool(np.all(np.ptp(theta, axis=0) >= np.subtract(*np.quantile(prior, [0.75, 0.25], 0))))


@dataclass
class SyntheticLikelihoodLearner(Learner):
    """A Gaussian process for each summary, with Gaussian noise."""

    needs_gaussian_noise: bool = True  # else it is fitted regardless, and says where it fails
    keeps_prior_scale: bool = False  # for its inputs, while the runs span the prior
    most_runs: int = 200  # from more, networks do as well and assume less
    most_parameters: int = 10  # its inducing points cannot cover more
    name: str = "process"

    def applies(self, spec: Spec) -> bool:
        return spec.simulations <= self.most_runs and spec.size <= self.most_parameters

    def is_fallback(self, spec: Spec) -> bool:
        return is_long(spec.length, spec.size, 32)

    def fit(
        self,
        data: TrainingSet,
        rng: np.random.Generator,
        *,
        final: bool,
        previous: ProcessLikelihood | None,
    ) -> ProcessLikelihood | None:
        theta, spec = data.parameters.values, data.spec
        is_tested = self.needs_gaussian_noise  # a rival is judged on its own merits each round
        if not (final or is_tested) and previous and previous.is_current(len(data)):
            assert previous.features is not None
            return previous.conditioned(theta, previous.features(data.x))
        if is_tested and any(1 < len(np.unique(c)) < _FEWEST_VALUES for c in data.x.T):
            return None
        prior = spec.prior.values
        is_global = self.keeps_prior_scale and _spans(theta, prior)
        inputs = Inputs.of(prior, focus=prior if is_global else theta)
        x, reduce = inputs(theta), is_long(spec.length, spec.size)
        features, y = Features.fit(data.x, x[:, : spec.size], reduce=reduce)
        if not y.size:
            return None
        process, names = fit_process(x, spec.size, y, rng, final), features.names(spec.labels)
        observed = features(spec.observed[None])[0]
        near, residuals = noise_near(process, x, y, observed)
        odd = [names[k] for k in far_from_gaussian(residuals)]
        if odd and self.needs_gaussian_noise:
            return None
        link, units = SyntheticLink.of(observed, near, residuals), features.last_scaler
        return ProcessLikelihood(inputs, process, link, names, units, features, len(data), odd)


@dataclass
class DiscrepancyLearner(Learner):
    """A Gaussian process for the distance of a run from the data, read through a kernel."""

    distances: Callable[[np.ndarray], np.ndarray]  # outputs (n, k) to (n,)
    kernel: Kernel
    epsilon: float | None
    log: bool
    name: str = "discrepancy"

    def fit(
        self,
        data: TrainingSet,
        rng: np.random.Generator,
        *,
        final: bool,
        previous: ProcessLikelihood | None,
    ) -> ProcessLikelihood | None:
        values, spec = self.distances(data.x), data.spec
        if self.log:
            values = np.log(np.maximum(values, values[values > 0].min(initial=1.0) / 2))
        finite = np.isfinite(values)
        theta, y = data.parameters.values[finite], values[finite, None]
        if len(y) < spec.size + 4:
            return None
        if not final and previous and previous.is_current(len(data)):
            return previous.conditioned(theta, y)
        inputs = Inputs.of(spec.prior.values, focus=spec.prior.values)
        process = fit_process(inputs(theta), spec.size, y, rng, final)
        link = self._link(process.predict(inputs(theta)).mean[:, 0])
        name = "log discrepancy" if self.log else "discrepancy"
        return ProcessLikelihood(inputs, process, link, [name], learned_from=len(data))

    def _link(self, predicted: np.ndarray) -> DiscrepancyLink:
        """The likelihood, given the modelled quantity at the evaluated points."""
        undo = np.exp if self.log else np.asarray
        least, reach = predicted.min(), np.ptp(predicted) + 1e-300
        if self.kernel == "threshold":
            given = self.epsilon and (np.log(self.epsilon) if self.log else self.epsilon)
            return DiscrepancyLink(least if given is None else given, None)
        width = self.epsilon or max(float(undo(least)), 1e-3 * float(np.median(undo(predicted))))
        kernels = {"exp": lambda d: -d / 2, "gaussian": lambda d: -((d.clip(0) / width) ** 2) / 2}
        function = self.kernel if callable(self.kernel) else kernels[self.kernel]
        knots = least + 1e-5 * reach * np.sinh(np.linspace(-12, 13, 4001))
        values = undo(knots) if function is kernels["exp"] else undo(knots).clip(1e-300)
        return DiscrepancyLink(0.0, np.array([knots, tabulate(function, values)]))


def tabulate(kernel: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """A kernel's log likelihood at each of the discrepancies (n,)."""
    with np.errstate(all="ignore"):
        table = np.array([kernel(value) for value in values], float).reshape(len(values))
    return np.nan_to_num(table, nan=-1e300, neginf=-1e300)
