"""The agent for a table of tasks: a CodeAgent without tools, graded against `expected`."""

import json
import math
import re
from contextlib import suppress
from typing import Any

from smolagents import CodeAgent, Model

from distill_pipeline.core.tables import normalize_text
from distill_pipeline.tasks import Task

# No leading zeros: "007" is a code, not the number 7.
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?")


def build_agent(model: Model, task: Task) -> CodeAgent:
    # task_timeout is the deadline; the executor's own interrupts nothing.
    return CodeAgent(tools=[], model=model, max_steps=8, executor_kwargs={"timeout_seconds": None})


def grade(task: Task, answer: Any) -> tuple[bool, str]:
    if not task.expected:
        raise ValueError("the task has no 'expected' answer, and the agent has no grade function")
    if _is_same(answer, task.expected):
        return True, ""
    # The feedback reaches the model, so it must not give the answer away.
    return False, "The answer is not the expected one. Check the reasoning, and answer with the bare value."


def _is_same(answer: Any, expected: str) -> bool:
    given, expected_text = normalize_text(str(answer)), normalize_text(expected)
    if given == expected_text:
        return True
    if _NUMBER.fullmatch(given) and _NUMBER.fullmatch(expected_text):
        if isinstance(answer, float) and "." in expected_text:  # 0.1 + 0.2
            return math.isclose(answer, float(expected_text), rel_tol=1e-12)
        return json.loads(given) == json.loads(expected_text)
    if isinstance(answer, list | dict):
        with suppress(ValueError):
            return answer == json.loads(expected)
    return False
