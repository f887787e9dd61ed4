"""Property tests of the stream parsers, against the test provider's own encoders."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distill_pipeline.models.apis import APIS
from distill_pipeline.models.apis.base import EventSplitter, merge_deltas
from distill_pipeline_tests.support.api_provider import BUILDERS, Reply, encode_event

TEXT = st.text('a é\n\r"\u2028{', max_size=12)
CALLS = st.lists(st.tuples(st.sampled_from(["f", "g"]), st.dictionaries(TEXT, TEXT, max_size=2)), max_size=3)
REQUEST = {"model": "teacher", "stream_options": {"include_usage": True}}


def accumulate(api, data, chunk_size):
    accumulator, splitter = APIS[api].create_accumulator(), EventSplitter()
    for start in range(0, len(data), chunk_size):
        for _, payload in splitter.feed(data[start : start + chunk_size]):
            if payload not in (b"", b"[DONE]"):
                accumulator.add_event(json.loads(payload))
    assert accumulator.is_complete
    return accumulator.build_body()


@pytest.mark.parametrize("api", BUILDERS)
@settings(max_examples=25)
@given(st.builds(Reply, TEXT, TEXT, CALLS), st.integers(1, 300), st.sampled_from([b"\n", b"\r\n"]))
def test_stream_gives_the_body_of_the_unstreamed_response(api, reply, chunk_size, newline):
    response, events = BUILDERS[api](reply, 0, REQUEST)
    data = b": comment\n\n" + b"".join(map(encode_event, events))
    assert accumulate(api, data.replace(b"\n", newline), chunk_size) == response
    assert accumulate(api, APIS[api].encode_stream(response, REQUEST), chunk_size) == response


def test_tool_calls_without_an_index_are_told_apart_by_id():
    calls = [{"id": name, "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    assert merge_deltas([{"tool_calls": [call]} for call in calls]) == {"tool_calls": calls}


def test_mistral_thinking_blocks_are_merged():
    thoughts = [[{"type": "thinking", "thinking": [{"type": "text", "text": text}]}] for text in ("H", "m")]
    assert merge_deltas([{"content": content} for content in ("", *thoughts, "Y", "es")])["content"] == [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "Yes"},
    ]
