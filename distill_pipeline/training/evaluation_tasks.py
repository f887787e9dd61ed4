"""Select the tasks that a student is scored on."""

from dataclasses import dataclass

from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.rollout.planning.versions import get_task_kind
from distill_pipeline.tasks import Task, load_tasks, load_test_tasks, select_tasks


@dataclass(frozen=True)
class EvaluationTasks:
    tasks: list[Task]
    is_test: bool  # False for the validation split
    project_task_ids: dict[str, str]  # for each task that `tasks` holds too, its id there


def select_evaluation_tasks(settings: Settings) -> EvaluationTasks:
    """Return `test_tasks`, else the rows of `tasks` whose split is "test", else the validation split."""
    project_tasks = load_tasks(settings) if settings.tasks else []
    if settings.test_tasks:
        tasks = load_tasks(settings.model_copy(update={"tasks": settings.test_tasks, "task_ids": []}))
        return EvaluationTasks(tasks, True, _match_tasks(tasks, project_tasks))
    test_ids = {task.id for task in load_test_tasks(settings)}
    tasks = [task for task in project_tasks if task.id in test_ids] or _select_validation_tasks(settings, project_tasks)
    if not tasks:
        raise ConfigurationError(
            "There is no task to score on. Set test_tasks, or materialize curated_table with a validation_share "
            "that puts some of `tasks` in the validation split."
        )
    return EvaluationTasks(tasks, bool(test_ids), {task.id: task.id for task in tasks})


def _select_validation_tasks(settings: Settings, tasks: list[Task]) -> list[Task]:
    path = StateDirectory(settings.state_dir).runs
    if not (tasks and path.exists()):
        return []
    runs = scan_table(path).select("task_id", "split").collect()
    # This includes the tasks that the teacher failed, which have no rows.
    held_out = set(runs.filter(split="validation")["task_id"]) - set(runs.filter(split="train")["task_id"])
    redact_id = Redactor.from_settings(settings).redact_id
    selected = select_tasks(tasks, settings.task_ids)
    return [task for task in selected if redact_id(task.id) in held_out and not task.is_generated]


def _match_tasks(test_tasks: list[Task], project_tasks: list[Task]) -> dict[str, str]:
    """Map a test task's id to that of the project's task with the same content. That one may have more columns."""

    def get_key(task: Task) -> tuple[object, ...]:
        return task.prompt, task.expected, task.folder, get_task_kind(task)

    candidates: dict[tuple[object, ...], list[Task]] = {get_key(task): [] for task in test_tasks}
    for task in project_tasks:
        if (key := get_key(task)) in candidates:
            candidates[key].append(task)
    matches = {}
    for test_task in test_tasks:
        fields = {item for item in test_task.fields.items() if item[0].lower() != "split"}
        unmatched = candidates[get_key(test_task)]
        for task in sorted(unmatched, key=lambda task: task.id != test_task.id):
            if fields <= task.fields.items() and task.file_hashes() == test_task.file_hashes():
                matches[test_task.id] = task.id
                unmatched.remove(task)
                break
    return matches
