"""Every record of a distill directory, uncurated, as a `save_to_disk` dataset."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from distill_pipeline.core.messages.rendering import to_turn
from distill_pipeline.core.messages.trajectory import ToolCall
from distill_pipeline.core.parallel import map_in_processes
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.storage import LogFunction
from distill_pipeline.core.text import compute_digest
from distill_pipeline.dataset.release.arrow_tables import TURNS, to_arrow_table
from distill_pipeline.errors import ConfigurationError, InputError
from distill_pipeline.ingest.formats.records.decoder import RecordDecoder
from distill_pipeline.ingest.formats.records.lines import RawUsage, RecordLine
from distill_pipeline.ingest.lines import SHAPE_ERRORS, decode_line, read_lines_in_range, to_invalid_line_error
from distill_pipeline.ingest.parse_results import LoggedCall
from distill_pipeline.tasks import has_non_sample_records

SHARD_BYTES = 128 << 20
BATCH_BYTES = 8 << 20
_TEXTS = ("purpose", "model_id", "pmc_id", "task_id", "run_id", "timestamp", "finish_reason", "tools", "tool_calls")
_IDS = ("pmc_id", "task_id", "run_id")
SCHEMA = pa.schema(
    {
        "messages": TURNS,
        **dict.fromkeys(_TEXTS, pa.string()),
        "call_index": pa.int64(),
        "token_usage": pa.struct([("input_tokens", pa.int64()), ("output_tokens", pa.int64())]),
        "source_path": pa.string(),
        "source_line": pa.int64(),
    }
)


@dataclass
class _ExportShard:
    source: Path
    name: str
    start: int
    out: Path
    drops_sample: bool
    redactor: Redactor
    first_line: int = 1


def export_records(distill_dir: Path, out: Path, redactor: Redactor, log: LogFunction) -> int:
    """Export the records in `distill_dir` to `out`, and return the number of rows."""
    if distill_dir.resolve().is_relative_to(out.resolve()):
        raise ConfigurationError(f"{out} holds the records themselves. Choose another --out.")
    if out.exists() and not (out / "dataset_info.json").exists() and (out.is_file() or any(out.iterdir())):
        raise ConfigurationError(f"{out} exists and is no earlier export. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as temporary:
        directory = Path(temporary).absolute() / "dataset"
        directory.mkdir()
        shards: list[_ExportShard] = []
        paths = sorted(distill_dir.glob("*.ndjson"))
        drops_sample = has_non_sample_records(distill_dir)
        size = sum(path.stat().st_size for path in paths)
        for path in paths:
            starts = range(0, path.stat().st_size, SHARD_BYTES)
            own = [
                _ExportShard(
                    path.absolute(), str(path), start, directory / f"data-{index:05}.arrow", drops_sample, redactor
                )
                for index, start in enumerate(starts, len(shards))
            ]
            counts = map_in_processes(_count_lines, own[:-1], "Counting lines", log, size)
            for shard, first_line in zip(own, accumulate(counts, initial=1), strict=False):
                shard.first_line = first_line
            shards += own
        total, files = 0, []
        for shard, (rows, problems) in zip(
            shards, map_in_processes(_write_shard, shards, "Exporting", log, size), strict=True
        ):
            total += rows
            files += [shard.out.name] if rows else []
            for problem in problems:
                log(problem)
            if not rows:
                shard.out.unlink()
        if not total:
            raise InputError(f"There are no records in {distill_dir}/*.ndjson. Run `agent --distill` first.")
        _write_index(directory, files)
        if out.exists():
            shutil.move(out, Path(temporary) / "replaced")
        directory.rename(out)
    return total


def _count_lines(shard: _ExportShard) -> int:
    with shard.source.open("rb") as file:
        return sum(1 for _ in read_lines_in_range(file, shard.start, shard.start + SHARD_BYTES))


def _write_shard(shard: _ExportShard) -> tuple[int, list[str]]:
    total, size, problems, redactor = 0, 0, [], shard.redactor
    rows: list[dict[str, Any]] = []
    public_id, decoder = lru_cache(maxsize=1024)(redactor.redact_id), RecordDecoder()
    with pa.ipc.new_stream(str(shard.out), SCHEMA) as writer, shard.source.open("rb", buffering=1 << 18) as file:

        def flush() -> int:
            writer.write_table(to_arrow_table(redactor.redact(rows), SCHEMA))
            return len(rows)

        lines = read_lines_in_range(file, shard.start, shard.start + SHARD_BYTES)
        for number, (_, line) in enumerate(lines, shard.first_line):
            try:
                if not line.isspace() and (row := _build_row(line, decoder, shard.drops_sample)):
                    ids = {name: public_id(row[name]) for name in _IDS}
                    rows.append(row | ids | {"source_path": shard.name, "source_line": number})
                    size += len(line)
            except SHAPE_ERRORS as error:
                problems.append(f"Skipped {shard.name}, line {number}: {to_invalid_line_error(error)}")
            if size > BATCH_BYTES:
                total, size, rows = total + flush(), 0, []
        return total + flush(), problems


def _build_row(line: bytes, decoder: RecordDecoder, drops_sample: bool) -> dict[str, Any] | None:
    call = decode_line(line, decoder)[0]
    record: RecordLine = decoder.last_record
    if not isinstance(call, LoggedCall) or (record.is_sample and drops_sample):
        return None
    (reply,) = call.reply or []
    reply.parts = [part for part in reply.parts if type(part) is not ToolCall]  # they have a column
    row = {name: str(getattr(record, name) or "") for name in _TEXTS}
    return row | {
        "messages": list(map(to_turn, [*(call.prompt or []), reply])),
        "task_id": record.task_id or row["pmc_id"],
        "call_index": record.call_index,
        "token_usage": msgspec.structs.asdict(record.token_usage or RawUsage()),
    }


def _write_index(directory: Path, files: list[str]) -> None:
    """The two files that `load_from_disk` needs beside the Arrow streams. `save_to_disk` would copy them all again."""
    state: dict[str, Any] = {
        "_data_files": [{"filename": name} for name in files],
        "_fingerprint": compute_digest([str(directory), files])[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    (directory / "state.json").write_text(json.dumps(state, indent=2))
    (directory / "dataset_info.json").write_text("{}")
