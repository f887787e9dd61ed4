"""What a solved training task costs in the student benchmark, as a ratio to fixed best-of-4."""

from benchmarks.measure import print_row
from distill_pipeline.core.identity import ROUND_STUDENT_VERSION
from distill_pipeline.core.outcomes import Outcome, read_outcomes
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.rollout.planning.jobs import gives_row
from distill_pipeline.training.fine_tuning import read_training_cost

# Both models are local, so the prices are nominal: a dollar for a million tokens and a billion parameters.
TEACHER_PRICE, STUDENT_PRICE = 1.71, 0.135
TRAINING_PRICE = 3 * STUDENT_PRICE  # a backward pass costs as much as two forward passes


def count_tokens(runs: list[Outcome]) -> int:
    return sum(sum(run.get_attempt().tokens) for run in runs)


def report_costs(projects: dict[str, Settings]) -> None:
    """Print each project's cost. The first of `projects` with up to four tries and no rounds gives the baseline.

    Fixed best-of-4 solves what stopping at a pass does, and makes four attempts like each task's first.
    """
    baseline_cost = None
    for label, settings in projects.items():
        state = StateDirectory(settings.state_dir)
        runs = list(read_outcomes(state.outcomes)[0].values())
        solved_count = len({run.task_id for run in runs if gives_row(run)})
        student_runs = [run for run in runs if run.get_attempt().teacher_version == ROUND_STUDENT_VERSION]
        student_tokens = count_tokens(student_runs)
        teacher_tokens = count_tokens(runs) - student_tokens
        if not (student_runs or baseline_cost):
            fixed_tokens = 4 * count_tokens([run for run in runs if run.slot == 0])
            baseline_cost = TEACHER_PRICE * fixed_tokens / solved_count
            print_row("Fixed best-of-4", f"{solved_count} solved", f"{fixed_tokens:,} teacher tokens")
        student_names = {run.model_id.removeprefix("student-") for run in student_runs}
        training_tokens = sum(read_training_cost(state.students / name).token_count for name in student_names)
        cost = (TEACHER_PRICE * teacher_tokens + STUDENT_PRICE * student_tokens) / solved_count
        cells = [f"{solved_count} solved", f"{teacher_tokens:,} teacher tokens"]
        if student_runs:
            cells += [f"{student_tokens:,} student tokens", f"{training_tokens:,} training tokens"]
        if baseline_cost:
            cost_with_training = cost + TRAINING_PRICE * training_tokens / solved_count
            cells += [f"{cost / baseline_cost:.2f}x", f"{cost_with_training / baseline_cost:.2f}x with training"]
        print_row(label, *cells)
