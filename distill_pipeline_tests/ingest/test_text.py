import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill_pipeline.core.messages.rendering import has_alternating_roles, to_turns
from distill_pipeline.core.messages.trajectory import Message, Text
from distill_pipeline.ingest.formats.records.decoder import RecordDecoder
from distill_pipeline.ingest.formats.records.reprs import decode_prompt_content
from distill_pipeline.ingest.smolagents import close_block

SPECIAL_TEXT = st.lists(st.sampled_from([*"\\'\"\n\x85\u2028é疾😀xu0", "\\n", "'}]", "}, {'", "\\N{"]) | st.text()).map(
    "".join
)


@given(st.lists(SPECIAL_TEXT, min_size=1, max_size=2), st.booleans())
def test_parts_repr_round_trips(texts, is_ascii):
    stored = json.dumps(str([{"type": "text", "text": text} for text in texts]), ensure_ascii=is_ascii)
    assert decode_prompt_content(msgspec.Raw(stored.encode())) == "\n".join(texts)


@pytest.mark.parametrize("ending", ["'}]", "'cut off", "'a\\'}]", "b'a'}] and more", "'\\UFFFFFFFF'}]"])
def test_invalid_repr_is_unchanged(ending):
    text = f"[{{'type': 'text', 'text': {ending}"
    assert decode_prompt_content(msgspec.Raw(json.dumps(text).encode())) == text


@pytest.mark.parametrize(
    ("reply", "closed"),
    [
        ("<code>\nx\n", "<code>\nx\n</code>"),
        ("<code>\nx\n</co", "<code>\nx\n</code>"),
        ("<code>\nx < 1\n</code>\n", "<code>\nx < 1\n</code>\n"),
        ("<code>\nx < 1", "<code>\nx < 1</code>"),
        ("no code", "no code"),
        ('{"code": "<code>x"}', '{"code": "<code>x"}'),
    ],
)
def test_close_block_is_idempotent(reply, closed):
    assert close_block(reply, "</code>") == close_block(closed, "</code>") == closed


@given(st.lists(st.sampled_from(["system", "user", "assistant"])))
def test_role_alternation_preserves_text(roles):
    turns = [Message(role, [Text(f"<{index}>")]) for index, role in enumerate([*roles, "assistant"])]
    joined = to_turns(turns, [])
    assert has_alternating_roles([turn["role"] for turn in joined])
    assert "".join(t["content"] for t in joined).replace("\n", "") == "".join(t.text for t in turns)


MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "assistant", "User"]), "content": st.sampled_from(["a", '{"role"', None])},
        optional={"name": st.just("b")},
    ),
    max_size=4,
)
OTHER_FIELDS = st.dictionaries(st.sampled_from(["request", "response"]), MESSAGES, max_size=1)


@given(st.lists(st.tuples(MESSAGES, st.integers(0, 9), OTHER_FIELDS, OTHER_FIELDS, st.booleans()), max_size=8))
def test_prefix_cache_matches_full_parse(steps):
    decode, history = RecordDecoder(), [{"role": "system", "content": "s"}]
    for added, kept, before, after, is_compact in steps:
        history = history[: kept + 1] + added
        messages = [*history, {"role": "assistant", "content": "r"}]
        record = {key: history + value for key, value in before.items()} | {"messages": messages} | after
        record |= {"purpose": "agent", "call_index": 0, "pmc_id": "PMC1"}
        line = json.dumps(record, separators=(",", ":") if is_compact else None).encode()
        assert decode(line) == RecordDecoder()(line)
