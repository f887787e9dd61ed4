"""The parser of provider responses that the gateway and the log formats share."""

import pytest

from distill_pipeline.core.messages.apis.bodies import parse_response
from distill_pipeline.core.messages.apis.usage import parse_usage

MESSAGE = {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}, (9, 2, 4, 0)),
        ({"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 4}, (9, 2, 4, 0)),
        ({"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 16}, (9, 7, 0, 0)),
        ({"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 4}}, (9, 2, 4, 0)),
        ({"input_tokens": 9, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 1}, (14, 0, 4, 1)),
        ({"promptTokenCount": 9, "totalTokenCount": 12, "cachedContentTokenCount": 4}, (9, 3, 4, 0)),
    ],
)
def test_usage_counts_cached_tokens_as_input(usage, expected):
    assert parse_usage(usage) == expected


@pytest.mark.parametrize(
    ("body", "finish_reason"),
    [
        ({"choices": [{"message": {"content": None}, "finish_reason": "length"}]}, "length"),
        ({"choices": [{"error": {"code": 502}}]}, "error"),
        ({"choices": [{"message": MESSAGE, "finish_reason": "stop", "native_finish_reason": "abort"}]}, "abort"),
        ({"choices": [{"message": MESSAGE, "provider_specific_fields": {"native_finish_reason": "OTHER"}}]}, "OTHER"),
        ({"object": "response", "output": [], "incomplete_details": {"reason": "max_tokens"}}, "max_tokens"),
        (MESSAGE | {"stop_reason": "pause_turn"}, "pause_turn"),
    ],
)
def test_incomplete_response_is_cut_off(body, finish_reason):
    response = parse_response(body)
    assert (response.finish_reason, response.messages[-1].is_cut_off) == (finish_reason, True)


@pytest.mark.parametrize(
    "body",
    [
        {"choices": [{"message": {"content": None, "refusal": "No."}}]},
        {"output": [{"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}]},
    ],
)
def test_refusal_is_reported(body):
    assert parse_response(body).refusal == "No."
