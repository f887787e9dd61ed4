"""No version holds a test task."""

from pathlib import Path

import pytest

from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.pipeline import (
    ALL_FORMATS,
    build_curated_table,
    make_chat,
    read_dataset_rows,
    release_dataset,
    run_agents,
    write_lines,
    write_tasks,
    write_traces,
)
from distill_pipeline_tests.test_cli import cli

WRAPPING_AGENT = """
from smolagents import CodeAgent

class Wrapping(CodeAgent):
    def run(self, task, **options):
        return super().run(f"Please: {task}", **options)

def build_agent(model, task):
    return Wrapping([], model)
"""


def read_published_tasks():
    return {row["task_id"] for config in ALL_FORMATS for row in read_dataset_rows(config)}


@pytest.mark.parametrize("agent", [None, "agent.py"])
def test_own_runs_are_held_out_by_id_by_text_and_by_split(provider, agent):
    Path("agent.py").write_text(WRAPPING_AGENT)
    write_tasks(6, wrong=[1, 4])
    run_agents(provider, agent=agent)
    release_dataset(tasks="tasks.csv")
    assert len(read_published_tasks()) == 6

    Path("test.csv").write_text("ID;Prompt\nt0;Something else\nx;  ADD 1 and 1.\n")
    lines = Path("tasks.csv").read_text().splitlines()
    splits = ["Split", "train", "train", "Test ", "", "dev", "train"]
    Path("tasks.csv").write_text("\n".join(map(",".join, zip(lines, splits, strict=True))))
    Path("distill.toml").write_text("tasks = 'tasks.csv'\ntest_tasks = 'test.csv'")
    assert "2  it is a test task (" in cli("plan").output
    assert release_dataset(allow_shrink=True).manifest.rejected == {"test_task": 3, "not_passed": 1}
    assert read_published_tasks() == {"t3", "t4", "t5"}

    Path("test.csv").write_text("id,prompt\nt3,Another")
    release_dataset(allow_shrink=True)
    assert read_published_tasks() == {"t0", "t1", "t4", "t5"}


def test_traces_are_held_out_wherever_their_task_is_asked():
    Path("test.csv").write_text("question\nWhat is the capital of Utah?")
    question, greeting = make_chat("what is the capital of utah?", "Salt Lake City"), make_chat("Hi", "Hello")
    values = [
        question,
        {"messages": greeting["messages"] + question["messages"]},
        {"messages": question["messages"] + make_chat("Thanks", "Welcome")["messages"], "task_id": "7"},
        greeting,
    ]
    table = build_curated_table(
        sources=write_traces(values), test_tasks="test.csv", task_columns={"prompt": "question"}
    )
    assert table["reject_reason"].to_list() == ["test_task"] * 3 + [None]


def test_sub_agent_is_held_out_with_its_parent():
    Path("test.csv").write_text("prompt\nMend the build")
    sessions = [("a", "Mend the build", {}), ("a", "Look around", {"isSidechain": True}), ("b", "Look ahead", {})]
    for number, (name, task, fields) in enumerate(sessions):
        write_lines(f"{number}.jsonl", logs.claude_code(name, [logs.user(task), logs.reply("Done")], **fields))
    table = build_curated_table(sources=[{"path": ".", "all_good": True}], test_tasks="test.csv")
    assert table["reject_reason"].to_list() == ["test_task", "test_task", None]
