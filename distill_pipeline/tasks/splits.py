"""Which tasks are for training, as far as that is known before curation."""

from distill_pipeline.core import identity
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.tasks.generated import normalize_prompt
from distill_pipeline.tasks.loading import load_test_tasks
from distill_pipeline.tasks.task import Task


def read_splits(state: StateDirectory) -> dict[str, str]:
    """Return the splits that curation has assigned, by the keys "id TASK_ID" and "text TASK_HASH"."""
    paths = [path for path in (state.former_splits, state.remembered_splits) if path.exists()]
    return {
        key: split for path in paths for key, split in scan_table(path).select("key", "split").collect().iter_rows()
    }


def select_training_tasks(settings: Settings, tasks: list[Task]) -> list[Task]:
    """Return `tasks` without the withdrawn ones, and without those that have a test or validation task's prompt."""
    splits, redact_id = read_splits(StateDirectory(settings.state_dir)), Redactor.from_settings(settings).redact_id

    def is_validation_task(task: Task) -> bool:
        text_key = f"text {identity.compute_task_hash(task.format_content())}"
        if assigned := {splits.get(text_key), splits.get(f"id {redact_id(task.id)}")} - {None}:
            return "validation" in assigned
        return identity.is_in_validation_split(text_key, settings.validation_share)

    held_out = [*load_test_tasks(settings), *filter(is_validation_task, tasks)]
    prompts, withdrawn_ids = {normalize_prompt(task.prompt) for task in held_out}, set(settings.withdraw)
    return [task for task in tasks if task.id not in withdrawn_ids and normalize_prompt(task.prompt) not in prompts]
