"""What an agent is asked to do, and what the functions of an agent file receive."""

from distill_pipeline.tasks.articles import SAMPLE_DIRECTORY
from distill_pipeline.tasks.context import AttemptContext, ToolCall
from distill_pipeline.tasks.loading import (
    compute_task_files_version,
    has_non_sample_records,
    load_tasks,
    load_test_tasks,
    select_tasks,
)
from distill_pipeline.tasks.task import ADDITIONAL_ARGS_COLUMN, INPUT_FILES_COLUMN, USER_INSTRUCTIONS_COLUMN, Task

__all__ = [
    "ADDITIONAL_ARGS_COLUMN",
    "INPUT_FILES_COLUMN",
    "SAMPLE_DIRECTORY",
    "USER_INSTRUCTIONS_COLUMN",
    "AttemptContext",
    "Task",
    "ToolCall",
    "compute_task_files_version",
    "has_non_sample_records",
    "load_tasks",
    "load_test_tasks",
    "select_tasks",
]
