"""A digest of each thing that some Python code refers to, named by the route to it.

The user's functions are followed through their globals, closures, defaults and imports; the
user's modules, classes and objects through the attributes that those functions mention. A
library's function counts by its name, and a library's object by the values that it holds.
"""

import argparse
import datetime
import enum
import hashlib
import importlib
import importlib.util
import numbers
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import pytensor
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_scientist.simulation.digests import code_digest, file_digest, read_code, text_digest

Inventory = dict[str, str]

_LISTED = 64  # entries of a sequence, beyond which they share one digest
_LISTED_BY_KEY = 1024  # likewise for a mapping
_INSTALLED = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)) + os.sep)
_MOST_OBJECTS = 100_000
_DEEPEST = 40
_MAPPED = 2**28  # bytes, beyond which an array on disk counts as its file
_PLAIN = (numbers.Number, np.generic, bytes, bytearray, range, slice, type(None), re.Pattern)
_PRINTED = (*_PLAIN, datetime.date, datetime.timedelta, np.dtype)
_NUMBERS = {bool, int, float}
_WRAPPED = ("py_func", "pyfunc", "__wrapped__")  # where numba, NumPy and others keep a function
_REFLECTION = {"vars", "__dict__", "getattr", "asdict", "astuple", "fields"}
_CONSTRUCTION = {"__init__", "__post_init__", "__new__"}
_NOT_BEHAVIOUR = {"__repr__", "__str__", "__eq__", "__hash__", "__annotate_func__"}
# Upgrades of these are left to the replays. For any other library, the version counts.
_STACK = {"numpy", "scipy", "pandas", "xarray", "numba", "torch", "sklearn", "pytensor", "pymc"}
# Their objects are machinery, which differs between processes and holds no settings.
_MACHINERY = {
    "tqdm",
    "rich",
    "distributed",
    "loky",
    "matplotlib",
    "pymc",
    "pymc_scientist",
    "_pytest",
}
_KNOWN = {*_STACK, *_MACHINERY, *sys.stdlib_module_names}


def take_inventory(code: Mapping[str, Any], state: Collection[str] = ()) -> Inventory:
    """The digests of some callables, by name, and of everything that they refer to.

    A list that is named in ``state`` is a log, whose entries are not read.
    """
    return _Walk(state).run(code.items())


def names_mentioned(code: Mapping[str, Any]) -> set[str]:
    """The names and strings in some callables, and in the user's code that they refer to."""
    walk = _Walk(())
    walk.run(code.items())
    return walk.mentioned


def value_digest(value: Any) -> str:
    """One digest of a value and all that it holds."""
    return text_digest(*take_inventory({"": value}).values())


def altered(before: Inventory, after: Inventory) -> set[str]:
    """The items that changed, came or went."""
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def _is_installed(file: str | None) -> bool:
    if file is None or file.startswith("<frozen"):
        return True
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


def _is_users(module: str | None) -> bool:
    """Whether a module is the user's own: a script, a notebook, or files that are not installed."""
    found = sys.modules.get(module or "")
    if module == "__main__" or found is None:
        return module is not None and module.partition(".")[0] not in sys.stdlib_module_names
    folders = list(vars(found).get("__path__", ())) or [None]
    return not _is_installed(vars(found).get("__file__") or folders[0])


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _library_name(module: Any, name: str) -> str:
    package = _package(module)
    if package in _KNOWN:
        return text_digest(package, name)
    return text_digest(package, name, str(getattr(sys.modules.get(package), "__version__", "")))


def _array_digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.shape}{array.dtype}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return digest.hexdigest()[:16]


def _attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, read without running its properties."""
    found = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    return {name: item for name, item in found.items() if isinstance(name, str)}


def _members(kind: type, *, constructs: bool) -> dict[str, Any]:
    """What the user's classes among a type's bases define."""
    skipped = _NOT_BEHAVIOUR if constructs else _NOT_BEHAVIOUR | _CONSTRUCTION
    return {
        name: member
        for base in reversed(kind.__mro__)
        if _is_users(base.__module__)
        for name, member in _renamed(base, kind).items()
        if name not in skipped
        and not name.startswith("_abc_")
        and (isinstance(member, FunctionType) or not name.startswith("__"))
    }


def _renamed(base: type, kind: type) -> dict[str, Any]:
    """A base's members. One that is overridden, but that `super` reaches, gets the base's name."""
    below = kind.__mro__[: kind.__mro__.index(base)]
    return {
        f"{name}@{base.__name__}" if any(name in vars(other) for other in below) else name: member
        for name, member in vars(base).items()
    }


class _Walk:
    """Breadth first, so that an object is named by its shortest route."""

    def __init__(self, state: Collection[str]) -> None:
        self._state = state
        self._homes: set[str] = set()  # packages of the roots, which count as the user's own
        self.items: Inventory = {}
        self._todo: deque[tuple[str, Any, int]] = deque()
        self._seen: dict[int, tuple[str, Any]] = {}
        self._depth = 0
        self.mentioned: set[str] = set()
        self._waiting: list[tuple[str, dict[str, Any], int]] = []  # attributes not yet mentioned
        self._strings: dict[str, str] = {}  # text in the code -> the function that has it
        self._folders: dict[str, str] = {}
        self._merged: list[str] = []  # long containers

    def run(self, roots: Iterable[tuple[str, Any]]) -> Inventory:
        for name, value in roots:
            self._todo.append((name, value, 0))
            function = value.func if isinstance(value, partial) else value
            self._homes |= {_package(getattr(function, "__module__", None))} - _KNOWN
        while self._todo:
            name, value, self._depth = self._todo.popleft()
            try:
                self.items[name] = self._digest(name, value)
            except Exception:  # such as a closed file; what it gives is left to the replays
                self.items[name] = text_digest("unreadable", type(value).__name__)
            if not self._todo:
                self._release_mentioned()
        self._add_named_files()
        return self._with_long_containers_merged()

    def _follow(self, name: str, value: Any) -> None:
        if self._depth < _DEEPEST and len(self.items) < _MOST_OBJECTS:
            self._todo.append((name, value, self._depth + 1))

    def _release_mentioned(self) -> None:
        reflects = not self.mentioned.isdisjoint(_REFLECTION)
        for owner, attributes, depth in self._waiting:
            self._depth = depth
            for name in sorted(attributes):
                plain = name.partition("@")[0]
                if reflects or plain in self.mentioned or plain.startswith("__"):
                    self.items[owner] = text_digest(self.items[owner], name)
                    self._follow(f"{owner}.{name}", attributes.pop(name))

    def _add_named_files(self) -> None:
        for text, owner in self._strings.items():
            places = {f"{owner} file {text!r}": text}
            for name, folder in self._folders.items():
                places[f"{name} file {text!r}"] = os.path.join(folder, text.lstrip("/\\"))
            for name, path in places.items():
                if digest := file_digest(path):
                    self.items[name] = digest

    def _with_long_containers_merged(self) -> Inventory:
        for container in reversed(self._merged):
            inside = [name for name in self.items if name.startswith(f"{container}[")]
            self.items[container] = text_digest(self.items[container], *map(self.items.pop, inside))
        return self.items

    def _digest(self, name: str, value: Any) -> str:
        """The digest of a value itself. What it holds or refers to is queued."""
        if isinstance(value, enum.Enum):
            self._follow(f"{name}.value", value.value)
            return text_digest(str(value))
        if isinstance(value, str | PurePath):
            if os.path.isdir(value):
                self._folders[name] = str(value)
            elif "." in str(value) and len(str(value)) < 256:
                self._strings.setdefault(str(value), name)
            return file_digest(str(value)) or text_digest(str(value))
        if isinstance(value, _PRINTED):
            return text_digest(repr(value.item() if isinstance(value, np.generic) else value))
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return "generator"
        if id(value) in self._seen and not isinstance(value, tuple | frozenset):
            return text_digest("the same as", self._seen[id(value)][0])
        self._seen[id(value)] = name, value
        return self._data(name, value) or self._callable(name, value) or self._object(name, value)

    def _data(self, name: str, value: Any) -> str | None:
        if (
            type(value).__name__ in ("Tensor", "Parameter")
            and _package(type(value).__module__) == "torch"
        ):
            value = value.detach().cpu().to_dense().double().numpy()
        elif _package(type(value).__module__) in ("jax", "jaxlib") and hasattr(value, "__array__"):
            value = np.asarray(value)
        if isinstance(value, np.memmap) and value.filename and value.nbytes > _MAPPED:
            return text_digest(repr(value.shape), file_digest(str(value.filename)) or "")
        if isinstance(value, np.ma.MaskedArray):
            value = {"data": value.data, "mask": np.ma.getmaskarray(value)}
        elif isinstance(value, np.ndarray):
            if not value.dtype.hasobject:
                return _array_digest(value)
            value = value.tolist()
        elif isinstance(value, pd.DataFrame):
            value = {"index": value.index} | {f"{k}": c.to_numpy() for k, c in value.items()}
        elif isinstance(value, pd.Series):
            value = {"index": value.index, "values": value.to_numpy()}
        elif isinstance(value, pd.Index):
            return text_digest(repr(value.tolist()))
        elif isinstance(value, xr.DataArray):
            value = {"dims": value.dims, "values": value.values, "labels": dict(value.indexes)}
        elif isinstance(value, set | frozenset):
            value = sorted(value, key=_key_text)
        if isinstance(value, Mapping) and value is not os.environ:
            entries = {_key_text(key): item for key, item in list(value.items())}
        elif isinstance(value, list | tuple | deque):
            if name in self._state:
                return "log"
            if len(value) > _LISTED and set(map(type, value)) <= _NUMBERS | {str}:
                return text_digest(repr(list(value)))
            entries = {str(k): item for k, item in enumerate(list(value))}
        else:
            return None
        if len(entries) > (_LISTED_BY_KEY if isinstance(value, Mapping) else _LISTED):
            self._merged.append(name)
        for key, item in entries.items():
            self._follow(f"{name}[{key}]", item)
        if _is_users(type(value).__module__):
            self._waiting.append((name, _members(type(value), constructs=False), self._depth))
        return text_digest("container", *entries)

    def _callable(self, name: str, value: Any) -> str | None:
        if isinstance(value, FunctionType):
            return self._function(name, value)
        if isinstance(value, ModuleType):
            if not _is_users(value.__name__):
                return _library_name(value.__name__, value.__name__)
            members = {k: v for k, v in vars(value).items() if not k.startswith("__")}
            self._waiting.append((name, members, self._depth))
            return "module"
        if isinstance(value, type):
            if not _is_users(value.__module__):
                return _library_name(value.__module__, value.__name__)
            self._waiting.append((name, _members(value, constructs=True), self._depth))
            return "class"
        if isinstance(value, partial):
            parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
        elif isinstance(value, MethodType):
            parts = {"func": value.__func__, "self": value.__self__}
        elif isinstance(value, property):
            parts = {"get": value.fget, "set": value.fset}
        elif isinstance(value, cached_property):
            parts = {"func": value.func}
        elif isinstance(value, staticmethod | classmethod):
            parts = {"func": value.__func__}
        elif isinstance(value, np.ufunc | type(len)):
            owner = getattr(value, "__self__", None)
            if not isinstance(owner, ModuleType | None):
                self._follow(f"{name}.self", owner)
            return text_digest(value.__name__)
        else:
            return None
        for part, item in parts.items():
            self._follow(f"{name}.{part}", item)
        return type(value).__name__

    def _function(self, name: str, function: FunctionType) -> str:
        code, references = function.__code__, {}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a cell may be empty
                references[variable] = cell.cell_contents
        references.pop("__class__", None)
        is_home = _package(function.__globals__.get("__name__")) in self._homes
        if _is_installed(code.co_filename) and not is_home:  # but it may wrap the user's code
            for variable, item in references.items():
                if callable(item) or _package(function.__module__) not in _STACK:
                    self._follow(f"{name}.{variable}", item)
            return _library_name(function.__module__, function.__name__)
        reading, namespace = read_code(code), function.__globals__
        self.mentioned |= reading.names
        references |= {k: namespace[k] for k in reading.globals if k in namespace}
        if "__file__" in references:  # it leads to the files beside the script
            self._folders[f"{name}.__file__"] = os.path.dirname(references.pop("__file__"))
        references.pop("__name__", None)
        arguments = reversed(code.co_varnames[: code.co_argcount])
        references |= dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        references |= function.__kwdefaults__ or {}
        for module in reading.imports:
            references[f"import {module}"] = _own_module(module, namespace.get("__package__"))
        for variable, item in references.items():
            self._follow(f"{name}.{variable}", item)
        self._waiting.append((f"{name}.__dict__", dict(vars(function)), self._depth))
        self.items[f"{name}.__dict__"] = "attributes"
        for text in reading.strings:
            self._strings.setdefault(text, name)
            if text.strip("./\\") and os.path.isdir(text):
                self._folders[f"{name} {text!r}"] = text
            if "environ" in reading.names or "getenv" in reading.names:
                self.items[f"{name} ${text}"] = text_digest(os.environ.get(text, ""))
        return code_digest(code)

    def _object(self, name: str, value: Any) -> str:
        kind, attributes = type(value), _attributes(value)
        package, is_users = _package(kind.__module__), _is_users(kind.__module__)
        if is_users:
            attributes = {
                key: item
                for key, item in attributes.items()
                if not isinstance(getattr(kind, key, None), cached_property)
            }
            attributes = _members(kind, constructs=False) | attributes
            bases = {_package(b.__module__) for b in kind.__mro__ if not _is_users(b.__module__)}
            if bases <= sys.stdlib_module_names:  # else a library may read any attribute
                self._waiting.append((name, attributes, self._depth))
                return text_digest(kind.__name__)
        elif wrapped := [key for key in _WRAPPED if key in attributes]:
            attributes = {wrapped[0]: attributes[wrapped[0]]}
        elif package == "pytensor":
            attributes = _symbolic_parts(value)
        elif package in {*_MACHINERY, *sys.stdlib_module_names} and not isinstance(
            value, SimpleNamespace | argparse.Namespace
        ):
            attributes = {}
        for key in sorted(attributes.keys() - {"__doc__"}):
            self._follow(f"{name}.{key}", attributes[key])
        return (
            text_digest(kind.__name__)
            if is_users
            else _library_name(kind.__module__, kind.__name__)
        )


def _symbolic_parts(value: Any) -> dict[str, Any]:
    """The graph and values behind a PyTensor variable or function, or a wrapped Op's function."""
    if isinstance(value, Variable):
        outputs = [value]
    elif hasattr(value, "maker"):
        outputs = [output.variable for output in value.maker.outputs]
    else:
        return {name: item for name, item in _attributes(value).items() if name.endswith("__fn")}
    leaves = [v for v in graph_inputs(outputs) if isinstance(v, Constant | SharedVariable)]
    return {
        "graph": _key_text(pytensor.dprint(outputs, file="str")),
        "values": [v.data if isinstance(v, Constant) else v.get_value(borrow=True) for v in leaves],
    }


def _key_text(key: Any) -> str:
    """A key's text, without the address that differs between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(key))


def _own_module(name: str, package: str | None) -> ModuleType | None:
    """The module that a function will import when it runs, if it is one of the user's."""
    try:
        name = importlib.util.resolve_name(name, package)
        spec = importlib.util.find_spec(_package(name))
        if spec is None or (spec.origin and (not spec.has_location or _is_installed(spec.origin))):
            return None
        importlib.import_module(name)
    except Exception:  # it may exist only where the runs are made
        return None
    return sys.modules[name]
