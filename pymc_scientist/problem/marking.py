"""The mark for user functions that handle many runs in one call."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import numpy as np


class Batched:
    """A function of a batch. Calling the wrapper runs it on a batch of one, as PyMC needs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "rng" in kwargs:  # pm.CustomDist's convention
            size = _size_of_one(kwargs.get("size"), args)
            return self.function(*map(_batch_of_one, args), **{**kwargs, "size": size})[0]
        if isinstance(args[0], np.random.Generator):  # pm.Simulator's convention
            rng, *parameters, size = args
            size = _size_of_one(size, parameters)
            return self.function(rng, *map(_batch_of_one, parameters), size)[0]
        return np.asarray(self.function(*map(_batch_of_one, args)))[0]


def batched(function: Callable[..., Any]) -> Batched:
    """Mark a simulator or summary that handles a leading batch axis.

    Parameters
    ----------
    function : callable
        A simulator for ``pm.Simulator`` or ``pm.CustomDist(random=...)``: each parameter gains
        a leading axis of length n, and ``size`` becomes ``(n, *size)``. Or a summary, which
        maps data of shape (n, ...) to (n, summaries).

    Returns
    -------
    callable
        The marked function. It still works in plain PyMC, one run at a time.
    """
    return function if isinstance(function, Batched) else Batched(function)


def _batch_of_one(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _batch_of_one(array) for name, array in value.items()}
    return np.asarray(value)[None]


def _size_of_one(size: Any, parameters: Any) -> tuple[int, ...]:
    return (1, *(np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size))
