"""Fill a LoggedCall from the request and response bodies that a log holds."""

import re
from typing import Any

from distill_pipeline.core.messages.apis.bodies import (
    REQUEST_FIELDS,
    apply_finish_reason,
    get_token_limit,
    insert_system_prompt,
    parse_request,
    parse_response,
)
from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.apis.usage import parse_usage
from distill_pipeline.core.messages.gaps import find_context_beside
from distill_pipeline.core.messages.trajectory import ContextGap, Media, Message, ToolCall
from distill_pipeline.ingest.parse_results import (
    FAILED_CALLS,
    WITHOUT_CONTENT,
    LoggedCall,
    SkippedItems,
    parse_timestamp,
)

NOT_CHAT = "calls that are no chat, such as embeddings"
TRUNCATED = "calls whose text the logger truncated"
# The placeholders that gateways and tracers write for redacted or truncated text.
_REDACTION_MARKS = ("redacted-by-litellm", "__REDACTED__")
_TRUNCATION_MARK = re.compile(
    r"litellm_truncated|truncated by litellm|\.\.\. \(truncated \d+ chars\)|<truncated due to size|\[TRUNCATED: Field"
)


def add_request(call: LoggedCall, body: Any) -> None:
    """Set the prompt and tools of `call`. The prompt stays None if `body` holds no messages."""
    if request := parse_request(body):
        call.prompt, call.tools = request.messages, request.tools or call.tools
        call.previous_response_id = request.previous_response_id
        call.max_output_tokens = request.max_output_tokens or call.max_output_tokens
        call.metadata.model_id = call.metadata.model_id or request.model_id


def add_flat_request(call: LoggedCall, record: dict[str, Any]) -> None:
    """Like `add_request`, for a `record` that holds the fields of a request among fields of its own."""
    add_request(call, {name: record[name] for name in record.keys() & {*REQUEST_FIELDS, "model"}})
    add_options(call, record)
    if call.prompt and (part := find_context_beside(record, REQUEST_FIELDS, [call.prompt])):
        call.prompt.insert(0, Message("user", [part]))


def add_options(call: LoggedCall, options: Any) -> None:
    """Set what `call` lacks from the request `options` that a tracer logs apart from the messages."""
    options = decode_embedded_json(options)
    call.tools = call.tools or read_schemas(get_first_nonempty(options, "tools", "functions"))
    call.max_output_tokens = call.max_output_tokens or get_token_limit(options)
    previous_response_id = get_first_nonempty(options, "previous_response_id", "conversation")
    call.previous_response_id = call.previous_response_id or str(previous_response_id or "")


def add_response(call: LoggedCall, body: Any) -> None:
    """Set the reply of `call`. It stays None if `body` is empty, and is a ContextGap if its shape is unknown."""
    fields, metadata = decode_embedded_json(body), call.metadata
    if not (response := parse_response(body)):
        if fields:
            names = (
                ", ".join(name[:20] for name in list(fields)[:4]) if isinstance(fields, dict) else type(fields).__name__
            )
            call.reply = [Message("assistant", [ContextGap(f"an unknown reply shape ({names})")])]
        return
    call.reply, call.response_id = response.messages, response.response_id or call.response_id
    metadata.model_id = response.model_id or metadata.model_id
    metadata.time = metadata.time or parse_timestamp(get_first_nonempty(fields, "created", "created_at"))
    metadata.input_tokens = response.input_tokens or metadata.input_tokens
    metadata.output_tokens = response.output_tokens or metadata.output_tokens
    if get_first_nonempty(fields, "object") == "response":  # it repeats fields that tracers omit from the request
        insert_system_prompt(call.prompt, isinstance(fields.get("instructions"), str) and fields["instructions"])
        add_options(call, fields)


def add_usage(call: LoggedCall, usage: Any) -> None:
    """Set the token counts of `call` that `usage` holds."""
    input_tokens, output_tokens, *_ = parse_usage(usage)
    call.metadata.input_tokens = input_tokens or call.metadata.input_tokens
    call.metadata.output_tokens = output_tokens or call.metadata.output_tokens


def validate_call(call: LoggedCall, has_failed: Any = False) -> LoggedCall | SkippedItems:
    """Return `call` if it is usable, else the reason why it is skipped. A reply at the token limit is cut off."""
    if has_failed:
        return SkippedItems(FAILED_CALLS)
    halves = [half for half in (call.prompt, call.reply) if half]
    if len(halves) < (1 if call.pair_id else 2):
        return SkippedItems(WITHOUT_CONTENT)
    for part in (part for half in halves for message in half for part in message.parts):
        if not isinstance(part, Media):
            text = str(part.arguments) if isinstance(part, ToolCall) else part.text
            if text in _REDACTION_MARKS:
                return SkippedItems(WITHOUT_CONTENT)
            if ("truncated" in text or "TRUNCATED" in text) and _TRUNCATION_MARK.search(text):
                return SkippedItems(TRUNCATED)
    if 0 < call.max_output_tokens == call.metadata.output_tokens:
        apply_finish_reason(call.reply, "length")
    return call
