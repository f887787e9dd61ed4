import json
from itertools import compress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.io.json import ujson_loads

from distill_pipeline.dataset.release.arrow_tables import encode_exact_json
from distill_pipeline_tests.support import teams
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    load_hf_dataset,
    make_chat,
    make_tool_call,
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
    write_tasks,
    write_traces,
)
from distill_pipeline_tests.support.provider import code, native_call, step_of


@pytest.mark.parametrize("kind", ["code", "tools"])
def test_plans_managed_agents_and_forced_answers_follow_their_own_prompts(provider, kind):
    provider.script = teams.script
    Path("tasks.csv").write_text(teams.TASKS.format(kind=kind, stream=False))
    run_agents(provider, agent=teams.__name__)
    assert not release_dataset().problems
    records, rows = read_lines(RECORDS), read_dataset_rows()
    targets = ["".join(turn["content"] for turn in compress(row["messages"], row["is_target"])) for row in rows]
    assert [word for word in ("Calling tools", "Here are the facts") if word in str(targets)] == []
    assert sum(sum(row["is_target"]) for row in rows) == len(read_dataset_rows("steps"))
    assert (len(rows), targets[-1], rows[-1]["source_line"]) == (5, "42", len(records))
    for row in rows:
        assert row["messages"][0]["content"].startswith(records[row["source_line"] - 1]["messages"][0]["content"])
    assert "take care not to repeat" in str(rows)

    failed = [
        index
        for index, record in enumerate(records, 1)
        if "1 / 0" in record["messages"][-1]["content"] or "no_such" in record["tool_calls"]
    ]
    repeated = 7  # the managed agent's second call is the same as its first
    assert [step["source_line"] for step in read_dataset_rows("steps")] == [
        line for line in range(1, len(records) + 1) if line not in (*failed, repeated)
    ]
    if kind == "code":
        assert all(
            [turn | {"extra": ""} for turn in step["prompt"]] == records[step["source_line"] - 1]["messages"][:-1]
            for step in read_dataset_rows("steps")
        )


def test_tool_call_that_fails_first_keeps_its_error(provider):
    write_tasks(1)
    Path("agent.py").write_text(
        "import smolagents\nbuild_agent = lambda model, task: smolagents.ToolCallingAgent([], model)"
    )
    provider.script = lambda request: native_call("final_answer", answer="1") if provider.paid else native_call("oops")
    run_agents(provider, agent="agent.py")
    release_dataset()
    messages = read_dataset_rows("tools")[0]["messages"]
    assert [turn["role"] for turn in messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert messages[3]["content"].startswith("Error:\nUnknown tool oops")
    assert [step["source_line"] for step in read_dataset_rows("steps")] == [2]


def test_dpo_pairs_start_at_divergence_and_exclude_errors(provider):
    write_tasks(1)
    endings = [code("final_answer(1)"), code("final_answer(2)"), code("final_answer(2)"), (500, {}, {})]
    provider.script = lambda request: endings.pop(0) if step_of(request) else code("print('look')")
    run_agents(provider, samples=4, concurrency=1, max_retries=0)
    release_dataset()
    (pair,) = read_dataset_rows("dpo")
    assert [turn["role"] for turn in pair["prompt"]] == ["system", "user", "assistant", "user"]
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == (
        code("final_answer(1)"),
        code("final_answer(2)"),
    )
    assert [(row["source_line"], row["label"]) for row in read_dataset_rows("kto")] == [(2, True), (4, False)]


def test_dpo_chosen_differs_from_rejected():
    result = release_dataset(
        sources=write_traces([make_chat("q", "same", ok=True), make_chat("q", "same ", ok=False)], outcome="ok")
    )
    assert list(result.manifest.rows) == ["sft", "steps", "kto"]


def test_tool_arguments_round_trip():
    arguments = [{"a": 0.7}, {"b": "x", "n": None}, {"c": [1, 0.3, {"d": "007"}], "e": 2**60}, {}]
    turns = [
        [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [make_tool_call(1, "f", own)]}]
        for own in arguments
    ]
    release_dataset(sources=write_traces(turns))
    loaded = load_hf_dataset(".distill/datasets/latest", "tools", split="train")
    assert [row["messages"][1]["tool_calls"][0]["function"]["arguments"] for row in loaded] == arguments
    assert loaded[0]["messages"][0] == {"role": "user", "content": "q"}


@given(st.floats(-1e9, 1e9).map(lambda number: round(number, 9)) | st.floats(1e-12, 1))
def test_numbers_round_trip_through_datasets(number):
    assert ujson_loads(encode_exact_json([number])) == json.loads(encode_exact_json([number])) == [number]
