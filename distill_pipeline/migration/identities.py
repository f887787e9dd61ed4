"""Keep the reviews, judgements and run ids of earlier formats, where today's content hashes differ from theirs.

Format 2 hashed a recorded run otherwise than an imported one, and the parsers of some logs were corrected since. The
new hashes are known only once the sources are parsed. So the upgrade lists the former identities, and curation resolves
them.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from distill_pipeline.core.identity import format_content_id
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.storage import StateDirectory, open_locked, write_atomically, write_json

if TYPE_CHECKING:
    import polars as pl

_HASHES = ("text_hash", "address_hash", "reasoning_hash")
_COLUMNS = ("run_id", "turns", "source_path", "source_line")


class _FormerRun(msgspec.Struct, array_like=True):
    run_id: str
    turns: int
    location: tuple[str, int] | None  # its file and line, if that file has not changed since
    content_id: str = ""  # set if a review or a judgement is bound to it


def list_former_identities(state: StateDirectory) -> None:
    """Write `state.former_identities` from the decisions, and from the last curated table if it still exists."""
    decisions = [*_read_decisions(state.verdicts), *_read_decisions(state.judgements)]
    runs = [_FormerRun(line.get("run_id", ""), line.get("turns", 0), None, line["content_id"]) for line in decisions]
    if state.runs.exists():
        decided = {run.content_id for run in runs}
        content_ids = _read_content_ids(state) if decided else {}
        reviewed = {(run.run_id, run.turns): run.content_id for run in runs}
        curated_at = state.runs.stat().st_mtime
        is_unchanged = cache(lambda path: Path(path).exists() and Path(path).stat().st_mtime <= curated_at)
        for run_id, turns, path, line in scan_table(state.runs).select(_COLUMNS).collect().rows():
            content_id = content_ids.get(run_id) or reviewed.get((run_id, turns), "")
            content_id = content_id if content_id in decided else ""
            location = (path, line) if line and is_unchanged(path) else None
            if location or content_id:
                runs.append(_FormerRun(run_id, turns, location, content_id))
    if runs:
        write_json(state.former_identities, runs)


def apply_former_identities(state: StateDirectory, runs: pl.DataFrame) -> pl.DataFrame:
    """Bind the former decisions to `runs`, and return `runs` with the ids under which they were published."""
    if state.former_identities.exists():
        _resolve_identities(state, runs)
    if not (aliases := _read_aliases(state)):
        return runs
    return runs.with_columns(runs[name].replace(aliases) for name in ("run_id", "parent_run_id"))


def _resolve_identities(state: StateDirectory, runs: pl.DataFrame) -> None:
    """A decision whose run is not among `runs` stays listed, since its source may be added again."""
    former_runs = msgspec.json.decode(state.former_identities.read_bytes(), type=list[_FormerRun])
    content_ids: dict[Any, str] = {}
    run_ids: dict[Any, list[str]] = {}
    for run_id, turns, path, line, *hashes in runs.drop_nulls("text_hash").select(*_COLUMNS, *_HASHES).rows():
        content_id = format_content_id(*hashes)
        content_ids |= dict.fromkeys([content_id, (run_id, turns), (path, line)], content_id)
        run_ids.setdefault((path, line), []).append(run_id)
    new_content_ids: dict[str, str] = {}
    aliases, current_ids = _read_aliases(state), set(runs["run_id"])
    taken_ids = {run.run_id for run in former_runs} | aliases.keys()
    for run in former_runs:
        candidates = [run_id for run_id in run_ids.get(run.location, []) if run_id not in taken_ids]
        is_ambiguous = len(run_ids.get(run.location, [])) > 1
        if candidates and not is_ambiguous and run.run_id not in current_ids:
            aliases[candidates[0]] = run.run_id
        keys = [run.content_id, (run.run_id, run.turns), None if is_ambiguous else run.location]
        if run.content_id and (new_id := next(filter(None, map(content_ids.get, keys)), None)):
            new_content_ids.setdefault(run.content_id, new_id)
    if aliases:
        write_json(state.run_id_aliases, aliases)
    for file in filter(Path.exists, (state.verdicts, state.judgements)) if new_content_ids else ():
        with open_locked(file), write_atomically(file) as temporary:
            lines = file.read_bytes().split(b"\n")
            temporary.write_bytes(b"\n".join(_replace_content_id(line, new_content_ids) for line in lines))
    if unbound := [run for run in former_runs if run.content_id and run.content_id not in new_content_ids]:
        write_json(state.former_identities, [msgspec.structs.replace(run, location=None) for run in unbound])
    else:
        state.former_identities.unlink()


def _read_aliases(state: StateDirectory) -> dict[str, str]:
    path = state.run_id_aliases
    return msgspec.json.decode(path.read_bytes(), type=dict[str, str]) if path.exists() else {}


def _read_content_ids(state: StateDirectory) -> dict[str, str]:
    """Return each run's former content id, if the cache still holds it."""
    if not state.locations.exists():
        return {}
    rows = scan_table(state.locations).select("run_id", *_HASHES).drop_nulls().collect().rows()
    return {run_id: format_content_id(*hashes) for run_id, *hashes in rows}


def _read_decisions(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return [decision for decision in map(_decode_line, lines) if "content_id" in decision]


def _decode_line(line: bytes) -> dict[str, Any]:
    """A damaged line gives no fields. Curation reports it."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=dict)
    return {}


def _replace_content_id(line: bytes, new_ids: dict[str, str]) -> bytes:
    old_id = _decode_line(line).get("content_id")
    return line.replace(old_id.encode(), new_ids[old_id].encode()) if old_id in new_ids else line
