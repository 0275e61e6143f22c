"""Which experiment to do next.

The expected information gain of a design is a mutual information. With outcomes y simulated
from hypothesis m at parameters theta, it is the mean of

- log p(y | theta, m) - log p(y | m) for the parameters,
- log p(y | m) - log p(y) for the model, and their sum for both.

p(y | m) is the mean likelihood over the posterior draws.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import entr, softmax

from pymc_scientist.base.progress import progress_bar
from pymc_scientist.base.validation import Seed, one_of, resolve_seed, whole_number
from pymc_scientist.diagnostics.prediction import Belief
from pymc_scientist.errors import warn
from pymc_scientist.numerics.density import Recipe
from pymc_scientist.problem.experiment import Design
from pymc_scientist.problem.rebuilding import Settings
from pymc_scientist.science import hypotheses as pool
from pymc_scientist.science.averaging import beliefs_of
from pymc_scientist.science.hypotheses import Hypotheses, Methods
from pymc_scientist.science.outcomes import Outcomes
from pymc_scientist.simulation.setup import EngineOptions

COLUMNS = {
    "parameters": "information_gain",
    "model": "information_gain",
    "joint": "information_gain",
    "disagreement": "disagreement",
    "variance": "variance_reduction",
}
_NEGLIGIBLE = 1e-9  # a probability at which a hypothesis cannot move any score


def rank_designs(
    hypotheses: Hypotheses,
    designs: Sequence[Design],
    *,
    target: str = "joint",
    var_names: Sequence[str] | None = None,
    method: Methods = "tempered",
    results: Mapping[str, xr.DataTree] | None = None,
    probabilities: Any = None,
    at: Design | None = None,
    particles: int = 2000,
    likelihood: str = "auto",
    random_seed: Seed = None,
    progressbar: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Score the candidates for the next experiment.

    Parameters
    ----------
    hypotheses : mapping of names to pm.Model
        Each holds the data so far.
    designs : sequence of mappings
        Each gives values to some ``pm.Data``.
    target : {"joint", "parameters", "model", "disagreement", "variance"}
        The expected information gain about both, the parameters or the hypotheses; the variance
        between the hypotheses' mean predictions; or the expected fall in the variance of the
        noise-free prediction ``at`` other settings.
    var_names : sequence of str, optional
        The parameters of interest, or Deterministics of them; by default all. The others are
        integrated out under the joint posterior.
    method, **options
        How to fit the hypotheses, unless ``results`` has a result for each.
    probabilities : mapping of names to float, optional
        Of the hypotheses, given the data. By default from their evidence.
    at : mapping, optional
        The settings that matter, for "variance".
    particles : int
        Posterior draws used. A black box is run once for each, for each design and hypothesis.
        A gain cannot be measured beyond the log of this number.
    likelihood : {"auto", "gaussian", "mixture", "flow"}
        The estimator that learns the likelihood of a hypothesis that has none.
    random_seed, progressbar
        As for `sample`.

    Returns
    -------
    pandas.DataFrame
        Best first, indexed by position in ``designs``: ``information_gain`` in nats (or
        ``disagreement``, or ``variance_reduction``) and its Monte Carlo error ``se``.
    """
    column = COLUMNS[one_of("target", target, COLUMNS)]
    if (target == "variance") != (at is not None):
        raise ValueError("`at` goes with `target='variance'`, and that needs it.")
    particles = whole_number("particles", particles, 100)
    recipe = Recipe(likelihood, "autoregressive", steps=1000).check()
    pool.require_same_data(hypotheses)
    designs = designs.to_dict("records") if isinstance(designs, pd.DataFrame) else list(designs)
    if not designs or not all(hasattr(design, "keys") for design in designs):
        raise ValueError("`designs` must be a list of mappings from pm.Data names to values.")
    settings = {
        name: [
            pool.own_settings(design, model, hypotheses)
            for design in (*designs, {} if at is None else at)
        ]
        for name, model in hypotheses.items()
    }
    interest = pool.own_variables(var_names, hypotheses)
    for name, model in hypotheses.items():
        for design in settings[name]:
            Settings(model).under(design)
    fitted = {k: pool.variables_to_fit(m, settings[k], interest[k]) for k, m in hypotheses.items()}
    rng, where = np.random.default_rng(resolve_seed(random_seed)), EngineOptions.where(options)
    results, weights = beliefs_of(
        hypotheses, method, results, probabilities, rng, progressbar, options, fitted
    )
    names = [name for name, weight in zip(hypotheses, weights, strict=True) if weight > _NEGLIGIBLE]
    weights = weights[weights > _NEGLIGIBLE]
    beliefs = [
        Belief.of(hypotheses[k], results[k], settings[k], var_names=interest[k]) for k in names
    ]
    beliefs = [belief.thinned(particles, rng) for belief in beliefs]
    # Every design gets the same noise, which makes their differences precise.
    seeds, rows = [resolve_seed(rng) for _ in names], []

    def simulate(position: int, repeats: int) -> list[np.ndarray]:
        runs = []
        for name, belief, seed in zip(names, beliefs, seeds, strict=True):
            design, experiment = settings[name][position], belief.experiment
            cheap = not experiment.has_black_box and (
                at is not None or experiment.layout(design).size == 1
            )
            runs.append(
                belief.simulate(design, repeats if cheap else max(1, repeats // 16), seed, where)
            )
        if len({part.shape[2] for part in runs}) > 1:
            raise ValueError(
                f"The hypotheses give outcomes of different shapes for design {position}."
            )
        return runs

    cared = simulate(-1, 64) if at is not None else []
    with progress_bar("Ranking designs", len(designs), progressbar, transient=True) as advance:
        for position in range(len(designs)):
            runs = simulate(position, 4)
            if target == "disagreement":
                rows.append(_disagreement(runs, weights))
            else:
                outcomes = [
                    Outcomes(
                        belief, settings[name][position], part, recipe, np.random.default_rng(seed)
                    )
                    for name, belief, part, seed in zip(names, beliefs, runs, seeds, strict=True)
                ]
                terms = (
                    _variance_terms(outcomes, weights, cared)
                    if cared
                    else _gain_terms(outcomes, weights, target)
                )
                rows.append(_weighted_mean(terms, outcomes, weights))
            advance(1)
    table = pd.DataFrame(rows, columns=[column, "se"]).rename_axis("design")
    if target in ("parameters", "joint") and table[column].max() > np.log(particles) - 2:
        warn(
            "Some gains are near the log of `particles`, and so are lower bounds. Raise it, and "
            "`draws`, to tell the best designs apart."
        )
    return table.sort_values(column, ascending=False, kind="stable")


def _marginals(outcomes: list[Outcomes], values: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Each hypothesis's runs under all hypotheses: a list of arrays (hypotheses, n, columns)."""
    pooled = np.vstack([own.values for own in outcomes])
    every = np.array([judge.marginal(pooled, v) for judge, v in zip(outcomes, values, strict=True)])
    return np.split(every, np.cumsum([len(own.values) for own in outcomes])[:-1], axis=1)


def _gain_terms(outcomes: list[Outcomes], weights: np.ndarray, target: str) -> list[np.ndarray]:
    if target == "parameters":
        return [own.parameter_gains() for own in outcomes]
    terms = []
    for own, logs in zip(outcomes, _marginals(outcomes, [None] * len(outcomes)), strict=True):
        # The fall in entropy has the same mean as the log ratio, and much less noise.
        after = softmax(logs[..., 0] + np.log(weights)[:, None], axis=0)
        terms.append(entr(weights).sum() - entr(after).sum(0))
        if target == "joint":
            terms[-1] += own.parameter_gains()
    return terms


def _variance_terms(
    outcomes: list[Outcomes], weights: np.ndarray, cared: list[np.ndarray]
) -> list[np.ndarray]:
    """The expected fall in a variance is the variance of the updated mean."""
    expected = []
    for runs in cared:
        good = np.maximum((~np.isnan(runs)).sum(0), 1)
        means = np.nansum(runs, 0) / good
        expected.append(np.where(np.isnan(runs).all(0), np.nanmean(runs, (0, 1)), means))
    before = weights @ np.array([means.mean(0) for means in expected])
    terms = []
    for columns in _marginals(outcomes, expected):
        after = softmax(columns[..., :1] + np.log(weights)[:, None, None], axis=0)
        terms.append(np.square((after * columns[..., 1:]).sum(0) - before).mean(1))
    return terms


def _weighted_mean(
    terms: list[np.ndarray], outcomes: list[Outcomes], weights: np.ndarray
) -> tuple[float, float]:
    """The mean and its error. The runs of one posterior draw count as one."""
    by_draw = [part.reshape(own.shape).mean(0) for part, own in zip(terms, outcomes, strict=True)]
    variances = [part.var() / len(part) for part in by_draw]
    return float(weights @ [part.mean() for part in by_draw]), float(
        np.sqrt(weights**2 @ variances)
    )


def _disagreement(runs: list[np.ndarray], weights: np.ndarray) -> tuple[float, float]:
    means = np.array([np.nanmean(part, (0, 1)) for part in runs])
    errors = np.array([np.nanvar(part, (0, 1)) / part.shape[1] for part in runs])
    gaps = means - weights @ means
    se = 2 * np.sqrt(np.sum(weights[:, None] ** 2 * gaps**2 * errors))
    return float(np.sum(weights @ gaps**2)), float(se)
