"""Checks of options, made before any simulation is spent."""

from collections.abc import Callable, Collection, Hashable, Iterable
from difflib import get_close_matches
from inspect import signature
from numbers import Real
from typing import Any

import numpy as np

from pymc_scientist.base.memory import free_memory

Seed = int | np.random.Generator | None


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` as an int; ``1e4`` passes, ``2.5`` and ``True`` do not."""
    whole = isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0
    if not whole or value < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def number_between(name: str, value: Any, low: float, high: float = np.inf) -> float:
    """Return ``value`` as a finite float with ``low < value <= high``."""
    if not isinstance(value, Real) or not low < float(value) <= high or np.isinf(float(value)):
        limit = f" and at most {high}" if np.isfinite(high) else ""
        raise ValueError(f"`{name}` must be a number above {low}{limit}, not {value!r}.")
    return float(value)


def true_or_false(name: str, value: Any) -> bool:
    """Return ``value`` as a bool; the text ``"False"``, which Python counts as true, is refused."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, not {value!r}.")
    return bool(value)


def near_match(word: Any, choices: Collection[str]) -> str:
    """A sentence that names the closest choice, and then all of them."""
    choices = list(map(str, choices))
    close = get_close_matches(str(word).lower(), choices, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(sorted(choices))}."


def one_of(name: str, value: Any, choices: Collection[str]) -> Any:
    """Return ``value`` if it is among ``choices``."""
    if not isinstance(value, Hashable) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. {near_match(value, choices)}")
    return value


def check_keywords(
    method: str, options: Iterable[str], *takers: Callable[..., Any], extra: Iterable[str] = ()
) -> None:
    """Refuse an option that is neither in ``extra`` nor a named parameter of one of ``takers``."""
    parameters = [p for taker in takers for p in signature(taker).parameters.values()]
    known = {*extra, *(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)}
    for name in options:
        if name not in known:
            raise TypeError(f"{method!r} has no option {name!r}. {near_match(name, known)}")


def resolve_seed(random_seed: Seed) -> int:
    """An integer that fits a netCDF attribute and repeats the call."""
    if random_seed is None or isinstance(random_seed, np.random.Generator):
        return int(np.random.default_rng(random_seed).integers(2**63))
    seed = whole_number("random_seed", random_seed, 0)
    if seed >= 2**63:
        raise ValueError("`random_seed` must be below 2**63.")
    return seed


def require_memory(floats: float, what: str) -> None:
    """Refuse work whose arrays would not fit in the memory that is free now."""
    needed, free = 8 * floats, free_memory()
    if needed > free:
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, "
            f"and {free / 1e9:,.1f} GB is free. Ask for fewer."
        )
