"""Tasks that are articles: directories of files, PMC ids, and the built-in sample."""

from collections.abc import Iterator
from pathlib import Path

from distill_pipeline.core.records import PMC_ID
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.core.tables import read_tables, validate_table
from distill_pipeline.core.text import read_text
from distill_pipeline.errors import InputError
from distill_pipeline.tasks.task import Task, is_system_file

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "rollout" / "agents" / "table_mapper" / "sample"


def read_sample_tasks() -> list[Task]:
    return [_create_task(directory, is_sample=True) for directory in sorted((SAMPLE_DIRECTORY / "articles").iterdir())]


def read_article_directories(path: Path) -> Iterator[tuple[str, Task]]:
    directories = sorted(child for child in path.iterdir() if child.is_dir() and not is_system_file(child.name))
    if not directories:
        raise InputError(f"{path}: a folder of tasks needs one folder per article, and it has none.")
    return ((str(directory), _create_task(directory)) for directory in directories)


def parse_article_entry(entry: str, state: StateDirectory) -> Task | None:
    """Return the task for `entry` if it is ID=DIRECTORY or a PMC id."""
    task_id, _, directory = entry.partition("=")
    if directory and Path(directory).expanduser().is_dir():
        return _create_task(Path(directory).expanduser(), task_id)
    return create_pmc_task(entry, state)


def create_pmc_task(task_id: str, state: StateDirectory) -> Task | None:
    """Return None if `task_id` is no PMC id."""
    return _create_task(state.articles / task_id.upper(), is_remote=True) if PMC_ID.fullmatch(task_id) else None


def read_pmc_list(path: Path, state: StateDirectory) -> list[tuple[str, Task]]:
    """Return the tasks of a file that has only PMC ids, one a line or under the header `id`. Else return none."""
    if path.suffix.lower() == ".txt":
        cells = [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1)]
    else:
        tables = [validate_table(table) for table in read_tables(path, ["id"]) if table.find_column("id") is not None]
        cells = [(number, row[table.find_column("id") or 0].strip()) for table in tables for number, row in table.rows]
    cells = [(number, text) for number, text in cells if text]
    tasks = [(f"{path}, row {number}", task) for number, text in cells if (task := create_pmc_task(text, state))]
    return tasks if len(tasks) == len(cells) else []


def _create_task(directory: Path, task_id: str = "", **flags: bool) -> Task:
    task_id = task_id or directory.name
    return Task(task_id, f"Map one table of the article {task_id}.", "", {}, str(directory.absolute()), **flags)
