"""A proposer that searches among laws, guided by their evidence.

The search starts from the simplest laws, and keeps changing one factor or term of the best that it
has found. Hundreds are tried, so their evidence is by Laplace's approximation. The study then
weighs the few that are proposed by its own method.
"""

from collections.abc import Iterator, Mapping
from itertools import permutations, product
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_scientist.base.validation import number_between, true_or_false, whole_number
from pymc_scientist.science.history import History
from pymc_scientist.science.laws import PARTS, Factor, Law, Part, Vocabulary, in_order, name_of

_MOST_INPUTS = 8
_EXPANSIONS = 14  # laws whose neighbours are tried
_NEARBY = 6.0  # nats behind the best, within which a law is worth proposing
_SECOND_TERM = 2.0  # nats against it, as there are many more sums than products to be lucky
_STARTS, _ITERATIONS = 4, 30


class LawProposer:
    """Proposes laws for one positive quantity, as a `Study`'s ``proposer``.

    A law is a sum of one or two terms. A term is a scale times factors, such as
    ``saturation(s) * decay(t)``, and uses each input at most once. The inputs are the settings of
    the study's designs, up to eight, each one number for each measurement.

    Parameters
    ----------
    parts : mapping of names to Part, optional
        More factors, beside those in `parts`. A name that maps to None is left out.
    noise : float, optional
        The standard deviation of a measurement. By default each law infers it.
    relative : bool
        Whether the noise is in proportion to the quantity, and log-normal.
    proposals : int
        The most laws to propose at a time.

    Attributes
    ----------
    parts : dict of str to Part
    """

    def __init__(
        self,
        parts: Mapping[str, Part | None] | None = None,
        *,
        noise: float | None = None,
        relative: bool = False,
        proposals: int = 3,
    ) -> None:
        self.parts = {k: v for k, v in {**PARTS, **(parts or {})}.items() if v is not None}
        if not all(isinstance(part, Part) for part in self.parts.values()):
            raise TypeError("`parts` must map names to `pms.Part`, or to None.")
        self._noise = None if noise is None else number_between("noise", noise, 0)
        self._relative, self._proposals = (
            true_or_false("relative", relative),
            whole_number("proposals", proposals),
        )

    def __call__(self, history: History, beliefs: pd.DataFrame, report: str) -> dict[str, pm.Model]:
        """The best laws for the history that the study does not have yet, by name."""
        vocabulary = self._vocabulary(history)
        evidence = search(vocabulary)
        ranked = sorted(evidence, key=lambda law: -evidence[law])
        good = [law for law in ranked if evidence[law] > evidence[ranked[0]] - _NEARBY]
        # A second term that does not pay for itself makes no rival.
        good = [
            law for law in good if all(evidence.get((t,), -np.inf) <= evidence[law] for t in law)
        ]
        new = [law for law in good[: 2 * self._proposals] if name_of(law) not in beliefs.index]
        return {name_of(law): vocabulary.model(law) for law in new[: self._proposals]}

    def build(self, law: Any, history: History) -> dict[str, pm.Model]:
        """One law that was chosen elsewhere, by name. Nothing in ``law`` is run.

        Parameters
        ----------
        law : list
            Of terms, each a list of factors ``[part, input, ...]``; an empty term is a constant.
            For example ``[[["saturation", "s"], ["decay", "t"]], []]``.
        history : History
            It sets the scale of the priors.
        """
        vocabulary = self._vocabulary(history)
        law = vocabulary.read(law)
        return {name_of(law): vocabulary.model(law)}

    def _vocabulary(self, history: History) -> Vocabulary:
        inputs, observed = history.settings, history.observed
        shapes = {values.shape for values in (inputs | observed).values()}
        if (
            len(observed) != 1
            or not 1 <= len(inputs) <= _MOST_INPUTS
            or len(shapes) > 1
            or len(*shapes) > 1
        ):
            raise ValueError(
                f"Laws need one observed variable and 1 to {_MOST_INPUTS} settings, each with one "
                "number for each measurement."
            )
        ((name, values),) = observed.items()
        if self._relative and values.min() <= 0:
            raise ValueError("Relative noise needs positive measurements.")
        return Vocabulary(self.parts, inputs, name, values, self._noise, self._relative)


def search(vocabulary: Vocabulary) -> dict[Law, float]:
    """The approximate log evidence of every law that was tried."""
    factors = [
        (name, *inputs)
        for name, part in vocabulary.parts.items()
        for inputs in permutations(vocabulary.inputs, len(part.inputs))
    ]
    constant: Law = ((),)
    with np.errstate(all="ignore"):
        fits, expanded = {constant: _laplace(vocabulary, constant, {})}, set[Law]()
        for _ in range(_EXPANSIONS):
            if not (open_laws := [law for law in fits if law not in expanded]):
                break
            # A second term can patch any law a little, which must not crowd out better products.
            single = [law for law in open_laws if len(law) == 1]
            pick = single if single and len(expanded) % 3 != 2 else open_laws
            best = max(pick, key=lambda law: fits[law][0])
            expanded.add(best)
            for law in _neighbours(best, factors):
                if law not in fits:
                    fits[law] = _laplace(vocabulary, law, fits[best][1])
    return {law: evidence for law, (evidence, _) in fits.items() if np.isfinite(evidence)}


def _neighbours(law: Law, factors: list[Factor]) -> Iterator[Law]:
    for k, term in enumerate(law):
        others = (*law[:k], *law[k + 1 :])
        for new in factors if not k else [factor for factor in factors if len(factor) == 2]:
            kept = [factor for factor in term if not set(factor[1:]) & set(new[1:])]
            yield in_order([*others, [*kept, new]])
        for old in term:
            kept = [factor for factor in term if factor != old]
            yield in_order([*others, kept])
            if len(old) == 3:  # two inputs may act apart as well as together
                for first, second in product(
                    *([f for f in factors if f[1:] == (x,)] for x in old[1:])
                ):
                    yield in_order([*others, [*kept, first, second]])
        if others:
            yield others
    if len(law) == 1 and law[0]:
        yield in_order([law[0], []])
        for new in factors:
            if len(new) == 2 and new not in law[0]:
                yield in_order([law[0], [new]])


def _laplace(
    vocabulary: Vocabulary, law: Law, near: Mapping[str, float]
) -> tuple[float, dict[str, float]]:
    """A law's log evidence, up to a constant, and its best log parameters.

    Levenberg and Marquardt's method runs from a few starts at once, one of them ``near`` a related
    law's fit. The parameters are standard normal under their prior.
    """
    priors, rows = vocabulary.priors(law), len(vocabulary.observed)
    medians, spreads = np.array(list(priors.values())).T
    centres, size = np.log(medians), len(priors)
    link = np.log if vocabulary.relative else np.asarray
    observed, steps = link(vocabulary.observed), np.vstack([np.zeros(size), 1e-5 * np.eye(size)])

    def linearised(points: np.ndarray) -> tuple[np.ndarray, ...]:
        """The loss (n,), its gradient (n, size) and its Gauss-Newton Hessian (n, size, size)."""
        values = np.exp(centres + spreads * (points[:, None] + steps)).transpose(2, 0, 1)
        residuals = link(vocabulary.mean(law, vocabulary.inputs, values[..., None])) - observed
        slopes, residuals = (residuals[:, 1:] - residuals[:, :1]) * 1e5, residuals[:, 0]
        squares = np.square(residuals).sum(1)
        if vocabulary.noise is None:  # integrated out, under a prior worth one measurement
            squares += (vocabulary.typical_noise / 3) ** 2
            loss, precision = (rows + 1) / 2 * np.log(squares), (rows + 1) / squares
        else:
            precision = np.full(len(points), vocabulary.noise**-2)
            loss = precision * squares / 2
        gradient = precision[:, None] * np.einsum("nkr,nr->nk", slopes, residuals) + points
        hessian = precision[:, None, None] * slopes @ slopes.transpose(0, 2, 1) + np.eye(size)
        loss += np.square(points).sum(1) / 2
        is_finite = np.isfinite(loss) & (abs(hessian).sum((1, 2)) < 1e15)
        gradient[~is_finite], hessian[~is_finite] = 0, np.eye(size)
        return np.where(is_finite, loss, np.inf), gradient, hessian

    points = np.random.default_rng(0).standard_normal((_STARTS, size))
    points[0] = 0
    points[1] = [
        (near.get(name, centre) - centre) for name, centre in zip(priors, centres, strict=True)
    ] / spreads
    (loss, gradient, hessian), damping = linearised(points), np.full(_STARTS, 1e-2)
    for _ in range(_ITERATIONS):
        damped = hessian * (1 + damping[:, None, None] * np.eye(size))
        tried = points - np.linalg.solve(damped, gradient[..., None])[..., 0].clip(-1.5, 1.5)
        new = linearised(tried)
        is_better, fall = new[0] < loss, (loss - new[0])[loss.argmin()]
        for kept, found in zip((points, loss, gradient, hessian), (tried, *new), strict=True):
            kept[is_better] = found[is_better]
        damping = np.where(is_better, damping / 8, damping * 8)
        if abs(fall) < 0.01 + 1e-3 * abs(loss.min()):
            break
    best = loss.argmin()
    evidence = -loss[best] - np.linalg.slogdet(hessian[best])[1] / 2
    evidence -= _SECOND_TERM * (len(law) - 1)
    return float(evidence), dict(zip(priors, centres + spreads * points[best], strict=True))
