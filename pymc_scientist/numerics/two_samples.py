"""A test of whether two samples come from one distribution, in their marginals and dependence.

Each column is replaced by its ranks in the pooled sample, so units and heavy tails do not matter.
Many simple statistics of the ranks are then combined by Bonferroni's bound:

- the Kolmogorov-Smirnov distance of each column;
- the means of its first four Legendre polynomials, which see shifts and scales sooner;
- how far one sample goes on beyond the other's end, which sees a cut tail;
- the means of products of the first two polynomials of two columns, which see dependence.
"""

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import stats

_PAIRED_COLUMNS = 200


def compare_samples(
    sample: np.ndarray, reference: np.ndarray, rng: np.random.Generator
) -> tuple[float, tuple[int, ...]]:
    """A p-value for samples (n, d) and (m, d), and the columns that differ most."""
    n, m = len(sample), len(reference)
    pooled, total = np.vstack([sample, reference]), n + m
    shuffled = [rng.permutation(total) for _ in pooled.T]  # so that ties fall at random
    pairs = zip(shuffled, pooled.T, strict=True)
    order = np.column_stack([rows[np.argsort(x[rows], kind="stable")] for rows, x in pairs])
    is_sample = order < n
    ranks = (2 * np.argsort(order, axis=0) + 1) / total - 1
    error = np.sqrt(1 / n + 1 / m)

    gap = abs(np.cumsum(np.where(is_sample, 1 / n, -1 / m), axis=0)).max(0)
    marginal = [stats.kstwobign.sf(gap / error)]
    polynomials = legvander(ranks, 4)[..., 1:]
    shifts = (polynomials[:n].mean(0) - polynomials[n:].mean(0)) / polynomials.std(0)
    marginal += list(2 * stats.norm.sf(abs(shifts.T) / error))
    for inward in (is_sample, is_sample[::-1]):
        marginal += [(m / total) ** inward.argmax(0), (n / total) ** inward.argmin(0)]
    by_column = np.min(marginal, axis=0)
    p_value = by_column.min() * np.size(marginal)
    columns: tuple[int, ...] = (int(by_column.argmin()),)
    if sample.shape[1] == 1:
        return min(1.0, p_value), columns

    features = polynomials[:, :_PAIRED_COLUMNS, :2].reshape(total, -1)
    ours, theirs = (part.T @ part / len(part) for part in (features[:n], features[n:]))
    variance = (features**2).T @ features**2 / total - ((n * ours + m * theirs) / total) ** 2
    owner = np.arange(features.shape[1]) // 2
    first, second = np.nonzero(owner[:, None] < owner)
    scores = abs(ours - theirs)[first, second] / (np.sqrt(variance[first, second]) * error)
    joint = 2 * stats.norm.sf(scores.max()) * len(scores)
    if joint < p_value:
        columns = (int(owner[first[scores.argmax()]]), int(owner[second[scores.argmax()]]))
    return min(1.0, 2 * min(p_value, joint)), columns


def beats(scores: np.ndarray, others: np.ndarray) -> bool:
    """Whether scores (n,) are higher than their pairs, by more than two standard errors."""
    gains = scores - others
    return not gains.mean() <= 2 * gains.std() / np.sqrt(len(gains))
