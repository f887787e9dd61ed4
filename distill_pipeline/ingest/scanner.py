"""Parse chunks of raw files into the trajectory store. It runs in worker processes."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

from distill_pipeline.core.images.collection import collect_images
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.parquet import encode_table
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.core.storage import StateDirectory, open_private
from distill_pipeline.errors import InputError
from distill_pipeline.ingest import archive
from distill_pipeline.ingest.chunks import Chunk
from distill_pipeline.ingest.containers import open_lines
from distill_pipeline.ingest.detection import UnknownFormatError, detect_file_format, unwrap_records
from distill_pipeline.ingest.formats import FORMATS, Format, records
from distill_pipeline.ingest.fragments import FragmentCollector, FragmentRow, store_fragment
from distill_pipeline.ingest.frames import to_frame
from distill_pipeline.ingest.images import ChunkImageCollector, escape_references
from distill_pipeline.ingest.lines import (
    SHAPE_ERRORS,
    Line,
    decode_line,
    is_blank,
    is_partial_line,
    read_lines_in_range,
    to_invalid_line_error,
)
from distill_pipeline.ingest.outcome_lines import OutcomeLine
from distill_pipeline.ingest.parse_results import (
    WITHOUT_REPLY,
    Conversation,
    InvalidLine,
    LoggedCall,
    ParseResult,
    SkippedItems,
)
from distill_pipeline.ingest.rows import CallRow, ConversationRow, build_call_row, build_conversation_row
from distill_pipeline.ingest.store import PackWriter, create_pack

MAX_SESSION_BYTES = 1 << 30  # all conversations of a session file are in memory at once
TABLES: dict[str, type[msgspec.Struct]] = {
    "conversations": ConversationRow,
    "calls": CallRow,
    "fragments": FragmentRow,
    "outcomes": OutcomeLine,
}


@dataclass
class ScanJob:
    source: Source  # its path is the file's
    root: Path  # the path in `sources` under which the file was found
    kept_image_files: dict[str, str]  # the `image_files` of its stored copy
    input_path: Path  # the file itself, or its copy if it was deleted
    format: str  # empty if it must be detected
    start: int
    stop: int
    size: int  # of the file when this run began; what was appended since is left for the next run


@dataclass
class ScanResult:
    chunk: Chunk
    format: str
    is_appendable: bool = False
    format_error: str = ""


def scan_chunks(working_directory: Path, state: StateDirectory, jobs: list[ScanJob]) -> list[ScanResult]:
    """Write all `jobs` to one pack, with one Parquet file for each table, so that small sources cost few files."""
    os.chdir(working_directory)  # paths are relative to it, and a worker process may be older than this run
    tables: dict[str, list[Any]] = {name: [] for name in TABLES}
    with create_pack(state.trajectories) as writer:
        results = [_ChunkScanner(job, writer, tables).scan(state) for job in jobs]
    for name, rows in tables.items():
        if rows:
            with open(state.trajectories / f"{writer.name}.{name}", "wb", opener=open_private) as file:
                file.write(encode_table(to_frame(rows, TABLES[name]), compression="lz4", statistics=False))
    return results


class _ChunkScanner:
    def __init__(self, job: ScanJob, writer: PackWriter, tables: dict[str, list[Any]]) -> None:
        self._job, self._writer, self._tables = job, writer, tables
        self._chunk = Chunk(job.start, job.start, pack=writer.name)
        self._skipped: Counter[str] = Counter()
        self._collector = FragmentCollector()

    def scan(self, state: StateDirectory) -> ScanResult:
        job, chunk = self._job, self._chunk
        first_rows = {name: len(rows) for name, rows in self._tables.items()}
        root = job.root if job.root != job.source.path and not job.root.is_file() else job.root.parent
        images = ChunkImageCollector(ImageStore(state), chunk, job.source.path, root, job.kept_image_files)
        with open_lines(job.input_path) as file, collect_images(images):
            if is_unpacked := file.name != str(job.input_path):
                job.stop = job.size = file.seek(0, os.SEEK_END)
            try:
                name = job.format or detect_file_format(file, job.source)
            except UnknownFormatError as error:
                return ScanResult(chunk, "", format_error=str(error))
            log_format = FORMATS[name]
            lines = self._read_lines(file, escapes_references=name != records.FORMAT_NAME)  # the recorder has done it
            if log_format.read_session:
                self._scan_session(log_format, lines)
            else:
                self._scan_records(log_format, lines)
            if job.input_path == job.source.path and archive.should_keep(job.source, name):
                chunk.copy_size = archive.write_copy(state.imported, file, chunk)
        chunk.skipped = dict(+self._skipped)
        chunk.row_ranges = {
            table: (first, count) for table, first in first_rows.items() if (count := len(self._tables[table]) - first)
        }
        chunk.invalid_lines.sort()
        return ScanResult(chunk, name, is_appendable=not (is_unpacked or log_format.read_session))

    def _scan_session(self, log_format: Format, lines: Iterator[Line]) -> None:
        assert log_format.read_session
        if self._job.size > MAX_SESSION_BYTES:
            raise InputError(f"{self._job.source.path} is one session of more than {MAX_SESSION_BYTES >> 30} GiB.")
        results = list(log_format.read_session(((number, line) for number, _, line in lines), self._job.source))
        for _ in lines:  # the chunk's hash must cover the lines that the format did not read
            pass
        for result in results:
            try:
                self._add_results([result], 1, 0, self._job.size)
            except SHAPE_ERRORS as error:
                self._add_invalid_line(1, error)

    def _scan_records(self, log_format: Format, lines: Iterator[Line]) -> None:
        read, source, decode = log_format.read_record, self._job.source, log_format.create_decoder()
        assert read
        for number, offset, line in lines:
            try:
                value, is_repaired = decode_line(line, decode)
                for record in unwrap_records(value):
                    if not self._chunk.calls and type(record) is dict:
                        self._chunk.field_names = [name[:40] for name in list(record)[:20] if name.isidentifier()]
                    self._add_results(read(record, source), number, offset, len(line))
            except SHAPE_ERRORS as error:
                self._add_invalid_line(number, error)
            else:
                self._chunk.repaired_lines += is_repaired
        for calls in self._collector.open_fragments.values():
            self._add_fragment(calls)

    def _add_fragment(self, calls: list[LoggedCall]) -> None:
        try:
            row = store_fragment(calls, self._writer)
            row.calls_record = self._writer.add_calls(calls) if row.purpose == "agent" else 0
        except SHAPE_ERRORS as error:
            self._add_invalid_line(calls[-1].line, error)
        else:
            self._tables["fragments"].append(row)
            self._chunk.calls += len(calls)
        self._writer.release_messages()

    def _add_results(self, results: Iterable[ParseResult], number: int, offset: int, size: int) -> None:
        for result in results:
            row: CallRow | ConversationRow
            if type(result) is LoggedCall:
                if result.position:
                    result.line, result.offset, result.size = number, offset, size
                    for calls in self._collector.add_call(result):
                        self._add_fragment(calls)
                    continue
                table, row = "calls", build_call_row(result, self._job.source, self._writer)
            elif type(result) is Conversation:
                if not any(message.role == "assistant" for message in result.trajectory.messages):
                    self._skipped[WITHOUT_REPLY] += 1
                    continue
                table, row = "conversations", build_conversation_row(result, self._job.source, self._writer)
            else:
                if type(result) is OutcomeLine:
                    self._tables["outcomes"].append(result)
                elif type(result) is SkippedItems:
                    self._skipped[result.reason] += result.count
                elif type(result) is InvalidLine:
                    self._chunk.invalid_lines.append((result.line, result.cause))
                continue
            row.line, row.offset, row.size = row.line or number, offset, size
            self._tables[table].append(row)
            self._chunk.calls += 1
            self._writer.release_messages()

    def _add_invalid_line(self, number: int, error: Exception) -> None:
        self._chunk.invalid_lines.append((number, str(to_invalid_line_error(error))))

    def _read_lines(self, file: BinaryIO, escapes_references: bool) -> Iterator[Line]:
        """Yield the complete lines that are not blank, and record in the chunk how far they go."""
        job, chunk, hasher = self._job, self._chunk, xxhash.xxh3_128()
        number, update_hash, size, last_line = 0, hasher.update, job.size, b"\n"
        for offset, line in read_lines_in_range(file, job.start, job.stop):
            end = offset + len(line)
            if end > size or (line[-1] != 10 and is_partial_line(line)):  # it may still be being written
                break
            if not number:
                chunk.start = offset
            number, chunk.end, last_line = number + 1, end, line
            update_hash(line)
            if len(line) > 200 or not is_blank(line):
                yield number, offset, escape_references(line) if escapes_references else line
            else:
                chunk.blank_lines += 1
        chunk.lines, chunk.hash, chunk.is_terminated = number, hasher.hexdigest(), last_line.endswith(b"\n")
