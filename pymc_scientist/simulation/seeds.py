"""One random stream for each block of runs, whoever runs it and whenever."""

import hashlib
import pickle
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.errors import UnsupportedModel, warn
from pymc_scientist.simulation.inventory import names_mentioned

WATCHED_RUNS = 2  # the first runs are made singly, and their use of randomness is observed
_STAND_IN = np.random.PCG64(0)
_USE_RNG = "Draw from the `rng` that it is given, or pass on a seed: `rng.integers(2**31)`."
_SEEDING = {"default_rng", "RandomState", "Generator", "Random", "PRNGKey"}
_SEEDING |= {"seed", "manual_seed", "set_seed", "random_state"}


def block_seed(seed: int, run: int) -> int:
    """The 128-bit seed of the block that starts at ``run``."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, run), digest_size=16).digest())


def seed_global_generators(seed: int) -> None:
    """Seed the generators that a simulator might use in place of its ``rng``."""
    # Setting a small generator's state is ten times as quick as seeding NumPy's own.
    start: Any = {"state": seed, "inc": (seed * 0x9E3779B97F4A7C15 | 1) % 2**128}
    _STAND_IN.state = {"bit_generator": "PCG64", "state": start, "has_uint32": 0, "uinteger": 0}
    np.random.set_bit_generator(_STAND_IN)
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed >> 64)


@contextmanager
def keep_global_generators() -> Iterator[None]:
    """Leave the global generators as they were found."""
    torch = sys.modules.get("torch")
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    numpy_generator = np.random.get_bit_generator()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        np.random.set_bit_generator(numpy_generator)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        if torch:
            torch.set_rng_state(torch_state)


def numpy_global_state() -> str:
    """A digest of the state of NumPy's global generator."""
    return hashlib.sha256(pickle.dumps(np.random.get_state(legacy=False))).hexdigest()


@dataclass(frozen=True)
class Snapshot:
    """The state of a run's own generator, and of each global one."""

    own: str
    shared: tuple[str, ...]

    @classmethod
    def take(cls, rng: np.random.Generator, with_globals: bool) -> "Snapshot":
        own = repr((rng.bit_generator.state, rng.bit_generator.seed_seq))
        if not with_globals:
            return cls(own, ())
        shared = [numpy_global_state(), str(hash(random.getstate()[1]))]
        if torch := sys.modules.get("torch"):
            shared.append(hashlib.sha256(torch.get_rng_state().numpy().tobytes()).hexdigest())
        return cls(own, tuple(shared))


@dataclass(frozen=True)
class WatchedRun:
    """One of the first runs, with the generators before and after it."""

    theta: np.ndarray
    outputs: np.ndarray
    before: Snapshot
    after: Snapshot


class LacksNoise(UnsupportedModel):
    """A simulator gave one output twice, and drew no random number."""


class HasNoise(UnsupportedModel):
    """A solver that was to be emulated is not deterministic."""


def _require_no_global_seed(first: WatchedRun, second: WatchedRun) -> None:
    if any(a == b for a, b in zip(first.after.shared, second.after.shared, strict=False)):
        raise UnsupportedModel(
            f"The simulator fixes the global seed, so every run has the same noise. {_USE_RNG}"
        )


def _drew(*runs: WatchedRun) -> bool:
    return any(run.before != run.after for run in runs)


def check_randomness(first: WatchedRun, second: WatchedRun) -> None:
    """Refuse a simulator that fixes its seed; warn of one whose runs cannot be repeated."""
    if not (np.isfinite(first.outputs).all() and np.isfinite(second.outputs).all()):
        return
    _require_no_global_seed(first, second)
    if _drew(first, second):
        return
    repeated = np.array_equal(first.theta, second.theta)
    # Counts can agree by chance, but two draws of a continuous output cannot.
    if repeated and np.array_equal(first.outputs, second.outputs) and np.any(first.outputs % 1):
        raise LacksNoise(
            "The simulator gave the same output twice and ignored its `rng`: it fixes its own "
            f"seed, or has no noise, so the posterior would be too narrow. {_USE_RNG} If it has "
            "no noise, give the size of the error as `epsilon`, and use 'emulate'."
        )
    warn(
        "The simulator ignores its `rng`, so `random_seed` cannot repeat its runs. If it fixes "
        f"its own seed, the posterior is too narrow. {_USE_RNG} If it has no noise, use 'emulate'."
    )


def check_no_noise(first: WatchedRun, second: WatchedRun, code: Mapping[str, Any]) -> None:
    """Refuse to emulate a solver that has noise, or a simulator's ``code`` that sets a seed.

    Under a fixed seed a simulator is a smooth function like any solver, so only its code can tell.
    """
    require_repeated(
        np.vstack([first.theta, second.theta]), np.vstack([first.outputs, second.outputs])
    )
    if not code:
        return  # any solver may draw, say for a starting vector, if its result is the same
    _require_no_global_seed(first, second)
    if _drew(first, second):
        raise HasNoise("The simulator draws random numbers, so it cannot be emulated. Use 'auto'.")
    if seeding := sorted(_SEEDING & names_mentioned(code)):
        raise UnsupportedModel(
            f"The simulator ignores its `rng`, and its code names `{seeding[0]}`: either it fixes "
            f"its own seed, or it has no noise. {_USE_RNG} If it has no noise, make its fixed "
            "random numbers once, outside it, or wrap it with `pytensor.wrap_py`."
        )


def require_repeated(theta: np.ndarray, outputs: np.ndarray) -> None:
    """Refuse two runs (2, ...) at the same parameters that differ by more than rounding."""
    finite = np.isfinite(outputs).all(0)
    if not np.array_equal(*theta) or not finite.any():
        return
    first, second = outputs[:, finite]
    if not np.allclose(first, second, rtol=1e-6, atol=1e-9 * np.median(abs(first))):
        raise HasNoise(
            "The solver gave two different outputs for the same parameters, so it has noise and "
            "cannot be emulated. Use 'auto'."
        )
