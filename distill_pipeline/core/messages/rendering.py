"""Messages as chat templates take them: roles in turn, and nothing but `role` and `content`."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from distill_pipeline.core.memo import cache_last_call
from distill_pipeline.core.messages.parsing import split_reasoning
from distill_pipeline.core.messages.trajectory import (
    MEDIA_PLACEHOLDER,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSchema,
    Trajectory,
)
from distill_pipeline.core.text import has_nonportable_number, to_json

Turn = dict[str, str]  # role and content

_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def merge_adjacent_messages(messages: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one message, which is a target only if each of them was."""
    result: list[Message] = []
    role = ""
    for message in messages:
        if message.role == role != "tool":
            before = result[-1]
            result[-1] = Message(
                message.role,
                before.parts + message.parts,
                before.is_masked or message.is_masked,
                before.has_failed or message.has_failed,
                before.is_cut_off or message.is_cut_off,
            )
        else:
            result.append(message)
            role = message.role
    return result


def has_alternating_roles(roles: Sequence[str]) -> bool:
    """A system turn at most, then user and assistant in turn, up to a reply."""
    turns = roles[1:] if roles and roles[0] == "system" else roles
    return bool(turns) and turns == ["user", "assistant"] * (len(turns) // 2)


def enforce_role_alternation(messages: list[Message], tools: list[ToolSchema] | None = None) -> list[Message]:
    """One system turn at most, then a user turn, then roles in turn. `tools` are written into the system turn."""
    if not tools and has_alternating_roles([message.role for message in messages]):
        return messages
    opening = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    head = messages[:opening]
    if tools:
        head.append(Message("system", [Text(_format_tool_schemas(tools))]))
    if opening < len(messages) and messages[opening].role == "assistant":
        head.append(Message("user", []))
    rest = [Message("user", message.parts) if message.role == "system" else message for message in messages[opening:]]
    return merge_adjacent_messages(head + rest)


def to_text_messages(messages: list[Message], tools: list[ToolSchema]) -> list[Message]:
    """For templates that know no tools: schemas and results in the tags that Qwen and Hermes models use."""
    return enforce_role_alternation(
        [_to_user_turn(message) if message.role == "tool" else message for message in messages], tools
    )


def to_turn(message: Message) -> Turn:
    """Reasoning opens the turn, and its calls end it."""
    parts = message.parts
    if len(parts) == 1 and type(parts[0]) is Text:
        return {"role": message.role, "content": parts[0].text}
    texts, thoughts, calls = [], [], []
    for part in parts:  # in one pass, since every reply of every row comes through here
        if isinstance(part, ToolCall):
            fields = _to_template_json({"name": part.name, "arguments": part.arguments})
            calls.append(f"<tool_call>\n{fields}\n</tool_call>")
        elif isinstance(part, Reasoning):
            thoughts += [part.text] if part.text else []
        else:
            texts.append(part.text if isinstance(part, (Text, ToolResult, Image)) else MEDIA_PLACEHOLDER)
    content = "\n".join(texts + calls if len(texts) > 1 or (texts and texts[0]) else calls)
    if thoughts:
        reasoning = "\n\n".join(thoughts)
        content = f"<think>\n{reasoning}\n</think>\n\n{content}"
    return {"role": message.role, "content": content}


def to_turns(messages: list[Message], tools: list[ToolSchema]) -> list[Turn]:
    return list(map(to_turn, to_text_messages(messages, tools)))


def replace_system_turn(turns: list[Turn], text: str) -> list[Turn]:
    """Tool schemas that `enforce_role_alternation` wrote into the system turn stay."""
    has_own = turns[0]["role"] == "system"
    if has_own and turns[0]["content"].endswith("\n</tools>"):
        text += "\n" + "".join(turns[0]["content"].rpartition("<tools>\n")[1:])
    return [{"role": "system", "content": text}, *turns[has_own:]]


def truncate_after_last_reply(messages: list[Message], must_be_target: bool = False) -> list[Message]:
    """What follows the last reply teaches nothing."""
    end = len(messages)
    while end and not (messages[end - 1].is_target if must_be_target else messages[end - 1].role == "assistant"):
        end -= 1
    return messages[:end]


def remove_reasoning(trajectory: Trajectory) -> Trajectory:
    return _map_messages(trajectory, _remove_message_reasoning)


def clear_failures(trajectory: Trajectory) -> Trajectory:
    """Return a copy of `trajectory` in which a failed step is a target unless it is masked."""
    return _map_messages(trajectory, _clear_message_failure)


def _map_messages(trajectory: Trajectory, transform: Callable[[Message], Message]) -> Trajectory:
    return msgspec.structs.replace(
        trajectory,
        messages=list(map(transform, trajectory.messages)),
        children=[_map_messages(child, transform) for child in trajectory.children],
        explicit_calls=trajectory.map_calls(transform, lambda tools: tools),
    )


def _clear_message_failure(message: Message) -> Message:
    return msgspec.structs.replace(message, has_failed=False) if message.has_failed else message


def _remove_message_reasoning(message: Message) -> Message:
    if message.role != "assistant":
        return message
    # A prompt is kept as it was sent, so its past turns may still hold their thoughts as text.
    parts = [
        piece for part in message.parts for piece in (split_reasoning(part.text) if type(part) is Text else [part])
    ]
    return msgspec.structs.replace(message, parts=[part for part in parts if type(part) is not Reasoning])


def _to_template_json(value: Any) -> str:
    """As a template's `tojson` writes it. msgspec is quicker and writes the same, but for some floats."""
    return (
        _encode_json(value) if has_nonportable_number(value) else msgspec.json.format(to_json(value), indent=0).decode()
    )


def _to_user_turn(result: Message) -> Message:
    return Message("user", [Text(f"<tool_response>\n{result.text}\n</tool_response>")])


@cache_last_call
def _format_tool_schemas(tools: list[ToolSchema]) -> str:
    return "\n".join(["<tools>", *map(_to_template_json, tools), "</tools>"])
