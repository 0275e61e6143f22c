"""Choices between two sides that mirror each other, as in a race or a diffusion.

The time then depends on the side only through its product with some of the parameters. A network
that reads those products learns one function in place of two.
"""

import numpy as np

from pymc_scientist.numerics.ridge import Ridge, with_products
from pymc_scientist.numerics.two_samples import beats


def mirror_breakers(theta: np.ndarray, sign: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Which of the inputs ``[sign * theta, theta, sign]`` a regression of z can do without.

    They are the weaker form of each parameter, and the sign. There are none if a quadratic for
    each side predicts clearly better than one in the remaining inputs. ``theta`` is
    (n, parameters) and standardised; ``sign`` and ``z`` are (n, 1).
    """
    size, both = theta.shape[1], np.hstack([sign * theta, theta])
    weaker = abs(Ridge.fit(both, z).coefficients).reshape(2, size).argmin(0)
    breakers = weaker * size + np.arange(size)
    terms, shared_terms = with_products(theta), with_products(np.delete(both, breakers, axis=1))
    # The sign makes up for a centre of the runs that is a little off the mirror.
    shared = Ridge.fit(np.hstack([shared_terms, sign]), z)
    apart = Ridge.fit(np.hstack([terms, sign * terms, sign]), z)
    if beats(-((z - apart.held_out) ** 2), -((z - shared.held_out) ** 2)):
        return np.empty(0, int)
    return np.append(breakers, 2 * size)
