"""Hash the value of a global variable, so that a change is observed whichever code or alias makes it."""

import copyreg
import pickle
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from distill_pipeline.core.dependencies import OPAQUE

MAX_SNAPSHOT_BYTES = 256 << 10  # a larger value is opaque, since every attempt would have to hash it
_STATELESS_PACKAGES = sys.stdlib_module_names | {"smolagents", "distill_pipeline"}


@dataclass
class Snapshot:
    digest: str = ""
    labels: set[str] = field(default_factory=set)  # of the state that `digest` does not cover
    functions: list[CodeType] = field(default_factory=list)  # those that the value contains


def take_snapshot(value: Any, user_modules: Container[str]) -> Snapshot:
    """Return the snapshot of `value`. Functions and classes of `user_modules` count with the values that they hold."""
    hasher = _LimitedHasher()
    pickler = _SnapshotPickler(hasher, user_modules)
    try:
        pickler.dump(value)
        pickler.snapshot.digest = hasher.hash.hexdigest()
    except Exception:  # too large, cyclic, or an error in a __reduce__ method
        pickler.snapshot.digest = type(value).__name__
        pickler.snapshot.labels.add(OPAQUE)
    return pickler.snapshot


def get_library_labels(module_name: str) -> set[str]:
    package = module_name.partition(".")[0]
    return set() if package in _STATELESS_PACKAGES else {f"library:{package}"}


class _LimitedHasher:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_64()
        self._size = 0

    def write(self, data: bytes) -> None:
        self._size += memoryview(data).nbytes
        if self._size > MAX_SNAPSHOT_BYTES:
            raise OverflowError
        self.hash.update(data)


class _SnapshotPickler(pickle.Pickler):
    """Its output is only hashed, and is never loaded."""

    def __init__(self, hasher: _LimitedHasher, user_modules: Container[str]) -> None:
        super().__init__(hasher, protocol=4)
        self.fast = True  # the memo would make the output depend on which equal strings are one object
        self.snapshot = Snapshot()
        self._user_modules = user_modules
        self._visited: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        is_visited = id(value) in self._visited
        self._visited[id(value)] = value
        return tuple, ([] if is_visited else self._describe(value),)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, ModuleType | FunctionType | type):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or "builtins"
            name = getattr(value, "__qualname__", module)
            if module in self._user_modules or "<locals>" in name:
                return [name, None if isinstance(value, ModuleType) else self._get_contents(value)]
            self.snapshot.labels |= get_library_labels(module)
            return [name]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if hasattr(type(value), "cache_info"):
            self.snapshot.labels.add(OPAQUE)
            return [value.__wrapped__]
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            parts: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except TypeError, pickle.PicklingError:
            self.snapshot.labels.add(OPAQUE)
            return [type(value).__name__]
        return [parts] if isinstance(parts, str) else [*parts[:3], *(list(items or ()) for items in parts[3:5])]

    def _get_contents(self, value: FunctionType | type) -> list[Any]:
        attributes = {name: item for name, item in vars(value).items() if not name.startswith(("__", "_abc_"))}
        if isinstance(value, type):
            return [attributes, value.__bases__]
        self.snapshot.functions.append(value.__code__)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [attributes, value.__doc__, value.__defaults__, value.__kwdefaults__, cells]
