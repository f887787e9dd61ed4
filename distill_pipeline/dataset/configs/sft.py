"""Whole conversations as plain text, which every chat template renders."""

from collections.abc import Iterator

from distill_pipeline.core.messages.rendering import truncate_after_last_reply
from distill_pipeline.dataset.configs.config import (
    CONVERSATION_COLUMNS,
    DatasetConfig,
    Row,
    SelectedRun,
    build_conversation_row,
)


def _build_rows(selected: SelectedRun) -> Iterator[Row]:
    for run in selected.run.conversations:
        if messages := truncate_after_last_reply(run.messages, must_be_target=True):
            yield build_conversation_row(messages, run.tools, run.origin.line)


CONFIG = DatasetConfig("sft", "one conversation of a passed run", CONVERSATION_COLUMNS, ("kept",), _build_rows)
JUDGE = DatasetConfig("judge", "one call of the judge", CONVERSATION_COLUMNS, ("judge",), _build_rows)
REFLEXION = DatasetConfig("reflexion", "one revision that passed", CONVERSATION_COLUMNS, ("reflexion",), _build_rows)
