"""A replay uses recorded tool results, unless state must be rebuilt."""

from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.errors import RunError
from distill_pipeline.rollout.forecast import make_forecast
from distill_pipeline_tests.support.agent_files import (
    call_tool_then_answer,
    count_tool_executions,
    list_tasks_with_status,
    read_last_outcomes,
    write_agent,
)
from distill_pipeline_tests.support.pipeline import read_dataset_rows, release_dataset, run_agents, write_tasks
from distill_pipeline_tests.support.provider import code, step_of

OPEN_TICKET = "return f'ticket {uuid.uuid4()} {len(KEY) > 0}'"
KEY_MODULE = "KEY = os.environ['TICKET_KEY']"
NO_CREDIT = (402, {"error": {"message": "Your credit balance is too low"}}, {})


def test_invisible_edit_makes_no_call_runs_no_tool_and_adds_no_row(provider, monkeypatch):
    write_tasks(3)
    provider.script = call_tool_then_answer
    monkeypatch.setenv("TICKET_KEY", "first")
    write_agent(KEY_MODULE, OPEN_TICKET)
    run_agents(provider, agent="agent.py")
    monkeypatch.setenv("TICKET_KEY", "rotated")
    run_agents(provider, agent="agent.py")

    setup = '"""A docstring."""\nlogging.info("building")'
    grader = "return answer == int(task.expected) and bool(context.tool_calls[0].result.startswith('ticket'))"
    write_agent(f"{KEY_MODULE}\nimport logging\nlogging.basicConfig()", OPEN_TICKET, setup, grader)
    settings = load_settings({"tasks": "tasks.csv", "agent": "agent.py"} | provider.settings)
    assert "No recorded tool call runs again." in make_forecast(settings).notes
    assert run_agents(provider, agent="agent.py").batch.revalidated_count == 3
    release_dataset(keep_duplicates=True)
    assert (len(provider.paid), count_tool_executions(), len(read_dataset_rows())) == (6, 3, 3)


@pytest.mark.parametrize(
    ("tool", "grader", "execution_count"),
    [
        ("return str(time.perf_counter())", "return True", 5),
        pytest.param(
            "DONE.append(1); return str(time.perf_counter())", "return len(DONE) == 5", 10, marks=pytest.mark.slow
        ),
        pytest.param("Path('done').touch(); return 'ok'", "return Path('done').exists()", 10, marks=pytest.mark.slow),
    ],
)
def test_resume_pays_only_for_missing_call(provider, tool, grader, execution_count):
    def script(request):
        return code(f"print(act({step_of(request)}))" if step_of(request) < 5 else "final_answer(1)")

    write_tasks(1)
    write_agent("DONE = []", tool, grader=grader)
    provider.script = lambda request: NO_CREDIT if step_of(request) == 5 else script(request)
    with pytest.raises(RunError, match="credit"):
        run_agents(provider, agent="agent.py")
    Path("done").unlink(missing_ok=True)
    provider.script = script
    assert run_agents(provider, agent="agent.py").task_statuses == {"MAPPED": 1}
    assert (len(provider.paid), count_tool_executions()) == (6, execution_count)


@pytest.mark.slow
def test_state_that_cannot_be_rebuilt_gives_no_grade(provider):
    def script(request):
        observation = request["messages"][-1]["content"]
        return code(
            f"final_answer({observation.split('logs:')[1].split()[0]!r})" if step_of(request) else "print(act(0))"
        )

    write_tasks(1)
    provider.script = script
    for feedback, budget in [("first", None), ("second", 0)]:
        tool = "TICKETS.append(uuid.uuid4().hex); return TICKETS[-1]"
        write_agent("TICKETS = []", tool, grader=f"return answer in TICKETS, {feedback!r}")
        run_agents(provider, agent="agent.py", budget_tokens=budget)
    assert list_tasks_with_status("UNGRADED") == [0]
    assert "a tool result that is different now" in read_last_outcomes()["t0"].reason


@pytest.mark.slow
def test_tool_that_calls_model_is_executed_in_replay(provider):
    write_tasks(1)
    provider.script = lambda request: call_tool_then_answer(request) if len(request["messages"]) > 1 else "A summary."
    tool = "return MODELS[0].generate([{'role': 'user', 'content': 'Summarize.'}]).content"
    for setup in ("MODELS.append(model)", "MODELS.insert(0, model)"):
        write_agent("MODELS = []", tool, setup)
        summary = run_agents(provider, agent="agent.py")
    assert (summary.batch.attempts, summary.batch.rerun_tool_call_count, len(provider.paid)) == (0, 1, 3)
