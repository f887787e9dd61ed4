"""Stored runs find their tasks again, by hashes that never change."""

import ast

import pytest

from distill_pipeline.core import identity
from distill_pipeline.core.outcomes import Attempt, Outcome
from distill_pipeline.rollout.planning.jobs import TaskState
from distill_pipeline.rollout.planning.matching import match_runs
from distill_pipeline.rollout.task_columns import compute_column_hashes
from distill_pipeline.tasks import Task


def test_attempt_hashes_are_stable():
    assert [
        identity.compute_task_key("Add 1 é", [("b.csv", "2"), ("a.csv", "1")]),
        identity.compute_run_id("key", 0, "teacher", True, 1),
        identity.compute_grading_key("grader", "t1", "8", {"b": "2", "a": "1"}),
        identity.compute_version(model="m", request={"b": 1, "a": [2]}, temperature=None),
        identity.compute_short_hash("a column's value"),
    ] == ["6fff723f3430d8b1e5b005d6", "79d3dbc363e1e9f2f267", "313104a26cfd0d84", "f03f331825de", "bcf32ed6f10b9425"]
    sources = ["def f(x, *, y=1):\n    return f'{x!r}é' + 'a'", 'def f(x,*,y = 0x1): return (f"{x!r}é" + "a")  # note']
    assert {identity.compute_syntax_hash(ast.parse(source)) for source in sources} == {"114a1d6ec66935dc"}


def parse_tasks(text):
    """Such as "1=A.x 2=B": ids, prompts, and a column that the agent reads."""
    rows = [(word.partition("=")[0], *word.partition("=")[2].partition(".")[::2]) for word in text.split()]
    return [Task(name, prompt, fields={"db": column}) for name, prompt, column in rows]


@pytest.mark.parametrize(
    ("before", "after", "owners"),
    [
        ("1=A 2=B", "1=B 2=A", "2 1"),
        ("1=A 2=B", "1=C 2=B", "SUPERSEDED 2"),
        ("1=A 2=B", "2=B", "1 2"),
        ("1=A 2=B", "1=B", "1~A 1"),
        ("1=A 2=A", "2=A 3=A", "3 2"),
        ("1=A 2=A", "1=A 2=B", "1 SUPERSEDED"),
        ("1=A.x 2=A.y", "1=A.y 2=A.x", "2 1"),
        ("1=A.x 2=A.y", "1=A.y", "1~A 1"),
        ("1=A.x 2=A.y", "7=A.z 8=A.x", "8 7"),
    ],
)
def test_runs_match_tasks_after_edit(before, after, owners):
    runs = {
        task.id: Outcome(
            run_id=task.id,
            task_id=task.id,
            run_status="MAPPED",
            attempt=Attempt(task_key=task.prompt, teacher_version="", columns_read=compute_column_hashes(task, ["db"])),
        )
        for task in parse_tasks(before)
    }

    def match(runs, superseded):
        states = [TaskState(task, task.prompt, 0, None, "") for task in parse_tasks(after)]
        return match_runs(states, runs.values(), superseded)[0]

    lines = runs | {line.run_id: line for line in match(runs, set())}
    superseded = {name for name, line in lines.items() if line.run_status == "SUPERSEDED"}
    assert " ".join("SUPERSEDED" if name in superseded else line.task_id for name, line in lines.items()) == owners
    assert match(lines | {name: runs[name] for name in superseded}, superseded) == []
