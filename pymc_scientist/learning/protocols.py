"""What a learner is given, and what it gives back.

A learner sees arrays and never a model. What it fits is a pure function of the parameters and
the data: the chance of a failed run, the truncation and any Potential are separate terms.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from pymc_scientist.numerics.scaling import Scaler


@dataclass(frozen=True)
class Parameters:
    """Parameter values in two coordinate systems.

    Attributes
    ----------
    values : ndarray, shape (n, parameters)
        In the model's own units.
    unconstrained : ndarray, shape (n, dimensions)
        The same values after the prior's transforms.
    """

    values: np.ndarray
    unconstrained: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Parameters":
        return Parameters(self.values[rows], self.unconstrained[rows])


@dataclass(frozen=True)
class Spec:
    """What is known of a task before any run is made.

    Outputs travel as a matrix (n, k) of the values that were observed, or of their summaries.

    Attributes
    ----------
    observed : ndarray, shape (k,)
    labels : list of str
        A name for each of the k columns.
    columns : mapping of names to integer arrays
        For each observed variable, in its own shape, the column that holds each entry, or -1
        where the entry is missing. Summaries are one variable, ``"summary"``.
    is_raw : bool
        Whether the outputs are the data themselves.
    covariates : mapping of names to ndarray
        The model's ``pm.Data``.
    prior : Parameters
        Some thousands of prior draws.
    is_integer : ndarray, shape (dimensions,)
        Which unconstrained coordinates stand for integers.
    simulations : int
        How many runs there will be in all.
    """

    observed: np.ndarray
    labels: list[str]
    columns: Mapping[str, np.ndarray]
    is_raw: bool
    covariates: Mapping[str, np.ndarray]
    prior: Parameters
    is_integer: np.ndarray
    simulations: int

    @property
    def length(self) -> int:
        """The number of outputs, k."""
        return len(self.observed)

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.prior.values.shape[1]

    def shaped(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Outputs (n, k) as arrays (n, ...) by name, with NaN at the missing entries."""
        return {
            name: np.where(index >= 0, x[:, index], np.nan) for name, index in self.columns.items()
        }


@dataclass(frozen=True)
class TrainingSet:
    """The successful runs to learn from. Their parameters need not follow the prior.

    Attributes
    ----------
    parameters : Parameters
    x : ndarray, shape (n, k)
    gaps : ndarray, shape (n, missing values)
        What the runs gave where the data are missing.
    spec : Spec
    """

    parameters: Parameters
    x: np.ndarray
    gaps: np.ndarray
    spec: Spec

    def __len__(self) -> int:
        return len(self.x)

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """The outputs in their own shapes, as `Spec.shaped` gives them."""
        return self.spec.shaped(self.x)

    @cached_property
    def scaler(self) -> Scaler:
        """Maps parameter values to about unit spread over these runs."""
        return Scaler.fit(self.parameters.values)


class Likelihood(Protocol):
    """A fitted likelihood. Subclass it, and write `log_prob`; the rest has defaults."""

    def log_prob(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        """The log likelihood (n, m) of outputs x (m, k) at n parameter values.

        Unless `is_normalised`, each column need only be known up to a constant.
        """
        ...

    def replicates(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        """`log_prob` as fitted to r resamples of the runs, (r, n, m), to show its own error."""
        return self.log_prob(parameters, x)[None]

    @property
    def is_normalised(self) -> bool:
        """Whether `log_prob` is a density of x in its own units, from which evidence follows."""
        return False

    @property
    def is_adequate(self) -> bool:
        """Whether it is a simple model that tests of its residuals find no fault with."""
        return False

    @property
    def power(self) -> float:
        """The power to which it must be raised so as not to be overconfident."""
        return 1.0

    @property
    def proposal_variance(self) -> float:
        """The variance that it wants the next round to have, in units of the posterior's."""
        return 2.0

    @property
    def terms(self) -> int:
        """How many network evaluations it multiplies. Samplers use a costly one sparingly."""
        return 1

    @property
    def notes(self) -> dict[str, Any]:
        """Entries for the method's record, such as training losses."""
        return {}

    def with_modules(self, **modules: Any) -> None:
        """Take back the user's torch modules after loading, as a file cannot hold them."""
        return None


class Learner(Protocol):
    """Fits a `Likelihood`. Subclass it, and write `fit`; its thresholds are its fields.

    Attributes
    ----------
    name : str
        What the record of ``auto`` calls it.
    """

    name: str

    def applies(self, spec: Spec) -> bool:
        """Whether it is worth trying on this task."""
        return True

    def is_fallback(self, spec: Spec) -> bool:
        """Whether it loses information, and so is used only if it clearly beats the others."""
        return False

    def is_quick(self, spec: Spec) -> bool:
        """Whether it costs so little that it is tried in every round, even after it has lost."""
        return False

    def starts_slowly(self, spec: Spec) -> bool:
        """Whether it may fail over the whole prior, and is tried in the last round regardless."""
        return False

    def fit(
        self, data: TrainingSet, rng: np.random.Generator, *, final: bool, previous: Any
    ) -> Likelihood | None:
        """Fit to the runs so far, or return None if they show that its assumptions fail.

        Parameters
        ----------
        data : TrainingSet
        rng : numpy.random.Generator
            The source of all its randomness.
        final : bool
            False while the fit only aims and is tested by the next round, and may be rough.
        previous : Likelihood or None
            Its own last fit.
        """
        ...
