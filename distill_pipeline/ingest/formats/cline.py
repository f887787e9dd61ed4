"""Cline's `api_conversation_history.json`: a list of Anthropic messages. Tool results may be text blocks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Text
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.chat import build_conversation
from distill_pipeline.ingest.lines import decode_line
from distill_pipeline.ingest.parse_results import ParseResult

_FILE_NAME = "api_conversation_history.json"
_TRUNCATION = ContextGap("a history that Cline truncated (conversationHistoryDeletedRange)")


def matches_messages(messages: list[Any]) -> bool:
    texts = [str(get_first_nonempty(block, "text")) for block in messages[0]["content"]]
    return texts[0].startswith("<task>") and any(text.startswith("<environment_details>") for text in texts)


def get_task_files(path: Path) -> list[Path]:
    """Return the other files of the task's directory. None of them is a log of its own."""
    names = ("ui_messages.json", "task_metadata.json", "context_history.json", "settings.json")
    return [path.with_name(name) for name in names] if path.name == _FILE_NAME else []


def read(messages: list[dict[str, Any]], source: Source) -> Iterator[ParseResult]:
    replies = [message for message in messages if message["role"] == "assistant"]
    if (index := _find_truncation(source.path)) is not None:
        messages = [*messages[:index], {"role": "user", "content": [_TRUNCATION]}, *messages[index:]]
    conversation = build_conversation(messages, messages, source)
    metadata = conversation.metadata
    metadata.model_id = str(get_first_nonempty(replies[-1].get("modelInfo"), "modelId") or "")
    counts = [get_first_nonempty(reply.get("metrics"), "tokens") or {} for reply in replies]
    metadata.input_tokens = sum_token_counts(*(count.get(key) for count in counts for key in ("prompt", "cached")))
    metadata.output_tokens = sum_token_counts(*(count.get("completion") for count in counts))
    # The other blocks of the first turn hold the time and the open files, which would make each task unique.
    if type(task := conversation.trajectory.messages[0].parts[0]) is Text:
        conversation.opening = [Message("user", [task])]
    yield conversation


def _find_truncation(path: Path) -> int | None:
    """Return the index of the first message that was written after Cline stopped sending the whole history."""
    for events_path in get_task_files(path)[:1]:
        for event in decode_line(events_path.read_bytes())[0] if events_path.is_file() else []:
            if event.get("conversationHistoryDeletedRange"):
                return max(int(event.get("conversationHistoryIndex") or 0), 0)
    return None
