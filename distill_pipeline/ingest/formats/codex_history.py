"""Read the earlier rollout files that a Codex fork or revert refers to with `history_base`."""

import re
from pathlib import Path
from typing import Any

from distill_pipeline.errors import InputError
from distill_pipeline.ingest.containers import open_lines
from distill_pipeline.ingest.lines import decode_line, read_numbered_lines

MAX_BASE_DEPTH = 100
_REVERTED_NAME = re.compile(r"rollout-([\dT-]{19})-[^_.]+_([^.]+)")
_SESSION_DIRECTORIES = ("sessions", "archived_sessions")


def get_revision(path: Path) -> str:
    """Return the time and rollout id in the name of a file that a revert wrote, or "" for a thread's first file."""
    return " ".join(match.groups()) if (match := _REVERTED_NAME.match(path.name)) else ""


def read_history_base(path: Path, position: dict[str, Any]) -> list[bytes] | None:
    """Return the lines that the rollout at `path` inherits up to `position`, or None if any of them is missing."""
    lines: list[bytes] = []
    for _ in range(MAX_BASE_DEPTH):
        prefix = _read_prefix(path, position)
        if not prefix:
            return None
        lines[:0] = prefix
        if not (position := decode_line(prefix[0])[0]["payload"].get("history_base")):
            return lines
    return None


def _read_prefix(path: Path, position: dict[str, Any]) -> list[bytes] | None:
    if not (base_path := _find_rollout(path, str(position["thread_id"]))):
        return None
    end, lines = position["end_ordinal_exclusive"], []
    try:
        with open_lines(base_path) as file:
            for _, _, line in read_numbered_lines(file):
                lines.append(line)
                if decode_line(line)[0].get("ordinal") == end - 1:
                    return lines
    except InputError:
        pass  # the scan of that file reports the cause
    return None


def _find_rollout(path: Path, rollout_id: str) -> Path | None:
    """Find the file whose name ends with `rollout_id`, beside `path` or under Codex's directories of sessions."""
    home = next((parent.parent for parent in path.absolute().parents if parent.name in _SESSION_DIRECTORIES), None)
    searches = [path.parent.glob("rollout-*")]
    searches += [(home / name).rglob("rollout-*") for name in _SESSION_DIRECTORIES] if home else []
    suffixes = (f"-{rollout_id}", f"_{rollout_id}")
    return next(
        (
            candidate
            for search in searches
            for candidate in search
            if candidate.name.partition(".")[0].endswith(suffixes)
        ),
        None,
    )
