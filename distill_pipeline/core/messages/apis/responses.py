"""Parse the items of OpenAI's Responses API. One reply takes several items of a flat list."""

from typing import Any

import msgspec

from distill_pipeline.core.messages.apis.chat import read_message
from distill_pipeline.core.messages.failures import has_failed_status, is_failed_result
from distill_pipeline.core.messages.gaps import build_gap, build_gap_message, find_unknown_field
from distill_pipeline.core.messages.parsing import parse_arguments, read_content, read_tool_result
from distill_pipeline.core.messages.trajectory import ContextGap, Media, Message, Reasoning, Text, ToolCall, ToolResult

_TEXT_TYPES = ("input_text", "output_text")
_TOOL_LIST_TYPES = ("additional_tools", "mcp_list_tools")
_OPAQUE_TYPES = ("compaction", "compaction_summary", "context_compaction", "item_reference")
_ITEM_TYPE_SUFFIXES = ("reasoning", "_call", "_output", "program", "agent_message", "mcp_list_tools", *_OPAQUE_TYPES)
_UNFINISHED_STATUSES = ("incomplete", "in_progress")
_UNUSED = msgspec.Raw()


class ResponseItem(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The fields of all item types. Those of type Raw are known not to be context, and are not decoded."""

    type: str | None = None
    id: Any = None
    role: str | None = None
    content: Any = None
    call_id: Any = None
    name: str | None = None
    arguments: Any = None
    output: Any = None
    input: Any = None
    summary: Any = None
    status: Any = None
    namespace: str | None = None
    caller: Any = None
    action: Any = None
    actions: Any = None
    operation: Any = None
    queries: Any = None
    code: Any = None
    outputs: Any = None
    result: Any = None
    results: Any = None
    tools: Any = None
    error: Any = None
    encrypted_function_args: Any = None
    encrypted_content: msgspec.Raw = _UNUSED
    phase: msgspec.Raw = _UNUSED
    internal_chat_message_metadata_passthrough: msgspec.Raw = _UNUSED


_DECODED_FIELDS = frozenset(field.name for field in msgspec.structs.fields(ResponseItem) if field.default is None)
_KNOWN_FIELDS = frozenset({*ResponseItem.__struct_fields__, "pending_safety_checks", "revised_prompt", "ghost_commit"})


def is_item(value: Any) -> bool:
    """Return whether `value` is an item that no chat API has. Plain messages look the same in both."""
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    return kind == "additional_tools" or (not value.get("role") and kind.endswith(_ITEM_TYPE_SUFFIXES))


def get_item_tools(items: list[Any]) -> list[Any]:
    """Return the tool definitions that `items` declare."""
    declarations = (item for item in items if isinstance(item, dict) and item.get("type") in _TOOL_LIST_TYPES)
    return [tool for item in declarations for tool in item.get("tools") or []]


def qualify_tool_name(namespace: str | None, name: str) -> str:
    """Return the flat name of a tool in a `namespace`. The default namespace adds no prefix."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace and namespace != "functions" else name


class ItemParser:
    """Appends items to `messages`. An item of a reply extends the last message if that is a reply."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._program_call_ids: set[str] = set()

    def add_fields(self, fields: dict[str, Any]) -> None:
        """Add an item that is still a dict, and may have unknown fields."""
        item = msgspec.convert({name: fields[name] for name in fields.keys() & _DECODED_FIELDS}, ResponseItem)
        self.add_item(item)
        if gap := find_unknown_field(fields, _KNOWN_FIELDS):
            is_reply = self.messages and self.messages[-1].role == "assistant"
            self.messages.append(Message("assistant" if is_reply else "user", [gap]))

    def add_item(self, item: ResponseItem) -> None:
        kind = item.type or "message"
        if item.caller or self._program_call_ids:
            # A program's own calls are not the model's, which sees only the output of the whole program.
            if isinstance(item.caller, dict) and item.caller.get("type") == "program":
                self._program_call_ids.add(item.call_id)
            if item.call_id in self._program_call_ids:
                return
        if kind == "function_call":
            self._add_call(item, item.arguments)
        elif kind == "function_call_output" and type(item.output) is str and item.status is None:  # the commonest
            result = ToolResult(str(item.call_id or ""), item.output, is_failed_result(item.output))
            self.messages.append(Message("tool", [result]))
        elif kind.endswith("_output"):
            self._add_result(item, _get_first_present(item.output, item.result, item.tools))
        elif kind == "message":
            self._add_message(item)
        elif kind == "reasoning":
            # Open models return their reasoning. OpenAI's return a summary, or only ciphertext.
            blocks: Any = item.content or item.summary or ""
            text = blocks if type(blocks) is str else "\n\n".join([block.get("text") or "" for block in blocks])
            self._get_open_reply().parts.append(Reasoning(text.strip()))
        elif kind == "image_generation_call":
            self._get_open_reply().parts.append(Media())
        elif kind == "program" or kind.endswith("_call"):
            self._add_built_in_call(item)
        elif kind == "agent_message":
            self.messages.append(Message("user", read_content(item.content)))
        elif kind in _OPAQUE_TYPES:
            self.messages.append(build_gap_message(ContextGap(f"an opaque '{kind}' item")))
        elif not (kind in (*_TOOL_LIST_TYPES, "ghost_snapshot") or (kind == "configuration_update" and not item.tools)):
            self.messages.append(build_gap_message(build_gap("item type", kind)))

    def _add_message(self, item: ResponseItem) -> None:
        content = item.content
        if type(content) is list and len(content) == 1 and type(block := content[0]) is dict and len(block) == 2:
            content = block["text"] if block.get("type") in _TEXT_TYPES else content  # faster to parse as a string
        if item.role == "assistant" and type(content) is str and content and "think>" not in content:
            message = Message("assistant", [Text(content)])
        else:
            message = read_message({"role": item.role, "content": content})
        if message.role == "assistant":
            (reply := self._get_open_reply()).parts += message.parts
            reply.is_cut_off |= item.status in _UNFINISHED_STATUSES
        else:
            self.messages.append(message)

    def _add_built_in_call(self, item: ResponseItem) -> None:
        """Add a call with free text or of a built-in tool, and its result if the provider ran it."""
        free_text = _get_first_present(item.input, item.code)
        arguments = item.arguments or item.action or item.operation
        lists = {name: value for name, value in (("actions", item.actions), ("queries", item.queries)) if value}
        self._add_call(item, arguments or lists if free_text is None else {"input": free_text})
        result = _get_first_present(item.error, item.output, item.outputs, item.results)
        if result is not None:
            self._add_result(item, result)
        elif not item.call_id and item.type != "local_shell_call":
            self._get_open_reply().parts.append(ContextGap(f"a {item.type!r:.40} item without its result"))

    def _add_call(self, item: ResponseItem, arguments: Any) -> None:
        name = item.name or str(item.type).removesuffix("_call")
        name = qualify_tool_name(item.namespace, name) if item.namespace else name
        call = ToolCall(str(item.call_id or item.id or ""), name, parse_arguments(arguments))
        (reply := self._get_open_reply()).parts.append(call)
        reply.is_cut_off |= item.status == "incomplete"
        if item.encrypted_function_args:
            reply.parts.append(ContextGap("encrypted tool arguments"))

    def _add_result(self, item: ResponseItem, content: Any) -> None:
        has_failed = item.error or item.status in ("failed", "incomplete")
        if item.type == "shell_call_output" and type(content) is list:
            outcomes = [command.get("outcome") or {} for command in content]
            has_failed = has_failed or any(
                outcome.get("type") == "timeout" or has_failed_status(outcome) for outcome in outcomes
            )
        elif item.type == "computer_call_output":
            content = [{"type": "image", "source": content}]
        self.messages.append(Message("tool", [read_tool_result(item.call_id or item.id, content, has_failed or None)]))

    def _get_open_reply(self) -> Message:
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(Message("assistant", []))
        return self.messages[-1]


def _get_first_present(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
