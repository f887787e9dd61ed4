"""The rounds after the first: train a student, let it try the unsolved tasks, and send the rest to the teacher.

Round `n` brings each unsolved task to `student_samples * (n - 1)` attempts of the student and, up to round
`teacher_round_count`, `samples * n` of each teacher. What is pending therefore follows from outcomes.ndjson, and a
repeated materialization makes no call.
"""

from pathlib import Path

import msgspec

from distill_pipeline.core.progress import format_count
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.core.storage import LogFunction, StateDirectory, read_cache, write_json
from distill_pipeline.core.text import compute_digest
from distill_pipeline.dataset.curation.curate import curate
from distill_pipeline.dataset.release.publish import publish_version
from distill_pipeline.errors import RunError
from distill_pipeline.ingest.update import update_index
from distill_pipeline.models.budget import CostTotals, subtract_cost
from distill_pipeline.rollout.batch import run_batch
from distill_pipeline.rollout.planning.jobs import gives_row
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.tasks.splits import select_training_tasks
from distill_pipeline.training.fine_tuning import compute_settings_hash, train_student

# High enough that a student's samples differ, although it has nearly memorized its rows.
STUDENT_TEMPERATURE = 1.0


class RoundResult(msgspec.Struct):
    number: int
    solved_by_student: int = 0
    solved_by_teacher: int = 0
    spend: CostTotals = msgspec.field(default_factory=CostTotals)


class RoundsReport(msgspec.Struct):
    spend: CostTotals  # of the whole materialization
    rounds: list[RoundResult] = []
    stop_reason: str = ""


class _RoundCheckpoint(msgspec.Struct):
    """What outcomes.ndjson does not tell: the round that was interrupted, or that the last one added nothing."""

    number: int = 0
    student_name: str = ""  # its directory in `students`; resuming with it saves a training
    initial_solved_count: int = 0
    exhausted_version: str = ""


class _StudentPhaseSettings(Settings):
    student_directory: Path

    @property
    def round_student(self) -> Endpoint:
        return Endpoint(
            model_id=f"student-{self.student_directory.name}",
            model_directory=self.student_directory / "model",
            request={"temperature": STUDENT_TEMPERATURE},
            price_input=self.student_price_input,
            price_output=self.student_price_output,
        )


def run_rounds(settings: Settings, spent: CostTotals, log: LogFunction = print) -> RoundsReport:
    """Run rounds 2 to `round_count`. `spent` is what this materialization has already used of the budget."""
    if settings.round_count == 1:
        return RoundsReport(spent, stop_reason="round_count is 1.")
    # A held-out task gives no training row, and is scored by its first attempt.
    tasks = select_training_tasks(settings, [state.task for state in AttemptPlanner(settings).selected_states])
    if not tasks:
        return RoundsReport(spent, stop_reason="There is no training task.")
    runner = _RoundRunner(settings, [task.id for task in tasks], spent, log)
    with StateDirectory(StateDirectory(settings.state_dir).rounds).lock(log):
        runner.report.stop_reason = runner.run()
    log(runner.report.stop_reason)
    return runner.report


class _RoundRunner:
    def __init__(self, settings: Settings, task_ids: list[str], spent: CostTotals, log: LogFunction) -> None:
        self.report = RoundsReport(spent)
        self._settings = settings
        self._sampling_settings = settings.model_copy(update={"task_ids": task_ids})
        self._state = StateDirectory(settings.state_dir)
        self._checkpoint_path = self._state.rounds / "checkpoint.json"
        self._log = log
        self._has_waiting_attempts = False  # the rest of the budget is too small for them

    def run(self) -> str:
        """Return why no further round runs."""
        checkpoint = read_cache(self._checkpoint_path, _RoundCheckpoint) or _RoundCheckpoint()
        if checkpoint.exhausted_version and checkpoint.exhausted_version == self._compute_progress_version():
            return "The last round solved nothing new, and no task has changed since."
        for number in range(2, self._settings.round_count + 1):
            if number != checkpoint.number and not self._has_pending_attempts(number):
                continue
            if self._is_budget_spent():
                return f"The budget is spent before round {number}. The next run continues."
            if number != checkpoint.number:
                checkpoint = _RoundCheckpoint(number, initial_solved_count=self._count_solved())
            if stop_reason := self._run_round(checkpoint):
                return stop_reason
            if self._count_solved() <= checkpoint.initial_solved_count:
                write_json(self._checkpoint_path, _RoundCheckpoint(exhausted_version=self._compute_progress_version()))
                return f"Round {number} solved nothing new."
            self._checkpoint_path.unlink(missing_ok=True)
        return f"No attempt is pending in {format_count(self._settings.round_count, 'round')}."

    def _run_round(self, checkpoint: _RoundCheckpoint) -> str:
        """Return why the round is unfinished, or "" if it is finished."""
        number = checkpoint.number
        self.report.rounds.append(result := RoundResult(number))
        if _has_jobs(self._build_student_settings(number, checkpoint.student_name)):
            if not (self._state.students / checkpoint.student_name / "model").exists():
                if problem := self._publish_version():
                    return f"Round {number} has no dataset to train on. {problem}"
                checkpoint.student_name = train_student(self._settings, self._log).parent.name
            write_json(self._checkpoint_path, checkpoint)
            self._log(f"Round {number}: the student tries the unsolved tasks.")
            result.solved_by_student = self._run_phase(self._build_student_settings(number, checkpoint.student_name))
        if not self._is_budget_spent() and _has_jobs(teacher_settings := self._build_teacher_settings(number)):
            self._log(f"Round {number}: the teacher tries the rest.")
            result.solved_by_teacher = self._run_phase(teacher_settings)
        return f"The budget is spent in round {number}. The next run continues." if self._is_budget_spent() else ""

    def _run_phase(self, settings: Settings) -> int:
        """Run the attempts of `settings` under the rest of the budget, and return how many tasks they solved."""
        solved_count = self._count_solved()
        summary = run_batch(subtract_cost(settings, self.report.spend), self._log)
        self.report.spend += summary.batch.total
        self.report.rounds[-1].spend += summary.batch.total
        if problem := summary.batch.problem:
            if not settings.round_student:
                raise RunError(problem)
            # A weak student can cause what looks like an outage. The teacher meets a real one next.
            self._log(f"The student's attempts had errors. {problem}")
        self._has_waiting_attempts = bool(summary.batch.stop_reason)
        return self._count_solved() - solved_count

    def _is_budget_spent(self) -> bool:
        remaining = subtract_cost(self._settings, self.report.spend)
        return self._has_waiting_attempts or 0 in (remaining.budget_tokens, remaining.budget_usd)

    def _publish_version(self) -> str:
        """Release a version of the runs so far, without pushing it. Return why there is none, or ""."""
        update_index(self._settings, self._log)
        curate(self._settings, self._log)
        try:
            return " ".join(publish_version(self._settings, self._log).problems.values())
        except RunError as error:  # `hf_dataset` meets it too, and fails the materialization
            return str(error)

    def _build_phase_settings(self, samples: int) -> Settings:
        changes = {"samples": samples, "enough_passes": 1, "allow_low_pass_rate": True}
        return self._sampling_settings.model_copy(
            update=changes | dict.fromkeys(("rerun", "retry_skipped", "regrade"), False)
        )

    def _build_teacher_settings(self, number: int) -> Settings:
        settings = self._settings
        would_repeat_itself = settings.temperature == 0 and not settings.retrieved_example_count
        last_round = 1 if would_repeat_itself else min(number, settings.teacher_round_count or number)
        return self._build_phase_settings(settings.samples * last_round)

    def _build_student_settings(self, number: int, student_name: str) -> Settings:
        values = dict(self._build_phase_settings(self._settings.student_samples * (number - 1)))
        return _StudentPhaseSettings.model_construct(**values, student_directory=self._state.students / student_name)

    def _has_pending_attempts(self, number: int) -> bool:
        return _has_jobs(self._build_student_settings(number, "")) or _has_jobs(self._build_teacher_settings(number))

    def _count_solved(self) -> int:
        return sum(_find_solved_tasks(AttemptPlanner(self._sampling_settings)))

    def _compute_progress_version(self) -> str:
        """Hash what must change before another round can add something."""
        planner = AttemptPlanner(self._sampling_settings)
        tasks = [(state.key, state.versions.agent, state.grading_key) for state in planner.selected_states]
        effort = self._settings.pick("samples", "teacher_round_count", "student_samples", "retrieved_example_count")
        effort["student"] = compute_settings_hash(self._settings)
        return compute_digest([tasks, _find_solved_tasks(planner), list(planner.teachers), effort])


def _has_jobs(settings: Settings) -> bool:
    return bool(AttemptPlanner(settings).take_all_jobs())


def _find_solved_tasks(planner: AttemptPlanner) -> list[bool]:
    return [any(map(gives_row, planner.scheduler.select_counting_runs(state))) for state in planner.selected_states]
