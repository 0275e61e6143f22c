"""The relative density of one data set under several sources, from their simulations.

A Gaussian mixture for each source gives starting log odds, for runs that it was not fitted to.
A network then corrects them by minimising the log loss, which is what calibrates a classifier,
and is used only if it gains on held-out runs.
"""

import numpy as np
from scipy.special import log_softmax

from pymc_scientist.densities.conditional import network_share, validation_split
from pymc_scientist.numerics.mixture import GaussianMixture, covariance_root
from pymc_scientist.numerics.scaling import Scaler, independent_columns, is_count, squash

_FOLDS = 4
_CERTAIN = 30.0  # log odds beyond which a run teaches the network nothing


def log_class_densities(
    runs: list[np.ndarray], observed: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Log densities at ``observed`` (k,), up to one constant, and their errors; each (sources,).

    ``runs`` holds the successful runs (n, k) of each source.
    """
    from pymc_scientist.densities.neural.classifier import corrected_logits

    labels = np.repeat(np.arange(len(runs)), list(map(len, runs)))
    pooled = np.vstack([*runs, observed])
    counts = is_count(pooled) & (np.ptp(pooled, axis=0) > 0)
    pooled = pooled[:, (columns := independent_columns(pooled))]
    # Counts are spread over their cells, so that a density can stand for their probability.
    pooled[:-1] += counts[columns] * rng.uniform(-0.5, 0.5, pooled[:-1].shape)
    pooled = (pooled - (scaler := Scaler.fit(pooled, powers=False)).centre) / scaler.scale
    pooled = squash(pooled, knee=8)
    x, target = pooled[:-1], pooled[-1:]

    fold = rng.permutation(len(x)) % _FOLDS
    logits, at_target = np.empty((len(x), len(runs))), np.empty((_FOLDS, len(runs)))
    for k, source in np.ndindex(_FOLDS, len(runs)):
        own = x[(labels == source) & (fold != k)]
        mixture = GaussianMixture.select(own, np.ones(len(own)), rng)
        logits[fold == k, source] = mixture.log_density(x[fold == k])
        at_target[k, source] = mixture.log_density(target)[0]
    shares = np.log(np.bincount(labels))

    def start(values: np.ndarray) -> np.ndarray:
        return np.maximum(log_softmax(values + shares, axis=1), -_CERTAIN)

    white = np.linalg.inv(covariance_root(x, np.full(len(x), 1 / len(x)))).T
    data = {
        "context": squash(x @ white),
        "logits": start(logits),
        "label": np.eye(len(runs))[labels],
    }
    query = {"context": squash(target @ white).repeat(_FOLDS, 0), "logits": start(at_target)}
    split = validation_split(len(x), _FOLDS, None, 0, rng)
    corrected, history = corrected_logits(data, query, split, int(rng.integers(2**62)))
    estimates = at_target
    if network_share(history.held_out, history.linear, np.ones(split[1].shape), blend=False):
        estimates = at_target + np.einsum("kkc->kc", corrected) - query["logits"]
    estimates = estimates - estimates[:, [estimates.mean(0).argmax()]]
    # The folds share most of their runs, so their spread is scaled up as in the jackknife.
    return estimates.mean(0), estimates.std(0) * np.sqrt(_FOLDS - 1)
