"""Langfuse traces of the Claude Agent SDK. Each generation is one block of a reply, and holds no usable prompt."""

from typing import Any

from distill_pipeline.core.messages.apis.chat import read_message
from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.usage import parse_usage
from distill_pipeline.core.messages.gaps import build_gap, build_gap_message, find_unknown_field
from distill_pipeline.core.messages.parsing import read_tool_result
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.trajectory import ContextGap, Message, ToolCall, Trajectory
from distill_pipeline.ingest.parse_results import Conversation, LogMetadata, parse_timestamp

Observation = dict[str, Any]

QUERY_NAME, BLOCK_NAME = "claude.conversation", "claude.assistant.turn"
_QUERY_FIELDS = frozenset({"prompt", "system"})
_MISSING_RESULT = ContextGap("a tool call whose result is not in the log")


def build_conversation(query: Observation, children: list[Observation], metadata: LogMetadata) -> Conversation:
    """Build the conversation of a `query` span from its `children`: the reply blocks and the tool executions."""
    request = decode_embedded_json(query.get("input")) or {}
    turns = (("system", request.get("system")), ("user", request.get("prompt")))
    messages = [read_message({"role": role, "content": content}) for role, content in turns if content]
    if gap := find_unknown_field(request, _QUERY_FIELDS):
        messages.append(build_gap_message(gap))
    pending: list[ToolCall] = []
    for child in sorted(
        children, key=lambda child: parse_timestamp(get_first_nonempty(child, "startTime", "start_time"))
    ):
        output = decode_embedded_json(child.get("output"))
        if child.get("name") == BLOCK_NAME:
            block = read_message(output)
            # A reply ends with its calls, so any other block after them belongs to the next reply.
            if pending and not (block.tool_calls and messages[-1].role == "assistant"):
                messages[-1].parts.append(_MISSING_RESULT)
            messages.append(block)
            pending += block.tool_calls
            usage = parse_usage(decode_embedded_json(get_first_nonempty(child, "usageDetails", "usage_details")))
            metadata.input_tokens += usage.input_tokens
            metadata.output_tokens += usage.output_tokens
            metadata.model_id = str(child.get("model") or metadata.model_id)
        elif call := _pop_call(pending, child):
            has_failed = child.get("level") == "ERROR" or get_first_nonempty(output, "is_error", "isError")
            content = get_first_nonempty(output, "content") or output
            messages.append(Message("tool", [read_tool_result(call.id, content, has_failed or None)]))
        else:
            messages.append(build_gap_message(build_gap("observation", child.get("name"))))
    return Conversation(Trajectory(messages=normalize_messages(messages)), metadata)


def _pop_call(pending: list[ToolCall], execution: Observation) -> ToolCall | None:
    arguments = decode_embedded_json(execution.get("input")) or {}
    for index, call in enumerate(pending):
        if call.name == execution.get("name") and call.arguments == arguments.get("input", arguments):
            return pending.pop(index)
    return None
