"""Convert rows to `input_ids` and `labels`, with loss on the targets only."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

from distill_pipeline.core.messages.trajectory import Message, Part, Reasoning, Text, ToolCall, ToolResult, ToolSchema
from distill_pipeline.core.storage import LogFunction
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.configs.tools import to_native_message
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.training.exports.chat_template import (
    REASONING_FIELDS,
    ChatTemplateError,
    ChatTemplateOptions,
    ReasoningLostError,
    RenderedText,
)

NO_LOSS = -100


class RowTokenizer:
    def __init__(self, tokenizer: Any, log: LogFunction) -> None:
        self._tokenizer = tokenizer
        self._log = cache(log)  # logs each distinct message once
        self._get_options = cache(self._find_options)

    def __call__(self, row: Row) -> Iterator[Row]:
        if "chosen" in row or "label" in row:
            raise ConfigurationError("Trainers tokenize dpo and kto themselves. Export them without a tokenizer.")
        turns = row.get("messages") or row["prompt"] + row["completion"]
        messages = list(map(to_native_message, turns))
        for message, is_target in zip(messages, row.get("is_target") or [False] * len(turns), strict=True):
            message.is_masked = not is_target
        messages[-1].is_masked = False
        has_reasoning = any(message.reasoning for message in messages)
        try:
            options = self._get_options("tools" in row, messages[0].role == "system", has_reasoning)
            texts = options.render(messages, row.get("tools", []))
        except ChatTemplateError as error:
            advice = "Set keep_reasoning = false, or choose" if isinstance(error, ReasoningLostError) else "Choose"
            raise ConfigurationError(
                f"Run {row['run_id']}: the chat template of {self._tokenizer.name_or_path} {error}. "
                f"{advice} another model, or export `sft`, whose turns are plain text."
            ) from None
        return map(self._tokenize, texts)

    def _tokenize(self, rendered: RenderedText) -> Row:
        encoded = self._tokenizer(rendered.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        labels, spans = [], rendered.target_spans[::-1]
        for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            while len(spans) > 1 and start >= spans[-1][1]:
                spans.pop()
            labels.append(token if end > spans[-1][0] else NO_LOSS)
        return {"input_ids": encoded["input_ids"], "attention_mask": [1] * len(labels), "labels": labels}

    def _find_options(self, has_tools: bool, has_system: bool, has_reasoning: bool) -> ChatTemplateOptions:
        """Return the first options that render a probe conversation without loss, so that similar rows match."""
        errors = []
        for values in product([True, False][not has_tools :], [True, False], REASONING_FIELDS):
            options = ChatTemplateOptions(self._tokenizer, *values)
            try:
                options.render(*_build_probe_conversation(has_tools, has_system, has_reasoning))
            except ChatTemplateError as error:
                errors.append(error)
                continue
            if has_tools and not options.has_tools:
                self._log("The chat template cannot render these tool calls, so they are text, as in `sft`.")
            if not options.has_system:
                self._log(
                    "The chat template loses the system prompt, so it opens the first user turn. Serve it so too."
                )
            return options
        raise errors[-1]


def _build_probe_conversation(
    has_tools: bool, has_system: bool, has_reasoning: bool
) -> tuple[list[Message], list[ToolSchema]]:
    def make_reply(number: int, *calls: Part) -> Message:
        return Message(
            "assistant", [*[Reasoning(f"thought-{number}")] * has_reasoning, Text(f"reply-{number}"), *calls]
        )

    messages = [*[Message("system", [Text("rules-0")])] * has_system, Message("user", [Text("question-1")])]
    if has_tools:
        messages.append(make_reply(1, *(ToolCall(name, "look_up", {"word": f"word-{name}"}) for name in "ab")))
        messages += [Message("tool", [ToolResult(name, f"result-{name}")]) for name in "ab"]
    messages += [make_reply(2), Message("user", [Text("question-3")]), make_reply(3)]
    parameters = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
    function = {"name": "look_up", "description": "Looks it up.", "parameters": parameters | {"required": ["word"]}}
    return messages, [{"type": "function", "function": function}] * has_tools
