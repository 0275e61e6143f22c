"""The file in which runs are kept. Its format is described in ``docs/formats.md``."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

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
        if version != FORMAT_VERSION:
            raise StoreError(
                f"The store at {self.path} has format version {version}, and this release of "
                f"pymc_scientist reads version {FORMAT_VERSION}."
            )
        self.about = {k: json.loads(v) for k, v in self.query("SELECT name, value FROM about")}
        self.parameters = Layout.from_description(self.about["parameters"])
        self.outputs = Layout.from_description(self.about["outputs"])

    @classmethod
    def create(cls, path: Path, about: dict[str, Any]) -> "Store":
        """Make an empty store, whole or not at all."""
        draft = path / f"{DATABASE}.new"
        draft.unlink(missing_ok=True)
        with _transaction(draft, "OFF") as database:
            for statement in _SCHEMA:
                database.execute(statement)
            rows = [(name, json.dumps(value)) for name, value in about.items()]
            database.executemany("INSERT INTO about VALUES (?, ?)", rows)
        draft.replace(path / DATABASE)
        return cls(path)

    def transaction(self) -> Any:
        """A connection, inside a transaction that commits on leaving."""
        return _transaction(self.path / DATABASE, "PERSIST")

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self.transaction() as database:
            return database.execute(sql, values).fetchall()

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
        return self.query(f"{sql} ORDER BY j.key", json.dumps(runs.tolist()))

    def requests(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The parameters, log proposal density and status of some runs."""
        rows = self._select("parameters, log_proposal, status", runs)
        theta = _matrix([row[0] for row in rows], self.parameters.size)
        return theta, np.array([row[1] for row in rows], float), np.array([r[2] for r in rows], int)

    def results(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The outputs, seconds and block size of some finished runs."""
        rows = self._select("result", runs)
        results = _matrix([row[0] for row in rows], _HEADER + self.outputs.size)
        return results[:, _HEADER:], results[:, 0], results[:, 1]

    def to_xarray(self) -> xr.DataTree:
        """Every run, along the dimension ``run``.

        Returns
        -------
        xarray.DataTree
            Groups ``parameters`` and ``outputs`` hold the model's variables; ``runs`` holds
            ``status``, ``seconds``, ``method``, ``round``, ``proposal`` and ``log_proposal``.
        """
        table, theta, outputs = self._everything()
        groups = {"runs": table.to_xarray()}
        for group, layout, matrix in (
            ("parameters", self.parameters, theta),
            ("outputs", self.outputs, outputs),
        ):
            variables = {
                name: (("run", *(f"{name}_dim_{k}" for k in range(array.ndim - 1))), array)
                for name, array in layout.unpack(matrix).items()
            }
            groups[group] = xr.Dataset(variables, {"run": table.index})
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
        results = _matrix([row[-1] for row in rows], _HEADER + self.outputs.size)
        results[(table["status"] == PENDING).to_numpy()] = np.nan
        table = table.astype({"log_proposal": float}).assign(
            status=table["status"].map(_STATUS_NAMES), seconds=results[:, 0]
        )
        theta = _matrix([row[-2] for row in rows], self.parameters.size)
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
        outputs : array of shape (n, ...), or a mapping from observed variables to such arrays
            NaN marks a run whose outcome was a failure of the model.
        """
        numbers = np.asarray(runs).ravel()
        if not hasattr(outputs, "keys") or isinstance(outputs, pd.DataFrame):
            outputs = as_floats(outputs)
            outputs = outputs.reshape(len(outputs), -1)
        matrix = self.outputs.as_matrix(outputs)
        if len(matrix) != len(numbers):
            raise ValueError(f"There are {len(numbers)} runs but {len(matrix)} rows of outputs.")
        if not np.isin(numbers, self._pending_runs()).all() or pd.Index(numbers).has_duplicates:
            raise ValueError("Each run must be pending, and be given once. Nothing was saved.")
        self.save(numbers.astype(int), matrix, seconds=np.nan, block_size=0)


@contextmanager
def _transaction(file: Path, journal: str) -> Iterator[sqlite3.Connection]:
    database = None
    try:
        database = sqlite3.connect(file, timeout=600, isolation_level=None)
        database.execute(f"PRAGMA journal_mode = {journal}")
        database.execute("BEGIN")
        yield database
        database.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        raise StoreError(
            f"The store at {file.parent} cannot be read or written: {error}. If the disk is "
            "full, make room and repeat the call; the finished runs are kept."
        ) from error
    finally:
        if database is not None:
            database.close()


def _beside(values: pd.DataFrame, record: pd.DataFrame) -> pd.DataFrame:
    """The model's names win where one is also the name of a column of ours."""
    return values.join(record.rename(columns={name: f"{name}_of_run" for name in values}))


def _blob(row: np.ndarray) -> bytes:
    return row.astype("<f8").tobytes()


def _matrix(blobs: Sequence[bytes], width: int) -> np.ndarray:
    return np.frombuffer(b"".join(blobs), "<f8").reshape(len(blobs), width).copy()
