"""Parse the body of a request or a response of any supported model API."""

import re
from typing import Any

import msgspec

from distill_pipeline.core.messages.apis import anthropic, langchain, parts, pydantic_ai, responses
from distill_pipeline.core.messages.apis.chat import get_finish_reason, read_message, read_system_content
from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.apis.usage import parse_usage
from distill_pipeline.core.messages.gaps import build_gap_message, find_unknown_field
from distill_pipeline.core.messages.parsing import is_complete_finish_reason
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Text, ToolSchema

_OTHER_KEYS = frozenset({"parts", "additional_kwargs", "invalid_tool_calls"})  # a plain chat message has none
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction", "system_prompt")
_TOKEN_LIMIT_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
# The fields of a request that are parsed, or that hold text which the model does not see.
REQUEST_FIELDS = frozenset(
    {*_SYSTEM_KEYS, "messages", "input", "contents", "tools", "functions", "previous_response_id", "conversation"}
    | {"stop", "stop_sequences", "user", "text", "prediction", "context_management", "include", "extra_body", "kwargs"}
    | {
        "proxy_server_request",
        "secret_fields",
        "previous_models",
        "litellm_logging_obj",
        "guided_json",
        "structured_outputs",
    }
)
# A JSON object with one of these fields is a response envelope, and not a reply that the model wrote as JSON.
_ENVELOPE_FIELD = re.compile(
    r"error|object|role|parts|choices|candidates|generations|usage.*|(?:finish|stop|done)_?[rR]eason|\w+_tokens"
)


# Likewise for an event stream, the repr of a response object, and a response whose JSON is truncated.
_ENVELOPE_TEXT = re.compile(
    r"(?:event: \S+\s+)?data: \{|[A-Z]\w+\((?:id|content|role|choices)="
    r"|\{.{0,300}?[\"'](?:choices|candidates|role)[\"']:"
)


class ParsedRequest(msgspec.Struct):
    """What a request shows to the model."""

    messages: list[Message]
    tools: list[ToolSchema] = []
    model_id: str = ""
    previous_response_id: str = ""  # if set, `messages` holds only what follows that response
    max_output_tokens: int = 0


class ParsedResponse(msgspec.Struct):
    """The first choice of a response. It has several `messages` if the provider ran tools itself."""

    messages: list[Message]
    model_id: str = ""
    response_id: str = ""
    finish_reason: str = ""  # as the provider wrote it, or "error"
    refusal: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0


def parse_request(body: Any) -> ParsedRequest | None:
    """Parse a request `body`, decoded or as JSON text. Return None if it holds no messages."""
    body = decode_embedded_json(body)
    fields = body if isinstance(body, dict) else {"messages": body}
    raw = [fields] if "role" in fields else get_first_nonempty(fields, "messages", "input", "contents")
    raw = decode_embedded_json(raw)
    raw = [raw] if isinstance(raw, str) else raw
    if not isinstance(raw, list):
        return None
    raw = raw[0] if len(raw) == 1 and isinstance(raw[0], list) else raw  # LangChain's batch of one
    schemas = [message["content"] for message in raw if _is_schema(message)]
    messages = read_messages([message for message in raw if not _is_schema(message)] if schemas else raw)
    if "role" not in fields and (gap := find_unknown_field(fields, REQUEST_FIELDS)):
        messages.insert(0, build_gap_message(gap))
    config = get_first_nonempty(fields, "config", "toolConfig")
    insert_system_prompt(
        messages, get_first_nonempty(fields, *_SYSTEM_KEYS) or get_first_nonempty(config, *_SYSTEM_KEYS)
    )
    tools = get_first_nonempty(fields, "tools", "functions") or get_first_nonempty(config, "tools") or schemas
    previous_response_id = get_first_nonempty(fields, "previous_response_id", "conversation")
    item_tools = responses.get_item_tools(raw)
    return ParsedRequest(
        messages,
        [*read_schemas(tools), *read_schemas(item_tools)] if item_tools else read_schemas(tools),
        str(fields.get("model") or ""),
        str(previous_response_id or ""),
        get_token_limit(fields),
    )


def get_token_limit(options: Any) -> int:
    """Return the limit on output tokens in the `options` of a request, or 0."""
    config = get_first_nonempty(options, "config", "generationConfig", "inferenceConfig")
    limit = get_first_nonempty(options, *_TOKEN_LIMIT_KEYS) or get_first_nonempty(config, *_TOKEN_LIMIT_KEYS)
    return int(limit) if str(limit).isdecimal() else 0


def parse_response(body: Any) -> ParsedResponse | None:
    """Parse a response `body`, decoded or as JSON text. Return None if it is no response of a known API."""
    raw, finish_reason = _find_reply(fields := decode_embedded_json(body))
    if raw is None and isinstance(body, str) and not _is_envelope(fields):
        raw = [{"role": "assistant", "content": body}]  # the reply's text, which may be JSON itself
    if raw is None:
        return None
    messages = read_messages(raw) or [Message("assistant", [])]
    for message in messages:
        if message.parts and type(message.parts[0]) is ContextGap:  # the model wrote whatever this stands for
            message.role = "assistant"
    if messages[0].role != "assistant":
        return None
    apply_finish_reason(messages, finish_reason)
    return ParsedResponse(
        messages,
        str(get_first_nonempty(fields, "model", "modelVersion") or ""),
        str(get_first_nonempty(fields, "id", "responseId") or ""),
        str(finish_reason or ""),
        _find_refusal(raw),
        *parse_usage(get_first_nonempty(fields, "usage", "usageMetadata", "usage_metadata")),
    )


def insert_system_prompt(messages: list[Message] | None, system: Any) -> None:
    """Insert the separately sent `system` prompt, unless a tracer already put it at the start of `messages`."""
    if system and messages:
        fields = system if isinstance(system, dict) else {"content": system}
        text = Message("system", read_system_content(parts.convert_parts(fields).get("content"))).text
        if text and (messages[0].role != "system" or messages[0].text != text):
            messages.insert(0, Message("system", [Text(text)]))


def apply_finish_reason(reply: list[Message] | None, finish_reason: Any) -> None:
    """Mark the last assistant message of `reply` as cut off, unless `finish_reason` is a complete one."""
    if reply and not is_complete_finish_reason(finish_reason):
        next(message for message in reversed(reply) if message.role == "assistant").is_cut_off = True


def read_messages(raw_messages: list[Any]) -> list[Message]:
    """Parse a list that may mix strings, Responses items and the messages of any supported framework."""
    if raw_messages and pydantic_ai.is_message(raw_messages[0]):
        return list(map(read_message, pydantic_ai.to_chat_messages(raw_messages)))
    parser = responses.ItemParser()
    messages = parser.messages
    for raw in raw_messages:
        if isinstance(raw, str):
            messages.append(Message("user", [Text(raw)]))
        elif "type" in raw and responses.is_item(raw):
            parser.add_fields(raw)
        elif "from" in raw or ("role" in raw and type(raw.get("content")) is not list and _OTHER_KEYS.isdisjoint(raw)):
            messages.append(read_message(raw))
        else:
            turns = anthropic.split_server_tool_turns(parts.convert_parts(langchain.to_chat_message(raw)))
            messages += map(read_message, turns)
    return messages


def _find_reply(body: Any) -> tuple[list[Any] | None, Any]:
    """Return the messages or items of the first choice in `body`, and its finish reason."""
    match body:
        case {"choices": [{"message": dict()} | {"error": dict() | str()} as choice, *_]}:
            message = choice.get("message") or {}
            reason = "error" if choice.get("error") or body.get("error") else get_finish_reason(choice)
            refusal = {"content": message["refusal"]} if message.get("refusal") and not message.get("content") else {}
            return [message | refusal | {"role": "assistant"}], reason
        case {
            "generations": [[{"message": dict(message)} as choice, *_], *_] | [{"message": dict(message)} as choice, *_]
        }:
            reasons = (choice.get("generation_info"), langchain.to_chat_message(message).get("response_metadata"))
            return [message], next(
                filter(None, (get_first_nonempty(fields, "finish_reason", "stop_reason") for fields in reasons)), None
            )
        case {"candidates": [{"content": dict(message)} as choice, *_]}:
            return [message | {"role": "assistant"}], get_first_nonempty(choice, "finishReason", "finish_reason")
        case {"content": {"parts": list()} as message}:  # Google's ADK
            return [message | {"role": "assistant"}], body.get("error_code") or get_finish_reason(body)
        case dict() if responses.is_item(body):
            return [body], None
        case {"output": {"message": dict(message)}}:
            return [message], body.get("stopReason")
        case {"output": [dict(), *_] as items} | {"object": "response", "output": [] as items}:
            return items, get_first_nonempty(body.get("incomplete_details"), "reason") or body.get("status")
        case {"role": str()} | {"lc": _} | {"type": "ai"}:
            return [body], get_finish_reason(body)
        case {"messages": [*_, dict(message)]} | {"message": dict(message)}:
            return [message], body.get("done_reason")
        case {"tool_calls": [_, *_]} | {"toolCalls": [_, *_]}:
            return _find_reply([body.get("content") or "", *get_first_nonempty(body, "tool_calls", "toolCalls")])
        case [*items] if any(map(responses.is_item, items)):
            return items, None
        case [{"role": str()} | {"lc": _} as message, *_]:
            return [message], None
        case [{"type": str()} | {"text": str()} | {"toolUse": _}, *_] | [{"toolName": _}, *_] | [str(), dict(), *_]:
            return [{"role": "assistant", "content": list(map(_to_block, body))}], None
    return None, None


def _find_refusal(raw_messages: list[Any]) -> str:
    for message in raw_messages:
        content = get_first_nonempty(message, "content")
        blocks = content if isinstance(content, list) else []
        for fields in (message, get_first_nonempty(message, "provider_specific_fields"), *blocks):
            if refusal := get_first_nonempty(fields, "refusal"):
                return str(refusal)
    return ""


def _is_envelope(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_ENVELOPE_TEXT.match(value))
    return isinstance(value, dict) and any(_ENVELOPE_FIELD.fullmatch(key) for key, item in value.items() if item)


def _to_block(value: Any) -> Any:
    if isinstance(value, dict) and "toolName" in value:
        return value | {"type": "tool-call"}
    is_call = isinstance(value, dict) and ("function" in value or ("name" in value and "type" not in value))
    return value | {"type": "tool_call"} if is_call else value


def _is_schema(message: Any) -> bool:
    """Return whether `message` is a tool schema, which Langfuse's LangChain handler appends as a `tool` message."""
    if not isinstance(message, dict) or message.get("role") != "tool" or message.get("tool_call_id"):
        return False
    content = message.get("content")
    return isinstance(content, dict) and bool({"function", "input_schema", "parameters"} & content.keys())
