"""The formats of other tools' logs. A new one is a module here, and a line in FORMATS."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats import (
    atif,
    batches,
    call_logs,
    chat,
    claude_code,
    cline,
    codex,
    hermes,
    inspect_ai,
    langfuse,
    langsmith,
    mini_swe_agent,
    opencode,
    pi,
    records,
    responses,
    spans,
    swe_agent,
    verifiers,
)
from distill_pipeline.ingest.formats.records.decoder import RecordDecoder
from distill_pipeline.ingest.parse_results import ParseResult

SessionReader = Callable[[Iterator[tuple[int, bytes]], Source], Iterable[ParseResult]]


@dataclass(frozen=True)
class Format:
    """A format has either `read_record` or `read_session`. Both receive a Source whose `path` is the file's."""

    title: str
    matches_record: Callable[[dict[str, Any]], bool] = lambda _: False  # for any one of a file's first records
    read_record: Callable[[Any, Source], Iterable[ParseResult]] | None = None  # if each record is independent
    read_session: SessionReader | None = None  # if all lines of a file are one log
    matches_list: Callable[[list[Any]], bool] = lambda _: False  # like `matches_record`, for a record that is a list
    # The logs that belong to a file, for a source that names that file alone.
    related_files: Callable[[Path], Iterable[Path]] = lambda _: ()
    # The files beside a log that are no logs themselves. If one changes, the log is parsed again.
    companion_files: Callable[[Path], Iterable[Path]] = lambda _: ()
    # Returns the function that decodes the lines of one chunk for `read_record`.
    create_decoder: Callable[[], Callable[[bytes], Any]] = lambda: msgspec.json.Decoder().decode
    is_rotated: bool = False  # its tools delete old files, so `keep_deleted` defaults to true


# By the name that `format` takes, in the order in which they are tried.
FORMATS = {
    records.FORMAT_NAME: Format(
        "state directories", records.matches_record, records.read, create_decoder=RecordDecoder
    ),
    "claude-code": Format(
        "Claude Code",
        claude_code.matches_record,
        None,
        claude_code.read,
        related_files=claude_code.get_sub_agent_files,
        is_rotated=True,
    ),
    "codex": Format("Codex", codex.matches_record, None, codex.read, is_rotated=True),
    "pi": Format("pi", pi.matches_record, None, pi.read, is_rotated=True),
    "opencode": Format("opencode", opencode.matches_record, opencode.read),
    "cline": Format(
        "Cline",
        read_record=cline.read,
        companion_files=cline.get_task_files,
        matches_list=cline.matches_messages,
        is_rotated=True,
    ),
    "swe-agent": Format("SWE-agent", swe_agent.matches_record, swe_agent.read),
    "mini-swe-agent": Format("mini-swe-agent", mini_swe_agent.matches_record, mini_swe_agent.read),
    "hermes": Format("Hermes Agent", hermes.matches_record, hermes.read),
    "atif": Format(
        "Harbor's ATIF",
        atif.matches_record,
        atif.read,
        related_files=atif.get_referenced_files,
        companion_files=atif.get_result_files,
    ),
    "inspect": Format("Inspect", inspect_ai.matches_record, inspect_ai.read),
    "langfuse": Format("Langfuse", langfuse.matches_record, langfuse.read),
    "langsmith": Format("LangSmith", langsmith.matches_record, langsmith.read),
    "spans": Format("OpenInference, OpenTelemetry and MLflow spans", spans.matches_record, spans.read, is_rotated=True),
    "batch": Format("Batch files", batches.matches_record, batches.read),
    "responses": Format("Responses API rollouts", responses.matches_record, responses.read),
    "calls": Format("call logs", call_logs.matches_record, call_logs.read, is_rotated=True),
    "verifiers": Format("verifiers results", verifiers.matches_record, verifiers.read),
    "chat": Format(
        "chat traces", chat.matches_record, chat.read, matches_list=lambda _: True, create_decoder=lambda: chat.decode
    ),
}
