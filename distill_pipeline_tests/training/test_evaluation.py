"""`evaluate`, its asset and the gate, with a teacher and a student on two loopback servers."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import obstore
import pytest

from distill_pipeline.core.remote import bucket
from distill_pipeline.core.settings import Settings
from distill_pipeline.orchestration import build_definitions
from distill_pipeline.training.evaluation_settings import build_evaluation_settings, build_teacher_settings
from distill_pipeline_tests.support import http_agent
from distill_pipeline_tests.support.pipeline import (
    BIN,
    build_curated_table,
    build_environment,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import Provider, code, text
from distill_pipeline_tests.test_cli import cli

BEST = Path(".distill/students/best")
TEACHER_KEY = "teacher-key-0123456789"
AGENT = """
from http_agent import ask

def run_agent(task, context):
    return ask(context.base_url, context.api_key, [{"role": "user", "content": context.user_message}])["content"]
"""


def build_script(*failed_numbers):
    """Return a script that answers "Add N and 1" correctly, unless N is in `failed_numbers`."""

    def reply(request):
        number = int(re.search(r"Add (\d+)", text(request["messages"][-1]))[1])
        return "0" if number in failed_numbers else str(number + 1)

    return reply


def write_settings(provider, **values):
    values = {"agent": "agent.py", "test_tasks": "test.csv", "api_key": TEACHER_KEY, "max_retries": 0} | values
    lines = [f"{key} = {json.dumps(value)}" for key, value in (provider.settings | values).items() if value is not None]
    Path("distill.toml").write_text("\n".join(lines))


def write_test_tasks(numbers):
    Path("test.csv").write_text("id,prompt,expected\n" + "".join(f"x{n},Add {n} and 1.,{n + 1}\n" for n in numbers))


@pytest.fixture
def student(provider):
    shutil.copy(http_agent.__file__, ".")
    Path("agent.py").write_text(AGENT)
    write_test_tasks(range(4))
    write_settings(provider)
    provider.script = build_script(0)
    with Provider() as server:
        server.script = build_script()
        yield server


def evaluate(server, *options):
    return cli("evaluate", "--model-id", "student", "--api-base", f"{server.url}/v1", *options)


def parse_table(result):
    """Return the cells of each agent's row, without its name."""
    assert result.exit_code == 0, result.output
    rows = [re.split(r"\s{2,}", line) for line in result.stdout.partition("\n\n")[0].splitlines()[1:]]
    return {name: cells for name, *cells in rows}


def parse_passes(result):
    return {name: cells[0] for name, cells in parse_table(result).items()}


@pytest.mark.slow
def test_command_needs_no_dataset_or_torch_and_sends_no_teacher_setting(provider, student):
    write_settings(provider, price_input=10, price_output=100, budget_usd=1, samples=4)
    Path("modules").mkdir()
    Path("modules/torch.py").write_text("raise SystemExit('torch was imported')")
    environment = build_environment(request='{"top_k": 1}') | {"PYTHONPATH": "modules"}
    options = ["--model-id", "student", "--api-base", student.url, "--price-input", "1", "--price-output", "10"]
    result = subprocess.run(
        [BIN / "distill-pipeline", "evaluate", *options], env=environment, capture_output=True, text=True
    )
    result.exit_code, result.output = result.returncode, result.stderr
    assert parse_table(result) == {
        "student": ["4 of 4", "51% to 100%", "1.0", "$0.0002 (110 tokens)"],
        "teacher": ["3 of 4", "30% to 95%", "+25 (-38 to +72)", "1.0", "$0.0027 (146 tokens)"],
    }
    assert (provider.keys, student.keys) == ({f"Bearer {TEACHER_KEY}"}, {None})
    assert {(request["temperature"], request.get("top_k")) for request, _ in student.paid} == {(0, None)}
    assert (len(provider.paid), len(student.paid)) == (4, 4)


def test_gate_moves_link_only_for_student_that_is_not_worse(provider, student):
    student.script = build_script(1)
    assert parse_passes(evaluate(student)) == {"student": "3 of 4", "teacher": "3 of 4"}
    first_target = BEST.readlink()

    student.script = build_script(1, 2)  # new weights under the same id
    result = evaluate(student, "--check")
    assert (result.exit_code, BEST.readlink()) == (1, first_target)
    assert re.search(r"best_student +3 of 4 .* -25 \(", result.stdout) and "2 passes against 3" in result.stdout

    student.script = build_script(3)
    assert evaluate(student, "--check").exit_code == 0 and BEST.readlink() != first_target
    assert (len(provider.paid), len(student.paid)) == (4, 12)


@pytest.mark.slow
def test_best_student_is_compared_on_current_grader_and_common_tasks(provider, student):
    evaluate(student, "--revision", "1")
    Path("agent.py").write_text(AGENT + "\ndef grade(task, answer):\n    return answer == task.expected != '1'\n")
    write_test_tasks(range(6))
    student.script = build_script(4, 5)
    result = evaluate(student, "--revision", "2")
    assert parse_passes(result) == {"student": "3 of 6", "best_student": "3 of 4", "teacher": "5 of 6"}
    assert "3 passes against 3, on the same 4 tasks" in result.stdout
    assert (len(provider.paid), len(student.paid)) == (6, 10)

    assert "already the best" in evaluate(student, "--revision", "2").stdout and len(student.paid) == 10
    Path("agent.py").write_text(AGENT.replace("context.user_message", "'Please: ' + context.user_message"))
    result = evaluate(student, "--revision", "3", "--check")
    assert result.exit_code == 1 and "answers to only 0 of 6 tasks" in result.stdout
    assert "is unchanged" in evaluate(student, "--revision", "3", "--reset-best", "--no-promote").stdout
    assert "now points to" in evaluate(student, "--revision", "3", "--reset-best").stdout
    assert len(student.paid) == 16


@pytest.mark.slow
def test_outage_gives_no_score_and_resumes_under_revision(student):
    solve = student.script
    student.script = lambda request: (503, {"error": "down"}, {}) if "Add 2" in str(request) else solve(request)
    result = evaluate(student, "--revision", "1")
    assert (result.exit_code, result.stdout, BEST.is_symlink()) == (1, "", False)
    assert "no result for 1 of 4 tasks" in result.stderr
    student.script = solve
    assert parse_passes(evaluate(student, "--revision", "1"))["student"] == "4 of 4" and len(student.paid) == 4


@pytest.mark.slow
def test_rejected_key_is_redacted_and_error_names_its_setting(provider, student):
    student.script = lambda request: (401, {"error": {"message": "invalid key student-key-0123456789"}}, {})
    result = evaluate(student, "--api-key", "student-key-0123456789")
    assert result.exit_code == 1 and "served_api_key" in result.stderr and "key-0123" not in result.output
    assert (student.keys, provider.paid) == ({"Bearer student-key-0123456789"}, [])


def test_missing_model_or_tasks_is_error_without_traceback(provider, student):
    assert cli("evaluate").stderr.startswith("Error: No model to evaluate")
    write_settings(provider, test_tasks=None)
    assert evaluate(student).stderr.startswith("Error: There is no task to score on")


@pytest.mark.slow
def test_one_budget_covers_student_and_teacher(provider, student):
    write_settings(provider, budget_tokens=6 * 110, concurrency=1)
    assert parse_passes(evaluate(student)) == {"student": "4 of 4", "teacher": "1 of 2"}


@pytest.mark.slow
def test_task_that_is_also_test_task_is_paid_once(provider, student):
    write_tasks(3)  # t0 to t2 equal the test tasks x0 to x2
    write_settings(provider, tasks="tasks.csv")
    run_agents(provider, task_ids="t1")  # t0 and t2 are evaluated before the project runs them
    assert parse_passes(evaluate(student))["teacher"] == "3 of 4"
    run_agents(provider)
    assert sorted(text(request["messages"][0]) for request, _ in provider.paid) == [f"Add {n} and 1." for n in range(4)]


@pytest.mark.slow
def test_split_column_selects_test_tasks(provider, student):
    Path("tasks.csv").write_text("id,prompt,expected,split\na,Add 1 and 1.,2,train\nb,Add 2 and 1.,3,test")
    write_settings(provider, tasks="tasks.csv", test_tasks=None)
    assert parse_passes(evaluate(student)) == {"student": "1 of 1", "teacher": "1 of 1"}
    assert len(provider.paid) == 1


@pytest.mark.slow
def test_validation_split_compares_grader_verdicts_without_judge(provider, student):
    write_tasks(3)
    write_settings(provider, tasks="tasks.csv", test_tasks=None, validation_share=1, judge_model="judge")
    provider.script = lambda request: "SCORE: 0" if request["model"] == "judge" else build_script(0)(request)
    assert run_agents(provider).task_statuses == {"SKIPPED": 3}
    build_curated_table()
    assert parse_passes(evaluate(student)) == {"student": "3 of 3", "teacher": "2 of 3"}
    assert len(provider.paid) == 3 + 2


@pytest.mark.slow
def test_agent_command_is_evaluated(provider, student):
    command = [sys.executable, "-S", "{project_directory}/http_agent.py", "{prompt}"]
    write_settings(provider, agent=None, agent_command=command)
    write_test_tasks([1])
    assert parse_passes(evaluate(student, "--no-student")) == {"student": "1 of 1", "teacher": "1 of 1"}
    assert [request["tools"] for request, _ in student.paid] == [http_agent.TOOLS]


def test_simulated_user_stays_at_teacher_provider(provider, student):
    Path("test.csv").write_text("id,prompt,expected,user_instructions\nx,Add 1 and 1.,8,Then ask to add 7 and 1.")
    write_settings(provider, user_model="user")

    def reply(request):
        if request["model"] != "user":
            return build_script()(request)
        return "###STOP###" if text(request["messages"][-1]) == "8" else "Add 7 and 1."

    provider.script = reply
    assert parse_passes(evaluate(student)) == {"student": "1 of 1", "teacher": "1 of 1"}
    assert ([request["model"] for request, _ in student.paid], student.keys) == (["student"] * 2, {None})
    assert sum(request["model"] == "user" for request, _ in provider.paid) == 4


@pytest.mark.slow
def test_smolagents_student_gets_its_system_prompt_and_timeout_counts_as_wrong(provider, student):
    write_settings(provider, agent=None, student_system_prompt="Be brief.", task_timeout=2)
    write_test_tasks([1])
    provider.script = lambda request: code("final_answer(2)")
    student.script = lambda request: code("import time\ntime.sleep(60)")
    assert parse_passes(evaluate(student)) == {"student": "0 of 1", "teacher": "1 of 1"}
    assert [text(request["messages"][0]) for request, _ in student.paid] == ["Be brief."]


@pytest.mark.slow
def test_litellm_student_gets_no_key_from_environment(student, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", TEACHER_KEY)
    result = cli("evaluate", "--model-id", "litellm/openai/student", "--api-base", student.url)
    assert (parse_passes(result)["student"], student.keys) == ("4 of 4", {"Bearer EMPTY"})


@pytest.mark.slow
def test_asset_check_fails_for_student_worse_than_best_in_state_url(provider, student, monkeypatch):
    store = obstore.store.MemoryStore()
    monkeypatch.setattr(bucket.store, "from_url", lambda url, **options: store)
    write_settings(provider, state_url="s3://bucket/prefix")
    definitions = build_definitions(served_model_id="student", served_api_base=student.url)
    job = definitions.resolve_job_def("refresh_dataset")
    (key,) = (key for key in job.asset_layer.executable_asset_keys if key.path == ["served_model_evaluation"])
    for failed_numbers, expected in [((), True), ((1,), False)]:
        shutil.rmtree(".distill", ignore_errors=True)
        student.script = build_script(*failed_numbers)
        result = job.execute_in_process(asset_selection=[key], raise_on_error=False)
        (check,) = result.get_asset_check_evaluations()
        assert (check.check_name, check.passed, result.success) == ("not_worse_than_best", expected, expected)
    metadata = result.asset_materializations_for_node("served_model_evaluation")[0].metadata
    assert (metadata["lead_over_best_student"].value, metadata["lead_over_teacher"].value) == (-0.25, 0)
    assert BEST.is_symlink() and len(provider.paid) == 4


def test_evaluation_settings_disable_training_methods_and_keep_agent_settings():
    methods = {"retrieved_example_count": 3, "generated_task_count": 9, "round_count": 2, "samples": 4}
    agent = {"agent_command": ["program"], "max_user_turns": 3, "task_timeout": 5}
    project = Settings(**methods, **agent, api_key=TEACHER_KEY, headers={"x-team": "a"})
    student_settings = build_evaluation_settings(project, "model", Path("runs"))
    for settings in (student_settings, build_teacher_settings(project, Path("runs"))):
        assert settings.pick(*methods, *agent) == Settings().pick(*methods) | agent
    assert (student_settings.teachers[0].is_local, student_settings.teachers[0].headers) == (True, {})
    assert student_settings.secrets == [TEACHER_KEY]  # so that workers and logs do not get it
