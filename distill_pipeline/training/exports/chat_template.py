"""Render a conversation with a model's chat template, and verify that no content is lost.

Templates silently drop what they do not support: a system prompt, tool calls, earlier reasoning.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from distill_pipeline.core.messages.rendering import merge_adjacent_messages, to_text_messages, to_turn
from distill_pipeline.core.messages.trajectory import Message, Reasoning, Text, ToolCall, ToolResult, ToolSchema

# The keys from which templates read a turn's reasoning. None stands for inline reasoning in `content`.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", None)


class ChatTemplateError(Exception):
    """The chat template raises, or drops content. The message is a predicate, as in "drops a tool call"."""


class ReasoningLostError(ChatTemplateError):
    """The chat template drops the reasoning of a target."""


@dataclass
class RenderedText:
    text: str
    target_spans: list[tuple[int, int]]  # the character ranges of `text` that get loss


@dataclass(frozen=True)
class ChatTemplateOptions:
    """One way to pass a conversation to the chat template of `tokenizer`."""

    tokenizer: Any
    has_tools: bool
    has_system: bool
    reasoning_field: str | None

    def render(self, messages: list[Message], tools: list[ToolSchema]) -> list[RenderedText]:
        """Render each target after its inference-time prompt. Targets share a text if one prompt extends another."""
        if not self.has_tools:
            messages, tools = to_text_messages(messages, tools), []
        if not self.has_system and messages[0].role == "system":
            messages = merge_adjacent_messages([Message("user", messages[0].parts), *messages[1:]])
        turns, texts = list(self._build_turns(messages)), list[RenderedText]()
        for index in (index for index, message in enumerate(messages) if message.is_target):
            prompt, text = (
                self._apply_template(turns[:index], tools, True),
                self._apply_template(turns[: index + 1], tools, False),
            )
            start = len(commonprefix([prompt, text]))  # noqa: RUF071 (strings, not paths)
            _require_context(messages[:index], tools, text[:start])
            reply = messages[index]
            if not _contains_text(text[start:], reply.reasoning):
                raise ReasoningLostError("drops or changes a reply's reasoning")
            _require_message(reply, text[start:])
            if reply.text.strip() and text.rstrip().endswith(reply.text.strip()):
                text += self.tokenizer.eos_token  # the template ends a turn only by opening the next
            earlier_spans = texts.pop().target_spans if texts and prompt[:start].startswith(texts[-1].text) else []
            texts.append(RenderedText(text, [*earlier_spans, (start, len(text))]))
        return texts

    def _build_turns(self, messages: list[Message]) -> Iterator[dict[str, Any]]:
        # Some templates take only ids of nine letters and digits.
        calls: dict[str, tuple[str, str]] = {}
        count = 0
        for message in messages:
            turn: dict[str, Any] = {"role": message.role, "content": message.text}
            if message.role == "assistant":
                part_types = (Text, *[ToolCall] * (not self.has_tools), *[Reasoning] * (not self.reasoning_field))
                turn |= to_turn(Message("assistant", [part for part in message.parts if isinstance(part, part_types)]))
                if self.reasoning_field and message.reasoning:
                    turn[self.reasoning_field] = message.reasoning
                for call in message.tool_calls if self.has_tools else []:
                    calls[call.id] = f"call{(count := count + 1):05}", call.name
                    function = {"name": call.name, "arguments": call.arguments}
                    turn.setdefault("tool_calls", []).append(
                        {"id": calls[call.id][0], "type": "function", "function": function}
                    )
            elif isinstance(result := next(iter(message.parts), None), ToolResult):
                turn["tool_call_id"], turn["name"] = calls[result.call_id]
            yield turn

    def _apply_template(self, turns: list[dict[str, Any]], tools: list[ToolSchema], is_prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                turns, tools=tools or None, add_generation_prompt=is_prompt, tokenize=False
            )
        except Exception as error:  # a template can raise any exception type
            raise ChatTemplateError(f"raises {type(error).__name__}: {error}") from None


def _require_context(messages: list[Message], tools: list[ToolSchema], text: str) -> None:
    for tool in tools:
        _require_text(str(tool["function"].get("name", "")), "a tool's schema", text)
    for message in messages:
        _require_message(message, text)


def _require_message(message: Message, text: str) -> None:
    _require_text(message.text, f"the text of a turn with the role {message.role}", text)
    for call in message.tool_calls:
        values = call.arguments.values() if isinstance(call.arguments, dict) else [call.arguments]
        for expected_text in [call.name, *(value for value in values if isinstance(value, str))]:
            _require_text(expected_text, "a tool call", text)


def _require_text(expected_text: str, description: str, text: str) -> None:
    if not _contains_text(text, expected_text):
        raise ChatTemplateError(f"drops or changes {description}")


def _contains_text(text: str, expected_text: str) -> bool:
    """Return whether `text` has `expected_text`, either verbatim or JSON-escaped."""
    expected_text = expected_text.strip()
    as_json = (json.dumps(expected_text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))
    return expected_text in text or any(escaped in text for escaped in as_json)
