"""One task with its runs, and the two kinds of job that can be pending for it."""

import msgspec

from distill_pipeline.core.identity import ROUND_STUDENT_VERSION
from distill_pipeline.core.outcomes import FAILED, MAPPED, Outcome
from distill_pipeline.rollout.planning.versions import SettingsVersions
from distill_pipeline.rollout.task_columns import compute_column_hashes
from distill_pipeline.rollout.workers.protocol import RevalidationSteps
from distill_pipeline.tasks import Task


class TaskState(msgspec.Struct, eq=False, gc=False):
    task: Task
    key: str
    duplicate_index: int  # how many earlier tasks have the same key
    versions: SettingsVersions
    grading_key: str
    needs_agreement: bool = False  # it is a generated task, and there is no judge
    runs: list[Outcome] = []  # of any agent and teacher, oldest first
    superseded_runs: tuple[Outcome, ...] = ()
    open_jobs: tuple[AttemptJob, ...] = ()  # scheduled, and not yet finished

    def find_changed_columns(self, run: Outcome) -> list[str]:
        """Return the columns that the agent of `run` read, and that now have another value."""
        if not (columns_read := run.get_attempt().columns_read):
            return []
        current = compute_column_hashes(self.task, columns_read)
        return [name for name in columns_read if current[name] != columns_read[name]]


class AttemptJob(msgspec.Struct, eq=False):
    """An attempt to start or to resume."""

    state: TaskState
    outcome: Outcome  # the line that the job starts from
    reason: str
    teacher: int
    # The run that it resumes or replaces. Its replies and tool results are reused while the prompts are the same.
    previous: Outcome | None = None
    is_resumed: bool = False
    is_first_try: bool = False  # no earlier attempt has shown the task to be hard


class RevalidationJob(msgspec.Struct, eq=False):
    """A stored attempt to check against the current agent and grader. It makes no teacher call."""

    state: TaskState
    outcome: Outcome
    reason: str
    teacher: int | None  # None for one that is no longer in the settings
    steps: RevalidationSteps
    previous: Outcome  # the stored line, while `outcome` has the steps that are done


Job = AttemptJob | RevalidationJob


def is_unfinished(run: Outcome) -> bool:
    """Return whether `run` is to be resumed. A withheld wrong answer may change once its tools work."""
    return run.run_status == FAILED and (run.get_attempt().answer is None or run.fault in ("tool", "doubt"))


def may_be_invalid_task(state: TaskState, run: Outcome) -> bool:
    """Return whether a generated task may itself be the cause of the error of `run`, which is then no alarm."""
    return state.task.is_generated and run.fault in ("agent", "tool", "worker", "request")


def gives_row(run: Outcome) -> bool:
    return run.run_status == MAPPED and not (run.is_rescued or run.get_attempt().defect)


def is_round_student_pass(run: Outcome) -> bool:
    """Such a run solves its task under any settings. The student's other runs count only during its rounds."""
    return run.get_attempt().teacher_version == ROUND_STUDENT_VERSION and gives_row(run)
