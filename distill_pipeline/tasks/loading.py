"""Load the tasks that the settings name."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory, read_state
from distill_pipeline.core.tables import normalize_text
from distill_pipeline.core.text import compute_digest, compute_file_digest
from distill_pipeline.errors import ConfigurationError, InputError
from distill_pipeline.tasks import articles
from distill_pipeline.tasks.generated import list_generated_tasks, read_writer_calls
from distill_pipeline.tasks.tables import ColumnNames, parse_task_rows, read_task_table
from distill_pipeline.tasks.task import GENERATED_ID_PREFIX, Task


def load_tasks(settings: Settings) -> list[Task]:
    """Return all of `tasks`, and the PMC articles and generated tasks that only `task_ids` names."""
    state = StateDirectory(settings.state_dir)
    if not (settings.tasks or settings.sources or settings.task_ids) and _has_only_sample_runs(state):
        return articles.read_sample_tasks()
    tasks: dict[str, Task] = {}
    locations: dict[str, str] = {}
    for entry in settings.tasks:
        for location, task in _read_entry(entry, settings.task_columns, state):
            if task.is_generated:
                raise InputError(f"{location}: ids that begin with '{GENERATED_ID_PREFIX}' are reserved. Rename it.")
            if task.id in tasks:
                raise InputError(f"The task id '{task.id}' is used twice: {locations[task.id]} and {location}.")
            tasks[task.id], locations[task.id] = task, location
    if any(task_id.startswith(GENERATED_ID_PREFIX) for task_id in settings.task_ids):
        generated = list_generated_tasks(read_writer_calls(state))
        tasks |= {task.id: task for task in generated if task.id in settings.task_ids}
    for task_id in settings.task_ids:
        if task_id not in tasks and task_id.upper() not in tasks:
            if not (article := articles.create_pmc_task(task_id, state)):
                raise ConfigurationError(
                    f"There is no task '{task_id}' in tasks={settings.tasks}, and it is no PMC id."
                )
            tasks[article.id] = article
    return list(tasks.values())


def select_tasks(tasks: list[Task], task_ids: list[str]) -> list[Task]:
    """Return the tasks that `task_ids` names, or all if it is empty."""
    if not task_ids:
        return tasks
    by_id = {task.id: task for task in tasks}
    selected = (by_id.get(task_id) or by_id[task_id.upper()] for task_id in task_ids)
    return list({task.id: task for task in selected}.values())


def load_test_tasks(settings: Settings) -> list[Task]:
    """Return the tasks that no version may hold: `test_tasks`, rows whose split is "test", and their duplicates."""
    state = StateDirectory(settings.state_dir)

    def read_entries(entries: list[str], setting: str) -> list[Task]:
        return [task for entry in entries for _, task in _read_entry(entry, settings.task_columns, state, setting)]

    tasks = read_entries(settings.tasks, "tasks")
    held_out = read_entries(settings.test_tasks, "test_tasks") + list(filter(_is_in_test_split, tasks))
    if not held_out:
        return []
    # An agent may wrap the prompt in its own text. Then only the id shows which task a run belongs to.
    ids, prompts = {task.id for task in held_out}, {normalize_text(task.format_content()) for task in held_out}
    return held_out + [task for task in tasks if task.id in ids or normalize_text(task.format_content()) in prompts]


def compute_task_files_version(settings: Settings) -> str:
    """Return a hash that changes whenever `load_test_tasks` may return other tasks. It is faster than loading them."""

    def describe_path(path: Path) -> object:
        if path.is_dir():
            return sorted(map(str, path.iterdir()))
        return compute_file_digest(path) if path.is_file() else None

    entries = [*settings.tasks, "", *settings.test_tasks]
    contents = [(entry, entry and describe_path(Path(entry).expanduser())) for entry in entries]
    return compute_digest([settings.task_columns, contents])


def has_non_sample_records(directory: Path) -> bool:
    """Return whether the NDJSON files in `directory` have any line that is not the sample's."""
    for path in directory.glob("*.ndjson"):
        with path.open("rb") as lines:
            if any(b'"is_sample":true' not in line and line.rstrip().endswith(b"}") for line in lines):
                return True
    return False


def _is_in_test_split(task: Task) -> bool:
    return any(normalize_text(value) == "test" for name, value in task.fields.items() if name.lower() == "split")


def _has_only_sample_runs(state: StateDirectory) -> bool:
    return not has_non_sample_records(state.records.parent) and all(
        record.get("is_sample") for record in read_state(state.state)["records"].values()
    )


def _read_entry(
    entry: str, names: ColumnNames, state: StateDirectory, setting: str = "tasks"
) -> Iterable[tuple[str, Task]]:
    """Return the location and the task for each task of `entry`, which is one item of `setting`."""
    path = Path(entry).expanduser()
    if path == state.upstream_tasks:  # the stored value of `tasks_asset`
        return [(entry, task) for task in msgspec.json.decode(path.read_bytes(), type=list[Task])]
    if path.is_dir():
        return articles.read_article_directories(path)
    if path.is_file():
        try:
            return parse_task_rows(read_task_table(path, names), names)
        except InputError:
            if listed := articles.read_pmc_list(path, state):
                return listed
            raise
    if task := articles.parse_article_entry(entry, state):
        return [(f"'{entry}' in the {setting} setting", task)]
    raise InputError(f"{setting}: {path} is not a file, a folder or a PMC id.")
