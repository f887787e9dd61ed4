"""The current versions of the settings, and whether stored dependencies are current. No key or address is hashed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from distill_pipeline.core import identity
from distill_pipeline.core.dependencies import SETTINGS_KEY, compute_input_digest, decode_dependencies
from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.settings import Settings
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.judge import compute_judge_version
from distill_pipeline.rollout.agent_loader import BUILT_IN_GRADER_VERSIONS, get_built_in_agent
from distill_pipeline.rollout.agents.articles import ArticleSupport
from distill_pipeline.tasks import ADDITIONAL_ARGS_COLUMN, INPUT_FILES_COLUMN, USER_INSTRUCTIONS_COLUMN, Task

_INPUT_COLUMNS = frozenset({ADDITIONAL_ARGS_COLUMN, INPUT_FILES_COLUMN, USER_INSTRUCTIONS_COLUMN})


@dataclass(frozen=True)
class SettingsVersions:
    agent: str
    grader: str


def get_task_kind(task: Task) -> tuple[bool, frozenset[str]]:
    """Tasks of one kind have the same `SettingsVersions`."""
    return bool(task.folder), _INPUT_COLUMNS.intersection(task.fields)


def compute_settings_versions(settings: Settings, task: Task, articles: ArticleSupport) -> SettingsVersions:
    built_in, judge = get_built_in_agent(task), compute_judge_version(settings)
    agent_parts, grader_parts = articles.get_version_parts(task)
    input_columns = sorted(get_task_kind(task)[1])
    has_user = settings.agent or USER_INSTRUCTIONS_COLUMN in input_columns
    return SettingsVersions(
        # A built-in agent counts by name, so that upgrading the package does not run every task again.
        agent=identity.compute_version(
            code=settings.agent or built_in.rpartition(".")[2],
            command=settings.agent_command or None,
            max_steps=settings.max_steps,
            max_errors=settings.max_errors,
            may_repeat=not settings.end_on_repeat or None,
            input_columns=input_columns,
            user=[bool(settings.user_model), settings.max_user_turns] if has_user else None,
            **agent_parts,
        ),
        grader=identity.compute_version(
            code=BUILT_IN_GRADER_VERSIONS[built_in],
            agent=settings.agent,
            reflexion=settings.reflexion or None,
            needs_tool=settings.answer_needs_tool or None,
            judge=[judge, settings.judge_threshold] if judge else None,
            **grader_parts,
        ),
    )


def compute_teacher_versions(settings: Settings) -> list[str]:
    sampling = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
    student_parts = {"is_student": True, "system_prompt": settings.student_system_prompt}
    versions = [
        identity.ROUND_STUDENT_VERSION
        if teacher.model_directory
        else identity.compute_version(model=teacher.model_id, request=teacher.request, **sampling, **extra_parts)
        for teacher in settings.teachers
        for extra_parts in [student_parts if settings.is_student and teacher.model_id == settings.model_id else {}]
    ]
    if len(set(versions)) < len(versions):
        raise ConfigurationError("stronger_teachers: a teacher has the model_id and the request of one before it.")
    return versions


class DependencyChecker:
    """Compares stored dependencies with the current files and `variables`, without importing the agent file."""

    def __init__(self, variables: Mapping[str, str], outcomes: Iterable[Outcome]) -> None:
        self._outcomes = outcomes
        self._get_digest: Callable[[str], str | None] = cache(lambda key: compute_input_digest(key, variables))
        self.is_current = cache(self._is_current)

    def _is_current(self, encoded: str, settings_version: str | None = None) -> bool:
        stored = decode_dependencies(encoded)
        return stored.get(SETTINGS_KEY) == settings_version and all(
            self._get_digest(key) in (None, digest) or key.removeprefix("import-") in self._state_written
            for key, digest in stored.items()
        )

    @cached_property
    def _state_written(self) -> set[str]:
        """A file that any attempt wrote is state. Its changes are no edits."""
        return {label for outcome in self._outcomes if outcome.attempt for label in outcome.attempt.state_written}
