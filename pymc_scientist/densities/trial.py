"""The density of one trial of a few columns, as a product of small networks.

    q(x | theta, place) = prod_c q_c(x[c] | theta, place, x[:c])

The first member learns from all the runs, and is the density. Each other member learns from a
random half, so that it differs from the first about as much as the first does from the truth.
A categorical column gets a sparse polynomial instead, unless its network predicts clearly better.
After a choice between mirrored sides, a network also reads each parameter times the choice's sign.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pymc_scientist.base.archive import stored
from pymc_scientist.densities.backends import NUMPY, Backend
from pymc_scientist.densities.column import choose_measurement
from pymc_scientist.densities.element_network import ElementNetwork, Weights
from pymc_scientist.densities.measurement import Measurement
from pymc_scientist.densities.sides import mirror_breakers
from pymc_scientist.densities.trial_network import TrialNetwork
from pymc_scientist.densities.trial_polynomial import fit_polynomial
from pymc_scientist.numerics.ridge import Ridge
from pymc_scientist.numerics.scaling import Scaler
from pymc_scientist.numerics.two_samples import beats

if TYPE_CHECKING:  # it imports torch
    from pymc_scientist.densities.trial_training import TrialExamples

_SOME = 20_000  # examples that settle the scales and the baseline
_WIDE = 300  # positive values that span this factor are measured on a bent scale
_KNEE = 4.0


@dataclass(frozen=True)
class TrialTraining:
    """The size of the networks, and how long they are trained."""

    width: int = 16
    components: int = 3
    halves: int = 3  # members that show the error
    steps: int | None = None  # by default more for more examples
    device: str = "cpu"

    def rough(self, examples: int) -> "TrialTraining":
        return replace(self, halves=0, steps=min(self.steps or 800, 300 + examples // 100, 800))

    def steps_for(self, examples: int) -> int:
        return self.steps or int(np.clip(9 * examples**0.5, 500, 4000))


@stored("input_scale")
@dataclass(frozen=True)
class InputScale:
    """Standardises inputs, after a logarithm if they are skewed, and draws in heavy tails."""

    is_logged: np.ndarray  # each (inputs, 1)
    offset: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    has_tails: bool

    @classmethod
    def fit(cls, theta: np.ndarray) -> "InputScale":
        """Fit to values (n, inputs)."""
        scaler = Scaler.fit(theta)
        is_logged = scaler.power == 0
        bent = np.where(is_logged, scaler.powered(theta), theta)
        linear = Scaler.fit(bent, powers=False)
        has_tails = bool(np.max(abs(bent - linear.centre) / linear.scale) > 2 * _KNEE)
        offset, centre, scale = np.array([scaler.offset, linear.centre, linear.scale])[..., None]
        return cls(is_logged[:, None], offset, centre, scale, has_tails)

    def __call__(self, xp: Backend, theta: Any) -> Any:
        """Map (inputs, n) to (inputs, n)."""
        if self.is_logged.any():
            logs = xp.log(xp.clip(theta + self.offset, 1e-100, np.inf))
            theta = xp.where(self.is_logged, logs, theta)
        standard = (theta - self.centre) / self.scale
        return _KNEE * xp.arcsinh(standard / _KNEE) if self.has_tails else standard


@stored("trial_density")
@dataclass(frozen=True)
class TrialDensity:
    """Its methods take n trials side by side: theta (inputs, n), x (columns, n) and place (n,)."""

    scale: InputScale
    order: np.ndarray  # (columns,), in which they are modelled
    networks: list[TrialNetwork]
    weights: list[dict[str, np.ndarray]]  # with a leading axis of members
    losses: list[float]  # of the last column
    has_sides: bool = False  # whether the first column is a choice between mirrored sides

    @classmethod
    def fit(
        cls,
        theta: np.ndarray,
        x: np.ndarray,
        run: np.ndarray,
        rng: np.random.Generator,
        training: TrialTraining,
        place: np.ndarray | None = None,
    ) -> "TrialDensity":
        """Fit trials x (n, columns) at theta (n, inputs); ``run`` (n,) numbers their runs.

        Each ``place`` (n,), if those are given, learns covariates of its own.
        """
        from pymc_scientist.densities.trial_training import TrialExamples, train_trials

        some = rng.permutation(len(x))[:_SOME]
        scale = InputScale.fit(theta[some])
        parts, subsets = [scale(NUMPY, theta.T)], _subsets(run, training.halves, rng)
        # Choices come before the times that depend on them: the fewer values, the earlier.
        order = np.argsort([min(len(np.unique(c)), 8) for c in x[some].T], kind="stable")
        networks: list[TrialNetwork] = []
        weights, unread = [], np.empty(0, int)
        for values in x.T[order]:
            measurement = _measurement(values, np.vstack(parts).T, some, rng)
            signals = measurement.signals(NUMPY, values[None])
            if measurement.has_scale and _is_one_choice(networks):
                unread = mirror_breakers(*(part.T[some] for part in (*parts, signals[:1])))
            inputs = np.vstack(_with_sides(parts, measurement, len(unread) > 0)).T
            element = ElementNetwork(measurement, training.width, training.components)
            encoded = measurement.encode(NUMPY, values[None]).T
            own = np.zeros(len(x), int) if place is None else place
            embedding = np.zeros((1, 0)) if place is None else _embedding(signals[0], inputs, own)
            features = np.hstack([inputs[some], embedding[own[some]]])
            network = TrialNetwork(element, _baseline(element, features, encoded[some]))
            steps, seed = training.steps_for(len(x)), int(rng.integers(2**63))
            examples = TrialExamples(inputs, own, encoded)
            muted = unread if measurement.has_scale else unread[:0]
            trained, losses = train_trials(
                network, examples, embedding, muted, subsets, steps, seed, training.device
            )
            if training.halves and place is None and not measurement.has_scale:
                rival = fit_polynomial(network, inputs, encoded, len(subsets), rng)
                if rival and not beats(_scores(network, trained, examples, subsets), rival.scores):
                    network, trained = rival.network, rival.weights
            networks.append(network)
            weights.append(trained)
            parts.append(signals)
        return cls(scale, order, networks, weights, losses, len(unread) > 0)

    @property
    def members(self) -> int:
        return len(self.weights[0]["head"])

    def _member(self, column: int, member: int) -> Weights:
        own = {name: values[member] for name, values in self.weights[column].items()}
        return own | self.networks[column].constants

    def covariates(self, place: np.ndarray, member: int = 0) -> np.ndarray:
        """What each column's network has learned of the places (n,), stacked: (covariates, n)."""
        return np.vstack([own["embedding"][member, place].T for own in self.weights])

    def _inputs(self, xp: Backend, parts: list[Any], column: int, covariates: Any) -> Any:
        parts = _with_sides(parts, self.networks[column].measurement, self.has_sides)
        if covariates is not None:
            size = self.weights[column]["embedding"].shape[-1]
            parts = [*parts, covariates[..., column * size : (column + 1) * size, :]]
        return xp.concatenate(parts, -2)

    def log_prob(
        self, xp: Backend, theta: Any, x: Any, covariates: Any = None, member: int = 0
    ) -> Any:
        """The log density (1, n). It is minus infinity for a category that no run gave.

        A density that was fitted with places needs the member's `covariates` of them.
        """
        parts, total = [self.scale(xp, theta)], 0.0
        for column, (k, network) in enumerate(zip(self.order, self.networks, strict=True)):
            weights, values = self._member(column, member), x[..., k : k + 1, :]
            inputs, measurement = self._inputs(xp, parts, column, covariates), network.measurement
            encoded = measurement.encode(xp, values)
            is_possible = encoded[..., : network.element.classes, :].sum(-2) > 0
            total = total + network.log_prob(xp, weights, inputs, encoded)
            total = total + xp.where(is_possible, 0.0, -np.inf)
            parts.append(measurement.signals(xp, values))
        return total

    def sample(
        self, theta: np.ndarray, rng: np.random.Generator, place: np.ndarray | None = None
    ) -> np.ndarray:
        """One trial at each theta, shape (columns, n)."""
        parts, x = [self.scale(NUMPY, theta)], np.empty((len(self.order), theta.shape[1]))
        covariates = None if place is None else self.covariates(place)
        for column, (k, network) in enumerate(zip(self.order, self.networks, strict=True)):
            inputs = self._inputs(NUMPY, parts, column, covariates)
            x[k] = network.sample(self._member(column, 0), inputs, rng)
            parts.append(network.measurement.signals(NUMPY, x[k][None]))
        return x


def _is_one_choice(networks: list[TrialNetwork]) -> bool:
    """Whether all that is modelled so far is a choice between two."""
    return [(n.measurement.has_scale, len(n.measurement.atoms)) for n in networks] == [(False, 2)]


def _with_sides(parts: list[Any], measurement: Measurement, has_sides: bool) -> list[Any]:
    """The parameters and the earlier columns, after the former times the sign of any choice."""
    return [parts[0] * parts[1], *parts] if has_sides and measurement.has_scale else parts


def _subsets(run: np.ndarray, halves: int, rng: np.random.Generator) -> list[np.ndarray]:
    """All the examples, and those of some random halves of the runs."""
    chosen = [rng.permutation(run.max() + 1) % 2 == 0 for _ in range(halves)]
    return [np.arange(len(run)), *(np.flatnonzero(half[run]) for half in chosen)]


def _scores(
    network: TrialNetwork, weights: Weights, examples: "TrialExamples", subsets: list[np.ndarray]
) -> np.ndarray:
    """The first member's log density (n,) of its examples, less what it would lose on new ones.

    With k effective weights, it beats the truth by k / 2 on its own examples and loses k / 2 on
    new ones. A member that learned from half of them loses k, so that is two thirds of the way.
    """
    members = [{name: own[k] for name, own in weights.items()} for k in range(len(subsets))]
    inputs, encoded = examples.inputs.T, examples.encoded.T
    first, *others = (network.log_prob(NUMPY, own, inputs, encoded)[0] for own in members)
    gaps = [
        np.delete(logs - first, seen).mean() for logs, seen in zip(others, subsets[1:], strict=True)
    ]
    return first + 2 / 3 * np.mean(gaps)


def _measurement(
    values: np.ndarray, inputs: np.ndarray, some: np.ndarray, rng: np.random.Generator
) -> Measurement:
    """The plain scale where the warp can do the rest, since a shift is linear only there."""
    plain = Measurement.candidates(values)[0]
    if not plain.has_scale:
        return plain
    low, high = np.quantile(values[~np.isin(values, plain.atoms)], [0.01, 0.99])
    if not plain.is_count and 0 < high < _WIDE * low:
        return plain
    return choose_measurement(values[some, None], inputs[some], rng)


def _baseline(element: ElementNetwork, features: np.ndarray, encoded: np.ndarray) -> np.ndarray:
    """A regression of z on features (n, f), and the log of its error: shape (2, f + 1)."""
    baseline = np.zeros((2, features.shape[1] + 1))
    if element.measurement.has_scale:
        on_scale = encoded[:, element.classes - 1] > 0
        features, z = features[on_scale], encoded[on_scale, element.classes, None]
        fit = Ridge.fit(features, z)
        baseline[0] = np.append(fit.coefficients, fit.intercept)
        baseline[1, -1] = np.log(np.mean(abs(z - fit.held_out)) + 1e-9)
    return baseline


def _embedding(z: np.ndarray, inputs: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Starting covariates (places, e): how each place's level, spread and slope stand out."""
    fitted = Ridge.fit(inputs[-_SOME:], z[-_SOME:, None])(inputs)[:, 0]
    residuals, counts = z - fitted, np.bincount(place)

    def by_place(values: np.ndarray) -> np.ndarray:
        return np.bincount(place, values) / counts

    residuals = residuals / (np.mean(abs(residuals)) + 1e-12)
    centred, trend = residuals - by_place(residuals)[place], fitted - by_place(fitted)[place]
    slopes = by_place(centred * trend) / (np.sqrt(by_place(trend**2)) + 1e-12)
    traits = np.column_stack([by_place(residuals), np.log(by_place(abs(centred)) + 1e-3), slopes])
    traits = traits - traits.mean(0)
    # A trait that differs no more than chance has it is left near zero.
    return traits / np.maximum(traits.std(0), 5 / np.sqrt(counts.mean()))
