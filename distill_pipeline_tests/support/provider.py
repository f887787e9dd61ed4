"""A scripted OpenAI-compatible provider."""

import json
import re
import time

from distill_pipeline_tests.support.server import LoopbackServer

DROP = "drop the connection"
# A teacher's first call is sent without smolagents' stop sequences, and the gateway cuts its reply.
_STOP_SEQUENCE = re.compile("</code>|<end_plan>")


def code(source):
    return f"Thought: I run this.\n<code>\n{source}\n</code>"


def text(message):
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def step_of(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


def add_in_two_steps(request):
    left, right = re.search(r"Add (\d+) and (\d+)", text(request["messages"][1])).groups()
    return code("final_answer(total)" if step_of(request) else f"total = {left} + {right}\nprint(total)")


def native_call(name, **arguments):
    call = {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"content": None, "tool_calls": [call]}


class Provider(LoopbackServer):
    """`script(request)` returns a reply's text or fields, an HTTP error as (status, body, headers), or DROP."""

    def __init__(self):
        super().__init__()
        self.script = add_in_two_steps
        self.arrivals = []  # the time of every request
        self.keys = set()
        self.paid = []  # (request, reply) of those that were answered
        self.settings = {"model_id": "teacher", "api_base": f"{self.url}/v1"}

    def answer(self, method, path, headers, body):
        self.arrivals.append(time.monotonic())
        self.keys.add(headers.get("Authorization"))
        request = json.loads(body)
        reply = self.script(request)
        if reply == DROP or isinstance(reply, tuple):
            return None if reply == DROP else reply
        reply = {"content": reply} if isinstance(reply, str) else dict(reply)
        usage = reply.pop("usage", {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110})
        finish_reason = reply.pop("finish_reason", "stop")
        for stop in request.get("stop") or []:
            reply["content"] = reply["content"] and reply["content"].split(stop)[0]
        self.paid.append((request, reply))
        if request.get("stream"):
            return 200, _events(reply, finish_reason, usage), {"Content-Type": "text/event-stream"}
        choice = {"index": 0, "message": {"role": "assistant", **reply}, "finish_reason": finish_reason}
        return 200, {"id": "1", "model": request["model"], "choices": [choice], "usage": usage}, {}

    def conversations(self):
        """Each paid call as a record should hold it."""
        return [
            [{"role": message["role"], "content": text(message), "extra": ""} for message in request["messages"]]
            + [{"role": "assistant", "content": _STOP_SEQUENCE.split(reply["content"] or "")[0], "extra": ""}]
            for request, reply in self.paid
        ]


def _events(reply, finish_reason, usage):
    content = reply["content"] or ""
    deltas = [{"reasoning_content": letter} for letter in reply.get("reasoning_content", "")]
    deltas += [{"content": content[at : at + 9]} for at in range(0, len(content), 9)]
    deltas += [{"tool_calls": [{"index": at, **call}]} for at, call in enumerate(reply.get("tool_calls", []))]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
        {"choices": [], "usage": usage},
    ]
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + b"data: [DONE]\n\n"


def shop_script(request):
    """Solves the starter project's tasks."""
    count, fruit = re.search(r"What do (\d+) (\w+) cost", text(request["messages"][1])).groups()
    return code(f"final_answer(price_of({fruit!r}) * {count})")
