"""Observe which columns of its task an agent reads, and hash them."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from distill_pipeline.core import identity
from distill_pipeline.tasks import Task


def compute_column_hashes(task: Task, names: Iterable[str] | None = None) -> dict[str, str]:
    """Hash the columns `names`, or all. A missing column counts as empty, and "*" means `task.fields`."""
    columns: dict[str, object] = {**task.columns(), "*": sorted(task.fields.items())}
    return {name: identity.compute_short_hash(columns.get(name, "")) for name in (columns if names is None else names)}


class _ObservedFields(dict[str, str]):
    columns_read: set[str]


def _observe_method(name: str, reads_one_column: bool) -> None:
    method: Callable[..., Any] = getattr(dict, name)

    def read(fields: _ObservedFields, *arguments: Any) -> Any:
        fields.columns_read.add(str(arguments[0]) if reads_one_column else "*")
        return method(fields, *arguments)

    setattr(_ObservedFields, name, read)


for _name in ("__getitem__", "__contains__", "get", "pop"):
    _observe_method(_name, reads_one_column=True)
for _name in ("__iter__", "__repr__", "__or__", "__ror__", "keys", "values", "items", "copy"):
    _observe_method(_name, reads_one_column=False)


class _ObservedTask(Task):
    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "expected") and isinstance(fields := super().__getattribute__("fields"), _ObservedFields):
            fields.columns_read.add(name)
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return repr(Task(self.id, self.prompt, self.expected, dict(self.fields), self.folder))


def observe_columns(task: Task, columns_read: set[str]) -> Task:
    """Return a copy of `task` that adds the name of each column that is read to `columns_read`. "*" means all."""
    observed = _ObservedTask(*msgspec.structs.astuple(task))
    observed.fields = fields = _ObservedFields(task.fields)
    fields.columns_read = columns_read
    return observed
