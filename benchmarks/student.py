"""Which method makes the best GeoQuery student at an equal training budget, and what do its rows cost?

The project is examples/geoquery. Each reply of the teacher, dataset, student and score is kept, so the command resumes.
"""

import argparse
import json
import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.eight_bits import open_eight_bits
from benchmarks.measure import BIN, REPO, WORK, measure_command, print_row
from benchmarks.stored_replies import StoredReplies
from benchmarks.student_costs import TEACHER_PRICE, report_costs
from distill_pipeline.core.messages.token_counts import load_tokenizer
from distill_pipeline.core.outcomes import MAPPED, read_outcomes
from distill_pipeline.core.settings import Settings, load_settings
from distill_pipeline.core.settings.teachers import LOCAL_MODEL
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.models.local.provider import LocalProvider
from distill_pipeline.rollout.batch import run_batch
from distill_pipeline.training.evaluation import read_current_attempts
from distill_pipeline.training.evaluation_settings import build_evaluation_settings
from distill_pipeline.training.exports.jsonl import replace_system_prompt
from distill_pipeline.training.exports.tokenized import RowTokenizer
from distill_pipeline.training.fine_tuning import export_training_rows, fine_tune, locate_student, read_training_cost
from distill_pipeline.training.scores import EvaluationScore

SEEDS = (42, 43, 44)
COMMON = {
    "price_input": TEACHER_PRICE,
    "price_output": TEACHER_PRICE,
    "concurrency": 32,
    "task_timeout": 86_400,
    "allow_low_pass_rate": True,
}
ONE_ROUND = {"round_count": 1, "retrieved_example_count": 0}
FOUR_TRIES = ONE_ROUND | {"samples": 4, "enough_passes": 1, "answer_needs_tool": False}
SCORED_STUDENT = {"student_final_reply_limit": 24, "concurrency": 96}


@dataclass(frozen=True)
class Method:
    label: str
    materializations: list[dict]  # the settings of each, over those of the example
    training_tokens: int  # the budget of each student that is scored
    task_count: int | None = None  # of train.csv, from its start
    baseline: str = ""  # the method over which its lead is reported
    uses_dataset: bool = True  # otherwise the student is trained on the passed runs as they were recorded


METHODS = {
    "passed": Method("Passed runs of up to four tries", [FOUR_TRIES], 56_000, uses_dataset=False),
    "rounds": Method(
        "Three rounds",
        [ONE_ROUND, {"round_count": 2, "student_steps": 45}, {}],
        56_000,
        baseline="passed",
    ),
    "given": Method("50 questions", [FOUR_TRIES], 15_000, task_count=50),
    "generated": Method(
        "50 questions and 100 generated tasks",
        [FOUR_TRIES, FOUR_TRIES | {"generated_task_count": 100, "retrieved_example_count": 1}],
        15_000,
        task_count=50,
        baseline="given",
    ),
}


def discard_log(line: str) -> None:
    pass


def publish_dataset(method: Method, directory: Path, teacher: StoredReplies, data_directory: Path) -> Settings:
    """Run the materializations of `method` that have not finished in `directory`. Return the training settings."""
    directory.mkdir(parents=True, exist_ok=True)
    header, *rows = (data_directory / "train.csv").read_text().splitlines(keepends=True)
    (directory / "train.csv").write_text("".join([header, *rows[: method.task_count]]))
    paths = {
        "tasks": directory / "train.csv",
        "test_tasks": data_directory / "test.csv",
        "state_dir": directory / "state",
    }
    project = teacher.settings | COMMON | {name: str(path) for name, path in paths.items()}
    for index, changes in enumerate(method.materializations):
        if not (marker := directory / f"materialized-{index}").exists():
            command = [BIN / "distill-pipeline", "run", "--select", "*hf_dataset"]
            measure_command(command, Path.cwd(), False, **project | changes)
            marker.touch()
    return load_settings(project | SCORED_STUDENT)


def export_passed_runs(settings: Settings, rows: Path) -> None:
    """Write the last call of each passed run to `rows`, with loss on each assistant turn."""
    state = StateDirectory(settings.state_dir)
    outcomes, _ = read_outcomes(state.outcomes)
    last_calls = {call["run_id"]: call for call in map(json.loads, state.records.read_bytes().splitlines())}
    tokenize_row = RowTokenizer(load_tokenizer(settings.student_model), discard_log)
    with rows.open("w") as file:
        for run_id, call in last_calls.items():
            if outcomes[run_id].run_status == MAPPED:
                turns = [{"role": turn["role"], "content": turn["content"]} for turn in call["messages"]]
                is_target = [turn["role"] == "assistant" for turn in turns]
                row = {"run_id": run_id, "messages": turns, "is_target": is_target}
                for line in tokenize_row(replace_system_prompt(row, settings.student_system_prompt)):
                    print(json.dumps(line), file=file)


def train_within_budget(method: Method, settings: Settings) -> Path:
    """Train as `student_model` does, for as many steps as `method.training_tokens` allows. Return the model."""
    _, manifest = locate_student(settings)
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = Path(temporary_directory, "rows.jsonl")
        if method.uses_dataset:
            export_training_rows(settings, manifest, rows, discard_log)
        else:
            export_passed_runs(settings, rows)
        mean_length = fmean(len(json.loads(line)["input_ids"]) for line in rows.read_bytes().splitlines())
        step_count = round(method.training_tokens / mean_length / settings.student_batch_size)
        settings = settings.model_copy(update={"student_steps": step_count})
        directory, _ = locate_student(settings)
        if not (directory / "model").exists():
            directory.mkdir(parents=True, exist_ok=True)
            fine_tune(settings, manifest, rows.copy_into(directory))
    return directory / "model"


def evaluate_model(settings: Settings, model: Path, questions: Path) -> EvaluationScore:
    state_dir = model.parent / f"{questions.stem}-runs"
    settings = settings.model_copy(update=ONE_ROUND | {"tasks": [str(questions)], "answer_needs_tool": False})
    # No row shows a recovery from an error. After one, a student repeats itself up to `max_tokens` in each step.
    evaluation_settings = build_evaluation_settings(settings, str(model), state_dir).model_copy(
        update={"max_errors": 1}
    )
    run_batch(evaluation_settings, discard_log)
    return EvaluationScore.from_outcomes(list(read_current_attempts(evaluation_settings).values()))


def report_scores(scores: dict[str, list[EvaluationScore]]) -> None:
    for name, by_seed in scores.items():
        method = METHODS[name]
        pass_counts = ", ".join(str(score.pass_count) for score in by_seed)
        cells = [f"{pass_counts} of {by_seed[0].task_count}", f"mean {fmean(score.rate for score in by_seed):.1%}"]
        if baseline_scores := scores.get(method.baseline):
            leads = [score.format_lead(baseline) for score, baseline in zip(by_seed, baseline_scores, strict=True)]
            cells.append(f"lead over {method.baseline}: {', '.join(leads)}")
        print_row(method.label, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with geography.sqlite, train.csv, dev.csv and test.csv")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="*", type=int, default=SEEDS, help="of the trainings; none stops before them")
    parser.add_argument("--dev", action="store_true", help="score on dev.csv, to try DISTILL_STUDENT_* settings")
    parser.add_argument("--eight-bits", action="store_true", help="run the teacher on 8-bit weights")
    parser.add_argument("--work-directory", type=Path, default=WORK / "geoquery")
    options = parser.parse_args()
    data_directory, work_directory = options.data.absolute(), options.work_directory.absolute()
    os.environ["GEOQUERY_DATABASE"] = str(data_directory / "geography.sqlite")
    os.chdir(REPO / "examples/geoquery")
    work_directory.mkdir(parents=True, exist_ok=True)
    open_teacher = partial(open_eight_bits if options.eight_bits else LocalProvider, LOCAL_MODEL)
    with StoredReplies(open_teacher, work_directory / "replies.jsonl") as teacher:
        projects = {
            name: publish_dataset(METHODS[name], work_directory / name, teacher, data_directory)
            for name in options.methods
        }
    scores: dict[str, list[EvaluationScore]] = {}
    for seed in options.seeds:
        for name, project in projects.items():
            settings = project.model_copy(update={"student_seed": seed})
            model = train_within_budget(METHODS[name], settings)
            questions = data_directory / ("dev.csv" if options.dev else "test.csv")
            scores.setdefault(name, []).append(evaluate_model(settings, model, questions))
            print_row(f"{name}, seed {seed}", f"{read_training_cost(model.parent).token_count:,} tokens trained")
    report_scores(scores)
    report_costs({METHODS[name].label: project for name, project in projects.items() if not METHODS[name].task_count})


if __name__ == "__main__":
    main()
