"""OpenInference's attributes, which smolagents' own telemetry and Phoenix write."""

import re
from typing import Any

from distill_pipeline.core.messages.apis.bodies import apply_finish_reason, read_messages
from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.core.messages.trajectory import Reasoning, Text
from distill_pipeline.ingest.formats.attributes import (
    Attributes,
    IncompleteSpanError,
    read_output_messages,
    unflatten_list,
)
from distill_pipeline.ingest.formats.logged_calls import add_options, add_request, add_response
from distill_pipeline.ingest.parse_results import LoggedCall

_FINISH_REASON_IN_REPR = re.compile(r"\(finish_reason='(\w+)'")
_PARSED_PREFIXES = ("message.contents.", "message.tool_calls.", "message.function_call_")


def is_call(attributes: Attributes) -> bool:
    kind = attributes.get("openinference.span.kind")
    has_messages = any(key.startswith("llm.input_messages.") for key in attributes)
    has_other_vocabulary = "gen_ai.input.messages" in attributes and not has_messages
    return (str(kind).upper() == "LLM" and not has_other_vocabulary) if kind else has_messages


def fill_call(call: LoggedCall, attributes: Attributes, _: object) -> None:
    """Fill `call` from the bodies if the span has them, because the flattened messages can omit content."""
    metadata = call.metadata
    metadata.model_id = str(attributes.get("llm.model_name") or "")
    metadata.input_tokens = sum_token_counts(attributes.get("llm.token_count.prompt"))
    metadata.output_tokens = sum_token_counts(attributes.get("llm.token_count.completion"))
    request, response, options = (
        decode_embedded_json(attributes.get(key))
        for key in ("input.value", "output.value", "llm.invocation_parameters")
    )
    _check_length_limit(attributes, request, response)

    if _is_request_body(request):
        add_request(call, request)
    else:
        call.prompt = read_messages(list(map(_to_chat_message, unflatten_list(attributes, "llm.input_messages"))))
    call.tools = call.tools or read_schemas(
        [tool["tool.json_schema"] for tool in unflatten_list(attributes, "llm.tools")]
    )
    add_options(call, options)

    is_responses_body = get_first_nonempty(response, "object") == "response"
    if is_responses_body or get_first_nonempty(response, "choices", "candidates", "stop_reason"):
        add_response(call, response)
    elif outputs := list(map(_to_chat_message, unflatten_list(attributes, "llm.output_messages"))):
        call.reply = read_output_messages(outputs, get_first_nonempty(options, "n", "candidate_count"))
        if get_first_nonempty(response, "raw"):
            _repair_smolagents_reply(call, response)
    apply_finish_reason(call.reply, attributes.get("llm.finish_reason"))


def _check_length_limit(attributes: Attributes, *bodies: Any) -> None:
    """Raise if a message has the length of a body whose JSON was truncated, which is the exporter's limit."""
    limits = {len(body) for body in bodies if isinstance(body, str) and body.startswith(('{"', '[{"'))}
    texts = (value for key, value in attributes.items() if "_messages." in key and isinstance(value, str))
    if limits and any(len(text) in limits and text not in bodies for text in texts):
        raise IncompleteSpanError


def _is_request_body(request: Any) -> bool:
    messages = get_first_nonempty(request, "messages", "input") if get_first_nonempty(request, "model") else None
    return isinstance(messages, list) and all(isinstance(message, dict) for message in messages)


def _to_chat_message(fields: Attributes) -> dict[str, Any]:
    blocks = [
        {"type": block.get("message_content.type"), "text": block.get("message_content.text")}
        | ({"image_url": url} if (url := block.get("message_content.image.image.url")) else {})
        for block in unflatten_list(fields, "message.contents")
    ]
    calls = [
        {name: call.get(f"tool_call.function.{name}") for name in ("name", "arguments")}
        | {"id": call.get("tool_call.id")}
        for call in unflatten_list(fields, "message.tool_calls")
    ]
    if name := fields.get("message.function_call_name"):
        calls.append({"name": name, "arguments": fields.get("message.function_call_arguments_json")})
    message = {
        key.removeprefix("message."): value for key, value in fields.items() if not key.startswith(_PARSED_PREFIXES)
    }
    return message | {"content": message.get("content") or blocks or None, "tool_calls": calls}


def _repair_smolagents_reply(call: LoggedCall, chat_message: dict[str, Any]) -> None:
    """Restore the reasoning, which its instrumentation lists as the last text, and the finish reason from a repr."""
    assert call.reply
    reply, content = call.reply[0], chat_message.get("content")
    texts = [part for part in reply.parts if type(part) is Text]
    if texts and isinstance(content, str | None) and not (content or "").rstrip().endswith(texts[-1].text.rstrip()):
        reply.parts = [Reasoning(texts[-1].text.strip()), *(part for part in reply.parts if part is not texts[-1])]
    if reason := _FINISH_REASON_IN_REPR.search(str(chat_message["raw"])):
        apply_finish_reason(call.reply, reason[1])
