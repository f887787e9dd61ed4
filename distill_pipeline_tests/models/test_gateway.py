import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill_pipeline.core.settings import load_settings
from distill_pipeline.errors import PipelineError
from distill_pipeline.models import errors
from distill_pipeline.models.errors import ProviderError
from distill_pipeline.models.prompt_truncation import TruncationDetector
from distill_pipeline_tests.support.dialects import error
from distill_pipeline_tests.support.gateway import build_request, call_gateway
from distill_pipeline_tests.support.provider import Provider

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture
def provider(provider):
    provider.script = lambda request: "Hi"
    return provider


def test_request_and_headers_reach_the_wire(provider, monkeypatch):
    fields = {"seed": 7, "temperature": 0, "thinking": {"type": "enabled"}, "provider": {"order": ["a"]}}
    monkeypatch.setenv("DISTILL_REQUEST", json.dumps(fields | {"tool_choice": "auto", "stop": []}))
    monkeypatch.setenv("DISTILL_HEADERS", '{"Authorization": "Basic abc"}')
    plain, with_tools = call_gateway(
        provider, build_request(stop=["x"]), build_request(tools=TOOLS, tool_choice="required"), api_key="k"
    )
    assert (plain.sent, with_tools.sent) == (fields, fields | {"tool_choice": "auto"})
    assert provider.paid[0][0] == {"model": "teacher", **build_request().body, **fields}
    assert provider.keys == {"Basic abc"}


def test_each_teacher_gets_own_calls_and_key(provider, monkeypatch):
    monkeypatch.setenv("THIRD_KEY", "third-key-0123")
    with Provider() as other:
        other.script = lambda request: "Hi"
        stronger = [
            "big",
            {"model_id": "keyless", "api_base": other.url},
            {"model_id": "third", "api_base": other.url, "api_key_env": "THIRD_KEY", "request": {"seed": 3}},
        ]
        questions = [build_request(teacher=at) for at in range(4)]
        replies = call_gateway(
            provider, *questions, api_key="first-key", request={"seed": 1}, stronger_teachers=stronger
        )
    assert [request["model"] for request, _ in provider.paid + other.paid] == ["teacher", "big", "keyless", "third"]
    assert [reply.sent.get("seed") for reply in replies] == [1, 1, None, 3]
    assert (provider.keys, other.keys) == ({"Bearer first-key"}, {None, "Bearer third-key-0123"})


def test_keys_are_secret_and_scoped_to_provider(monkeypatch):
    monkeypatch.setenv("SECOND_KEY", "second")
    headers = {"Helicone-Auth": "Bearer abc", "X-Gate": "a1b2c3d4e5f6g7h8i9", "X-Title": "my project"}
    headers["anthropic-beta"] = "interleaved-thinking-2025-05-14"
    stronger = ["litellm/anthropic/big", {"model_id": "b", "api_key_env": "SECOND_KEY"}]
    settings = load_settings({"api_key": "first", "headers": headers, "stronger_teachers": stronger})
    assert settings.secrets == ["first", "second", "Bearer abc", "abc", "a1b2c3d4e5f6g7h8i9"]
    assert (settings.teachers[1].api_key, settings.teachers[1].headers) == (None, {})
    assert "a1b2" not in repr(settings) + settings.model_dump_json()


def test_unset_key_variable_fails_before_any_call(provider):
    with pytest.raises(PipelineError, match="api_key_env of big is not set"):
        call_gateway(provider, build_request(), stronger_teachers=[{"model_id": "big", "api_key_env": "NO_SUCH_KEY"}])
    assert not provider.arrivals


@pytest.mark.parametrize(
    ("settings", "usd"),
    [
        ({"model_id": "gpt-4o-mini"}, 100 * 0.15 + 900 * 0.075 + 200 * 0.6),
        ({"model_id": "gpt-4o-mini", "price_input": 2, "price_output": 3}, 100 * 2 + 900 * 1 + 200 * 3),
        ({"price_input": 2, "price_output": 3}, 1000 * 2 + 200 * 3),
        ({"price_input": 2, "price_output": 3, "price_cached_input": 0.2}, 100 * 2 + 900 * 0.2 + 200 * 3),
    ],
)
def test_cost_uses_configured_or_listed_prices(provider, settings, usd):
    usage = {"prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1200}
    provider.script = lambda request: {
        "content": "Hi",
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": 900}},
    }
    assert call_gateway(provider, build_request(), budget_usd=1, **settings)[0].usd == pytest.approx(usd / 1e6)


@pytest.mark.parametrize("model_id", ["unlisted", "deepseek-r1:8b"])
def test_budget_requires_price_of_every_teacher(provider, model_id):
    with pytest.raises(PipelineError, match=f"needs price_input and price_output for {model_id}"):
        call_gateway(provider, budget_usd=1, price_input=1, price_output=1, stronger_teachers=model_id)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (429, "You exceeded your quota, see https://platform.openai.com/docs. type: insufficient_quota", "fatal"),
        (429, "Insufficient balance or no resource package.", "fatal"),
        (429, '[{"error": {"message": "You exceeded your current quota", "status": "RESOURCE_EXHAUSTED"}}]', "wait"),
        (402, "Insufficient credits", "fatal"),
        (403, "Key limit exceeded", "fatal"),
        (400, "API key not valid. Please pass a valid API key.", "fatal"),
        (400, "The model's input names an image that was not found", "task"),
        (400, "model tool 'x' does not exist", "task"),
        (403, "Your input was flagged by moderation", "task"),
        (429, "Request too large for this model on tokens per min: Limit 30000, Requested 50000", "task"),
        (529, "Overloaded", "wait"),
    ],
)
def test_error_classification(status, body, kind):
    found = ProviderError(body, status)
    is_fatal = found.is_fatal or (found.is_rejection and found.suggests_wrong_setup)
    assert ("fatal" if is_fatal else "wait" if found.is_transient else "task") == kind


def test_persistent_quota_error_is_fatal(provider, monkeypatch):
    monkeypatch.setattr(errors, "PER_MINUTE_LIMIT_SECONDS", 0.1)
    provider.script = lambda request: error(429, "Quota", {"Retry-After": 0.03}, code="insufficient_quota")
    assert call_gateway(provider, build_request())[0].is_fatal
    assert len(provider.arrivals) > 1


def test_400_for_every_task_is_fatal(provider):
    provider.script = lambda request: error(400, "Unknown parameter: 'thinking'.", param="thinking")
    results = call_gateway(provider, *[build_request(f"Task {n}") for n in range(3)], request={"thinking": True})
    assert [result.is_fatal for result in results] == [False, False, True]
    assert "check `request`" in str(results[-1])


@pytest.mark.parametrize("is_about_the_key", [True, False])
def test_first_403_is_fatal_only_if_probe_fails(provider, is_about_the_key):
    provider.script = lambda request: error(403, "No") if is_about_the_key or "Bad" in json.dumps(request) else "OK"
    assert call_gateway(provider, build_request("Bad"))[0].is_fatal == is_about_the_key


@pytest.mark.parametrize(("status", "message"), [(400, "model file not found"), (404, "No endpoint takes images")])
def test_rejections_of_some_tasks_are_not_fatal(provider, status, message):
    provider.script = lambda request: error(status, message) if "Bad" in json.dumps(request) else "OK"
    _, *results = call_gateway(provider, build_request(), *[build_request(f"Bad {n}") for n in range(20)])
    assert not any(result.is_fatal or result.is_transient for result in results)
    assert len(provider.paid) == 3  # with two probes


@pytest.mark.parametrize(
    "message",
    ["Your prompt was blocked: 'temperature is not supported'", "'max_tokens' is too large: this model takes 4096"],
)
def test_task_specific_error_keeps_no_adaptation(provider, message):
    provider.script = lambda request: error(400, message) if "Bad" in json.dumps(request) else "OK"
    _, reply = call_gateway(provider, build_request("Bad"), build_request(), temperature=0.5, max_tokens=9)
    assert reply.sent == {"temperature": 0.5, "max_tokens": 9}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("stop", "Argument not supported on this model: stop"),
        ("stop", "This model doesn't support the stopSequences field."),
        ("tool_choice", "Thinking may not be enabled when tool_choice forces tool use."),
        ("tool_choice", 'tool_choice: type "tool" and "any" are not supported for this model.'),
        ("tool_choice", "The tool_choice parameter does not support being set to required or object in thinking mode"),
        ("temperature", "`temperature` is deprecated for this model."),
        ("temperature", "`temperature` may only be set to 1 when thinking is enabled."),
        ("temperature", "invalid temperature: only 1 is allowed for this model"),
    ],
)
def test_rejected_parameter_is_detected_from_message(provider, name, message):
    provider.script = lambda request: error(400, message) if name in request else "OK"
    fields = {"stop": ["x"], "tool_choice": "required", "temperature": 0}
    replies = call_gateway(provider, *[build_request(tools=TOOLS, **fields)] * 2)
    assert [set(reply.sent) for reply in replies] == [set(fields) - {name, "stop"}, set(fields) - {name}]
    assert len(provider.arrivals) == 3


@pytest.mark.parametrize(
    ("content", "finish_reason", "expected"),
    [
        ("a STOP b", "stop", ("a ", "stop")),
        ("a STOP b", "length", ("a ", "length")),  # it may be reasoning that lacks its closing tag
        ("a", "MAX_TOKENS", ("a", "MAX_TOKENS")),
        ("a", "RECITATION", ("a", "RECITATION")),
        ("a STOP\n</think>\nb STOP c", "stop", ("b ", "stop")),
        ("<think>a STOP", "length", ("", "length")),
        ("import os", "content_filter", ("", "refusal")),
    ],
)
def test_reply_is_cut_at_stop_sequence(provider, content, finish_reason, expected):
    choice = {"message": {"content": content}, "finish_reason": finish_reason}
    provider.script = lambda request: (200, {"choices": [choice]}, {})
    (reply,) = call_gateway(provider, build_request(stop=["STOP"]))
    assert (reply.content, reply.finish_reason) == expected


def test_reasoning_opened_by_the_template_is_never_cut_at_a_stop_sequence(provider):
    provider.script = lambda request: "Draft: 1 STOP, no.\n</think>\n2 STOP 3"
    replies = call_gateway(provider, *[build_request(stop=["STOP"])] * 2)
    assert [(reply.reasoning, reply.content) for reply in replies] == [("Draft: 1 STOP, no.", "2 ")] * 2
    assert len(provider.paid) == 2


@pytest.mark.parametrize(
    ("settings", "fields", "usd"),
    [
        ({"model_id": "gpt-5"}, {"service_tier": "priority"}, 1000 * 2.5 + 100 * 20),
        ({"model_id": "gpt-5", "request": {"service_tier": "flex"}}, {}, 1000 * 0.625 + 100 * 5),
        ({"model_id": "gpt-5", "request": {"service_tier": "priority"}}, {"service_tier": "default"}, 1250 + 1000),
        ({"model_id": "gpt-5", "price_input": 1, "price_output": 1}, {"service_tier": "priority"}, 2200),
        ({"price_input": 1, "price_output": 1}, {"usage": {"cost": 0.5}}, 500_000),
        ({}, {"usage": {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}}, 2_100_000),
        (
            {"price_input": 1, "price_output": 1},
            {"usage": {"prompt_tokens_details": {"cache_write_tokens": 800}}},
            1300,
        ),
    ],
)
def test_cost_follows_tier_reported_cost_and_cache_writes(provider, settings, fields, usd):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | fields.get("usage", {})
    provider.script = lambda request: (
        200,
        {"choices": [{"message": {"content": "Hi"}}]} | fields | {"usage": usage},
        {},
    )
    assert call_gateway(provider, build_request(), **settings)[0].usd == pytest.approx(usd / 1e6)


def build_turns(*word_counts):
    return [{"role": "user", "content": "word " * count} for count in word_counts]


def test_truncation_is_detected_from_previous_count():
    prompts = TruncationDetector()
    assert not prompts.is_truncated(build_turns(3000), 4000)
    assert prompts.is_truncated(build_turns(3000, 50, 100), 4096)
    assert prompts.is_truncated(build_turns(3000, 50, 100), 1200)  # a whole turn was dropped
    assert not prompts.is_truncated(build_turns(3000, 50, 100), 4180)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=9), st.floats(1, 3))
def test_complete_prompt_is_never_reported_truncated(word_counts, tokens_per_word):
    prompts = TruncationDetector()
    for end in range(1, len(word_counts) + 1, 2):
        assert not prompts.is_truncated(build_turns(*word_counts[:end]), int(sum(word_counts[:end]) * tokens_per_word))
