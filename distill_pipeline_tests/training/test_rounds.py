"""`round_count`, lucky passes and the cost curve."""

import re
import shutil
from collections import Counter
from pathlib import Path

import dagster as dg
import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.models import teacher
from distill_pipeline.models.budget import CostTotals
from distill_pipeline.models.http_provider import HttpProvider
from distill_pipeline.orchestration import build_definitions
from distill_pipeline.rollout.generation.writer import generate_tasks
from distill_pipeline.training import rounds
from distill_pipeline.training.cost_curve import compute_cost_curve
from distill_pipeline.training.fine_tuning import locate_student
from distill_pipeline_tests.support.agent_files import (
    call_tool_then_answer,
    get_task_number,
    list_tasks_with_status,
    read_last_outcomes,
    write_agent,
)
from distill_pipeline_tests.support.pipeline import (
    REPO,
    discard_log,
    read_dataset_rows,
    read_task_statuses,
    release_dataset,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import code, native_call, step_of, text
from distill_pipeline_tests.support.tiny_model import save_tiny_model

SETTINGS = {
    "tasks": "tasks.csv",
    "agent": "agent.py",
    "student_model": "base",
    "student_system_prompt": "Add.",
    "student_samples": 2,
    "round_count": 4,
    "validation_share": 0,
    "formats": "sft",
    "concurrency": 1,
}


class ScriptedRounds:
    """The teacher solves t0 at once and t2 at its second try. The student solves t1, and guesses t3 right."""

    def __init__(self, provider, monkeypatch):
        write_tasks(4)
        write_agent()
        self.provider, self.trained_row_counts, self.attempt_counts = provider, [], Counter()
        provider.script = self.get_reply
        student = Endpoint(model_id="student", api_base=provider.settings["api_base"])
        monkeypatch.setattr(rounds, "train_student", self.train_student)
        monkeypatch.setattr(
            teacher, "open_provider", lambda endpoint: HttpProvider(student if endpoint.is_local else endpoint)
        )

    def train_student(self, settings, log):
        model = locate_student(settings)[0] / "model"
        model.mkdir(parents=True)
        self.trained_row_counts.append(len(read_dataset_rows()))
        return model

    def get_reply(self, request):
        key = (request["model"], get_task_number(request))
        self.attempt_counts[key] += not step_of(request)
        if key in [("teacher", 0), ("student", 1)] or (key == ("teacher", 2) and self.attempt_counts[key] > 1):
            return call_tool_then_answer(request)
        return code("final_answer(4)") if key == ("student", 3) else code("final_answer(-1)")

    def run(self, **changes):
        spent = run_agents(self.provider, **SETTINGS | changes).batch.total
        return rounds.run_rounds(load_settings(self.provider.settings | SETTINGS | changes), spent, discard_log)


@pytest.fixture
def scenario(provider, monkeypatch):
    return ScriptedRounds(provider, monkeypatch)


EXPECTED_ATTEMPTS = {
    **{("teacher", number): count for number, count in enumerate([1, 1, 2, 3])},
    **{("student", number): count for number, count in [(1, 1), (2, 2), (3, 4)]},
}


def test_rounds_send_student_first_and_stop_when_nothing_is_added(scenario):
    report = scenario.run(retrieved_example_count=0)
    assert [(each.number, each.solved_by_student, each.solved_by_teacher) for each in report.rounds] == [
        (2, 1, 1),
        (3, 0, 0),
    ]
    assert report.stop_reason == "Round 3 solved nothing new."
    assert scenario.attempt_counts == EXPECTED_ATTEMPTS
    assert scenario.trained_row_counts == [1, 3]
    assert report.spend.calls == len(scenario.provider.paid)
    student_requests = [request for request, _ in scenario.provider.paid if request["model"] == "student"]
    assert {(text(request["messages"][0]), request["temperature"]) for request in student_requests} == {("Add.", 1)}

    # Neither a repeated materialization nor one without rounds pays for the task that the student solved.
    assert not scenario.run().rounds
    assert not scenario.run(round_count=1, samples=2, enough_passes=1).rounds
    assert scenario.attempt_counts == EXPECTED_ATTEMPTS
    assert read_task_statuses() == {"t0": "MAPPED", "t1": "MAPPED", "t2": "MAPPED", "t3": "SKIPPED"}
    release_dataset(validation_share=0)
    models = {row["task_id"]: row["model_id"] for row in read_dataset_rows()}
    assert re.fullmatch(r"student-v0001-\w+", models.pop("t1"))
    assert models == {"t0": "teacher", "t2": "teacher"}
    unit, points = compute_cost_curve(StateDirectory(Path(".distill")))
    assert (unit, points[0], points[-1]) == ("tokens", (0, 0), (110 * len(scenario.provider.paid), 75))


@pytest.mark.slow
def test_student_runs_rounds_after_teacher_round_count_alone(scenario):
    assert scenario.run(teacher_round_count=2).stop_reason == "Round 3 solved nothing new."
    assert scenario.attempt_counts == EXPECTED_ATTEMPTS | {("teacher", 3): 2}
    scenario.run(teacher_round_count=3, round_count=3)
    assert scenario.attempt_counts == EXPECTED_ATTEMPTS


@pytest.mark.slow
def test_rounds_make_same_attempts_with_shards(scenario):
    scenario.run(shards=3)
    assert scenario.attempt_counts == EXPECTED_ATTEMPTS


@pytest.mark.slow
def test_round_student_skips_generated_task_that_needs_agreement(scenario):
    get_reply = scenario.provider.script
    scenario.provider.script = lambda request: (
        "1. Add 7 and 1." if "You write example tasks" in str(request) else get_reply(request)
    )
    generate_tasks(load_settings(scenario.provider.settings | SETTINGS | {"generated_task_count": 1}), discard_log)
    assert scenario.run(generated_task_count=1).stop_reason == "Round 3 solved nothing new."
    assert scenario.attempt_counts == EXPECTED_ATTEMPTS | {("teacher", 7): 2}


@pytest.mark.slow
def test_budget_covers_all_rounds_and_later_runs_resume_without_training_again(scenario):
    for _ in range(10):
        call_count = len(scenario.provider.paid)
        report = scenario.run(budget_tokens=440)
        assert len(scenario.provider.paid) - call_count <= 4
        if "budget" not in report.stop_reason:
            break
    assert report.stop_reason == "Round 3 solved nothing new."
    assert scenario.attempt_counts == EXPECTED_ATTEMPTS
    assert scenario.trained_row_counts == [1, 3]


@pytest.mark.slow
def test_rounds_skip_test_tasks(scenario):
    Path("test.csv").write_text("id,prompt,expected\nheld-out,Add 3 and 1.,4")
    scenario.run(test_tasks="test.csv")
    assert scenario.attempt_counts == {
        ("teacher", 0): 1,
        ("teacher", 1): 1,
        ("teacher", 2): 2,
        ("teacher", 3): 1,
        ("student", 1): 1,
        ("student", 2): 2,
    }


def test_rounds_stop_without_rows(scenario):
    report = scenario.run(task_ids=["t3"], allow_low_pass_rate=True)
    assert report.stop_reason.startswith("Round 2 has no dataset to train on.")
    assert (scenario.trained_row_counts, report.rounds[0].spend) == ([], CostTotals())


def test_answer_needs_tool_regrades_lucky_pass_without_calls(provider):
    write_tasks(3)
    write_agent(tool="return [] if number == 2 else 'done'")
    provider.script = lambda request: (
        call_tool_then_answer(request) if get_task_number(request) else code("final_answer(1)")
    )
    for answer_needs_tool, expected in [(False, [0, 1, 2]), (True, [1])]:
        run_agents(provider, agent="agent.py", answer_needs_tool=answer_needs_tool)
        assert (list_tasks_with_status("MAPPED"), len(provider.paid)) == (expected, 5)
    assert read_last_outcomes()["t0"].reason.startswith("Lucky pass")


@pytest.mark.slow
def test_one_materialization_trains_and_runs_real_student_on_support_example(provider):
    shutil.copytree(REPO / "examples" / "support", ".", dirs_exist_ok=True)
    attempt_counts = Counter()

    def serve_customer(request):
        """Cancel the knife block only at the second attempt."""
        messages = request["messages"]
        if request["model"] == "customer":
            return "###STOP###"
        if len(messages) > 2:
            return native_call("final_answer", answer="That is all.")
        attempt_counts[task := text(messages[1])] += 1
        if "knife" in task:
            return native_call("cancel_order" if attempt_counts[task] > 1 else "get_order", order_id=104)
        return native_call("refund_order", order_id=101)

    provider.script = serve_customer
    student = {"student_model": save_tiny_model("tiny"), "student_steps": 1, "student_system_prompt": "Help."}
    sampling = {"samples": 1, "student_samples": 1, "round_count": 2, "max_tokens": 8, "max_errors": 1}
    settings = provider.settings | student | sampling | {"user_model": "customer", "validation_share": 0}
    job = build_definitions(**settings).resolve_job_def("refresh_dataset")
    selection = [
        dg.AssetKey(name) for name in ("agent_runs", "student_rounds", "raw_records", "curated_table", "hf_dataset")
    ]
    result = job.execute_in_process(asset_selection=selection)

    metadata = result.asset_materializations_for_node("student_rounds")[0].metadata
    assert metadata["solved_share"].value == 1
    assert "data:image/svg+xml" in metadata["solved_against_cost"].value
    assert len({row["task_id"] for row in read_dataset_rows()}) == 4
    assert sorted(attempt_counts.values()) == [1, 1, 1, 2]
    assert '"model_id":"student-v0001-' in Path(".distill/distill/records.ndjson").read_text()
