"""Which tasks are run, by which agent, and how their answers are graded."""

import json
import shlex
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from distill_pipeline.core.settings.fields import SettingsGroup, StringList, UserPath, setting

TaskColumns = Annotated[
    dict[Literal["id", "prompt", "expected"], str],
    BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value),
]


def _split_command(value: Any) -> Any:
    """Text is a JSON list, or words with a shell's quoting. No shell runs them."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.lstrip().startswith("[") else shlex.split(value)


Command = Annotated[list[str], BeforeValidator(_split_command)]


class TaskSettings(SettingsGroup):
    tasks: StringList = setting([], "Tables of tasks, folders with one folder per article, or PMC ids.")
    task_columns: TaskColumns = setting({}, "A table that gives your names for the columns id, prompt and expected.")
    task_ids: StringList = setting([], "Run only these tasks.")
    test_tasks: StringList = setting([], "Tasks that no version may hold, and that the student is scored on.")
    generated_task_count: int = setting(0, "New tasks that the teacher writes from `tasks` and the tools.", ge=0)
    agent: str | None = setting(None, "Python file or module with build_agent or run_agent and, optionally, grade.")
    agent_command: Command = setting([], "A program and its arguments, run as the agent. {prompt} is filled in.")
    vocabulary: UserPath | None = setting(None, "Table with id, name and category, for the table mapper.")
    map_threshold: float = setting(0.25, "Share of a table's rows that a mapping must resolve.", ge=0, le=1)
    min_rows: int = setting(0, "Rows that a table needs for the mapper to see it.", ge=0)
    pmc_url: str = setting("https://pmc-oa-opendata.s3.amazonaws.com", "PMC's open-access bucket, or a mirror.")

    @field_validator("task_ids", mode="before")
    @classmethod
    def _names_a_task(cls, value: Any) -> Any:
        # A script whose search for ids found none must not pay for every task.
        if isinstance(value, str) and not value.strip("[], \t\r\n"):
            raise ValueError("it names no task. Unset it to run all tasks")
        return value


class RolloutSettings(TaskSettings):
    max_steps: int | None = setting(None, "Steps per attempt. Unset, the agent's own.", ge=1)
    end_on_repeat: bool = setting(True, "End an attempt that repeats its last steps word for word, results included.")
    max_errors: int | None = setting(None, "End an attempt after this many failed steps.", ge=1)
    max_user_turns: int = setting(20, "Replies of the user in one attempt.", ge=0)
    judge_threshold: float = setting(0.5, "The judge's score that an answer must reach.", ge=0, le=1)
    answer_needs_tool: bool = setting(False, "Fail a right answer unless a tool call succeeded and found something.")
    reflexion: bool = setting(False, "Give a failed answer one revision call.")
    distill: bool = setting(True, "Record the calls.")
    samples: int = setting(1, "Attempts per task and teacher.", ge=1, le=1000)
    enough_passes: int | None = setting(None, "Stop sampling a task once this many attempts have passed.", ge=1)
    retrieved_example_count: int = setting(0, "Solved runs of similar tasks that the teacher is shown.", ge=0, le=64)
    max_tries: int = setting(3, "Runs in which an attempt may end FAILED before it is given up.", ge=1)
    retry_skipped: bool = setting(False, "Try the tasks that have not passed again in this run.")
    rerun: bool = setting(False, "Try every task again in this run, passed or not.")
    regrade: bool = setting(False, "Grade every stored answer again in this run, even if no code has changed.")
    concurrency: int = setting(16, "Attempts in flight.", ge=1, le=4096)
    task_timeout: float = setting(600, "Seconds for one attempt, not counting waits for its turn.", gt=0)
    task_memory_mb: int = setting(2048, "Memory that one attempt may allocate.", ge=64)
    max_failed_share: float = setting(0.5, "The run is red when more of its attempts end FAILED.", ge=0, le=1)
    allow_low_pass_rate: bool = setting(False, "Accept this run's wrong answers, however many: the tasks are hard.")
