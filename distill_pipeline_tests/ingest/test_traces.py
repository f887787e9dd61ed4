import json

import pytest

from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    get_reject_reasons,
    make_chat,
    read_dataset_rows,
    release_dataset,
    write_traces,
)

FUNCTION = {"name": "weigh", "parameters": {"type": "object"}}
CALL = {"name": "weigh", "arguments": '{"kg": 0.7}'}
ASK, REPLY = {"role": "user", "content": "Weigh it."}, {"role": "assistant", "content": "Light."}
SHAPES = {
    "openai": {
        "messages": [
            ASK,
            {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "type": "function", "function": CALL}]},
            {"role": "tool", "tool_call_id": "a", "content": "ok"},
            REPLY,
            {"role": "user", "content": "Thanks."},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
    "legacy": {
        "messages": [ASK, {"role": "assistant", "function_call": CALL}, {"role": "function", "content": "ok"}, REPLY],
        "functions": [FUNCTION],
    },
    "sharegpt": {
        "conversations": [
            {"from": name, "value": value}
            for name, value in [
                ("Human", "Weigh it."),
                ("function_call", json.dumps(CALL)),
                ("observation", "ok"),
                ("gpt", "Light."),
            ]
        ],
        "tools": json.dumps([FUNCTION]),
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_conversation(shape):
    release_dataset(sources=write_traces([SHAPES[shape]]))
    (row,) = read_dataset_rows("tools")
    assert [turn["role"] for turn in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert row["messages"][1]["tool_calls"][0]["function"] == {"name": "weigh", "arguments": {"kg": 0.7}}
    assert row["messages"][2]["tool_call_id"] == row["messages"][1]["tool_calls"][0]["id"]
    assert row["tools"] == [{"type": "function", "function": FUNCTION}]
    assert [turn["content"] for turn in read_dataset_rows()[0]["messages"][1:]] == [
        "Weigh it.",
        '<tool_call>\n{"name": "weigh", "arguments": {"kg": 0.7}}\n</tool_call>',
        "<tool_response>\nok\n</tool_response>",
        "Light.",
    ]


def test_smolagents_call_echo_is_removed():
    echo = "Calling tools:\n[{'id': 'c', 'function': {'name': 'python_interpreter', 'arguments': 'x'}}]"
    step = [("assistant", "<code>x</code>"), ("tool-call", echo), ("tool-response", "Observation:\n1")]
    turns = [
        {"role": role, "content": [{"type": "text", "text": text}]} for role, text in [("user", "Go"), *step, *step]
    ]
    release_dataset(sources=write_traces([{"log": {"turns": turns}}], messages="log.turns", all_good=True))
    assert [turn["content"] for turn in read_dataset_rows()[0]["messages"]] == [
        "Go",
        "<code>x</code>",
        "Observation:\n1",
        "<code>x</code>",
    ]
    assert read_dataset_rows("steps")[1]["prompt"][1]["content"] == f"<code>x</code>\n{echo}"


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ({}, [1, 1.0, True, "TRUE", "pass", "1"], [0, 0.99, False, "false", "timeout"]),
        ({"pass_value": "done"}, ["Done"], ["pass", 1]),
        ({"expected": "truth"}, [" 007"], ["7"]),
    ],
)
def test_outcomes(source, good, bad):
    values = [make_chat(str(index), "a", result=value, truth="007") for index, value in enumerate([*good, *bad, None])]
    expected = [None] * len(good) + ["not_passed"] * len(bad) + ["unknown_outcome"]
    assert get_reject_reasons(sources=write_traces(values, outcome="result", **source)) == expected


def test_task_id_field_and_reject_reasons():
    picture = [{"type": "image_url", "image_url": {"url": "x"}}]
    broken = {"messages": [ASK, {"role": "assistant", "function_call": {"name": "f", "arguments": "{oops"}}]}
    values = [make_chat(picture, "A cat."), make_chat("Hi", " "), broken, make_chat("Hi", "Hello")]
    table = build_curated_table(
        sources=write_traces([value | {"n": index} for index, value in enumerate(values)], all_good=True, task_id="n")
    )
    assert table["reject_reason"].to_list() == ["has_media", "empty_reply", "unparsable_reply", None]
    assert table["task_id"].to_list() == ["0", "1", "2", "3"]
