from pathlib import Path

import pytest

from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    make_chat,
    read_dataset_rows,
    release_dataset,
    run_agents,
    write_tasks,
    write_traces,
)
from distill_pipeline_tests.support.review import get_run_id, make_tool_trace
from distill_pipeline_tests.test_cli import cli

TRACES = [
    make_chat(f"Question {n}", f"Answer ({n})", task_id=f"t{n}", ok=n % 3 > 0, model=f"m{n % 2}") for n in range(9)
]


def list_task_ids(*options):
    return [line.split()[1] for line in cli("runs", *options).stdout.splitlines()[1:]]


def test_runs_filters_searches_and_samples():
    release_dataset(sources=write_traces(TRACES[:6], outcome="ok"), formats="sft")
    release_dataset(sources=write_traces(TRACES, outcome="ok"), formats="sft")
    assert list_task_ids("--reason", "not_passed") == list_task_ids("--reason", "rejected") == ["t0", "t3", "t6"]
    assert list_task_ids("--reason", "kept", "--teacher", "m1", "--source", "traces.jsonl") == ["t1", "t5", "t7"]
    assert list_task_ids("--version", "latest") == ["t7", "t8"]
    assert list_task_ids("--search", "ANSWER (4") == list_task_ids("--search", "T4") == ["t4"]
    samples = [list_task_ids("--sample", 4, "--seed", seed) for seed in (1, 1, 2)]
    assert (len(samples[0]), samples[0] == samples[1] != samples[2]) == (4, True)
    assert "There is no such teacher. There are: m0, m1." in cli("runs", "--teacher", "m2").output


def test_reviews_change_next_version_and_unknown_id_records_none():
    options = {"sources": write_traces(TRACES[:4], outcome="ok"), "formats": "sft"}
    release_dataset(**options)
    result = cli("reject", get_run_id("t1"), "nope", "t2")
    assert (result.exit_code, "There is no run 'nope'" in result.output, get_run_id("t2") in result.output) == (
        1,
        True,
        True,
    )
    assert not Path(".distill/memory/verdicts.ndjson").exists()

    assert cli("reject", get_run_id("t1"), get_run_id("t2"), "--note", "guessed").exit_code == 0
    assert cli("undo", get_run_id("t2")).exit_code == cli("approve", get_run_id("t0")).exit_code == 0
    assert list_task_ids("--review", "pending") == ["t0", "t1"]
    release_dataset(**options)
    assert ([row["task_id"] for row in read_dataset_rows()], list_task_ids("--review", "pending")) == (["t0", "t2"], [])
    assert "Review   rejected. guessed" in cli("show", "t1").output


def test_search_neither_matches_nor_stores_secrets(monkeypatch):
    sources = write_traces(
        [make_chat("Log in with password = 'Tr0ub4dor-x9'", "I typed Tr0ub4dor-x9, then plainword-plainword.")]
    )
    build_curated_table(sources=sources)
    assert (len(list_task_ids("--search", "I typed")), list_task_ids("--search", "ub4dor")) == (1, [])
    assert len(list_task_ids("--search", "plainword")) == 1
    monkeypatch.setenv("DISTILL_API_KEY", "plainword-plainword")
    build_curated_table(sources=sources)
    assert not list(Path(".distill/cache/search").rglob("*.parquet"))
    assert list_task_ids("--search", "plainword") == []
    run_id = cli("runs", "--ids").stdout.strip()
    output = cli("reject", run_id, "--note", "It leaks plainword-plainword").output + cli("show", run_id).output
    stored = b"".join(
        path.read_bytes() for path in Path(".distill").rglob("*") if path.is_file() and path.stat().st_mode & 0o077
    )
    assert [word for word in ("ub4dor", "plainword") if word in output or word.encode() in stored] == []


def test_show_prints_current_run_of_task_or_its_status(provider, monkeypatch):
    monkeypatch.setenv("DISTILL_TASKS", "tasks.csv")
    for prompt in ("Add 1 and 1.", "Add 2 and 0.", "Add 1 and 1."):  # the last edit brings the first run back
        Path("tasks.csv").write_text(f"id,prompt,expected\nt0,{prompt},2")
        run_agents(provider)
    build_curated_table()
    output = cli("show", "t0").output
    assert all(text in output for text in ("Add 1 and 1.", "Outcome  passed", "Answer   2", "Expected 2", "kept, in"))

    write_tasks(2)
    assert "waiting. It waits for the next materialization." in cli("show", "t1").output
    run_agents(provider, task_ids="t0")
    assert "Its latest attempt is not in the curated table yet" in cli("show", "t0").output
    assert "There is no run or task 't9'" in cli("show", "t9").output


def test_show_prints_traceback_before_and_after_curation(provider, monkeypatch):
    monkeypatch.setenv("DISTILL_TASKS", "tasks.csv")
    write_tasks(1)
    Path("agent.py").write_text("def build_agent(model, task):\n    return {}['missing']\n")
    run_agents(provider, agent="agent.py")
    assert "return {}['missing']" in cli("show", "t0").output
    build_curated_table()
    assert "return {}['missing']" in cli("show", "t0").output


@pytest.mark.parametrize("train_on_failed_steps", [False, True])
def test_show_marks_the_turns_that_the_dataset_masks(train_on_failed_steps):
    trace = make_tool_trace("Write a test.", "run", {})
    trace["messages"][2] |= {"content": "Error: no such file", "is_error": True}
    trace["messages"] += make_chat("Another.", "check('ada@acme.org')")["messages"]
    trace["messages"] += make_chat("Thanks.", "Welcome.")["messages"]
    release_dataset(sources=write_traces([trace]), formats="sft", train_on_failed_steps=train_on_failed_steps)
    (row,) = read_dataset_rows()
    headings = [line for line in cli("show", row["run_id"]).output.splitlines() if line.startswith("── assistant")]
    expected = [
        flag for turn, flag in zip(row["messages"], row["is_target"], strict=True) if turn["role"] == "assistant"
    ]
    assert ["no loss" not in heading for heading in headings] == expected == [train_on_failed_steps, True, False, True]
