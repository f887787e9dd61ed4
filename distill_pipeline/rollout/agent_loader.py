"""Load the agent file, and call its functions."""

import annotationlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from distill_pipeline.errors import ConfigurationError
from distill_pipeline.tasks import AttemptContext, Task

PLAIN_AGENT = "distill_pipeline.rollout.agents.plain_agent"
TABLE_MAPPER = "distill_pipeline.rollout.agents.table_mapper"
# Part of the stored `grader_version`. Change a value when that module's `grade` gives other grades.
BUILT_IN_GRADER_VERSIONS = {PLAIN_AGENT: "dbf7002ea29b0876", TABLE_MAPPER: "bae4f68ff33bd166"}
# The functions of an agent file that take part in an attempt, and in its grading.
AGENT_FUNCTIONS = ("create_environment", "build_agent", "run_agent", "get_user_reply")
GRADER_FUNCTIONS = ("grade",)


def get_built_in_agent(task: Task) -> str:
    return TABLE_MAPPER if task.folder else PLAIN_AGENT


def get_agent_function(agent: str | None, task: Task, name: str) -> Callable[..., Any] | None:
    """Return the function `name` of the agent file `agent`, else that of the built-in agent for `task`."""
    function = getattr(load_agent(agent), name, None) if agent else None
    return function or getattr(load_agent(get_built_in_agent(task)), name, None)


def call_with_context(function: Callable[..., Any] | None, *arguments: Any, context: AttemptContext) -> Any:
    """Call `function` with `arguments`, and with `context` if it has a parameter for it."""
    assert function
    for parameter in _list_parameters(function)[len(arguments) :]:
        if parameter.name == "context" and parameter.kind is not parameter.POSITIONAL_ONLY:
            return function(*arguments, context=context)
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            return function(*arguments, context)
    return function(*arguments)


@cache
def _list_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    # An annotation may name a type that is imported only under TYPE_CHECKING.
    return list(inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters.values())


@cache
def load_agent(agent: str) -> ModuleType:
    path = find_agent_path(agent)
    if agent.endswith(".py"):
        sys.path.insert(0, str(path.parent))  # so that it can import its sibling modules
        spec = importlib.util.spec_from_file_location("distill_user_agent", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = importlib.import_module(agent)
    return module


def find_agent_path(agent: str) -> Path:
    """Return the source file of `agent`, which is a path or a module name."""
    if agent.endswith(".py"):
        path = Path(agent).expanduser().absolute()
        if path.is_file():
            return path
    else:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            spec = importlib.util.find_spec(agent)
        except ImportError, ValueError:
            spec = None
        if spec and spec.origin:
            return Path(spec.origin)
    raise ConfigurationError(f"agent: '{agent}' is neither a Python file nor an importable module.")
