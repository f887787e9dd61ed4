"""Convert rows to OpenAI's fine-tuning format, which other providers accept too."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.rendering import to_turn
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.configs.tools import encode_tool_arguments, to_native_message
from distill_pipeline.errors import ConfigurationError


def to_openai_rows(row: Row) -> Iterator[Row]:
    """Yield `row` with only the keys that providers accept. A reply that is not a target gets `weight: 0`."""
    if "label" in row:
        raise ConfigurationError("OpenAI's fine-tuning format does not support kto. Export it without --openai.")
    if "chosen" in row:
        yield {
            "input": {"messages": row["prompt"]},
            "preferred_output": row["chosen"],
            "non_preferred_output": row["rejected"],
        }
        return
    if "completion" in row:
        row = {"messages": row["prompt"] + row["completion"], "is_target": [False] * len(row["prompt"]) + [True]}
    messages = list(map(_to_openai_turn, row["messages"], row["is_target"], strict=True))
    yield {"messages": messages} | ({"tools": row["tools"]} if row.get("tools") else {})


def _to_openai_turn(turn: dict[str, Any], is_target: bool) -> dict[str, Any]:
    converted: dict[str, Any] = {key: turn[key] for key in ("role", "content", "tool_call_id") if key in turn}
    if "reasoning_content" in turn:
        converted["content"] = to_turn(to_native_message(turn | {"tool_calls": []}))["content"]
    if "tool_calls" in turn:
        converted |= {"content": converted["content"] or None, "tool_calls": encode_tool_arguments(turn)["tool_calls"]}
    return converted | ({"weight": 0} if turn["role"] == "assistant" and not is_target else {})
