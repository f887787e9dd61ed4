"""Find the replies that would teach a student to invent a placeholder, because their context lacks it."""

from collections.abc import Iterable, Iterator

from distill_pipeline.core.messages.trajectory import Message, ToolSchema
from distill_pipeline.core.redaction.rule import PLACEHOLDER, compile_pattern
from distill_pipeline.core.text import to_json


def find_ungrounded_replies(messages: list[Message], tools: list[ToolSchema], placeholders: Iterable[str]) -> list[int]:
    """Return the indexes of the replies that have one of `placeholders` before `tools` or an earlier message has it.

    Earlier reasoning does not count as context, since many chat templates drop it.
    """
    indexes, unseen = [], set(placeholders) - find_placeholders(to_json(tools).decode())
    for index, message in enumerate(messages):
        if not unseen:
            break
        visible = find_placeholders("\n".join(_list_visible_texts(message)))
        if message.role == "assistant" and not unseen.isdisjoint(visible | find_placeholders(message.reasoning)):
            indexes.append(index)
        unseen -= visible
    return indexes


def is_reply_grounded(reply: Message, prompt: list[Message], tools: list[ToolSchema], placeholders: set[str]) -> bool:
    """Return whether `prompt` or `tools` has each of `placeholders` that `reply` has."""
    used = placeholders & find_placeholders("\n".join([reply.reasoning, *_list_visible_texts(reply)]))
    return not used or len(prompt) not in find_ungrounded_replies([*prompt, reply], tools, used)


def find_placeholders(text: str) -> set[str]:
    return set(compile_pattern(PLACEHOLDER).findall(text))


def _list_visible_texts(message: Message) -> Iterator[str]:
    yield message.text
    for call in message.tool_calls:
        yield f"{call.name} {call.arguments}"
