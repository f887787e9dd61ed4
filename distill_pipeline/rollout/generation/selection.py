"""Which of the stored generated tasks count towards `generated_task_count`."""

from collections.abc import Iterable

from distill_pipeline.core.settings import Settings
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.rollout.planning.jobs import TaskState
from distill_pipeline.tasks import USER_INSTRUCTIONS_COLUMN, Task, load_test_tasks
from distill_pipeline.tasks.generated import WriterCall, find_overlapping_tasks, list_generated_tasks


def select_usable_tasks(settings: Settings, calls: list[WriterCall], given: list[TaskState]) -> list[Task]:
    """Return the tasks of `calls` that overlap no given or test task, and have the columns that the agent reads."""
    if not calls:
        return []
    overlapping = find_overlapping_tasks(calls, [state.task for state in given])
    overlapping += find_overlapping_tasks(calls, load_test_tasks(settings), includes_variants=True)
    excluded_ids, columns = {task.id for task in overlapping}.union(settings.withdraw), find_input_columns(given)
    return [
        task for task in list_generated_tasks(calls) if task.id not in excluded_ids and columns <= task.fields.keys()
    ]


def find_input_columns(given: list[TaskState], columns_read: Iterable[str] = ()) -> set[str]:
    """Return the columns that the agent has read in an attempt at one of `given`, and those of `columns_read`."""
    names = set(columns_read)
    for state in given:
        # An attempt without an answer may have been killed, and then lists every column.
        names.update(*(run.get_attempt().columns_read for run in state.runs if run.get_attempt().answer))
    columns = {name for state in given for name in state.task.fields} - {USER_INSTRUCTIONS_COLUMN}
    return columns if "*" in names else columns & names


def require_evidence(settings: Settings, is_greedy: bool = False) -> None:
    """Raise ConfigurationError if no answer to a generated task could be verified."""
    requests = [teacher.request or {} for teacher in settings.teachers[settings.is_student :]]
    if not requests:
        raise ConfigurationError(
            "generated_task_count needs a teacher, and with is_student there is none. Add one to stronger_teachers."
        )
    is_greedy = is_greedy or settings.temperature == 0
    if not settings.judge_model and all(request.get("temperature", not is_greedy) == 0 for request in requests):
        raise ConfigurationError(
            "generated_task_count: attempts at temperature 0 always agree, so they cannot verify an answer. "
            "Raise the temperature (in the settings, or where the agent sets it), or set judge_model."
        )
