"""The file in which runs are kept. Its format is described in ``docs/formats.md``."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_scientist.base.labels import free_name, matching_order
from pymc_scientist.base.layout import Layout, as_floats
from pymc_scientist.errors import StoreError
from pymc_scientist.simulation.seeds import block_seed

FORMAT_VERSION = 1
DATABASE = "runs.sqlite"
# SQLite gives 0 and 1 no bytes; with these codes a row keeps its size when its run finishes.
PENDING, OK, FAILED = 2, 3, 4
_STATUS_NAMES = {PENDING: "pending", OK: "ok", FAILED: "failed"}
_HEADER = 2  # a result starts with the run's seconds and the size of its block
_SCHEMA = (
    "CREATE TABLE about (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE calls (id INTEGER PRIMARY KEY, key TEXT UNIQUE, method TEXT, data TEXT,"
    " rounds_before INTEGER)",
    "CREATE TABLE rounds (id INTEGER PRIMARY KEY, call INTEGER, kind TEXT, proposal TEXT,"
    " first_run INTEGER, size INTEGER)",
    "CREATE TABLE runs (id INTEGER PRIMARY KEY, round INTEGER, log_proposal REAL,"
    " parameters BLOB, status INTEGER, result BLOB)",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_ADVICE = {  # for the errors that do not mean damage
    sqlite3.SQLITE_FULL: "The disk is full: make room and repeat the call.",
    sqlite3.SQLITE_IOERR: "If the disk is full, make room; SQLite also needs locks that work.",
    sqlite3.SQLITE_BUSY: "Another program holds its database: close that and repeat the call.",
    sqlite3.SQLITE_PROTOCOL: "Move it to a file system whose locks work.",
    sqlite3.SQLITE_NOMEM: "Free some memory and repeat the call.",
    sqlite3.SQLITE_READONLY: "Check its permissions, or work on a copy.",
    sqlite3.SQLITE_CANTOPEN: "Check that it is still there, and its permissions.",
}


class Store:
    """The runs saved under ``store=path``: read them, or fill in those made elsewhere.

    A store can be read while a job is writing to it.

    Parameters
    ----------
    path : str or Path
        The folder that was given as ``store``.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        if not (self.path / DATABASE).is_file():
            raise StoreError(f"There is no store at {self.path}.")
        version = self.query("PRAGMA user_version")[0][0]
        if version == 0:
            raise _damaged(self.path, "its database is empty, or is not that of a store")
        if version != FORMAT_VERSION:
            raise StoreError(
                f"The store at {self.path} has format version {version}, and this release of "
                f"pymc_scientist reads version {FORMAT_VERSION}."
            )
        rows = self.query("SELECT name, value FROM about")
        try:
            self.about = {name: json.loads(value) for name, value in rows}
            self.parameters, self.outputs = (
                Layout.from_description(self.about[part], **self.about.get(f"{part}_axes", {}))
                for part in ("parameters", "outputs")
            )
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(
                self.path, f"its description of the model is broken ({error!r})"
            ) from error
        if missing := {"seed", "settings", "source", "probes", "log_prior"} - self.about.keys():
            raise _damaged(self.path, f"its description of the model lacks {sorted(missing)}")

    @classmethod
    def create(cls, path: Path, about: dict[str, Any]) -> "Store":
        """Make an empty store, whole or not at all."""
        draft = path / f"{DATABASE}.new"
        draft.unlink(missing_ok=True)
        with _transaction(draft, "OFF", "IMMEDIATE") as database:
            for statement in _SCHEMA:
                database.execute(statement)
            rows = [(name, json.dumps(value)) for name, value in about.items()]
            database.executemany("INSERT INTO about VALUES (?, ?)", rows)
        draft.replace(path / DATABASE)
        return cls(path)

    def transaction(self) -> Any:
        """A connection for writing, inside a transaction that commits on leaving.

        It takes the write lock at once: SQLite waits for another writer only at that point.
        """
        return _transaction(self.path / DATABASE, "PERSIST", "IMMEDIATE")

    def query(self, sql: str, *values: Any) -> list[Any]:
        """The rows of a statement that only reads."""
        with _transaction(self.path / DATABASE, "PERSIST", "DEFERRED") as database:
            return database.execute(sql, values).fetchall()

    def amend(self, about: dict[str, Any]) -> None:
        """Add to, or replace parts of, the description of the model."""
        rows = [(k, json.dumps(value)) for k, value in about.items() if self.about.get(k) != value]
        if rows:
            with self.transaction() as database:
                database.executemany("INSERT OR REPLACE INTO about VALUES (?, ?)", rows)
            self.about |= about

    def add_round(
        self, call: int, kind: str, proposal: str, theta: np.ndarray, log_proposal: np.ndarray
    ) -> np.ndarray:
        """List runs as pending, with room for their results, and return their numbers.

        Claiming the room now makes a full disk stop the job before a run is paid for.
        """
        room = 8 * (_HEADER + self.outputs.size)
        with self.transaction() as database:
            (first,) = database.execute("SELECT coalesce(max(id) + 1, 0) FROM runs").fetchone()
            round_ = database.execute(
                "INSERT INTO rounds VALUES (NULL, ?, ?, ?, ?, ?)",
                (call, kind, proposal, first, len(theta)),
            ).lastrowid
            database.executemany(
                "INSERT INTO runs VALUES (?, ?, ?, ?, ?, zeroblob(?))",
                (
                    (first + k, round_, float(log_proposal[k]), _blob(row), PENDING, room)
                    for k, row in enumerate(theta)
                ),
            )
        runs = np.arange(first, first + len(theta))
        # A rehearsal grows the journal, which keeps its size, to what saving will need.
        with self.transaction() as database:
            database.execute(
                "UPDATE runs SET result = ? WHERE id >= ? AND id < ? AND status = ?",
                (b"\xff" * room, first, first + 2 + 2**16 // room, PENDING),
            )
        return runs

    def save(self, runs: np.ndarray, outputs: np.ndarray, seconds: Any, block_size: Any) -> None:
        """Record results, (n, outputs). A finished run is never overwritten."""
        results = np.column_stack([*np.broadcast_arrays(seconds, block_size, runs)[:2], outputs])
        status = np.where(np.isfinite(outputs).all(1), OK, FAILED)
        with self.transaction() as database:
            database.executemany(
                f"UPDATE runs SET status = ?, result = ? WHERE id = ? AND status = {PENDING}",
                zip(status.tolist(), map(_blob, results), runs.tolist(), strict=True),
            )

    def _select(self, columns: str, runs: np.ndarray) -> list[Any]:
        sql = f"SELECT {columns} FROM json_each(?) AS j JOIN runs ON runs.id = j.value"
        rows = self.query(f"{sql} ORDER BY j.key", json.dumps(runs.tolist()))
        if len(rows) != len(runs):
            raise _damaged(self.path, "runs are missing from it")
        return rows

    def _matrix(self, blobs: Sequence[bytes], width: int) -> np.ndarray:
        if not all(isinstance(blob, bytes) and len(blob) == 8 * width for blob in blobs):
            raise _damaged(self.path, "a run's values have the wrong length")
        return np.frombuffer(b"".join(blobs), "<f8").reshape(len(blobs), width).copy()

    def requests(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The parameters, log proposal density and status of some runs."""
        rows = self._select("parameters, log_proposal, status", runs)
        theta = self._matrix([row[0] for row in rows], self.parameters.size)
        return theta, np.array([row[1] for row in rows], float), np.array([r[2] for r in rows], int)

    def results(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The outputs, seconds and block size of some finished runs."""
        rows = self._select("result", runs)
        results = self._matrix([row[0] for row in rows], _HEADER + self.outputs.size)
        return results[:, _HEADER:], results[:, 0], results[:, 1]

    def to_xarray(self) -> xr.DataTree:
        """Every run, along the dimension ``run`` (``run_`` if the model uses that name).

        Returns
        -------
        xarray.DataTree
            Groups ``parameters`` and ``outputs`` hold the model's variables; ``runs`` holds
            ``status``, ``seconds``, ``method``, ``round``, ``proposal`` and ``log_proposal``.
        """
        table, theta, outputs = self._everything()
        layouts = self.parameters, self.outputs
        dims = {s.name: [d for d, _ in layout.axes(s)] for layout in layouts for s in layout.slots}
        run = free_name("run", {*dims, *chain.from_iterable(dims.values())})
        table = table.rename_axis(run)
        groups = {"runs": table.to_xarray()}
        for group, layout, matrix in zip(
            ("parameters", "outputs"), layouts, (theta, outputs), strict=True
        ):
            variables = {
                name: ((run, *dims[name]), array) for name, array in layout.unpack(matrix).items()
            }
            axes = [axis for slot in layout.slots for axis in layout.axes(slot)]
            coords = {dim: labels for dim, labels in axes if labels is not None}
            groups[group] = xr.Dataset(variables, {run: table.index, **coords})
        return xr.DataTree.from_dict(groups)

    def to_pandas(self) -> pd.DataFrame:
        """Every run as a row: a column for each parameter and output, then its record."""
        table, theta, outputs = self._everything()
        labels = self.parameters.labels + self.outputs.labels
        return _beside(pd.DataFrame(np.hstack([theta, outputs]), table.index, labels), table)

    def _everything(self) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        columns = ["run", "status", "method", "round", "proposal", "log_proposal"]
        rows = self.query(
            "SELECT runs.id, status, method, round, proposal, log_proposal, parameters, result"
            " FROM runs JOIN rounds ON round = rounds.id JOIN calls ON call = calls.id ORDER BY 1"
        )
        table = pd.DataFrame([row[:-2] for row in rows], columns=columns).set_index("run")
        results = self._matrix([row[-1] for row in rows], _HEADER + self.outputs.size)
        results[(table["status"] == PENDING).to_numpy()] = np.nan
        table = table.astype({"log_proposal": float}).assign(
            status=table["status"].map(_STATUS_NAMES), seconds=results[:, 0]
        )
        theta = self._matrix([row[-2] for row in rows], self.parameters.size)
        return table, theta, results[:, _HEADER:]

    def _pending_runs(self) -> np.ndarray:
        rows = self.query("SELECT id FROM runs WHERE status = ? ORDER BY id", PENDING)
        return np.array(rows, int).ravel()

    def pending(self) -> pd.DataFrame:
        """The runs that were asked for and have no result: their parameters, and a ``seed``."""
        runs = pd.Index(self._pending_runs(), name="run")
        table = pd.DataFrame(self.requests(runs.to_numpy())[0], runs, self.parameters.labels)
        integers = table.columns[self.parameters.is_integer]
        seed = (block_seed(self.about["seed"], -1) + runs.to_numpy(object)) % 2**31
        return _beside(
            table.astype(dict.fromkeys(integers, int)),
            pd.DataFrame({"seed": seed}, runs, dtype=int),
        )

    def tell(self, runs: Sequence[int], outputs: Any) -> None:
        """Bring back outputs that were simulated elsewhere.

        Parameters
        ----------
        runs : array of int, shape (n,)
            Numbers from the index of `pending`.
        outputs : array of shape (n, ...), DataFrame, or mapping of observed variables to arrays
            NaN marks a run whose outcome was a failure of the model. Labelled rows are matched
            to ``runs`` by their index or a column ``run``, and columns by their names.
        """
        numbers = np.asarray(runs).ravel()
        if not np.isin(numbers, self._pending_runs()).all() or pd.Index(numbers).has_duplicates:
            raise ValueError("Each run must be pending, and be given once. Nothing was saved.")
        numbers = numbers.astype(int)
        outputs = self._in_order(outputs, numbers)
        matrix = self.outputs.as_matrix(self._by_name(outputs))
        if len(matrix) != len(numbers):
            raise ValueError(f"There are {len(numbers)} runs but {len(matrix)} rows of outputs.")
        counts = matrix[:, self.outputs.is_integer]
        if np.any(counts[np.isfinite(counts)] % 1):
            raise ValueError("The model's outputs are integers, and these are not.")
        if isinstance(outputs, pd.DataFrame) and set(self.parameters.labels) <= set(outputs):
            asked = self.requests(numbers)[0]
            if not np.allclose(
                self.parameters.as_matrix(outputs), asked, 1e-3, 1e-2 * asked.std(0)
            ):
                raise ValueError("The parameters in the table are not those of these runs.")
        self.save(numbers, matrix, seconds=np.nan, block_size=0)

    def _in_order(self, outputs: Any, numbers: np.ndarray) -> Any:
        """Labelled outputs with their rows in the order of ``numbers``."""
        if isinstance(outputs, pd.DataFrame | pd.Series):
            names = (*self.parameters.names, *self.outputs.names)
            if outputs.ndim == 2 and "run" in outputs and "run" not in names:
                outputs = outputs.set_index("run")
            if len(outputs) != len(numbers):
                return outputs
            return outputs.iloc[matching_order(outputs.index, numbers, "the runs")]
        if isinstance(outputs, xr.DataArray) and outputs.ndim:
            own = {dim for slot in self.outputs.slots for dim, _ in self.outputs.axes(slot)}
            others = [dim for dim in outputs.dims if dim not in own] or outputs.dims
            run = "run" if "run" in others else others[0]
            outputs = outputs.transpose(run, ...)
            if run not in outputs.indexes or len(outputs) != len(numbers):
                return outputs
            return outputs[matching_order(outputs.indexes[run], numbers, "the runs")]
        if hasattr(outputs, "keys"):
            return {name: self._in_order(outputs[name], numbers) for name in outputs}
        return outputs

    def _by_name(self, outputs: Any) -> Any:
        """Outputs in a form that `Layout.as_matrix` reads."""
        layout = self.outputs
        if isinstance(outputs, dict):
            return outputs
        if isinstance(outputs, pd.DataFrame) and not outputs.columns.equals(
            pd.RangeIndex(outputs.shape[1])
        ):
            named = any(str(column).partition("[")[0] in layout.names for column in outputs)
            if named or len(layout.slots) > 1:
                return outputs
        ndims = [len(slot.shape) + 1 for slot in layout.slots]
        if isinstance(outputs, pd.DataFrame | xr.DataArray) and ndims == [outputs.ndim]:
            return {layout.names[0]: outputs}
        matrix = as_floats(outputs)
        return matrix.reshape(len(matrix), -1)


@contextmanager
def _transaction(file: Path, journal: str, mode: str) -> Iterator[sqlite3.Connection]:
    database = None
    try:
        database = sqlite3.connect(file, timeout=600, isolation_level=None)
        database.execute(f"PRAGMA journal_mode = {journal}")
        database.execute(f"BEGIN {mode}")
        yield database
        database.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        advice = _ADVICE.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
        if advice is None:
            raise _damaged(file.parent, str(error)) from error
        raise StoreError(
            f"The store at {file.parent} cannot be read or written: {error}. {advice} "
            "The finished runs are kept."
        ) from error
    finally:
        if database is not None:
            database.close()


def _damaged(path: Path, reason: str) -> StoreError:
    return StoreError(
        f"The store at {path} is damaged and cannot be read: {reason}. Restore it from a backup, "
        f"salvage it with `sqlite3 {DATABASE} .recover`, or start a new store."
    )


def _beside(values: pd.DataFrame, record: pd.DataFrame) -> pd.DataFrame:
    """The model's names win where one is also the name of a column of ours."""
    return values.join(record.rename(columns={name: f"{name}_of_run" for name in values}))


def _blob(row: np.ndarray) -> bytes:
    return row.astype("<f8").tobytes()
