"""Decide whether a prompt is a recorded one, apart from text that differs between two executions of an agent."""

import re
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from distill_pipeline.core.images.records import remove_recorded_image_ids
from distill_pipeline.core.messages.apis.bodies import parse_response
from distill_pipeline.core.messages.rendering import merge_adjacent_messages
from distill_pipeline.core.records import SMOLAGENTS_API, CallRecord, RecordedMessage

# smolagents prints this set in an order that depends on the process.
_PRINTED_SET = re.compile(r"(?<=Authorized imports are: )\[[^\]]*\]")
_NONDETERMINISTIC_TEXT = re.compile(
    # The id that smolagents gives a call that came as text.
    r"(?:'id': '|Call id: )[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    # The duration and the id that the Codex CLI adds to a command's output.
    r"|(?:Wall time:?|wall_time_seconds\W{2,4}) ?[\d.e-]+|(?:Chunk ID: |chunk_id\W{3,6})\w+"
)
# An attempt's work directory, or one that `tempfile` made.
_WORK_DIRECTORY = re.compile(r"(?<![\w./-])(?:/[\w.@+~-]+)*/(?:work/[0-9a-f]{20}|tmp\w{8})\b")
_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
_TIME = r"(?:(?:T|,? | at )\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?)?"


class Prompt(NamedTuple):
    """All that a model is shown, in the form of a record's keys."""

    purpose: str
    api: str
    tools: str
    messages: list[RecordedMessage]


def has_same_prompt(record: CallRecord, prompt: Prompt) -> bool:
    if (record.purpose, record.api) != (prompt.purpose, prompt.api) or len(record.messages) <= len(prompt.messages):
        return False

    def is_same_text(old: str, new: str) -> bool:
        return old == new or _normalize(old, record) == _normalize(new, record)

    def is_same_message(old: RecordedMessage, new: RecordedMessage) -> bool:
        # A record that lists no image for its placeholders does not say which the model saw.
        has_same_extra = old.extra == new.extra or old.extra == remove_recorded_image_ids(new.extra)
        return old.role == new.role and has_same_extra and is_same_text(old.content, new.content)

    return (
        len(prompt.messages) == _count_prompt_messages(record)
        and (prompt.api == SMOLAGENTS_API or is_same_text(record.tools, prompt.tools))  # its prompt lists the tools
        and all(map(is_same_message, record.messages, prompt.messages, strict=False))
    )


def _count_prompt_messages(record: CallRecord) -> int:
    """A reply has several turns if the provider ran tools within it."""
    response = parse_response(record.response) if record.messages[-2].role == "tool" else None
    return len(record.messages) - (len(merge_adjacent_messages(response.messages)) if response else 1)


def _normalize(text: str, record: CallRecord) -> str:
    days = (date.fromisoformat(record.timestamp[:10]), datetime.now(UTC).date())
    text = _compile_date_pattern(days).sub("", _NONDETERMINISTIC_TEXT.sub("", text))
    if not _WORK_DIRECTORY.search(record.messages[-1].content + record.tool_calls):  # else the reply needs the old one
        text = _WORK_DIRECTORY.sub("", text)
    return _PRINTED_SET.sub(lambda names: str(sorted(names[0][1:-1].split(", "))), text)


@lru_cache(maxsize=16)
def _compile_date_pattern(days: tuple[date, ...]) -> re.Pattern[str]:
    """Match the dates on which the two prompts were sent, in any time zone. Other dates belong to the task."""
    spellings = {
        spelling
        for day in (day + timedelta(offset) for day in days for offset in (-1, 0, 1))
        for spelling in (
            rf"{day.year}[-/]{day:%m}[-/]{day:%d}",
            rf"{day:%b}[a-z]* 0?{day.day},? {day.year}",
            rf"0?{day.day} {day:%b}[a-z]* {day.year}",
            rf"0?{day.month}/0?{day.day}/{day.year}",
            rf"0?{day.day}[./]0?{day.month}[./]{day.year}",
        )
    }
    return re.compile(rf"\b{_WEEKDAY}(?:{'|'.join(sorted(spellings))}){_TIME}")
