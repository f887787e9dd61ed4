"""Write a conversation, as in `logs`, in the formats of agents and frameworks that log no tool schemas or no usage."""

import json

from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.logs import MODEL, TOOLS


def _get_calls(message):
    """Return the id, name and decoded arguments of each call."""
    calls = message.get("tool_calls", [])
    return [(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def pi(name, messages):
    entries, parent_id = [{"type": "session", "version": 3, "id": name, "cwd": "/project"}], None
    for index, message in enumerate(messages):
        body = {"role": message["role"], "content": [{"type": "text", "text": message["content"]}]}
        if message["role"] == "system":
            body |= {"content": "", "sections": {"preamble": message["content"]}, "toolsAdded": [logs.FUNCTION]}
        elif message["role"] == "tool":
            body |= {"role": "toolResult", "toolCallId": message["tool_call_id"], "isError": False}
        elif message["role"] == "assistant":
            calls = [{"type": "toolCall", "id": a, "name": b, "arguments": c} for a, b, c in _get_calls(message)]
            body |= {"content": body["content"] + calls, "model": MODEL, "stopReason": "toolUse" if calls else "stop"}
        entries.append({"type": "message", "id": f"{name}{index}", "parentId": parent_id, "message": body})
        parent_id = entries[-1]["id"]
    return entries


def opencode(name, messages):
    results = {message["tool_call_id"]: message["content"] for message in messages if message["role"] == "tool"}
    entries = []
    for index, message in enumerate(one for one in messages if one["role"] in ("user", "assistant")):
        parts = [{"type": "step-start"}, {"type": "text", "text": message["content"]}]
        for call_id, tool, arguments in _get_calls(message):
            state = {"status": "completed", "input": arguments, "output": results[call_id], "metadata": {"exit": 0}}
            parts.append({"type": "tool", "callID": call_id, "tool": tool, "state": state})
        info = {"id": f"m{index}", "role": message["role"], "time": {"created": 1, "completed": 2}, "modelID": MODEL}
        entries.append({"info": info, "parts": parts})
    return [{"info": {"id": name}, "messages": entries}]


def swe_agent(name, messages):
    history = [message | {"agent": "main", "message_type": "observation"} for message in messages]
    for message in history:
        message |= {"tool_call_ids": [message.pop("tool_call_id")]} if message["role"] == "tool" else {}
    return [{"environment": name, "trajectory": [], "history": history, "info": {"exit_status": "submitted"}}]


def mini_swe_agent(name, messages):
    messages = [*(message | {"extra": {}} for message in messages), {"role": "exit", "content": "Submitted"}]
    return [{"info": {}, "instance_id": name, "messages": messages, "trajectory_format": "mini-swe-agent-1.1"}]


def hermes(name, messages):
    rows = [
        message | {"id": index, "active": 1} for index, message in enumerate(messages) if message["role"] != "system"
    ]
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    return [{"id": name, "system_prompt": system, "started_at": 1, "message_count": len(rows), "messages": rows}]


def verifiers(_, messages):
    start = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
    completion = [one | {"tool_calls": list(map(json.dumps, one.get("tool_calls", [])))} for one in messages[start:]]
    return [{"example_id": 0, "prompt": messages[:start], "completion": completion, "info": {"oai_tools": TOOLS}}]


def llamafactory(_, messages):
    def convert(message):
        calls = [json.dumps({"name": name, "arguments": arguments}) for _, name, arguments in _get_calls(message)]
        blocks = [
            {"type": "text", "value": message["content"]},
            *({"type": "tool_call", "value": one} for one in calls),
        ]
        return {"role": message["role"], "content": blocks}

    return [{"messages": list(map(convert, messages)), "tools": json.dumps(TOOLS)}]


def pydantic_ai(_, messages):
    kinds = {"system": "system-prompt", "user": "user-prompt", "assistant": "text", "tool": "tool-return"}

    def convert(message):
        parts = [{"part_kind": kinds[message["role"]], "content": message["content"]}]
        parts[0] |= {"tool_call_id": message["tool_call_id"]} if message["role"] == "tool" else {}
        parts += [
            {"part_kind": "tool-call", "tool_call_id": a, "tool_name": b, "args": c} for a, b, c in _get_calls(message)
        ]
        return {"parts": parts, "kind": "response" if message["role"] == "assistant" else "request"}

    return [{"messages": list(map(convert, messages))}]


def mlflow(name, messages):
    spans = []
    for index, pair in enumerate(logs.openai_pairs(name, messages)):
        values = {"spanType": "CHAT_MODEL", "spanInputs": pair["request"], "spanOutputs": pair["response"]}
        attributes = {f"mlflow.{key}": json.dumps(value) for key, value in values.items()}
        spans.append({"trace_id": name, "span_id": f"{index:016x}", "attributes": attributes})
    return [{"info": {"trace_id": f"tr-{name}"}, "data": {"spans": spans}}]


ALL = [pi, opencode, swe_agent, mini_swe_agent, hermes, verifiers, llamafactory, pydantic_ai, mlflow]
