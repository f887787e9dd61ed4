import json
import subprocess
import sys

import pytest

from distill_pipeline_tests.models.test_dialects import BOTH_PASS, read_sent_parameters
from distill_pipeline_tests.support import dialects
from distill_pipeline_tests.support.gateway import build_request, call_gateway
from distill_pipeline_tests.support.pipeline import RECORDS, REPO, read_lines, read_task_statuses, run_agents
from distill_pipeline_tests.support.provider import Provider

pytestmark = pytest.mark.slow
OPENAI = {"model_id": "litellm/openai/teacher", "api_key": "teacher-key-0123456789"}


class ResponsesApi(Provider):
    def answer(self, method, path, headers, body):
        if path != "/v1/responses":
            return dialects.error(400, "This model is only supported in /v1/responses.")
        request = json.loads(body)
        turns = [item for item in request["input"] if item["role"] in ("user", "assistant")]
        reply = dialects.solve(
            {"messages": [{"role": "system"}, *turns]} | ({"tools": []} if request.get("tools") else {})
        )
        output = [{"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]}]
        if reply["content"]:
            part = {"type": "output_text", "text": reply["content"], "annotations": []}
            output.append({"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [part]})
        output += [
            {"type": "function_call", "call_id": call["id"], **call["function"]} for call in reply.get("tool_calls", [])
        ]
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        return (
            200,
            {"id": "1", "created_at": 1, "model": "teacher", "status": "completed", "output": output, "usage": usage},
            {},
        )


class MessagesApi(Provider):
    def answer(self, method, path, headers, body):
        self.paid.append((json.loads(body), dict(headers)))
        usage = {
            "input_tokens": 10,
            "cache_read_input_tokens": 900,
            "cache_creation_input_tokens": 90,
            "output_tokens": 5,
        }
        content = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "Hi"}]
        return (
            200,
            {
                "id": "1",
                "model": "m",
                "role": "assistant",
                "content": content,
                "stop_reason": "end_turn",
                "usage": usage,
            },
            {},
        )


def test_refused_parameters_are_adapted(provider):
    provider.script = dialects.openai_reasoning
    run_agents(provider, agent=dialects.write_both_agents(), **OPENAI)
    assert read_task_statuses() == BOTH_PASS
    assert read_sent_parameters("code") == [{"max_completion_tokens": 500}] * 2


def test_responses_only_model():
    with ResponsesApi() as provider:
        assert "litellm/openai/responses/NAME" in str(call_gateway(provider, build_request())[0])
        run_agents(
            provider, agent=dialects.write_both_agents(), **OPENAI | {"model_id": "litellm/openai/responses/teacher"}
        )
    assert read_task_statuses() == BOTH_PASS
    assert [record["reasoning"] for record in read_lines(RECORDS)] == ["Hm."] * 4
    assert read_sent_parameters("code")[0]["max_output_tokens"] == 500


def test_parameter_rejected_by_litellm_is_adapted(provider):
    provider.script = lambda request: "Hi"
    (reply,) = call_gateway(
        provider,
        build_request(stop=["x"], temperature=0.2, max_tokens=9),
        **OPENAI | {"model_id": "litellm/openai/gpt-5"},
    )
    assert (reply.content, reply.sent) == ("Hi", {"max_completion_tokens": 9})


def test_request_and_headers_reach_the_wire(provider):
    provider.script = lambda request: "Hi"
    fields = {"seed": 1, "reasoning_effort": "low", "thinking": {"type": "enabled"}, "chat_template_kwargs": {"a": 1}}
    (reply,) = call_gateway(provider, build_request(), request=fields, headers={"Authorization": "Basic abc"}, **OPENAI)
    assert provider.paid[0][0] == {"model": "teacher", **build_request().body, **fields}
    assert (reply.sent, provider.keys) == (fields, {"Basic abc"})


def test_claude_prompt_cache_is_requested_and_priced():
    with MessagesApi() as provider:
        (reply,) = call_gateway(provider, build_request(), model_id="litellm/anthropic/claude-haiku-4-5", api_key="key")
    assert "cache_control" in json.dumps(provider.paid[0][0]["messages"])
    assert (reply.content, reply.reasoning, reply.input_tokens) == ("Hi", "Hm.", 1000)
    assert reply.usd == pytest.approx((10 * 1 + 900 * 0.1 + 90 * 1.25 + 5 * 5) / 1e6)


@pytest.mark.parametrize(
    ("answer", "field", "expected"),
    [
        ({"content": "half", "finish_reason": "model_length"}, "is_complete", False),
        ({"content": "half", "finish_reason": "something_new"}, "is_complete", False),
        ({"content": "half", "finish_reason": "network_error"}, "is_transient", True),
        ({"content": None, "refusal": "No."}, "refusal", "No."),
        (dialects.error(200, "Slow down", code=429), "content", "Hi"),
        (dialects.error(402, "Wait", {"Retry-After": 0.01}), "content", "Hi"),
        (dialects.anthropic_without_credit({}), "is_fatal", True),
    ],
)
def test_irregular_responses_survive_litellm(provider, answer, field, expected):
    from distill_pipeline.core.messages.parsing import is_complete_finish_reason

    answers = [answer]
    provider.script = lambda request: answers.pop() if answers else "Hi"
    (result,) = call_gateway(provider, build_request(), max_retries=0, **OPENAI)
    assert (
        is_complete_finish_reason(result.finish_reason) if field == "is_complete" else getattr(result, field)
    ) == expected


def test_litellm_connects_only_to_teacher():
    program = """
import sys
from distill_pipeline_tests.models.test_litellm import MessagesApi, build_request, call_gateway

def forbid(event, args):
    if event == "socket.getaddrinfo" and args[0] not in ("127.0.0.1", b"127.0.0.1", None):
        print("looked up", args[0])
        raise OSError
    if event == "socket.connect" and args[1][0] != "127.0.0.1":
        print("connected to", args[1])
        raise OSError

sys.addaudithook(forbid)
with MessagesApi() as provider:
    (reply,) = call_gateway(provider, build_request(), model_id="litellm/anthropic/claude-haiku-4-5", api_key="key")
    print(reply.content)
"""
    environment = {"PYTHONPATH": str(REPO)}
    assert subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True).stdout == b"Hi\n"
