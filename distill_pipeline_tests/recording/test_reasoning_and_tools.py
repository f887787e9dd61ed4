"""Live agents with a teacher that reasons and makes parallel calls."""

import json
from pathlib import Path

import pytest
from smolagents import CodeAgent

from distill_pipeline.recording import Recorder
from distill_pipeline_tests.recording.test_recorder import solve, teacher
from distill_pipeline_tests.support import stockroom
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    get_reject_reasons,
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
)
from distill_pipeline_tests.support.provider import code


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", ["alone", "pipeline"])
def test_each_call_has_its_own_result_and_equal_runs_are_duplicates(provider, way, stream):
    provider.script = stockroom.script
    if way == "alone":
        for _ in range(6):
            run = Recorder().start_run("t")
            run.finish(
                stockroom.build_agent(run.wrap(teacher(provider)), {"stream": str(stream)}).run("Count.") == "912"
            )
    else:
        Path("tasks.csv").write_text(stockroom.TASKS.format(stream=stream))
        run_agents(provider, agent=stockroom.__name__, samples=6)
    assert release_dataset().manifest.rejected == {"duplicate": 5}

    (row,) = read_dataset_rows("tools")
    _, _, first, failed, beside_it, second, bolts, nuts, third = row["messages"]
    assert [turn["reasoning_content"].split()[0] for turn in (first, second, third)] == ["FIRST", "SECOND", "THIRD"]
    assert [turn["content"] for turn in (beside_it, bolts, nuts)] == ["900", "12\nin bin 1", "900"]
    assert failed["content"].startswith("Error:\nError executing tool 'stock' with arguments {'part': 'boltz'}")
    assert [turn["tool_call_id"] for turn in (bolts, nuts)] == [call["id"] for call in second["tool_calls"]]
    assert [at for at, is_target in enumerate(row["is_target"]) if is_target] == [5, 8]
    assert [step["completion"][0]["content"].split()[:2] for step in read_dataset_rows("steps")] == [
        ["<think>", "SECOND"],
        ["<think>", "THIRD"],
    ]


@pytest.mark.parametrize(
    "reply",
    [
        {"reasoning": "I draft <code>1", "content": code("final_answer(3)")},
        {"content": f"<think>I draft <code>1</think>\n{code('final_answer(3)')}"},
    ],
)
def test_recorder_keeps_reasoning_and_closes_only_reply_block(provider, reply):
    provider.script = lambda request: reply
    run = Recorder().start_run("t")
    run.wrap(teacher(provider)).generate([{"role": "user", "content": "Go."}], stop_sequences=["</code>"])
    run.finish(passed=True)
    release_dataset()
    assert (
        read_dataset_rows()[0]["messages"][-1]["content"]
        == f"<think>\nI draft <code>1\n</think>\n\n{code('final_answer(3)')}"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_finish_reason_is_not_published(provider, stream):
    provider.script = lambda request: {"content": code("final_answer(3)"), "finish_reason": "model_length"}
    run = Recorder().start_run("t")
    run.finish(solve(provider, run, stream_outputs=stream) == 3)
    assert get_reject_reasons() == ["cut_off_reply"]


def test_structured_reply_gets_no_closing_tag(provider):
    reply = json.dumps({"thought": "No <code> tag is needed.", "code": "final_answer(3)"})
    provider.script = lambda request: reply
    run = Recorder().start_run("t")
    run.finish(solve(provider, run, use_structured_outputs_internally=True) == 3)
    release_dataset()
    assert read_dataset_rows()[0]["messages"][-1]["content"] == reply
    assert "response_format" in json.loads(read_lines(RECORDS)[0]["request"])


def test_memory_of_an_earlier_run_is_only_context(provider):
    provider.script = lambda request: code(f"final_answer({len(request['messages'])})")
    agent = CodeAgent(tools=[], model=teacher(provider), verbosity_level=0)
    agent.run("First.")
    run = Recorder().start_run("t")
    agent.model = run.wrap(agent.model)
    run.finish(bool(agent.run("Second.", reset=False)))
    release_dataset()
    assert read_dataset_rows()[0]["is_target"] == [False, False, False, False, True]
