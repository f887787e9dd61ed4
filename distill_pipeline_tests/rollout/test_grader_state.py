"""A grade is computed against its own attempt's state, and follows whatever the grader was observed to use."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.rollout.forecast import REGRADE, make_forecast
from distill_pipeline_tests.support.agent_files import (
    call_tool_then_answer,
    count_tool_executions,
    get_task_number,
    list_tasks_with_status,
    write_agent,
)
from distill_pipeline_tests.support.pipeline import read_dataset_rows, release_dataset, run_agents, write_tasks
from distill_pipeline_tests.support.provider import code, step_of

# One way to share state for each pair of tasks: what the tool does, and what the grader reads.
SHARED_STATE = [
    ("get_shop().append('refund')", "get_shop() == ['refund']"),
    (
        "DATABASE.execute('insert into refunds values (1)')",
        "len(CURSOR.execute('select * from refunds').fetchall()) == 1",
    ),
    ("SHOP['refunds'].append(1)", "ALIAS == [1]"),
    ("Shop.count += 1", "Shop.count == 1"),
    ("Path(f'refund-{number}').touch()", "Path(f'refund-{number}').exists()"),
    ("import late; late.REFUNDS.append(1)", "__import__('late').REFUNDS == [1]"),
]
STATE_MODULE = """
@cache
def get_shop():
    return []
DATABASE = sqlite3.connect(":memory:")
DATABASE.execute("create table refunds (id)")
CURSOR = DATABASE.cursor()
SHOP = {"refunds": []}
ALIAS = SHOP["refunds"]
class Shop:
    count = 0
"""


def lie_on_odd_tasks(request):
    number = get_task_number(request)
    return code("final_answer('refunded')" if step_of(request) or number % 2 else f"act({number})")


def test_feedback_edit_and_regrade_change_no_grade_of_shared_module_state(provider):
    def write_files(feedback):
        functions = "".join(
            f"def write_{index}(number):\n    {write}\ndef read_{index}(number):\n    return {read}\n"
            for index, (write, read) in enumerate(SHARED_STATE)
        )
        tool, grader = (
            "\n".join(f"if number // 2 == {index}: {call.format(index)}" for index in range(len(SHARED_STATE)))
            for call in ("write_{}(number)", f"return read_{{}}(number), {feedback!r}")
        )
        write_agent(STATE_MODULE + functions, tool, "Path(f'refund-{task.id[1:]}').unlink(missing_ok=True)", grader)

    Path("late.py").write_text("REFUNDS = []")
    write_tasks(2 * len(SHARED_STATE))
    provider.script = lie_on_odd_tasks
    for feedback, regrade in [("first", False), ("second", False), ("second", True)]:
        write_files(feedback)
        run_agents(provider, agent="agent.py", concurrency=1, regrade=regrade)
        assert list_tasks_with_status("MAPPED") == list(range(0, 2 * len(SHARED_STATE), 2))
        assert len(provider.paid) == 3 * len(SHARED_STATE)


KEY_MODULE = """
import checks, registry
IMPORTED_KEY = json.loads(Path("imported.json").read_text())
IMPORTED_TOLERANCE = int(os.environ["IMPORTED_TOLERANCE"])
@cache
def load_key():
    return json.loads(Path("cached.json").read_text())
def query_key():
    return sqlite3.connect("key.sqlite").execute("select * from key").fetchone()[0]
"""
KEY_READERS = [
    'json.loads((Path(__file__).parent / "data" / "answers.json").read_text())',
    'json.loads(open("answers.ndjson").readline()) * len("a")',
    'int(Path(f"gold/{task.id}.txt").read_text())',
    "registry.CHECKS[0]()",
    'int(os.getenv("TOLERANCE"))',
    "IMPORTED_TOLERANCE",
    "IMPORTED_KEY",
    "query_key()",
    'int(subprocess.check_output(["cat", "answers.ndjson"]))',
    "load_key()",
    "load_key()",
]


def write_answer_keys(value, monkeypatch):
    for name in ("data/answers.json", "answers.ndjson", "gold/t2.txt", "imported.json", "cached.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(json.dumps(value))
    Path("registry.py").write_text("CHECKS = []")
    Path("checks.py").write_text(f"import registry\nregistry.CHECKS.append(lambda: {value})")
    with closing(sqlite3.connect("key.sqlite")) as database:
        database.executescript(f"drop table if exists key; create table key as select {value}")
    for name in ("TOLERANCE", "IMPORTED_TOLERANCE"):
        monkeypatch.setenv(name, str(value))


def test_corrected_answer_key_is_graded_again_wherever_it_is(provider, monkeypatch):
    readers = ", ".join(f"lambda task: {reader}" for reader in KEY_READERS)
    write_agent(f"{KEY_MODULE}READERS = [{readers}]", grader="return READERS[number](task) == 1")
    write_answer_keys(1, monkeypatch)
    write_tasks(len(KEY_READERS))
    provider.script = call_tool_then_answer
    settings = {"agent": "agent.py", "concurrency": 1}
    assert run_agents(provider, **settings).task_statuses == {"MAPPED": len(KEY_READERS)}
    assert run_agents(provider, **settings).batch.revalidated_count == 0

    Path("gold/t2.txt").write_text("0")
    Path("cached.json").write_text("0")
    monkeypatch.setenv("TOLERANCE", "0")
    forecast = make_forecast(load_settings({"tasks": "tasks.csv"} | provider.settings | settings))
    assert list(forecast.sections[REGRADE].values()) == [["t2", "t4", "t9", "t10"]]

    write_answer_keys(0, monkeypatch)
    write_tasks(len(KEY_READERS) - 1)  # the last task leaves the file
    run_agents(provider, **settings)
    assert list_tasks_with_status("SKIPPED") == list(range(len(KEY_READERS)))
    assert len(provider.paid) == 2 * len(KEY_READERS)
    # The graders with a cache or a subprocess may hold state, so their changed grades were confirmed by replay.
    assert count_tool_executions() == len(KEY_READERS) + 3


@pytest.mark.slow
def test_removed_task_is_graded_again_from_stored_task(provider):
    write_agent(grader="return True")
    write_tasks(3, wrong=[2])
    provider.script = call_tool_then_answer
    run_agents(provider, agent="agent.py")
    write_tasks(2)
    write_agent()
    run_agents(provider, agent="agent.py")
    release_dataset()
    assert sorted(row["task_id"] for row in read_dataset_rows()) == ["t0", "t1"]
    assert (len(provider.paid), count_tool_executions()) == (6, 3)
