"""Making sure that finished runs belong to the model at hand."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymc_scientist.base.layout import Layout
from pymc_scientist.errors import StoreError, warn
from pymc_scientist.simulation.digests import FILE, differs
from pymc_scientist.simulation.inventory import Inventory, altered, take_inventory
from pymc_scientist.simulation.seeds import WATCHED_RUNS
from pymc_scientist.simulation.store import PENDING, Store
from pymc_scientist.simulation.worker import Simulator

ACCEPTING = (
    "If the edit leaves the finished runs valid, say so once with "
    "`pms.accept_edit(path, model=model)`."
)
_RUNS_READ = 256


@dataclass
class Fingerprint:
    """A digest of each item that makes up a simulator, and which items its runs alter.

    Those, such as a call counter, a cache or a log file, are its state and not its settings.
    """

    code: dict[str, Any]  # its black boxes, by name
    items: Inventory
    state: set[str] = field(default_factory=set)

    def describe(self) -> dict[str, Any]:
        return {"items": self.items, "state": sorted(self.state)}

    def altered_in_memory(self) -> set[str]:
        """What has changed since it was taken, but for files, which anyone may have edited."""
        now = take_inventory(self.code, self.state)
        before = {
            name: digest for name, digest in self.items.items() if name.startswith(tuple(self.code))
        }
        return {
            name
            for name in altered(before, now)
            if not before.get(name, now.get(name, "")).startswith(FILE)
            and not _is_state(name, self.state)
        }

    def edits(self, described: dict[str, Any]) -> str | None:
        """The settings and code that differ from a described fingerprint's, in words."""
        state, before = {*self.state, *described["state"]}, described["items"]
        # An item that only one side has shows in the digest of the item that holds it.
        names = [
            name
            for name, digest in self.items.items()
            if name in before and differs(digest, before[name]) and not _is_state(name, state)
        ]
        return ", ".join(names[:5]) + " and more" * (len(names) > 5) if names else None


def _is_state(name: str, state: set[str]) -> bool:
    """The numbered entries of a list that grows, such as a log, are state too."""
    lists = (name[:k] for k in range(len(name) - 1) if name[k] == "[" and name[k + 1].isdigit())
    return name in state or not state.isdisjoint(lists)


@dataclass
class Identity:
    """A model as a store knows it: by behaviour, which outlasts library versions."""

    simulator: Simulator
    settings: dict[str, str]  # a digest of each pm.Data
    source: str  # a coarse digest of the simulator's code, for files that have no fingerprint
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
        if reason := other_shapes(self.simulator, about):
            return reason
        for name in sorted({*about["settings"], *self.settings}):
            if about["settings"].get(name) != self.settings.get(name):
                return f"the pm.Data {name!r} had other values"
        probes = np.array(about["probes"])
        if self.log_prior and about["log_prior"]:
            same = np.allclose(self.log_prior(probes), about["log_prior"], rtol=1e-7, atol=1e-7)
        else:
            same = agree(probes, self.probes)
        return None if same else "its prior is different"


def other_shapes(simulator: Simulator, about: dict[str, Any]) -> str | None:
    """How a simulator's parameters or outputs differ from the described ones, if they do."""
    for part in ("parameters", "outputs"):
        layout: Layout = getattr(simulator, part)
        if about[part] != layout.describe():
            return f"its {part} are {about[part]}, not {layout.describe()}"
    return None


def refuse(store: Store, reason: str, *, edited: bool = False) -> StoreError:
    return StoreError(
        f"The store at {store.path} was made by a different model: {reason}. "
        f"Restore the model, or give this one a store of its own.{f' {ACCEPTING}' * edited}"
    )


Replay = Callable[[int, np.ndarray], np.ndarray]  # a block's first run, parameters -> outputs


def verify_simulator(
    store: Store, identity: Identity, fingerprint: Fingerprint, replay: Replay | None
) -> None:
    """Refuse a store whose finished runs another simulator made; else record this one in it."""
    described = store.about.get("fingerprint")
    if described is not None:
        fingerprint.state.update(described["state"])
    if store.query("SELECT 1 FROM runs WHERE status != ? LIMIT 1", PENDING):
        if described is not None and (edits := fingerprint.edits(described)):
            raise refuse(store, f"the simulator's code has changed, in {edits}", edited=True)
        # A fingerprint holds all of a graph, whose batches are thousands of runs.
        batches = identity.simulator.has_black_box or described is None
        repeats = replay is not None and _replay_some(store, replay, batches)
        if described is None and identity.source != store.about["source"]:
            # The coarse digest takes in counters too, and replays of a graph cost nothing.
            excused = fingerprint.state or not identity.simulator.has_black_box
            if not (excused and repeats):
                raise refuse(store, "the simulator's code has changed", edited=True)
    store.amend(
        {
            "fingerprint": fingerprint.describe(),
            "parameters_axes": identity.simulator.parameters.describe_axes(),
            "outputs_axes": identity.simulator.outputs.describe_axes(),
        }
    )


def _replay_some(store: Store, replay: Replay, batches: bool) -> bool:
    """Replay a few blocks from their seeds. Refuses a change; False if it cannot tell."""
    rows = store.query(
        "SELECT id FROM runs WHERE status != ? AND id >= ? ORDER BY id LIMIT ?",
        *(PENDING, store.about.get("replay_from", 0), _RUNS_READ),
    )
    runs = np.array(rows, int).ravel()
    outputs, _, sizes = store.results(runs)
    blocks = _to_replay(runs, store.requests(runs)[0], outputs, sizes.astype(int))
    blocks = [block for block in blocks if batches or len(block) == 1]
    for block in blocks:
        first, theta = int(block[0]), store.requests(block)[0]
        replayed = replay(first, theta)
        if agree(replayed, store.results(block)[0], outputs):
            continue
        if agree(replay(first, theta), replayed, outputs):
            raise refuse(store, f"the simulator gives another output for run {first}", edited=True)
        warn(
            "The simulator does not repeat a run from its seed, so only its code and settings "
            "were compared with the store's."
        )
        return False
    return bool(blocks)


def _to_replay(
    runs: np.ndarray, theta: np.ndarray, outputs: np.ndarray, sizes: np.ndarray
) -> list[np.ndarray]:
    """The first single runs, and the first batch or else the successful run farthest from them."""
    singles = np.flatnonzero(sizes == 1)
    first, rest = singles[:WATCHED_RUNS], singles[WATCHED_RUNS:]
    blocks = [runs[[row]] for row in first]
    if (sizes > 1).any():
        row = np.argmax(sizes > 1)
        blocks.append(runs[row] + np.arange(sizes[row]))
    elif len(rest):
        scaled = theta / (theta.std(0) + 1e-300)
        gaps = np.linalg.norm(scaled[rest, None] - scaled[first], axis=2).min(1) + 1e-9
        blocks.append(runs[[rest[np.argmax(gaps * np.isfinite(outputs[rest]).all(1))]]])
    return blocks


def agree(a: np.ndarray, b: np.ndarray, usual: np.ndarray | None = None) -> bool:
    """Equal, but for the rounding that differs between machines.

    With some ``usual`` rows (n, k), that is judged on the scale of each column's spread and of
    the distance from its middle, so that a large offset cannot hide a change.
    """
    if a.shape != b.shape:
        return False
    if usual is None or len(usual) < 2:
        return np.allclose(a, b, rtol=1e-7, atol=0, equal_nan=True)
    known = np.ma.masked_invalid(usual)  # failed runs, and gaps in the data
    middle = np.ma.median(known, axis=0)
    scale = np.ma.median(abs(known - middle), axis=0) + abs(np.ma.masked_invalid(b) - middle)
    return np.allclose(a, b, rtol=1e-14, atol=1e-5 * np.ma.filled(scale, 0), equal_nan=True)
