"""Move `students/best` to a student only if it is not worse than the best one so far."""

from dataclasses import dataclass

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.core.symlinks import replace_symlink
from distill_pipeline.training.evaluation import evaluate_student
from distill_pipeline.training.scores import EvaluationScore
from distill_pipeline.training.students import Student, get_best_link, read_best_student

# Of the student's tasks. A served best student cannot answer those that were added after its evaluation.
MIN_COMMON_TASK_SHARE = 0.5


@dataclass(frozen=True)
class GateResult:
    scores: dict[str, EvaluationScore]  # as `evaluate_student` returns them
    passed: bool
    explanation: str


def run_gate(settings: Settings, student: Student, log: LogFunction = print) -> GateResult:
    """Evaluate `student`, and point `students/best` at it if it passes and `promote_student` is set."""
    link = get_best_link(settings)
    with StateDirectory(link.parent).lock(log):  # the link must not move between the comparison and the promotion
        best, scores = read_best_student(settings), evaluate_student(settings, log, student)
        if best and best.directory == student.directory:
            return GateResult(scores, True, f"{student.name} is already the best student, so it was not compared.")
        passed, explanation = True, "There is no best student to compare with."
        if best:
            passed, explanation = compare_with_best(scores["student"], scores.get("best_student"), best.name)
        if passed and settings.promote_student:
            replace_symlink(link, student.directory.name)
            return GateResult(scores, True, f"{explanation} {link} now points to {student.name}.")
    return GateResult(scores, passed, f"{explanation} {link} is unchanged.")


def compare_with_best(score: EvaluationScore, best_score: EvaluationScore | None, best_name: str) -> tuple[bool, str]:
    """Return whether `score` has at least as many passes as `best_score` on their common tasks, and why."""
    task_ids = score.find_common_tasks(best_score) if best_score else []
    if best_score is None or len(task_ids) < MIN_COMMON_TASK_SHARE * score.task_count:
        return False, (
            f"The best student, {best_name}, cannot be called, and has answers to only {len(task_ids)} of "
            f"{score.task_count} tasks under the current agent and max_tokens. Evaluate it again with its "
            "served_revision, or set reset_best_student for one run."
        )
    pass_count, best_count = (sum(each.passes[task_id] for task_id in task_ids) for each in (score, best_score))
    passed = pass_count >= best_count
    return passed, (
        f"The student is {'not worse' if passed else 'worse'} than the best so far, {best_name}: "
        f"{pass_count} passes against {best_count}, on the same {len(task_ids)} tasks."
    )
