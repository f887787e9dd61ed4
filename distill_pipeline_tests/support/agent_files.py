"""Write agent files around one tool, and script a teacher that calls it."""

import re
import textwrap
from pathlib import Path

from distill_pipeline.core.outcomes import read_outcomes
from distill_pipeline_tests.support.pipeline import OUTCOMES
from distill_pipeline_tests.support.provider import code, step_of, text

_TEMPLATE = '''
import json, os, sqlite3, subprocess, time, uuid
from functools import cache
from pathlib import Path
from smolagents import CodeAgent, tool
from distill_pipeline.errors import ExpectedToolError, InvalidToolCallError
{module}

@tool
def act(number: int) -> str:
    """Acts.

    Args:
        number: The task's number.
    """
    with open("tool.log", "a") as log:
        log.write(f"{{number}}\\n")
{tool}

def build_agent(model, task, context):
{setup}
    return CodeAgent(tools=[act], model=model, executor_kwargs={{"timeout_seconds": None}})

def grade(task: NotImported, answer, context):
    number = int(task.id[1:])
{grader}
'''


def write_agent(module="", tool="return 'done'", setup="pass", grader="return str(answer) == task.expected"):
    bodies = {
        name: textwrap.indent(body, "    ") for name, body in {"tool": tool, "setup": setup, "grader": grader}.items()
    }
    Path("agent.py").write_text(_TEMPLATE.format(module=module, **bodies))


def get_task_number(request):
    return int(re.search(r"Add (\d+)", text(request["messages"][1]))[1])


def call_tool_then_answer(request):
    """Answer correctly, unless the tool's result was an error."""
    number = get_task_number(request)
    if not step_of(request):
        return code(f"print(act({number}))")
    return code(f"final_answer({-1 if 'Error' in text(request['messages'][-1]) else number + 1})")


def count_tool_executions():
    return len(Path("tool.log").read_text().split())


def read_last_outcomes():
    return {outcome.task_id: outcome for outcome in read_outcomes(OUTCOMES)[0].values()}


def list_tasks_with_status(status):
    return sorted(int(name[1:]) for name, outcome in read_last_outcomes().items() if outcome.run_status == status)
