"""The few operations that a density's forward pass needs, for each array library.

A forward pass takes one of these as ``xp``. So the same code is trained in torch, drawn from in
NumPy and differentiated by PyMC. Features lie along the last axis but one.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

type Backend = SimpleNamespace
_SHARED = ("exp", "expm1", "log", "sqrt", "tanh", "arcsinh", "where", "clip", "concatenate")


def backend(module: Any, **own: Any) -> Backend:
    """The operations that ``module`` has under NumPy's names, and its ``own`` for the rest."""
    return SimpleNamespace(**{name: getattr(module, name) for name in _SHARED}, **own)


NUMPY = backend(
    np,
    affine=lambda weights, x: weights[..., :-1] @ x + weights[..., -1:],
    silu=lambda x: x * special.expit(x),
    log_sigmoid=special.log_expit,
    logsumexp=lambda x: special.logsumexp(x, axis=-2, keepdims=True),
)


@cache
def torch_backend() -> Backend:
    """For ensembles: every tensor has a leading axis of members."""
    import torch

    return backend(
        torch,
        affine=lambda weights, x: torch.baddbmm(weights[..., -1:], weights[..., :-1], x),
        silu=torch.nn.functional.silu,
        log_sigmoid=torch.nn.functional.logsigmoid,
        logsumexp=lambda x: x.logsumexp(-2, keepdim=True),
    )
