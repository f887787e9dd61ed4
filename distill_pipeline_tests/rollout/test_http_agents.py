"""`run_agent` and `agent_command` get what `build_agent` gets."""

import json
import re
import shutil
import sys
import textwrap
import threading
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import psutil
import pytest

from distill_pipeline.rollout.foreground import try_task
from distill_pipeline_tests.support import http_agent
from distill_pipeline_tests.support.api_provider import ApiProvider, Reply
from distill_pipeline_tests.support.pipeline import (
    OUTCOMES,
    RECORDS,
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
    write_lines,
    write_tasks,
)

SOLVE = "return solve(context.base_url, context.api_key, context.user_message)"
COMMAND = [sys.executable, "{project_directory}/http_agent.py", "{prompt}"]


def add_then_answer(exchange):
    if (last := exchange.request["messages"][-1])["role"] == "tool":
        return Reply(last["content"])
    left, right = map(int, re.findall(r"\d+", last["content"])[:2])
    return Reply("I add.", calls=[("add", {"left": left, "right": right})])


@pytest.fixture
def provider():
    write_tasks(1)
    shutil.copy(http_agent.__file__, ".")
    with ApiProvider() as server:
        server.script = add_then_answer
        yield server


def write_agent(body=SOLVE, module="", prefix=""):
    header = "import asyncio, json, os, time\nfrom http_agent import ask, solve\n"
    function = f"{prefix}def run_agent(task, context):\n{textwrap.indent(body, '    ')}\n"
    Path("agent.py").write_text(header + function + textwrap.dedent(module))
    return {"agent": "agent.py"}


def read_outcome():
    return read_lines(OUTCOMES)[-1]


def test_context_has_environment_user_and_transcript(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "teacher-key-0123456789")
    body = """\
assert "teacher-key" not in str(os.environ) and context.model_id == "teacher"
context.environment[:] = context.base_url, context.api_key
return solve(context.base_url, context.api_key, context.user_message, context.messages)"""
    module = """
        def create_environment(task):
            yield []

        def get_user_reply(task, answer):
            return "Add 5 and 6." if answer == "1" else None

        def grade(task, answer, context):
            try:
                ask(*context.environment, [{"role": "user", "content": "Add 1 and 1."}])
            except OSError:
                calls = [[call.name, call.arguments, call.result] for call in context.tool_calls]
                return True, json.dumps([calls, [turn["role"] for turn in context.messages]])
    """
    assert run_agents(provider, **write_agent(body, module)).task_statuses == {"MAPPED": 1}
    calls, roles = json.loads(read_outcome()["reason"])
    assert calls == [["add", {"left": 0, "right": 1}, "1"], ["add", {"left": 5, "right": 6}, "11"]]
    assert roles == ["system", *["user", "assistant", "tool", "assistant"] * 2]
    release_dataset()
    (row,) = read_dataset_rows("tools")
    assert ([turn["role"] for turn in row["messages"]], sum(row["is_target"]), len(provider.paid)) == (roles, 4, 4)


def test_async_agent_makes_parallel_calls(provider):
    barrier = threading.Barrier(3, timeout=10)
    provider.script = lambda exchange: (barrier.wait(), Reply(exchange.request["messages"][0]["content"]))[1]
    body = """\
calls = [(context.base_url, context.api_key, [{"role": "user", "content": text}]) for text in "abc"]
replies = await asyncio.gather(*(asyncio.to_thread(ask, *call) for call in calls))
return int([reply["content"] for reply in replies] == list("abc"))"""
    assert run_agents(provider, **write_agent(body, prefix="async ")).task_statuses == {"MAPPED": 1}


@pytest.mark.parametrize(
    ("settings", "reason", "call_count"),
    [
        ({"max_steps": 3, "end_on_repeat": False, "agent_command": COMMAND}, "max_steps", 3),
        ({}, "end_on_repeat", 2),
    ],
)
def test_endless_agent_is_ended(provider, settings, reason, call_count):
    provider.script = lambda exchange: Reply(calls=[("add", {"left": 1, "right": 1})])
    run_agents(provider, **write_agent(), **settings)
    assert (read_outcome()["run_status"], reason in read_outcome()["reason"]) == ("SKIPPED", True)
    assert len(provider.paid) == call_count


def test_replay_survives_new_date_and_directory(provider):
    body = """\
import datetime, tempfile
directory = tempfile.mkdtemp(dir=context.work_directory)
system = f"Today is {datetime.datetime.now():%a, %B %d, %Y %H:%M:%S.%f}. You are in {directory}."
return solve(context.base_url, context.api_key, task.prompt, system=system)"""
    assert run_agents(provider, **write_agent(body), budget_tokens=1).task_statuses == {"PENDING": 1}
    (record,), last_week = read_lines(RECORDS), datetime.now(UTC) - timedelta(7)
    system = record["messages"][0]
    system["content"] = system["content"].replace(f"{date.today():%a, %B %d, %Y}", f"{last_week:%a, %B %d, %Y}")
    write_lines(RECORDS, [record | {"timestamp": last_week.isoformat()}])
    shutil.rmtree(".distill/cache")
    assert run_agents(provider, agent="agent.py").task_statuses == {"MAPPED": 1}
    assert len(provider.paid) == 2


def test_agent_may_recover_from_a_rejected_call(provider):
    details = {"error": {"message": "Too long", "code": "context_length_exceeded"}}
    provider.script = lambda exchange: (400, details, {}) if "long" in str(exchange.request) else Reply("1")
    body = f"""\
try:
    solve(context.base_url, context.api_key, "long")
except OSError as error:
    assert json.load(error)["error"]["code"] == "context_length_exceeded"
    {SOLVE}"""
    assert run_agents(provider, **write_agent(body)).task_statuses == {"MAPPED": 1}


def test_edited_tool_schema_runs_the_task_again(provider):
    provider.script = lambda exchange: Reply("1" if "Sums" in str(exchange.request) else "wrong")
    assert run_agents(provider, **write_agent(), allow_low_pass_rate=True).task_statuses == {"SKIPPED": 1}
    Path("http_agent.py").write_text(
        Path("http_agent.py").read_text().replace('"add",', '"add", "description": "Sums",')
    )
    assert run_agents(provider, agent="agent.py").task_statuses == {"MAPPED": 1}


def test_command_gets_samples_and_stronger_teachers_and_no_shell(provider):
    prompt = "Add 1 and 2. $(touch /dev/null/x); `id` 'a' {base_url}"
    write_lines("tasks.jsonl", [{"prompt": prompt, "expected": "3"}])
    provider.script = lambda exchange: add_then_answer(exchange) if exchange.request["model"] == "big" else Reply("0")
    settings = {"tasks": "tasks.jsonl", "samples": 2, "stronger_teachers": ["big"], "allow_low_pass_rate": True}
    assert run_agents(provider, agent_command=COMMAND, **settings).task_statuses == {"MAPPED": 1}
    assert [exchange.request["model"] for exchange in provider.paid][:3] == ["teacher", "teacher", "big"]
    assert {exchange.request["messages"][1]["content"] for exchange in provider.paid} == {prompt}


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("sh -c 'echo Broken >&2; exit 3'", "exited with 3: Broken"),
        ("no-such-program", "could not be started"),
        ("echo 1", "sent no call to the gateway"),
    ],
)
def test_command_failure_names_its_cause(provider, command, reason):
    assert run_agents(provider, agent_command=command).task_statuses == {"FAILED": 1}
    assert reason in read_outcome()["reason"]


def test_timeout_kills_every_process_of_the_command(provider):
    script = 'for prefix in env setsid; do $prefix sleep 60 & echo $! >> "$0/pids"; done; wait'
    run_agents(provider, agent_command=["sh", "-c", script, "{project_directory}"], task_timeout=1)
    assert "task_timeout" in read_outcome()["reason"]
    pids = list(map(int, Path("pids").read_text().split()))
    assert len(pids) == 2
    assert not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)


def test_try_shows_each_call_and_pays_once(provider):
    for _ in range(2):
        lines = []
        outcome = try_task("t0", lines.append, tasks="tasks.csv", **write_agent(), **provider.settings)
        assert (outcome.run_status, len(provider.paid)) == ("MAPPED", 2)
        assert any("I add." in line for line in lines)


def test_student_gets_the_prompts_of_its_rows(provider):
    run_agents(provider, **write_agent())
    release_dataset()
    turns = read_dataset_rows()[0]["messages"]

    def repeat_row(exchange):
        prompt = exchange.request["messages"]
        return Reply(turns[len(prompt)]["content"] if prompt == turns[: len(prompt)] else "never seen")

    provider.script = repeat_row
    assert run_agents(provider, agent="agent.py", state_dir="served", is_student=True).task_statuses == {"MAPPED": 1}
