"""The file format of saved estimators and priors: JSON and plain arrays in one ``.npz``.

Only dataclasses marked with `stored` can be rebuilt, so loading a file never runs code from it.
Their names and fields are part of the format; see ``docs/formats.md`` before changing one.
"""

import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import IO, Any

import numpy as np

FORMAT = "pymc_scientist archive"
FORMAT_VERSION = 1
_CLASSES: dict[str, type] = {}


def stored[T: type](tag: str) -> Callable[[T], T]:
    """Allow a dataclass in archives. Fields with ``compare=False`` are left out."""

    def add(cls: T) -> T:
        _CLASSES[cls.__name__] = cls
        return cls

    return add


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Write a file whole or not at all, so that a crash cannot spoil the one before."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving") as folder:
        with open(draft := Path(folder) / "draft", "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def write_archive(path: str | os.PathLike[str], content: Any) -> None:
    """Save nested stored dataclasses, arrays and JSON values at exactly ``path``."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := f"array_{len(arrays)}"] = value
            return {"array": name}
        if _CLASSES.get(type(value).__name__) is type(value):
            instance: Any = value
            kept = {f.name: encode(getattr(value, f.name)) for f in fields(instance) if f.compare}
            return {"class": type(value).__name__, "fields": kept}
        if isinstance(value, dict):
            return {"dict": {key: encode(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(encode, value))}
        return value.item() if isinstance(value, np.generic) else value

    manifest = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "content": encode(content)})
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, manifest=np.bytes_(manifest), **arrays)


def read_archive(path: str | os.PathLike[str]) -> Any:
    """What `write_archive` saved."""

    def decode(value: Any) -> Any:
        match value:
            case {"array": name}:
                return arrays[name]
            case {"class": name, "fields": kept}:
                return _CLASSES[name](**{key: decode(item) for key, item in kept.items()})
            case {"dict": items}:
                return {key: decode(item) for key, item in items.items()}
            case {"tuple": items}:
                return tuple(map(decode, items))
            case {"list": items}:
                return list(map(decode, items))
        return value

    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            manifest = json.loads(arrays["manifest"].item())
            if (manifest["format"], manifest["version"]) == (FORMAT, FORMAT_VERSION):
                return decode(manifest["content"])
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is damaged, or was not saved by pymc_scientist: {error!r}"
        ) from error
    raise ValueError(
        f"{path} has format version {manifest['version']}, and this release of pymc_scientist "
        f"reads version {FORMAT_VERSION}."
    )
