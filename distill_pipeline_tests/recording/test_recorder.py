import json
import subprocess
import sys
from pathlib import Path

import pytest
from smolagents import CodeAgent, Model, OpenAIModel

from distill_pipeline.recording import Recorder
from distill_pipeline_tests.support import teams
from distill_pipeline_tests.support.pipeline import RECORDS, get_reject_reasons, load_hf_dataset, read_lines, run_agents
from distill_pipeline_tests.support.provider import code


def teacher(provider, **options):
    return OpenAIModel(**provider.settings, api_key="none", **options)


def solve(provider, run, **options):
    return CodeAgent(tools=[], model=run.wrap(teacher(provider)), verbosity_level=0, **options).run("Add 1 and 2.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["code", "tools"])
@pytest.mark.parametrize("way", ["alone", "pipeline"])
def test_each_line_is_what_the_provider_received_and_answered(provider, way, kind, stream):
    provider.script = teams.script
    if way == "alone":
        model = Recorder().start_run("t").wrap(teacher(provider))
        assert teams.build_agent(model, {"kind": kind, "stream": str(stream)}).run("Find the number.") == "42"
    else:
        Path("tasks.csv").write_text(teams.TASKS.format(kind=kind, stream=stream))
        assert run_agents(provider, agent=teams.__name__).task_statuses == {"MAPPED": 1}

    records = read_lines(RECORDS)
    assert [record["messages"] for record in records] == provider.conversations()
    assert [json.loads(record["tools"]) for record in records] == [sent.get("tools", []) for sent, _ in provider.paid]
    assert [json.loads(record["tool_calls"]) for record in records] == [
        got.get("tool_calls", []) for _, got in provider.paid
    ]
    assert sum("<end_plan>" in record["stop"] for record in records) == 2
    assert any("helpful agent named" in record["messages"][1]["content"] for record in records[1:])
    assert records[-1]["messages"][0]["content"].startswith("An agent tried to answer")


def test_recorder_imports_no_heavy_package():
    program = "import sys, distill_pipeline.recording; print({'dagster', 'polars', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_wrapper_exposes_no_unrecorded_path(provider):
    run = Recorder().start_run("t")
    assert not hasattr(run.wrap(teacher(provider)), "client")
    assert not hasattr(run.wrap(Model()), "generate_stream")


def test_unrecorded_call_blocks_publication(provider):
    run = Recorder().start_run("t")

    def block_the_file(step):
        RECORDS.rename("kept") if RECORDS.is_file() else None
        RECORDS.mkdir(exist_ok=True)

    assert solve(provider, run, step_callbacks=[block_the_file]) == 3
    run.finish(passed=True)
    RECORDS.rmdir()
    Path("kept").rename(RECORDS)
    assert run.unrecorded_calls == 1
    assert get_reject_reasons() == ["failed"]


def test_run_without_outcome_is_not_published(provider):
    finished, unfinished = Recorder().start_run("a"), Recorder().start_run("b")
    finished.finish(passed=solve(provider, finished) == 3)
    solve(provider, unfinished)
    assert get_reject_reasons() == [None, "unknown_outcome"]


def test_stream_at_token_limit_has_length_reason(provider):
    provider.script = lambda request: {"content": "Thought: so", "finish_reason": "length"}
    list(
        Recorder()
        .start_run("t")
        .wrap(teacher(provider, max_tokens=10))
        .generate_stream([{"role": "user", "content": "Hi"}])
    )
    assert read_lines(RECORDS)[0]["finish_reason"] == "length"


def test_records_are_append_only_and_loadable(provider):
    before = b""
    for task_id, answer in [("PMC1", "2024-01-01"), ("007", "half \ud83d")]:
        provider.script = lambda request, answer=answer: f"{answer}\n{code('final_answer(1)')}"
        solve(provider, Recorder().start_run(task_id))
        assert RECORDS.read_bytes().startswith(before)
        before = RECORDS.read_bytes()
    loaded = load_hf_dataset("json", data_files=str(RECORDS))["train"]
    assert (loaded["task_id"][:], loaded["pmc_id"][:]) == (["PMC1", "007"], ["PMC1", ""])
    assert loaded[1]["messages"][-1]["content"].startswith("half \ufffd")
