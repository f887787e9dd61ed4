import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill_pipeline.rollout.grading.answers import list_possible_values, store_answer
from distill_pipeline_tests.support.pipeline import build_curated_table, run_agents, write_tasks
from distill_pipeline_tests.support.provider import add_in_two_steps, code, step_of, text
from distill_pipeline_tests.test_cli import cli

AGENT = '''
from pathlib import Path
from smolagents import CodeAgent, tool

@tool
def save(text: str) -> None:
    """Saves.

    Args:
        text: What.
    """
    Path("saved.txt").write_text(text)

def build_agent(model, task):
    return CodeAgent(tools=[save], model=model, additional_authorized_imports=["uuid"])

def grade(task, answer):
    return eval(task["check"], {"Path": Path, "answer": answer})
'''
# task: the two steps, and a grader's check that the first check is later replaced with
CASES = {
    "tuple": ("print(1)", "final_answer((1, '1'))", "answer == (1, '1')"),
    "long": ("print(1)", "final_answer('x' * 200_000)", "len(answer) == 200_000"),
    "object": ("import datetime", "final_answer(datetime.date(2024, 1, 1))", "answer.year == 2024"),
    "varying": ("import uuid; print(uuid.uuid4())", "final_answer(range(3))", "answer.stop == 3"),
    "forbidden": ("import os", "final_answer(range(3))", "answer.stop == 3"),
    "file": ("save('one')", "final_answer(1)", "Path('saved.txt').read_text() == 'one'"),
    "overwritten": ("save('two')", "final_answer(1)", "Path('saved.txt').read_text() == 'two'"),
    "random": ("import uuid", "final_answer(uuid.uuid4())", "answer.version == 4"),
}


def write_checks(checks):
    with Path("tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "prompt", "check"), *((name, name, check) for name, check in checks.items())]
        )


def list_statuses():
    return sorted(build_curated_table().select("task_id", "status").rows())


@pytest.mark.slow
def test_regrade_receives_original_answer_value(provider):
    Path("agent.py").write_text(AGENT)
    provider.script = lambda request: code(CASES[text(request["messages"][1]).split()[2]][step_of(request)])
    write_checks(dict.fromkeys(CASES, "False"))
    run_agents(provider, agent="agent.py", concurrency=1)
    write_checks({name: case[2] for name, case in CASES.items()})
    summary = run_agents(provider, agent="agent.py", concurrency=1, budget_tokens=0)
    assert list_statuses() == sorted((name, "UNGRADED" if name == "random" else "MAPPED") for name in CASES)
    assert (
        "the agent gives another answer now"
        in build_curated_table().filter(reject_reason="not_graded")["reason"].item()
    )
    assert (len(provider.paid), summary.batch.waiting) == (2 * len(CASES), 1)


def test_regrade_reuses_judge_and_revision_replies(provider):
    def script(request):
        if request["model"] == "judge":
            return "Score: 0.6"
        return "3" if len(request["messages"]) == 1 else add_in_two_steps(request)

    provider.script = script
    write_tasks(3, wrong=[1, 2])
    settings = {"reflexion": True, "judge_model": "judge"}
    assert run_agents(provider, judge_threshold=0.9, **settings).task_statuses == {"SKIPPED": 3}
    paid = len(provider.paid)
    write_tasks(3, wrong=[1])
    assert run_agents(provider, judge_threshold=0.5, **settings).task_statuses == {"MAPPED": 3}
    # The revision of t2 had given 3, the answer that now passes by itself, and which the judge had not yet seen.
    assert [request["model"] for request, _ in provider.paid[paid:]] == ["judge"]
    assert build_curated_table().sort("task_id")["reject_reason"].to_list() == [None, "rescued", None]


def test_tool_edit_repeats_calls_from_first_changed_prompt(provider):
    steps = ["print('start')", "print(save('x')) if {} else 0", "final_answer(1)"]
    provider.script = lambda request: code(steps[step_of(request)].format("uses" in text(request["messages"][1])))
    write_checks({"uses": "True", "ignores": "True"})
    for source in (AGENT, AGENT.replace('Path("saved.txt").write_text(text)', "return 'saved'")):
        Path("agent.py").write_text(source)
        run_agents(provider, agent="agent.py")
    assert len(provider.paid) == 7
    runs = build_curated_table(keep_duplicates=True).sort("task_id", "started")
    assert runs.select("task_id", "calls", "reject_reason").rows() == [("ignores", 3, None), *[("uses", 3, None)] * 2]
    assert runs["agent_version"][0] == runs["agent_version"][2] != runs["agent_version"][1]


def test_plan_lists_pending_jobs_and_writes_nothing(provider, monkeypatch):
    write_tasks(3)
    run_agents(provider, price_input=1, price_output=10)
    Path("tasks.csv").write_text("id,prompt,expected\nt0,Add 0 and 1.,7\nt1,Edited,6\nt2,Add 2 and 1.,3\nt3,New,1")
    Path("distill.toml").write_text(f"tasks = 'tasks.csv'\nmodel_id = 'teacher'\napi_base = '{provider.url}/v1'")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    output = cli("plan").output
    for line in [
        "1  teacher: the task was edited (t1)",
        "1  teacher: the task is new (t3)",
        "1  the task's row changed (t0)",
        "1  the task's prompt changed after this run (t1)",
        "1  today's grader fails it (t0)",
        "Cost: about 2 attempts, 440 tokens, $0.0008.",
    ]:
        assert line in output
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before

    Path("agent.py").write_text(AGENT.partition("def grade")[0])
    monkeypatch.setenv("DISTILL_AGENT", "agent.py")
    assert "2  teacher: the agent changed (t0, t2)" in cli("plan").output
    assert len(provider.paid) == 6


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=5,
)


@given(values)
def test_stored_answer_keeps_types(value):
    assert repr(list_possible_values(store_answer(value))) == repr([value])


@pytest.mark.parametrize("value", [float("nan"), type("Label", (str,), {})("a"), [range(2)], {1: float("inf")}])
def test_answer_without_round_trip_has_no_literal(value):
    assert store_answer(value).literal == ""
