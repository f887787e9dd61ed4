"""Give the lines of records.ndjson the keys that later formats added, so that the file keeps one schema."""

import shutil
from contextlib import suppress

import msgspec

from distill_pipeline.core.records import FORMAT_VERSION, CallRecord
from distill_pipeline.core.storage import LogFunction, StateDirectory, open_locked, write_atomically
from distill_pipeline.migration.marker import is_current, mark_current


def upgrade_records(state: StateDirectory, log: LogFunction) -> None:
    if is_current(state.records.parent):
        return
    if not state.records.exists():
        with suppress(FileNotFoundError):  # a concurrent recorder wrote the marker first
            mark_current(state.records.parent)
        return
    with open_locked(state.records):  # a recorder waits, and then appends to the new file
        if is_current(state.records.parent):
            return
        log(f"Upgrading {state.records} to format {FORMAT_VERSION}.")
        state.call_index.unlink(missing_ok=True)  # it holds offsets into the old file
        with state.records.open("rb") as old, write_atomically(state.records) as temporary, temporary.open("wb") as new:
            shutil.copymode(state.records, temporary)
            new.writelines(map(_upgrade_line, old))
        mark_current(state.records.parent)


def _upgrade_line(line: bytes) -> bytes:
    """Return `line` in the current format. Other tools' lines and invalid lines are returned unchanged."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        fields = msgspec.json.decode(line, type=dict)
        if fields.get("format_version") in range(1, FORMAT_VERSION):
            complete = msgspec.to_builtins(msgspec.convert(fields | {"format_version": FORMAT_VERSION}, CallRecord))
            unknown = {name: value for name, value in fields.items() if name not in complete}
            return msgspec.json.encode(unknown | complete) + b"\n"
    return line
