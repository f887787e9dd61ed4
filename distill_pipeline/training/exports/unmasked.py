"""Convert rows for a trainer that puts loss on every assistant turn."""

import json
from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.rendering import to_turn, to_turns
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.configs.tools import encode_tool_arguments, to_native_message


def to_unmasked_rows(row: Row) -> Iterator[Row]:
    """Yield `row` with each non-target reply and its tool results moved into the user turn, which gets no loss."""
    if "messages" not in row:
        yield row
        return
    messages: list[dict[str, Any]] = []
    is_context = False
    for turn, is_target in zip(row["messages"], row["is_target"], strict=True):
        if turn["role"] == "assistant" and (is_context := not is_target):
            reply = to_turn(to_native_message(turn))["content"] if "tools" in row else turn["content"]
            turn = {"role": "user", "content": f"<earlier_reply>\n{reply}\n</earlier_reply>"}
        elif turn["role"] == "tool" and is_context:
            (turn,) = to_turns([to_native_message(turn)], [])
        if messages and turn["role"] == messages[-1]["role"] == "user":
            turn = {"role": "user", "content": f"{messages.pop()['content']}\n{turn['content']}"}
        messages.append(turn)
    if "tools" in row:  # datasets before 4.8 gives each object the keys of all others, as nulls
        messages = list(map(encode_tool_arguments, messages))
        row = row | {"tools": json.dumps(row["tools"], ensure_ascii=False)}
    yield row | {"messages": messages, "is_target": [turn["role"] == "assistant" for turn in messages]}
