"""Which turns of a trace get loss, and what they hold."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill_pipeline.core.messages.rendering import to_turns
from distill_pipeline.ingest.messages import read_conversation
from distill_pipeline.training.exports.jsonl import export_jsonl
from distill_pipeline.training.exports.openai import to_openai_rows
from distill_pipeline.training.exports.unmasked import to_unmasked_rows
from distill_pipeline_tests.support.pipeline import (
    get_reject_reasons,
    make_chat,
    make_tool_call,
    read_dataset_rows,
    read_lines,
    release_dataset,
    write_traces,
)

LATEST = Path(".distill/datasets/latest")
RETRY = "Now let's retry: take care not to repeat previous errors! Try another way.\n"


def user(content):
    return {"role": "user", "content": content}


def assistant(content=None, *calls, **fields):
    return {"role": "assistant", "content": content, **fields} | ({"tool_calls": list(calls)} if calls else {})


def result(call_id, content, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **fields}


def parse_messages(*messages):
    return read_conversation(list(messages), []).messages


def get_targets(*messages):
    return [message.is_target for message in parse_messages(*messages) if message.role == "assistant"]


@pytest.mark.parametrize("key", ["weight", "loss", "loss_mask", "trainable", "Train"])
@pytest.mark.parametrize(
    ("value", "is_target"), [(0, False), (False, False), ("false", False), (1, True), (None, True)]
)
def test_source_mask_removes_target(key, value, is_target):
    assert get_targets(user("q"), assistant("a", **{key: value}), user("r"), assistant("b")) == [is_target, True]


@pytest.mark.parametrize(
    ("feedback", "is_target"),
    [
        (result("1", "Error: no such part"), False),
        (result("1", "KeyError: 'x'"), False),
        (result("1", {"error": "denied"}), False),
        (result("1", "denied", status="error"), False),
        (user([{"type": "tool_result", "tool_use_id": "1", "content": "denied", "is_error": True}]), False),
        (user(f"Error:\nboom\n{RETRY}"), False),
        (result("1", "Error rate: 3%"), True),
        (result("1", {"error": None, "n": 2}), True),
        (result("1", "Error: is how the file begins", is_error=False), True),
    ],
)
def test_failed_step_is_not_target(feedback, is_target):
    assert get_targets(user("q"), assistant(None, make_tool_call(1, "f", {})), feedback, assistant("b")) == [
        is_target,
        True,
    ]


@pytest.mark.parametrize("how", ["masked", "masked beside the messages", "failed"])
def test_context_gets_no_loss_in_any_config_or_export(how):
    bad = assistant("BAD", make_tool_call(1, "f", {}), weight=int(how != "masked"))
    opening = [user("q"), bad, result("1", "Error: no" if how == "failed" else "ok")]
    beside = {"loss_mask": [0, 0, 0, 1, 0, 1]} if how == "masked beside the messages" else {}
    good = [*opening, assistant(None, make_tool_call(2, "g", {})), result("2", "7"), assistant("GOOD")]
    values = [{"messages": good, "ok": True} | beside, {"messages": [user("q"), assistant("WRONG")], "ok": False}]
    release_dataset(sources=write_traces(values, outcome="ok"), validation_share=0)

    for config in ("sft", "tools"):
        assert [row["is_target"] for row in read_dataset_rows(config)] == [[False, False, False, True, False, True]]
    assert read_dataset_rows("dpo") == []
    assert "BAD" not in str([row["completion"] for row in read_dataset_rows("steps") + read_dataset_rows("kto")])
    for config in ("sft", "tools"):
        for shape in (to_unmasked_rows, to_openai_rows):
            export_jsonl(LATEST, config, "train", Path("out.jsonl"), shape)
            (row,) = read_lines("out.jsonl")
            learned = [turn for turn in row["messages"] if turn["role"] == "assistant" and turn.get("weight", 1)]
            assert (len(learned), "BAD" in str(learned), "BAD" in str(row)) == (2, False, True)


def test_run_is_truncated_after_last_target():
    tail = [user("more"), assistant("masked", weight=0)]
    sources = write_traces([[user("q"), assistant("a"), *tail], tail])
    assert get_reject_reasons(sources=sources) == [None, "no_target"]
    release_dataset(sources=sources)
    assert (
        read_dataset_rows()[0]["messages"][-1]["content"]
        == read_dataset_rows("kto")[0]["completion"][0]["content"]
        == "a"
    )


@pytest.mark.parametrize(
    "reply",
    [
        assistant("No.", reasoning_content="Hm."),
        assistant("No.", reasoning="Hm.", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]),
        assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "No."}]),
        assistant([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "No."]),
        assistant([{"type": "redacted_thinking", "data": "x"}, {"type": "reasoning", "text": "Hm."}, "No."]),
        assistant("<think>Hm.</think>No."),
        assistant("Hm.\n</think>\n\nNo."),
        assistant("<think>Hm.</think>\nNo.", reasoning_content="Hm."),
    ],
)
def test_reasoning_precedes_text_in_every_shape(reply):
    assert to_turns(parse_messages(user("q"), reply), [])[1]["content"] == "<think>\nHm.\n</think>\n\nNo."


def test_quoted_think_tag_is_not_reasoning():
    text = "Use reply.split('</think>') to drop a <think> block."
    assert to_turns(parse_messages(user("q"), assistant(text)), [])[1]["content"] == text


def test_reasoning_is_a_field_in_tools_and_can_be_left_out():
    def run(reasoning):
        return [
            user("q"),
            assistant(None, make_tool_call(1, "f", {}), reasoning=reasoning),
            result("1", "7"),
            assistant("a"),
        ]

    sources = write_traces([run("SECRETLY"), run("SECRETLY too")])
    release_dataset(sources=sources)
    assert [row["messages"][1]["reasoning_content"] for row in read_dataset_rows("tools")] == [
        "SECRETLY",
        "SECRETLY too",
    ]
    assert release_dataset(sources=sources, keep_reasoning=False, allow_shrink=True).manifest.rejected == {
        "duplicate": 1
    }
    assert "SECRETLY" not in str([read_dataset_rows(config) for config in ("sft", "tools", "steps", "kto")])


@given(st.permutations(range(4)), st.sampled_from(["id", "name", "blocks"]))
def test_results_follow_in_the_order_of_their_calls(order, matched_by):
    calls = [make_tool_call(f"c{n}", f"f{n}", {}) for n in range(4)]
    results = {
        "id": [result(f"c{n}", f"r{n}") for n in order],
        "name": [{"role": "function", "name": f"f{n}", "content": f"r{n}"} for n in order],
        "blocks": [user([{"type": "tool_result", "tool_use_id": f"c{n}", "content": f"r{n}"} for n in order])],
    }[matched_by]
    turns = parse_messages(user("q"), assistant(None, *calls), *results, assistant("a"))[2:-1]
    assert [(turn.role, turn.parts[0].call_id, turn.text) for turn in turns] == [
        ("tool", f"c{n}", f"r{n}") for n in range(4)
    ]


def test_missing_result_is_not_fabricated():
    calls = assistant(None, make_tool_call(1, "f", {}), make_tool_call(2, "g", {}))
    sources = write_traces(
        [[user("q"), calls, feedback, assistant("a")] for feedback in (result("2", "7"), user("Stop."))]
    )
    assert get_reject_reasons(sources=sources) == ["unanswered_call", None]
    release_dataset(sources=sources)
    assert ([turn["content"] for turn in read_dataset_rows()[0]["messages"][2:]], read_dataset_rows("tools")) == (
        ["Stop.", "a"],
        [],
    )


@pytest.mark.parametrize(
    "call",
    [
        [{"from": "function_call", "value": '<think>Hm.</think>\n{"name": "f", "arguments": {"x": 1}}'}],
        [
            assistant("<think>Hm.</think>"),
            {"role": "tool_call", "content": '{"name": "f", "arguments": "{\\"x\\": 1}"}'},
        ],
        [assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "f", "input": {"x": 1}}])],
    ],
)
def test_reasoning_and_call_in_alternative_shapes(call):
    turns = to_turns(parse_messages(user("q"), *call, {"role": "tool_response", "content": "7"}, assistant("a")), [])
    assert [turn["content"] for turn in turns[1:3]] == [
        '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>',
        "<tool_response>\n7\n</tool_response>",
    ]


@pytest.mark.parametrize(
    ("observation", "after"),
    [("900\n12", [("tool", "12"), ("tool", "900")]), ("9\n00\n12", [("user", "Observation:\n9\n00\n12")])],
)
def test_smolagents_framework_text_is_not_target(observation, after):
    calls = [make_tool_call("z", "stock", {"part": "bolt"}), make_tool_call("a", "stock", {"part": "nut"})]
    messages = parse_messages(
        user("q"),
        assistant(
            "Here are the facts I know and the plan of action that I will follow to solve the task:\n```\nLook.\n```"
        ),
        user("Now proceed."),
        assistant("Tool call z: calling 'stock' with arguments: {'part': 'bolt'}"),
        {"role": "tool-call", "content": f"Calling tools:\n{calls}"},
        {"role": "tool-response", "content": f"Observation:\n{observation}"},
    )
    assert [message.text for message in messages if message.is_target] == ["Look.", ""]
    assert [(message.role, message.text) for message in messages[4:]] == after
    # Results that cannot be told apart stay in the order of the ids, and so the calls take that order.
    assert [call.id for call in messages[3].tool_calls] == (["z", "a"] if len(after) == 2 else ["a", "z"])


@pytest.mark.parametrize("key", ["finish_reason", "stop_reason"])
def test_unknown_finish_reason_is_cut_off(key):
    good, bad = [None, "stop", "STOP", "end_turn", "tool_calls"], ["length", "MAX_TOKENS", "abort", "some_new_one"]
    values = [[user(f"q {reason}"), assistant("a", **{key: reason})] for reason in good + bad]
    assert get_reject_reasons(sources=write_traces(values)) == [None] * len(good) + ["cut_off_reply"] * len(bad)


def test_system_list_is_kept_and_opening_greeting_is_context():
    system = [{"type": "text", "text": "Be kind."}, {"type": "text", "text": "Be brief."}]
    release_dataset(
        sources=write_traces([{"system": system, "messages": [assistant("Hi."), user("q"), assistant("a")]}])
    )
    (row,) = read_dataset_rows()
    assert row["messages"][0] == {"role": "system", "content": "Be kind.\nBe brief."}
    assert row["is_target"] == [False, False, False, False, True]


def test_fail_and_failed_are_equivalent():
    release_dataset(
        sources=write_traces([make_chat(word, "a", ok=word) for word in ("fail", "FAILED", "passed")], outcome="ok")
    )
    assert [row["label"] for row in read_dataset_rows("kto")] == [False, False, True]


@pytest.mark.parametrize("as_text", [False, True])
def test_deeply_nested_arguments_are_invalid_line(as_text):
    deep = '{"a":' * 900 + "1" + "}" * 900
    line = json.dumps([user("q"), assistant(None, make_tool_call(1, "f", "DEEP"))])
    sources = write_traces([make_chat("r", "a")])
    with Path("traces.jsonl").open("a") as file:
        file.write(line.replace('"DEEP"', json.dumps(deep) if as_text else deep) + "\n")
    assert not release_dataset(sources=sources, max_bad_line_share=0.5).problems
    assert [(bad["line"], bad["cause"]) for bad in read_lines(".distill/bad_lines.ndjson")] == [
        (2, "nested too deeply")
    ]


@pytest.mark.parametrize("text", ["1,7.919\n" * 500, "遺伝子" * 500])
def test_max_length_cuts_no_row_even_at_a_token_a_byte(text):
    manifest = release_dataset(sources=write_traces([make_chat(text, "a")])).manifest
    assert manifest.max_length("sft") > manifest.percentile("sft", 0.5) >= len(text.encode())
