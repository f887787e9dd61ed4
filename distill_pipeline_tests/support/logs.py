"""One conversation, written as each tool would log it. A conversation is a name and a list of OpenAI messages."""

import json
from datetime import UTC, datetime

from xxhash import xxh3_128_hexdigest

MODEL = "teacher-1"
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
FUNCTION = {"name": "shell", "description": "Run a command.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, reasoning="", **commands):
    """Each keyword is a call: its id, and its command."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "shell", "arguments": json.dumps({"command": line})}}
        for call_id, line in commands.items()
    ]
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {key: value for key, value in optional.items() if value}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def iter_model_calls(name, messages):
    """(id, time, prompt, reply). As clients do, a prompt leaves out the reasoning of earlier replies."""
    echoes = [{key: value for key, value in one.items() if key != "reasoning_content"} for one in messages]
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            yield _make_id(name, index), 1_700_000_000 + index, echoes[:index], message


def _make_id(*names):
    return xxh3_128_hexdigest(repr(names).encode())


def _format_time(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _get_function_calls(message):
    """(id, name, arguments as text, arguments as an object)"""
    calls = ((call["id"], *call["function"].values()) for call in message.get("tool_calls", []))
    return [(call_id, name, text, json.loads(text)) for call_id, name, text in calls]


def _to_completion(call_id, message):
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return {"id": call_id, "object": "chat.completion", "model": MODEL, "choices": [choice], "usage": usage}


def chat(name, messages):
    return [{"id": name, "messages": messages, "tools": TOOLS, "model": MODEL}]


def litellm(name, messages):
    return [
        {"call_type": "acompletion", "status": "success", "startTime": time, "trace_id": _make_id(call_id)}
        | {"messages": prompt, "model_parameters": {"tools": TOOLS}, "response": _to_completion(call_id, message)}
        for call_id, time, prompt, message in iter_model_calls(name, messages)
    ]


def openai_pairs(name, messages):
    return [
        {"request": {"model": MODEL, "messages": prompt, "tools": TOOLS}, "response": _to_completion(call_id, message)}
        for call_id, _, prompt, message in iter_model_calls(name, messages)
    ]


def batch(name, messages):
    pairs = [(pair["response"]["id"], pair) for pair in openai_pairs(name, messages)]
    requests = [{"custom_id": key, "url": "/v1/chat/completions", "body": pair["request"]} for key, pair in pairs]
    results = [{"custom_id": key, "response": {"status_code": 200, "body": pair["response"]}} for key, pair in pairs]
    return requests + results


def _to_blocks(message):
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}]
    reasoning, text = message.get("reasoning_content"), message["content"]
    return (
        [{"type": "thinking", "thinking": reasoning, "signature": _make_id(reasoning) * 12}] * bool(reasoning)
        + [{"type": "text", "text": text}] * bool(text)
        + [{"type": "tool_use", "id": one[0], "name": one[1], "input": one[3]} for one in _get_function_calls(message)]
    )


def anthropic_pairs(name, messages):
    records = []
    for call_id, time, prompt, message in iter_model_calls(name, messages):
        turns = [{"role": one["role"].replace("tool", "user"), "content": _to_blocks(one)} for one in prompt]
        turns[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
        request = {"system": turns.pop(0)["content"]} if prompt[0]["role"] == "system" else {}
        tool = {"name": "shell", "description": FUNCTION["description"], "input_schema": SCHEMA}
        response = {
            "id": call_id,
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": _to_blocks(message),
        }
        response |= {"stop_reason": "end_turn", "usage": {"input_tokens": 40, "cache_read_input_tokens": 60}}
        response["usage"]["output_tokens"] = 10
        request |= {"messages": turns, "tools": [tool]}
        records.append({"timestamp": _format_time(time), "request": {"body": request}, "response": {"body": response}})
    return records


def _to_items(message):
    role, text, reasoning = message["role"], message["content"], message.get("reasoning_content")
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}]
    content = [{"type": "output_text" if role == "assistant" else "input_text", "text": text}]
    summary = [{"type": "summary_text", "text": reasoning}]
    return (
        [{"type": "reasoning", "summary": summary, "encrypted_content": _make_id(reasoning) * 40}] * bool(reasoning)
        + [{"type": "message", "role": role, "content": content}] * bool(text)
        + [
            {"type": "function_call", "call_id": a, "name": b, "arguments": c}
            for a, b, c, _ in _get_function_calls(message)
        ]
    )


def responses_pairs(name, messages):
    """Each names the response before it, and sends only what is new."""
    records, previous, sent = [], None, 0
    for call_id, time, prompt, message in iter_model_calls(name, messages):
        items = [item for one in prompt[sent:] for item in _to_items(one)]
        request = {"input": items, "previous_response_id": previous, "tools": [{"type": "function"} | FUNCTION]}
        response = {"id": call_id, "object": "response", "created_at": time, "model": MODEL, "status": "completed"}
        response |= {"output": _to_items(message), "usage": {"input_tokens": 100, "output_tokens": 10}}
        records.append({"request": request, "response": response})
        previous, sent = call_id, len(prompt) + 1
    return records


def _to_otlp(name, call_id, time, attributes):
    values = [
        {"key": key, "value": {"intValue": str(value)} if type(value) is int else {"stringValue": value}}
        for key, value in attributes.items()
    ]
    span = {"traceId": _make_id(name), "spanId": call_id[:16], "startTimeUnixNano": f"{time}000000000"}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span | {"attributes": values}]}]}]}


def _flatten_message(prefix, message):
    fields = {"role": message["role"], "tool_call_id": message.get("tool_call_id")}
    blocks = [("reasoning", message.get("reasoning_content")), ("text", message["content"])]
    for index, (kind, text) in enumerate(block for block in blocks if block[1]):
        fields |= {f"contents.{index}.message_content.type": kind, f"contents.{index}.message_content.text": text}
    for index, call in enumerate(_get_function_calls(message)):
        keys = ("id", "function.name", "function.arguments")
        fields |= {f"tool_calls.{index}.tool_call.{key}": value for key, value in zip(keys, call, strict=False)}
    return {f"{prefix}.message.{key}": value for key, value in fields.items() if value}


def openinference(name, messages):
    spans = []
    for call_id, time, prompt, message in iter_model_calls(name, messages):
        fields = {"openinference.span.kind": "LLM", "llm.model_name": MODEL, "llm.token_count.prompt": 100}
        fields |= {"llm.token_count.completion": 10, "llm.tools.0.tool.json_schema": json.dumps(TOOLS[0])}
        for index, one in enumerate(prompt):
            fields |= _flatten_message(f"llm.input_messages.{index}", one)
        fields = dict(sorted((fields | _flatten_message("llm.output_messages.0", message)).items()))  # 10 before 2
        spans.append(_to_otlp(name, call_id, time, fields))
    return spans


def _to_parts(message):
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": message["content"]}]
    else:
        texts = [("reasoning", message.get("reasoning_content")), ("text", message["content"])]
        parts = [{"type": kind, "content": text} for kind, text in texts if text]
        parts += [
            {"type": "tool_call", "id": a, "name": b, "arguments": d} for a, b, _, d in _get_function_calls(message)
        ]
    return {"role": message["role"], "parts": parts}


def otel_genai(name, messages):
    spans = []
    for call_id, time, prompt, message in iter_model_calls(name, messages):
        fields = {"operation.name": "chat", "response.model": MODEL, "tool.definitions": json.dumps(TOOLS)}
        fields |= {"usage.input_tokens": 100, "usage.output_tokens": 10}
        fields |= {"input.messages": json.dumps(list(map(_to_parts, prompt)))}
        fields |= {"output.messages": json.dumps([_to_parts(message) | {"finish_reason": "stop"}])}
        spans.append(_to_otlp(name, call_id, time, {f"gen_ai.{key}": value for key, value in fields.items()}))
    return spans


def langfuse(name, messages):
    return [
        {"id": call_id, "trace_id": name, "type": "GENERATION", "start_time": _format_time(time), "model": MODEL}
        | {"input": json.dumps(json.dumps({"messages": prompt, "tools": TOOLS})), "output": json.dumps(message)}
        | {"usage_details": {"input": 100, "output": 10}}
        for call_id, time, prompt, message in iter_model_calls(name, messages)
    ]


def _to_constructor(message):
    kind = {"system": "System", "user": "Human", "assistant": "AI", "tool": "Tool"}[message["role"]]
    fields = {"content": message["content"], "tool_call_id": message.get("tool_call_id")}
    fields["tool_calls"] = [{"id": a, "name": b, "args": d} for a, b, _, d in _get_function_calls(message)]
    fields["additional_kwargs"] = {"reasoning_content": message.get("reasoning_content")}
    fields["usage_metadata"] = {"input_tokens": 100, "output_tokens": 10}
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", f"{kind}Message"], "kwargs": fields}


def langsmith(name, messages):
    runs = []
    for call_id, time, prompt, message in iter_model_calls(name, messages):
        run = {"id": call_id, "trace_id": name, "dotted_order": f"{time}Z{call_id}"}
        extra = {"invocation_params": {"tools": TOOLS}, "metadata": {"ls_model_name": MODEL}}
        post = {
            "run_type": "llm",
            "start_time": _format_time(time),
            "inputs": {"messages": [list(map(_to_constructor, prompt))]},
        }
        outputs = {"generations": [[{"message": _to_constructor(message)}]]}
        runs += [run | post | {"extra": extra}, run | {"end_time": _format_time(time + 1), "outputs": outputs}]
    return runs


def claude_code(name, messages, **fields):
    """A line for each block. A tool's result is there twice, once for the screen."""
    lines, parent = [], None
    common = {"isSidechain": False, "userType": "external", "cwd": "/home/ada/project", "sessionId": name}
    common |= {"version": "2.0.13", "gitBranch": "main"} | fields
    for index, message in enumerate(one for one in messages if one["role"] != "system"):
        for block in _to_blocks(message):
            body = {"role": "user", "content": [block]}
            line = {"parentUuid": parent, **common, "type": "user", "message": body}
            if message["role"] == "assistant":
                usage = {"input_tokens": 4, "cache_creation_input_tokens": 16, "cache_read_input_tokens": 80}
                usage |= {"output_tokens": 10, "service_tier": "standard"}
                key = _make_id(name, index, message["content"], fields)
                body |= {"role": "assistant", "id": f"msg_{key}", "type": "message", "model": MODEL, "usage": usage}
                line |= {"type": "assistant", "requestId": f"req_{key}"}
            elif message["role"] == "tool":
                line["toolUseResult"] = {"stdout": message["content"], "stderr": "", "interrupted": False}
            parent = _make_id(name, parent, block, fields)
            lines.append(line | {"uuid": parent, "timestamp": _format_time(1_700_000_000 + index)})
    return lines


def codex(name, messages, **meta):
    def line(kind, payload):
        return {"timestamp": _format_time(1_700_000_000), "type": kind, "payload": payload}

    system = "".join(one["content"] for one in messages if one["role"] == "system")
    meta = {"id": name, "timestamp": _format_time(1_700_000_000), "cwd": "/home/ada/project", "source": "cli"} | meta
    lines = [line("session_meta", meta | {"base_instructions": {"text": system}})]
    lines.append(line("turn_context", {"cwd": meta["cwd"], "model": MODEL, "approval_policy": "never"}))
    for index, message in enumerate(one for one in messages if one["role"] != "system"):
        lines += [line("response_item", item) for item in _to_items(message)]
        if message["role"] != "tool" and message["content"]:
            kind = "user_message" if message["role"] == "user" else "agent_message"
            lines.append(line("event_msg", {"type": kind, "message": message["content"]}))
        if message["role"] == "assistant":
            last = {"input_tokens": 100, "cached_input_tokens": 0, "output_tokens": 10, "total_tokens": 110}
            info = {"total_token_usage": last | {"input_tokens": 100 * index}, "last_token_usage": last}
            limits = {"limit_id": "codex", "primary": None, "secondary": None, "credits": None, "plan_type": None}
            lines += [line("event_msg", {"type": "token_count", "info": info, "rate_limits": limits})] * 2
    return lines


def atif(name, messages):
    steps = []
    for message in messages:
        if message["role"] == "tool":
            answer = {"source_call_id": message["tool_call_id"], "content": message["content"]}
            steps[-1].setdefault("observation", {"results": []})["results"].append(answer)
            continue
        step = {"source": message["role"].replace("assistant", "agent"), "message": message["content"]}
        if message["role"] == "assistant":
            calls = [
                {"tool_call_id": a, "function_name": b, "arguments": d} for a, b, _, d in _get_function_calls(message)
            ]
            step |= {"tool_calls": calls, "reasoning_content": message.get("reasoning_content")}
            step["metrics"] = {"prompt_tokens": 100, "completion_tokens": 10}
        steps.append({"step_id": len(steps) + 1} | step)
    agent = {"name": "agent", "version": "1", "model_name": MODEL, "tool_definitions": TOOLS}
    return [{"schema_version": "ATIF-v1.7", "session_id": name, "agent": agent, "steps": steps}]


def _to_inspect_message(message):
    content = [{"type": "reasoning", "reasoning": message.get("reasoning_content")}] * ("reasoning_content" in message)
    calls = [{"id": a, "function": b, "arguments": d} for a, b, _, d in _get_function_calls(message)]
    fields = {"content": [*content, {"type": "text", "text": message["content"]}], "tool_calls": calls}
    return {"role": message["role"], "tool_call_id": message.get("tool_call_id")} | fields


def inspect_log(name, messages, scores=None):
    pool, usage = list(map(_to_inspect_message, messages)), {"input_tokens": 100, "output_tokens": 10}
    events = [
        {"event": "model", "model": MODEL, "timestamp": _format_time(time), "tools": [FUNCTION]}
        | {"input": [], "input_refs": [[0, len(prompt)]]}
        | {"output": {"choices": [{"message": pool[len(prompt)], "stop_reason": "stop"}], "usage": usage}}
        for _, time, prompt, _ in iter_model_calls(name, messages)
    ]
    sample = {"id": name, "epoch": 1, "messages": pool, "events": events, "events_data": {"messages": pool}}
    scores = {scorer: {"value": value} for scorer, value in (scores or {}).items()}
    return [{"version": 2, "eval": {"task": "shell", "model": MODEL}, "samples": [sample | {"scores": scores}]}]


CALL_LOGS = [
    *(litellm, openai_pairs, batch, anthropic_pairs, responses_pairs),
    *(openinference, otel_genai, langfuse, langsmith),
]
SESSIONS = [claude_code, codex]
ALL = [chat, *CALL_LOGS, *SESSIONS, atif, inspect_log]
