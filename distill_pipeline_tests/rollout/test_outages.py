from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.errors import PipelineError
from distill_pipeline_tests.support.agent_files import (
    call_tool_then_answer,
    get_task_number,
    list_tasks_with_status,
    read_last_outcomes,
    write_agent,
)
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    get_reject_reasons,
    read_dataset_rows,
    read_task_statuses,
    release_dataset,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import add_in_two_steps, code, step_of, text

AGENT = '''
from pathlib import Path
from smolagents import CodeAgent, tool
from distill_pipeline.errors import SkipTask

@tool
def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: The other.
    """
    return -1 if Path("down").exists() else a + b

def build_agent(model, task):
    if task.prompt == "Skip":
        raise SkipTask("not worth it")
    return CodeAgent(tools=[add], model=model)
'''


def add_with_the_tool(request):
    number = text(request["messages"][1]).split()[3]
    return code("final_answer(total)" if step_of(request) else f"total = add({number}, 1)\nprint(total)")


def test_pass_rate_collapse_withholds_failures_until_retry(provider):
    Path("agent.py").write_text(AGENT)
    provider.script = add_with_the_tool
    write_tasks(10)
    run_agents(provider, agent="agent.py")
    write_tasks(18, wrong=[17])
    Path("down").touch()
    problem = run_agents(provider, agent="agent.py").get_problem(0.5)
    assert "none of the last 8 new tasks passed" in problem
    assert "allow_low_pass_rate" in problem
    assert set(get_reject_reasons()) == {None, "failed"}
    Path("down").unlink()
    summary = run_agents(provider, agent="agent.py", max_tries=2)
    assert (summary.task_statuses, summary.get_problem(0.5)) == ({"MAPPED": 17, "SKIPPED": 1}, None)
    assert len(provider.paid) == 2 * 18 + 8  # each first step was replayed


def test_failed_tasks_are_retried_up_to_max_tries(provider):
    faults = {
        "Add 0": {"content": None},
        "Add 1": {"content": code("total = 2"), "finish_reason": "length"},
        "Add 2": (400, {"error": {"message": "The file in the model's input was not found"}}, {}),
    }

    def script(request):
        fault = faults.get(text(request["messages"][1])[10:15])
        return fault if fault and not step_of(request) else add_in_two_steps(request)

    provider.script = script
    write_tasks(6)
    assert run_agents(provider, max_tries=2).get_problem(0.5) is None
    assert (list(read_task_statuses().values())[:3], len(provider.paid)) == (["FAILED", "MAPPED", "FAILED"], 1 + 4 * 2)
    del faults["Add 0"], faults["Add 1"]
    lines = RECORDS.read_bytes().splitlines(keepends=True)
    RECORDS.write_bytes(b"".join(line for line in lines if b'"task_id":"t5"' not in line))
    summary = run_agents(provider, max_tries=2)
    assert (summary.get_problem(0.5), summary.tasks.given_up) == (None, 1)
    release_dataset()
    assert sorted(row["task_id"] for row in read_dataset_rows()) == ["t0", "t1", "t3", "t4", "t5"]
    assert run_agents(provider, max_tries=2).batch.attempts == 0


def test_declined_tasks_do_not_affect_budget_admission(provider):
    Path("agent.py").write_text(AGENT)
    lines = [f"s{n},Skip,1" for n in range(20)] + [f"t{n},Add {n} and 1.,{n + 1}" for n in range(40)]
    Path("tasks.csv").write_text("\n".join(["id,prompt,expected", *lines]))
    summary = run_agents(provider, agent="agent.py", budget_tokens=660, concurrency=32)
    assert (summary.batch.total.tokens, summary.get_problem(0.5)) == (660, None)
    assert summary.get_warnings() == ["The budget is spent (budget_tokens). The next run has 37 attempts waiting."]


@pytest.mark.parametrize("value", ["", " ", ",", "[]"])
def test_empty_task_ids_is_rejected(value, monkeypatch):
    monkeypatch.setenv("DISTILL_TASK_IDS", value)
    with pytest.raises(PipelineError, match=r"task_ids.*names no task"):
        load_settings()


def test_tool_that_rightly_raises_blocks_no_release(provider):
    errors = "{40: ExpectedToolError, 41: InvalidToolCallError, 42: ValueError}"
    write_agent(tool=f"if number >= 40: raise {errors}[number]('Error: no such order')")
    write_tasks(43)
    provider.script = call_tool_then_answer
    for attempt_count in (43, 1, 0):
        summary = run_agents(provider, agent="agent.py", max_tries=2, concurrency=4)
        assert (summary.get_problem(0.5), summary.batch.attempts) == (None, attempt_count)
    release_dataset()
    assert (len(read_dataset_rows()), len(provider.paid)) == (40, 86)
    assert {row["task_id"] for row in read_dataset_rows("kto") if not row["label"]} == {"t40", "t41"}
    assert "in act" in read_last_outcomes()["t42"].traceback


@pytest.mark.slow
def test_hard_tasks_between_easy_ones_stop_nothing(provider):
    provider.script = lambda request: code(f"final_answer({get_task_number(request) + 1})")
    write_tasks(40)
    run_agents(provider)
    write_tasks(140, wrong=[number for number in range(40, 100) if number % 5])
    summary = run_agents(provider)
    assert (summary.task_statuses, summary.get_problem(0.5)) == ({"MAPPED": 92, "SKIPPED": 48}, None)


@pytest.mark.slow
def test_subprocess_timeout_of_only_task_is_one_failure(provider):
    write_agent(tool="subprocess.run(['sleep', '5'], timeout=0.05)")
    write_tasks(1)
    provider.script = call_tool_then_answer
    for attempt_count in (1, 1, 0):
        summary = run_agents(provider, agent="agent.py", max_tries=2)
        assert (summary.get_problem(0.5), summary.batch.attempts) == (None, attempt_count)
    assert summary.task_statuses == {"FAILED": 1}


@pytest.mark.parametrize(
    ("failure", "is_affected", "task_count"),
    [
        ("raise sqlite3.OperationalError('database is locked')", "number % 2", 16),
        pytest.param("return 'Error: 503'", "number >= 20", 100, marks=pytest.mark.slow),
        pytest.param("return {'error': 'Error 503'}", "number", 4, marks=pytest.mark.slow),
    ],
)
def test_wrong_answer_after_tool_error_is_retried_and_never_negative(provider, failure, is_affected, task_count):
    write_agent(tool=f"if Path('down').exists() and {is_affected}: {failure}")
    write_tasks(task_count)
    Path("down").touch()
    provider.script = call_tool_then_answer
    problem = run_agents(provider, agent="agent.py", concurrency=4).get_problem(0.5)
    assert "A tool seems to be down" in problem
    assert "locked" in problem or "503" in problem
    passed = list_tasks_with_status("MAPPED")
    assert passed == [number for number in range(task_count) if not eval(is_affected)]
    release_dataset()
    assert [row["label"] for row in read_dataset_rows("kto")] == [True] * len(passed)

    Path("down").unlink()
    summary = run_agents(provider, agent="agent.py", concurrency=4)
    assert (summary.task_statuses, summary.get_problem(0.5)) == ({"MAPPED": task_count}, None)


MCP_MODULE = """
import asyncio, mcp
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, TextContent

async def call_server():
    server = MCPServer()

    @server.tool()
    def look_up() -> CallToolResult:
        return CallToolResult(content=[TextContent(type="text", text="refused: ConnectionError")], is_error=True)

    async with mcp.Client(server) as client:
        return (await client.call_tool("look_up", {})).content[0].text
"""


@pytest.mark.slow
def test_mcp_error_flag_counts_although_tool_returns_only_text(provider):
    write_agent(MCP_MODULE, "return asyncio.run(call_server())")
    write_tasks(1)
    provider.script = call_tool_then_answer
    run_agents(provider, agent="agent.py")
    outcome = read_last_outcomes()["t0"]
    assert (outcome.run_status, outcome.attempt.tool_error) == ("FAILED", "act returned refused: ConnectionError")
