"""Preference pairs from two attempts at one task."""

import re
from collections.abc import Iterator

from distill_pipeline.core.messages.rendering import Turn, to_text_messages, to_turn
from distill_pipeline.core.messages.trajectory import Message
from distill_pipeline.core.redaction.grounding import find_placeholders, is_reply_grounded
from distill_pipeline.dataset.configs.config import DatasetConfig, Row, SelectedRun

_CODE_BLOCK = re.compile(r"<code>(.*?)</code>|```\w*\n(.*?)```", re.DOTALL)


def _build_rows(selected: SelectedRun) -> Iterator[Row]:
    """Yield the first turn at which the attempts act differently, if the passed one's is a target."""
    if selected.partner is None:
        return
    prompt: list[Turn] = []
    passed, failed = (to_text_messages(run.messages, run.tools) for run in (selected.partner, selected.run))
    for index, (chosen, rejected) in enumerate(zip(passed, failed, strict=False)):
        if chosen.role != rejected.role:
            return
        if _get_action(chosen) != _get_action(rejected):
            # The prompt has the passed attempt's wording, which may lack a placeholder that the other one had seen.
            placeholders = find_placeholders(to_turn(rejected)["content"])
            if (
                chosen.is_target
                and not rejected.is_masked
                and is_reply_grounded(rejected, passed[:index], [], placeholders)
            ):
                pair = {"prompt": prompt, "chosen": [to_turn(chosen)], "rejected": [to_turn(rejected)]}
                yield pair | {"source_line": selected.run.origin.line}
            return
        prompt.append(to_turn(chosen))


def _get_action(message: Message) -> object:
    """Return what a turn does. A reply's wording around its tool calls or its code is not part of that."""
    if calls := message.tool_calls:
        return [(call.name, call.arguments) for call in calls]
    blocks = _CODE_BLOCK.findall(message.text) if message.role == "assistant" else []
    return [(tagged or fenced).strip() for tagged, fenced in blocks] or message.text.strip()


CONFIG = DatasetConfig(
    "dpo",
    "the turn where a passed and a failed attempt at one task first act differently",
    {"prompt": "turns", "chosen": "turns", "rejected": "turns"},
    ("negative",),
    _build_rows,
    needs_partner=True,
)
