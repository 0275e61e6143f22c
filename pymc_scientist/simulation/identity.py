"""Making sure that a store belongs to the model at hand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_scientist.errors import StoreError, warn
from pymc_scientist.simulation.seeds import WATCHED_RUNS
from pymc_scientist.simulation.store import PENDING, Store
from pymc_scientist.simulation.worker import Simulator


@dataclass
class Identity:
    """A model as a store knows it: by behaviour, which outlasts library versions."""

    simulator: Simulator
    settings: dict[str, str]  # a digest of each pm.Data
    source: str  # a digest of the simulator's code
    probes: np.ndarray  # prior draws from a fixed seed, (n, parameters)
    log_prior: Callable[[np.ndarray], np.ndarray] | None

    def describe(self) -> dict[str, Any]:
        return {
            "parameters": self.simulator.parameters.describe(),
            "outputs": self.simulator.outputs.describe(),
            "settings": self.settings,
            "source": self.source,
            "probes": self.probes.tolist(),
            "log_prior": self.log_prior(self.probes).tolist() if self.log_prior else None,
        }

    def difference(self, about: dict[str, Any]) -> str | None:
        """What sets this model apart from a described one, as far as shows without a run."""
        for part in ("parameters", "outputs"):
            if about[part] != (ours := getattr(self.simulator, part).describe()):
                return f"its {part} are {about[part]}, not {ours}"
        for name in sorted({*about["settings"], *self.settings}):
            if about["settings"].get(name) != self.settings.get(name):
                return f"the pm.Data {name!r} had other values"
        probes = np.array(about["probes"])
        if self.log_prior and about["log_prior"]:
            same = np.allclose(self.log_prior(probes), about["log_prior"], rtol=1e-7, atol=1e-7)
        else:
            same = agree(probes, self.probes)
        return None if same else "its prior is different"


def refuse(store: Store, reason: str) -> StoreError:
    return StoreError(
        f"The store at {store.path} was made by a different model: {reason}. "
        "Restore the model, or give this one a store of its own."
    )


Replay = Callable[[np.ndarray, np.ndarray], np.ndarray]  # run numbers, parameters -> outputs


def verify_simulator(store: Store, source: str, replay: Replay | None) -> None:
    """Replay a few stored runs from their seeds. Where that proves nothing, compare the code."""
    rows = store.query("SELECT id FROM runs WHERE status != ? ORDER BY id LIMIT 256", PENDING)
    finished = np.array(rows, int).ravel()
    if not len(finished):
        return
    edited = source != store.about["source"]
    outputs, _, block_size = store.results(finished)
    alone = block_size == 1
    if replay is not None and alone.any():
        runs, outputs = finished[alone], outputs[alone]
        theta = store.requests(runs)[0]
        picks = _to_replay(theta, outputs, extra=2 if edited else 1)
        replayed = replay(runs[picks], theta[picks])
        changed = [k for k, row in enumerate(replayed) if not agree(row, outputs[picks[k]])]
        if not changed:
            return
        suspect = picks[changed[:1]]
        if agree(replay(runs[suspect], theta[suspect])[0], replayed[changed[0]]):
            raise refuse(store, f"the simulator gives another output for run {runs[suspect[0]]}")
        warn(
            "The simulator does not repeat a run from its seed, so only its source text was "
            "compared with the store's."
        )
    if edited:
        raise refuse(store, "the simulator's code has changed, and its runs cannot be replayed")


def _to_replay(theta: np.ndarray, outputs: np.ndarray, extra: int) -> np.ndarray:
    """The watched runs, and the successful ones farthest from them."""
    picks = list(range(min(WATCHED_RUNS, len(theta))))
    scaled = theta / (theta.std(0) + 1e-300)
    for _ in range(min(extra, len(theta) - len(picks))):
        gaps = np.linalg.norm(scaled[:, None] - scaled[picks], axis=2).min(1) + 1e-9
        gaps[~np.isfinite(outputs).all(1)] = 0
        gaps[picks] = -1
        picks.append(int(gaps.argmax()))
    return np.array(picks)


def agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Equal, but for the rounding that differs between machines."""
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-7, atol=0, equal_nan=True)
