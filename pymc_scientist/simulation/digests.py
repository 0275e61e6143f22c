"""Digests of code and files that are the same in every process."""

import dis
import hashlib
import inspect
import os
import sys
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

FILE = "file "
_PADDING = {"NOP", "RESUME", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN"}
_SMALL_FILE = 2**20
_PIECES = 256  # of that size, which are read from a larger file


def text_digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]


def versioned(version: str, exact: str, coarse: str) -> str:
    """A digest whose exact part holds only within a version of the tools behind it."""
    return f"{version}|{exact}|{coarse}"


def differs(first: str, second: str) -> bool:
    """Whether two digests, perhaps `versioned` ones, stand for different things."""
    if first.count("|") != 2 or second.count("|") != 2:
        return first != second
    (version, exact, coarse), other = first.split("|"), second.split("|")
    return exact != other[1] and (version == other[0] or coarse != other[2])


@dataclass(frozen=True)
class Reading:
    """What a function's code does and mentions, with that of the functions nested in it."""

    steps: str  # a digest
    globals: tuple[str, ...]
    names: frozenset[str]
    strings: tuple[str, ...]
    imports: tuple[str, ...]


@lru_cache(maxsize=4096)
def read_code(code: CodeType) -> Reading:
    """Read the instructions, which comments, docstrings and line numbers do not change."""
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _PADDING]
    offsets = [instruction.offset for instruction in instructions]
    steps, names = [repr(code.co_varnames[: code.co_argcount])], set(code.co_names)
    used: list[str] = []
    strings: list[str] = []
    imports: list[str] = []
    for k, instruction in enumerate(instructions):
        value: Any = instruction.argval
        if instruction.opcode in dis.hasjrel:
            value = bisect_left(offsets, value)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            used.append(value)
        elif instruction.opname == "IMPORT_NAME":
            imports.append("." * instructions[k - 2].argval + value)
        elif isinstance(value, CodeType):
            inner = read_code(value)
            value, names = inner.steps, names | inner.names
            used += inner.globals
            strings += inner.strings
            imports += inner.imports
        elif instruction.opcode in dis.hasconst:
            value = sorted(value, key=repr) if isinstance(value, frozenset) else value
            constants = value if isinstance(value, tuple | list) else [value]
            strings += [constant for constant in constants if isinstance(constant, str)]
        steps.append(f"{instruction.opname} {value!r}")
    return Reading(
        text_digest(*steps),
        tuple(used),
        frozenset({*names, *strings}),
        tuple(strings),
        tuple(imports),
    )


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """The instructions are what runs, even after the file is edited; the text outlasts Pythons."""
    steps = read_code(code).steps
    try:
        source = text_digest(inspect.getsource(code))
    except Exception:  # typed-in code has no source, and an edited file may not parse
        source = steps
    return versioned(str(sys.implementation.cache_tag), steps, source)


def file_digest(path: str) -> str | None:
    """A digest of the contents, or None if the text names no file that can be read."""
    if not os.path.isfile(path):
        return None
    try:
        status = os.stat(path)
        # Two quick writes can share a time stamp, so small files are always read.
        read = _contents if status.st_size > _SMALL_FILE else _contents.__wrapped__
        return FILE + read(os.path.abspath(path), status.st_size, status.st_mtime_ns)
    except OSError:
        return None


@lru_cache(maxsize=256)
def _contents(path: str, size: int, modified: int) -> str:
    digest = hashlib.sha256(b"%d" % size)
    with open(path, "rb") as file:
        for start in range(0, size, max(_SMALL_FILE, size // _PIECES)):
            file.seek(start)
            digest.update(file.read(_SMALL_FILE))
    return digest.hexdigest()[:16]
