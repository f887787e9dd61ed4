"""What a task that is an article needs beyond other tasks: the table mapper's settings, and its download from PMC."""

import asyncio
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.settings.rollout import TaskSettings
from distill_pipeline.core.tables import read_table_with_columns
from distill_pipeline.core.text import compute_file_digest
from distill_pipeline.errors import ConfigurationError, InputError, SkipTask
from distill_pipeline.tasks import SAMPLE_DIRECTORY, Task


class ArticleSupport:
    """Its methods leave a task that is no article unchanged."""

    def __init__(self, settings: TaskSettings, tasks: list[Task]) -> None:
        self.vocabulary = _find_vocabulary(settings, tasks)
        self._settings = settings
        self._download_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def validate_vocabulary(self) -> None:
        """Raise before the first call, where each attempt would otherwise fail after its calls."""
        if self.vocabulary and not read_table_with_columns(self.vocabulary, ["id", "name", "category"]).rows:
            raise InputError(f"{self.vocabulary}: has a header and no names.")

    def get_version_parts(self, task: Task) -> tuple[dict[str, object], dict[str, object]]:
        """Return what the mapper's settings add to the agent's version, and to the grader's."""
        if not (self.vocabulary and task.folder):
            return {}, {}
        mapper = [compute_file_digest(self.vocabulary), self._settings.map_threshold]
        return {"mapper": mapper, "min_rows": self._settings.min_rows or None}, {"mapper": mapper}

    def add_settings(self, task: Task) -> Task:
        if not task.folder:
            return task
        fields = {
            "vocabulary": str(self.vocabulary.absolute()) if self.vocabulary else "",
            "map_threshold": str(self._settings.map_threshold),
            "min_rows": str(self._settings.min_rows),
        }
        return replace(task, fields=fields)

    async def download(self, task: Task, outcome: Outcome) -> tuple[Outcome, bool]:
        """Return `outcome` with the article's licence and True, or with the reason why it cannot run and False."""
        if not task.is_remote:
            return outcome, True
        from distill_pipeline.rollout.agents.pmc import fetch_article  # requests is slow to import

        try:
            async with self._download_locks[task.id]:  # the samples of one article share a download
                licence = await asyncio.to_thread(fetch_article, self._settings.pmc_url, task.id, Path(task.folder))
        except SkipTask as skip:
            return outcome.to_skipped(str(skip)).replace_attempt(is_declined=True, answer=None), False
        except (OSError, ValueError, SyntaxError) as error:  # the network, the metadata, the listing
            return outcome.to_failed("download", f"The article could not be fetched: {error}"), False
        return replace(outcome, license=licence), True


def _find_vocabulary(settings: TaskSettings, tasks: list[Task]) -> Path | None:
    if not any(task.folder for task in tasks):
        return None
    if tasks[0].is_sample:
        return SAMPLE_DIRECTORY / "vocabulary.tsv"
    if settings.vocabulary is None and not settings.agent:
        raise ConfigurationError("The table mapper needs `vocabulary`: a table with the columns id, name and category.")
    if settings.vocabulary and not settings.vocabulary.is_file():
        raise ConfigurationError(f"vocabulary: {settings.vocabulary} is not a file.")
    return settings.vocabulary
