"""The context, conversations, and `distill-pipeline try`."""

import asyncio
import json
from pathlib import Path

import pytest

from distill_pipeline.rollout.foreground import try_task
from distill_pipeline_tests.support.agent_files import call_tool_then_answer, read_last_outcomes, write_agent
from distill_pipeline_tests.support.pipeline import RECORDS, read_dataset_rows, release_dataset, run_agents, write_tasks
from distill_pipeline_tests.support.provider import code, step_of, text
from distill_pipeline_tests.test_cli import cli

CONVERSATION = """
def create_environment(task, context):
    assert not list(context.work_directory.glob("*.db"))
    (context.work_directory / f"{task.id}.db").touch()
    yield task.id
    Path(f"closed-{context.attempt_id}").write_text(str(context.work_directory.exists()))

def get_user_reply(task, answer, context):
    if context.user_message == task.prompt:
        return context.ask_user_model([{"role": "user", "content": f"Reply to {answer}"}])
"""
REPORT = """\
calls = [(call.name, call.arguments, call.result, call.is_error) for call in context.tool_calls]
return True, json.dumps([answer, context.environment, calls, [message["role"] for message in context.messages]])"""


def test_context_has_environment_conversation_and_inputs(provider):
    steps = [
        "act(len(open_file(input_files[0])) + offset); final_answer('lie')",
        "final_answer('No.')",
        "final_answer('Bye.')",
    ]

    def script(request):
        if request["model"] == "customer":
            return "Are you sure?"
        return code("while True: act(0)" if "Hang" in text(request["messages"][1]) else steps[step_of(request)])

    provider.script = script
    Path("notes.txt").write_text("four")
    Path("tasks.csv").write_text('id,prompt,input_files,additional_args\nt0,Go,notes.txt,"{""offset"": 3}"\nt1,Hang,,')
    tool = "time.sleep(0 if number else 99)\nraise ExpectedToolError('Too old.')"
    write_agent(CONVERSATION, tool, grader=REPORT)
    Path("agent.py").write_text(
        Path("agent.py")
        .read_text()
        .replace("None})", 'None, "additional_functions": {"open_file": lambda name: Path(name).read_text()}})')
    )
    run_agents(provider, agent="agent.py", user_model="customer", samples=2, task_timeout=4)

    passed, timed_out = read_last_outcomes()["t0"], read_last_outcomes()["t1"]
    roles = ["system", "user", "assistant", "user", "assistant", "user", "assistant"]
    assert json.loads(passed.reason) == ["Bye.", "t0", [["act", {"number": 7}, "Too old.", False]], roles]
    assert (timed_out.run_status, timed_out.attempt.tool_error) == ("FAILED", "act did not return")
    assert [path.read_text() for path in Path().glob("closed-*")] == ["True"] * 4
    assert not list(Path(".distill/work").iterdir())

    release_dataset(keep_duplicates=True)
    for row in read_dataset_rows():
        assert [message["role"] for message in row["messages"]] == roles
        assert row["is_target"] == [role == "assistant" for role in roles]
        assert row["messages"][5]["content"].endswith("Are you sure?")


def test_try_shows_prints_and_redacted_traceback_and_reuses_calls(provider, monkeypatch):
    secret = "sk-" + "a1B2" * 12
    for name, value in ({"tasks": "tasks.csv", "agent": "agent.py"} | provider.settings).items():
        monkeypatch.setenv(f"DISTILL_{name.upper()}", value)
    write_tasks(2)
    provider.script = call_tool_then_answer
    write_agent(tool="print('in the tool')", grader=f"return {{}}['oops'], {secret!r}")
    result = cli("try", "t1")
    for expected in ("in the tool", "final_answer(2)", 'agent.py", line', "in grade", "KeyError: 'oops'"):
        assert expected in result.output
    assert result.exit_code == 1
    assert "in grade" in read_last_outcomes()["t1"].traceback
    assert secret not in result.output + read_last_outcomes()["t1"].traceback

    async def run_notebook_cell():
        return try_task("t1", lines.append)

    lines = []
    write_agent(tool="print('in the tool')")
    assert asyncio.run(run_notebook_cell()).run_status == "MAPPED"
    assert {"in the tool", "Answer: 2"} <= set(lines)
    assert len(provider.paid) == len(RECORDS.read_text().splitlines()) == 2


@pytest.mark.slow
def test_error_in_build_agent_keeps_traceback(provider):
    write_tasks(1)
    write_agent(setup="{}['oops']")
    assert "try TASK_ID" in run_agents(provider, agent="agent.py").get_problem(0.5)
    assert "in build_agent" in read_last_outcomes()["t0"].traceback
