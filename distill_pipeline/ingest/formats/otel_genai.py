"""OpenTelemetry's GenAI attributes: today's JSON of parts, and the older flattened messages and events."""

from typing import Any

from distill_pipeline.core.messages.apis.bodies import apply_finish_reason, insert_system_prompt
from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.ingest.formats.attributes import (
    Attributes,
    IncompleteSpanError,
    read_output_messages,
    unflatten_list,
)
from distill_pipeline.ingest.formats.logged_calls import add_request, add_response
from distill_pipeline.ingest.parse_results import LoggedCall

_CHAT_OPERATIONS = ("chat", "text_completion", "generate_content", "completion", "responses")
_PROMPT_KEYS = (
    "gen_ai.input.messages",
    "gen_ai.prompt.0.role",
    "gen_ai.prompt.0.content",
    "gen_ai.prompt",
    "ai.prompt.messages",
)
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def is_call(attributes: Attributes) -> bool:
    """Return whether the span is a model call. An agent's span can hold messages too, but they are no prompt."""
    if operation := get_first_nonempty(attributes, "gen_ai.operation.name", "llm.request.type"):
        return operation in _CHAT_OPERATIONS
    return bool(
        get_first_nonempty(attributes, *_PROMPT_KEYS) or get_first_nonempty(attributes, "gen_ai.usage.output_tokens")
    )


def fill_call(call: LoggedCall, attributes: Attributes, events: list[tuple[str, Attributes]]) -> None:
    for name, fields in events:
        if name == "gen_ai.client.inference.operation.details" or name.startswith("gen_ai.content."):
            attributes = attributes | fields
    if request := decode_embedded_json(
        attributes.get("gcp.vertex.agent.llm_request")
    ):  # Google's ADK keeps the bodies instead
        add_request(call, request)
        add_response(call, {"candidates": [decode_embedded_json(attributes.get("gcp.vertex.agent.llm_response"))]})
    usage = {key.removeprefix("gen_ai.usage."): value for key, value in attributes.items() if ".usage." in key}
    call.metadata.input_tokens = sum_token_counts(get_first_nonempty(usage, "input_tokens", "prompt_tokens"))
    call.metadata.output_tokens = sum_token_counts(get_first_nonempty(usage, "output_tokens", "completion_tokens"))
    call.metadata.model_id = str(get_first_nonempty(attributes, "gen_ai.response.model", "gen_ai.request.model") or "")
    call.response_id = str(attributes.get("gen_ai.response.id") or "")

    prompt = _decode_attribute(attributes, "gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages")
    prompt = prompt or list(map(_unflatten_message, unflatten_list(attributes, "gen_ai.prompt")))
    prompt = prompt or [
        _convert_event(_MESSAGE_EVENTS[name], fields) for name, fields in events if name in _MESSAGE_EVENTS
    ]
    if isinstance(prompt, list) and len(prompt) > 1:  # without a role, `parts` would be read as Gemini's user turn
        prompt = [
            message | {"role": "", "parts": None} if isinstance(message, dict) and not message.get("role") else message
            for message in prompt
        ]
    elif isinstance(prompt, list):
        prompt = [
            {"role": "user"} | message if isinstance(message, dict) and "type" not in message else message
            for message in prompt
        ]
    add_request(call, prompt or None)
    call.max_output_tokens = sum_token_counts(attributes.get("gen_ai.request.max_tokens"))
    insert_system_prompt(call.prompt, _decode_blocks(attributes.get("gen_ai.system_instructions")))
    functions = [
        tool | {"parameters": decode_embedded_json(tool.get("parameters"))}
        for tool in unflatten_list(attributes, "llm.request.functions")
    ]
    call.tools = call.tools or read_schemas(get_tool_definitions(attributes) or functions)
    call.previous_response_id = str(attributes.get("gen_ai.request.previous_response.id") or call.previous_response_id)

    choices = _decode_attribute(attributes, "gen_ai.output.messages", "gen_ai.completion") or _get_vercel_reply(
        attributes
    )
    choices = choices or [
        _unflatten_message({"role": "assistant"} | message)
        for message in unflatten_list(attributes, "gen_ai.completion")
    ]
    choices = choices or [_convert_event("assistant", fields) for name, fields in events if name == "gen_ai.choice"]
    if choices and isinstance(choices, list):
        reasons = decode_embedded_json(attributes.get("gen_ai.response.finish_reasons")) or [None]
        choice_count = attributes.get("gen_ai.request.choice.count") or (isinstance(reasons, list) and len(reasons))
        call.reply = read_output_messages(choices, choice_count)
        apply_finish_reason(call.reply, reasons if isinstance(reasons, str) else reasons[0])


def get_tool_definitions(attributes: Any) -> Any:
    """Return the tools in `attributes`. pydantic-ai lists them among its request parameters."""
    if tools := get_first_nonempty(attributes, "gen_ai.tool.definitions", "ai.prompt.tools"):
        return tools
    parameters = decode_embedded_json(get_first_nonempty(attributes, "model_request_parameters"))
    return [
        {key: tool.get(key) for key in ("name", "description", "parameters_json_schema")}
        for kind in ("function_tools", "output_tools")
        for tool in get_first_nonempty(parameters, kind) or []
    ]


def _decode_attribute(attributes: Attributes, *keys: str) -> Any:
    value = decode_embedded_json(get_first_nonempty(attributes, *keys))
    if isinstance(value, str) and value.lstrip().startswith("["):  # cut off at a limit on an attribute's length
        raise IncompleteSpanError
    return value


def _unflatten_message(fields: Attributes) -> dict[str, Any]:
    message = {key: value for key, value in fields.items() if not key.startswith(("tool_calls.", "content_filter"))}
    return message | {
        "content": _decode_blocks(fields.get("content")),
        "tool_calls": unflatten_list(fields, "tool_calls"),
    }


def _convert_event(role: str, fields: Attributes) -> dict[str, Any]:
    message = decode_embedded_json(fields.get("message"))
    if isinstance(message, dict):
        return message | {"role": role, "finish_reason": fields.get("finish_reason")}
    return {
        "role": role,
        "content": _decode_blocks(get_first_nonempty(fields, "content", "message")),
        "tool_calls": decode_embedded_json(fields.get("tool_calls")),
        "tool_call_id": fields.get("id"),
        "finish_reason": fields.get("finish_reason"),
    }


def _get_vercel_reply(attributes: Attributes) -> list[dict[str, Any]]:
    calls = [
        call | {"type": "tool-call"} for call in decode_embedded_json(attributes.get("ai.response.toolCalls")) or []
    ]
    text = attributes.get("ai.response.text") or ""
    return [{"content": [text, *calls], "reasoning": attributes.get("ai.response.reasoning")}] if text or calls else []


def _decode_blocks(content: Any) -> Any:
    """Decode `content` if it is the JSON of a list of blocks. Any other JSON stays text."""
    value = decode_embedded_json(content)
    is_blocks = isinstance(value, list) and value and all(map(_is_block, value))
    return value if is_blocks else content


def _is_block(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_bedrock = len(value) == 1 and value.keys() <= {"text", "toolUse", "toolResult", "reasoningContent"}
    return is_bedrock or str(value.get("type")).endswith(
        ("text", "image", "image_url", "tool_use", "tool_result", "thinking")
    )
