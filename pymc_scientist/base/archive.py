"""The file format of estimators, learned priors and studies: JSON and arrays in one ``.npz``.

A file holds records, each with a tag, a version and fields. Only dataclasses marked with `stored`
are rebuilt, so loading never runs code from a file. See ``docs/formats.md``.
"""

import io
import json
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np

from pymc_scientist.base import version_1

FORMAT = "pymc_scientist archive"
FORMAT_VERSION = 2
_KINDS = {"study_state": "a study", "learned_prior": "a learned prior"}  # all else: an estimator
_RECORDS: dict[str, tuple[Any, int]] = {}
_TAGS: dict[type, str] = {}


class UnknownRecord(Exception):
    """A file holds a record that no imported package defines."""


def stored[T: type](tag: str, version: int = 1) -> Callable[[T], T]:
    """Let a dataclass be saved and loaded, as a decorator.

    Its fields may hold numbers, strings, None, NumPy arrays, other stored dataclasses, and lists,
    tuples and dicts of those. Fields with ``compare=False`` are left out.

    Parameters
    ----------
    tag : str
        Its name in files, which must never change. Start it with your package's name.
    version : int
        Raise it when the fields change meaning, and give the class a static method
        ``upgrade(version, fields)`` that returns today's fields for those of an older version.
    """

    def add(cls: T) -> T:
        if tag in _RECORDS and _RECORDS[tag][0].__module__ != cls.__module__:
            raise ValueError(f"The tag {tag!r} is already used by {_RECORDS[tag][0].__module__}.")
        _RECORDS[tag], _TAGS[cls] = (cls, version), tag
        return cls

    return add


def write_archive(path: str | os.PathLike[str], content: Any) -> None:
    """Save a stored dataclass at exactly ``path``. Only a file of the same kind is replaced."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            name = f"array_{len(arrays)}"
            arrays[name] = value
            return {"array": name}
        if type(value) in _TAGS:
            kept = {f.name: encode(getattr(value, f.name)) for f in fields(value) if f.compare}
            tag = _TAGS[type(value)]
            return {"record": tag, "version": _RECORDS[tag][1], "fields": kept}
        if isinstance(value, dict):
            return {"dict": {key: encode(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(encode, value))}
        if not isinstance(value, np.generic | str | int | float | None):
            raise TypeError(
                f"A {type(value).__name__} cannot be saved. Make it a dataclass of arrays and "
                "numbers, and mark it with `@pms.stored`."
            )
        return value.item() if isinstance(value, np.generic) else value

    manifest = {"format": FORMAT, "version": FORMAT_VERSION, "content": encode(content)}
    _require_replaceable(Path(path), _kind(manifest["content"]))
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, manifest=np.bytes_(json.dumps(manifest)), **arrays)
    _replace(Path(path), buffer.getvalue())


def _kind(content: Any) -> str:
    return _KINDS.get(content["record"], "an estimator")


def _require_replaceable(path: Path, kind: str) -> None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        with _opened(path) as (content, _):
            present = _kind(content)
    except (ValueError, IsADirectoryError):
        present = "something that pymc_scientist cannot read"
    if present != kind:
        raise FileExistsError(
            f"{path} holds {present}, and is not replaced by {kind}. Choose another name, or "
            "remove it yourself."
        )


def _replace(path: Path, data: bytes) -> None:
    """Write a file whole or not at all, and clear away the drafts of saves that were killed."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    started, draft = time.time(), path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    for old in path.parent.glob(f".{escape(path.name)}.{'?' * 8}.draft"):
        if old.stat().st_mtime < started:
            old.unlink(missing_ok=True)


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, Any]]:
    """A file's content in today's format, and its arrays."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            manifest = json.loads(arrays["manifest"].item())
            version = manifest["version"]
            if manifest["format"] == FORMAT and version in (1, FORMAT_VERSION):
                content = manifest["content"]
                yield (version_1.upgraded(content) if version == 1 else content), arrays
                return
    except _Newer as newer:
        raise ValueError(f"{path} {newer}") from None
    except (
        zipfile.BadZipFile,
        LookupError,
        TypeError,
        ValueError,
        EOFError,
        NotImplementedError,
    ) as error:
        raise ValueError(
            f"{path} is damaged, or was not saved by pymc_scientist: {error!r}"
        ) from error
    raise ValueError(
        f"{path} has format version {version}, and this release of pymc_scientist reads versions "
        f"up to {FORMAT_VERSION}. Upgrade it."
    )


class _Newer(Exception):
    """A record was saved by a later release of its package."""


def read_archive(path: str | os.PathLike[str]) -> Any:
    """What `write_archive` saved, in this or an earlier release."""

    def decode(value: Any) -> Any:
        match value:
            case {"array": name}:
                return arrays[name]
            case {"record": tag, "version": version, "fields": kept}:
                return _built(tag, version, {key: decode(item) for key, item in kept.items()})
            case {"dict": items}:
                return {key: decode(item) for key, item in items.items()}
            case {"tuple": items}:
                return tuple(map(decode, items))
            case {"list": items}:
                return list(map(decode, items))
        return value

    with _opened(path) as (content, arrays):
        return decode(content)


def _built(tag: str, version: int, values: dict[str, Any]) -> Any:
    if tag not in _RECORDS:
        raise UnknownRecord(tag)
    cls, current = _RECORDS[tag]
    if version > current:
        raise _Newer(
            f"holds version {version} of the record {tag!r}, and the installed release reads "
            f"versions up to {current}. Upgrade it."
        )
    return cls(**(values if version == current else cls.upgrade(version, values)))
