"""A scripted provider with the Chat Completions, Responses and Anthropic APIs, streamed and not."""

import itertools
import json
from dataclasses import dataclass, field

from distill_pipeline_tests.support.server import LoopbackServer

PATHS = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "anthropic"}


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments); text arguments make a custom tool call
    fields: dict = field(default_factory=dict)  # merged into the response


@dataclass
class Exchange:
    api: str
    request: dict
    headers: dict
    reply: Reply = None

    @property
    def results(self):
        """The text of each tool result in the request."""
        items = self.request.get("messages") or self.request["input"]
        items = [] if isinstance(items, str) else items
        blocks = [block for item in items if isinstance(item.get("content"), list) for block in item["content"]]
        values = [
            item.get("output", item.get("content"))
            for item in items + blocks
            if item.get("role") == "tool" or item.get("type", "").endswith(("call_output", "tool_result"))
        ]
        return [value if isinstance(value, str) else "\n".join(part["text"] for part in value) for value in values]


class ApiProvider(LoopbackServer):
    """`script(exchange)` returns a Reply, or an HTTP error. `edit_stream(events)` may delay or drop events."""

    def __init__(self, apis=("chat", "responses", "anthropic")):
        super().__init__()
        self.apis = apis
        self.script = lambda exchange: Reply("Hello there.")
        self.edit_stream = iter
        self.paid = []
        self.settings = {"model_id": "teacher", "api_base": f"{self.url}/v1"}
        self._numbers = itertools.count()

    def answer(self, method, path, headers, body):
        if (api := PATHS.get(path)) not in self.apis:
            return 404, {"detail": "Not Found"}, {}
        exchange = Exchange(api, json.loads(body), {name.lower(): value for name, value in headers.items()})
        if isinstance(reply := self.script(exchange), tuple):
            return reply
        exchange.reply = reply
        self.paid.append(exchange)
        response, events = BUILDERS[api](reply, next(self._numbers), exchange.request)
        if not exchange.request.get("stream"):
            return 200, response, {}
        return 200, map(encode_event, self.edit_stream(events)), {"Content-Type": "text/event-stream"}


def encode_event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _split(text):
    return [text[index : index + 5] for index in range(0, len(text), 5)]


def _build_chat(reply, number, request):
    head = {"id": f"chat_{number}", "created": 1, "model": request["model"]}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    message, deltas = {"role": "assistant", "content": reply.text or None}, [{"role": "assistant"}]
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    deltas += [{"reasoning_content": piece} for piece in _split(reply.reasoning)]
    deltas += [{"content": piece} for piece in _split(reply.text)]
    for index, (name, arguments) in enumerate(reply.calls):
        call = {"id": f"call_{number}_{index}", "type": "function"}
        text = json.dumps(arguments)
        message.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": text}})
        parts = [call | {"function": {"name": name, "arguments": ""}}]
        parts += [{"function": {"arguments": piece}} for piece in _split(text)]
        deltas += [{"tool_calls": [part | {"index": index}]} for part in parts]
    end = {"index": 0, "finish_reason": "tool_calls" if reply.calls else "stop"}
    chunk = head | {"object": "chat.completion.chunk"}
    events = [chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(chunk | {"choices": [end | {"delta": {}}]})
    if request.get("stream_options", {}).get("include_usage"):
        events.append(chunk | {"choices": [], "usage": usage} | reply.fields)
    response = head | {"object": "chat.completion", "choices": [end | {"message": message}], "usage": usage}
    return response | reply.fields, [*events, "[DONE]"]


def _build_anthropic(reply, number, request):
    blocks = []  # each is complete, then as it starts, then its deltas
    if reply.reasoning:
        block = {"type": "thinking", "thinking": reply.reasoning, "signature": f"signature-{number}"}
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _split(reply.reasoning)]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        blocks.append((block, block | {"thinking": "", "signature": ""}, deltas))
    if reply.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in _split(reply.text)]
        blocks.append(({"type": "text", "text": reply.text}, {"type": "text", "text": ""}, deltas))
    for index, (name, arguments) in enumerate(reply.calls):
        block = {"type": "tool_use", "id": f"toolu_{number}_{index}", "name": name, "input": arguments}
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _split(json.dumps(arguments))]
        blocks.append((block, block | {"input": {}}, deltas))
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": request["model"]} | reply.fields
    stop = {"stop_reason": "tool_use" if reply.calls else "end_turn", "stop_sequence": None}
    usage = {"input_tokens": 100, "output_tokens": 10} | reply.fields.get("usage", {})
    events = [{"type": "message_start", "message": head | {"content": [], "usage": usage | {"output_tokens": 1}}}]
    for index, (_, start, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}}, {"type": "message_stop"}]
    return head | stop | {"content": [block for block, _, _ in blocks], "usage": usage}, events


def _build_responses(reply, number, request):
    items = []
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        items.append({"type": "reasoning", "summary": summary, "encrypted_content": f"signature-{number}"})
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        items.append({"type": "message", "role": "assistant", "status": "completed", "content": [part]})
    for index, (name, arguments) in enumerate(reply.calls):
        call = {"call_id": f"call_{number}_{index}", "name": name}
        if isinstance(arguments, str):
            items.append(call | {"type": "custom_tool_call", "input": arguments})
        else:
            items.append(call | {"type": "function_call", "arguments": json.dumps(arguments)})
    items = [item | {"id": f"item_{number}_{index}"} for index, item in enumerate(items)]
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    head = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": request["model"]}
    response = head | {"status": "completed", "output": items, "usage": usage} | reply.fields
    events = [{"type": "response.created", "response": head | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        is_message = item["type"] == "message"
        start = item | {"content": []} if is_message else item
        events.append({"type": "response.output_item.added", "output_index": index, "item": start})
        if is_message:
            location = {"item_id": item["id"], "output_index": index, "content_index": 0}
            events.append(location | {"type": "response.content_part.added", "part": part | {"text": ""}})
            delta = location | {"type": "response.output_text.delta", "logprobs": []}
            events += [delta | {"delta": piece} for piece in _split(reply.text)]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": response})
    return response, [event | {"sequence_number": index} for index, event in enumerate(events)]


BUILDERS = {"chat": _build_chat, "responses": _build_responses, "anthropic": _build_anthropic}
