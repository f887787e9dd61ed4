"""One request to a model, its response, and the stream of events in between."""

import asyncio
import re
import time
import uuid
from contextlib import suppress
from typing import Any

import msgspec
from stringzilla import contains

from distill_pipeline.core.messages.apis.bodies import parse_response
from distill_pipeline.core.messages.rendering import merge_adjacent_messages
from distill_pipeline.core.messages.trajectory import Message
from distill_pipeline.core.records import SMOLAGENTS_API, TokenUsage, to_chat_tool_calls
from distill_pipeline.core.text import to_json
from distill_pipeline.models.errors import ProviderError, get_embedded_status

# For limits before a call, and for replies without usage. It errs on the side of spending less.
BYTES_PER_TOKEN = 3
TOKENS_PER_IMAGE = 1600  # providers count an image by its pixels, and not by its bytes
_BASE64_DATA = re.compile(rb'(?:;base64,|"data":")[A-Za-z0-9+/=]{1000,}')
_REFUSAL_REASONS = ("refusal", "content_filter")


class ModelRequest(msgspec.Struct):
    purpose: str
    body: dict[str, Any]  # in the form of `api`; its `model` is ignored
    teacher: int = 0  # 0 is `model_id`; from 1 on, the `stronger_teachers`
    api: str = SMOLAGENTS_API
    headers: dict[str, str] = {}  # the client's version and beta headers, for a teacher with the same API
    expanded_body: dict[str, Any] | None = None  # of a Responses request, with the history that it refers to
    student_turns: list[dict[str, str]] | None = None  # replaces the prompt and the tools, for a student model


class ModelResponse(msgspec.Struct, kw_only=True):
    content: str = ""  # without the reasoning
    reasoning: str = ""
    is_reasoning_inline: bool = False  # it came in <think> tags, so the server takes it for part of the answer
    tool_calls: list[dict[str, Any]] = []
    finish_reason: str = ""
    refusal: str = ""  # the text with which the model declined the task
    sent: dict[str, Any] = {}  # the request parameters as they were sent, without the prompt and the tools
    # The response in the form of the request's API. It is empty if the fields above no longer match it.
    body: dict[str, Any] = {}
    parsed_messages: list[Message] = []  # the cache of `get_messages`
    stream_tail: bytes | None = None  # the last events of a relayed stream, which wait until the call is recorded

    input_tokens: int = 0
    cached_tokens: int = 0  # the part of input_tokens that was read from the provider's cache
    cache_write_tokens: int = 0  # the part of input_tokens that was written to it
    output_tokens: int = 0  # includes reasoning tokens
    service_tier: str = ""
    usd: float | None = None  # None if the provider reported no cost and the model's prices are unknown

    model_id: str = ""
    call_index: int = -1  # of its record

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.tool_calls)

    @property
    def token_usage(self) -> TokenUsage:
        return TokenUsage(self.input_tokens, self.output_tokens, self.cached_tokens, self.cache_write_tokens)

    def replace_body(self, body: dict[str, Any]) -> None:
        self.body, self.parsed_messages = body, []

    def get_messages(self) -> list[Message]:
        """Return the reply in `body`. It has several messages if the provider ran tools itself."""
        if not self.parsed_messages and (parsed := parse_response(self.body)):
            self.parsed_messages = parsed.messages
        return self.parsed_messages

    def to_chat_completion(self, model_id: str) -> dict[str, Any]:
        """Build a Chat Completions body from the fields."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls, "refusal": self.refusal}
        message = {"role": "assistant", "content": self.content or None}
        finish_reason = "content_filter" if self.refusal else self.finish_reason or "stop"
        choice = {
            "index": 0,
            "message": message | {key: value for key, value in optional.items() if value},
            "finish_reason": "tool_calls" if self.tool_calls and finish_reason == "stop" else finish_reason,
        }
        usage = {"prompt_tokens": self.input_tokens, "completion_tokens": self.output_tokens}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model_id,
            "choices": [choice],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }


def to_model_response(body: dict[str, Any], headers: Any = None) -> ModelResponse:
    """Convert a response `body` of any API. Raise ProviderError if it is an error or holds no reply."""
    if (error := body.get("error")) and not (body.get("choices") or body.get("output")):
        raise ProviderError(to_json(body).decode(), get_embedded_status(error), headers)
    if (parsed := parse_response(body)) is None:
        raise ProviderError(f"The response holds no reply: {to_json(body).decode()}")
    messages = merge_adjacent_messages(parsed.messages)  # a Responses reply is several items
    reply, usage = messages[-1], body.get("usage") or {}
    response = ModelResponse(
        content=reply.text,
        reasoning=reply.reasoning,
        tool_calls=[
            call | {"id": call["id"] or f"call_{index}"}
            for index, call in enumerate(to_chat_tool_calls(reply.tool_calls))
        ],
        finish_reason=parsed.finish_reason,
        body=body,
        parsed_messages=messages,
        input_tokens=parsed.input_tokens,
        cached_tokens=parsed.cached_tokens,
        cache_write_tokens=parsed.cache_write_tokens,
        output_tokens=parsed.output_tokens,
        service_tier=str(body.get("service_tier") or usage.get("service_tier") or ""),
        usd=_get_reported_cost(usage),
    )
    if response.reasoning and (choices := body.get("choices")):
        content = choices[0]["message"].get("content")
        response.is_reasoning_inline = isinstance(content, str) and content != response.content
    if parsed.refusal or parsed.finish_reason.lower() in _REFUSAL_REASONS:
        default = f"The provider ended the reply with '{parsed.finish_reason}'."
        response.refusal = parsed.refusal or response.content or default
        response.content, response.tool_calls, response.finish_reason = "", [], "refusal"
    return response


def estimate_tokens(value: object) -> int:
    text, media_count = to_json(value), 0
    if contains(text, b"base64"):
        text, media_count = _BASE64_DATA.subn(b"", text)
    return len(text) // BYTES_PER_TOKEN + media_count * TOKENS_PER_IMAGE


def _get_reported_cost(usage: dict[str, Any]) -> float | None:
    """Return OpenRouter's `usage.cost`. With the user's own provider key, that is only OpenRouter's fee."""
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost") if usage.get("is_byok") else None
    return sum(cost for cost in (usage.get("cost"), upstream) if isinstance(cost, int | float) and cost > 0) or None


class EventBuffer:
    """The stream events of one call that its clients may already receive."""

    def __init__(self, includes_usage: bool) -> None:
        self.chunks: list[bytes] = []
        self.includes_usage = includes_usage  # whether the client expects a chat chunk with usage and no choices
        self._changed = asyncio.Event()

    def append(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.notify()

    def notify(self) -> None:
        """Wake every current caller of `wait`."""
        self._changed.set()
        self._changed.clear()

    async def wait(self, timeout_seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._changed.wait()
