import sys
from pathlib import Path

import psutil
import pytest

from distill_pipeline.core.grades import Grade
from distill_pipeline.errors import PipelineError
from distill_pipeline.models.judge import parse_score
from distill_pipeline.rollout.agents.plain_agent import grade
from distill_pipeline.rollout.grading.grader import parse_grade
from distill_pipeline.tasks import Task
from distill_pipeline_tests.support.pipeline import (
    OUTCOMES,
    RECORDS,
    read_lines,
    read_task_statuses,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import add_in_two_steps, code, step_of, text

UNRESTRICTED_AGENT = """
from smolagents import CodeAgent
def build_agent(model, task):
    return CodeAgent(tools=[], model=model, additional_authorized_imports=["*"], max_steps=2)
"""


def script_first_steps(provider, *sources):
    def script(request):
        for number, source in enumerate(sources):
            if f"Add {number} " in text(request["messages"][1]):
                return code("final_answer('gave up')" if step_of(request) else source)
        return add_in_two_steps(request)

    provider.script = script
    Path("agent.py").write_text(UNRESTRICTED_AGENT)


def test_timeout_or_crash_affects_only_its_attempt(provider):
    write_tasks(6)
    child = "import subprocess\nprint(subprocess.call(['sleep', '987']))"
    script_first_steps(provider, "import time\ntime.sleep(999)", "x = 9 ** 9 ** 9", child, "import os\nos._exit(3)")
    run_agents(provider, agent="agent.py", task_timeout=3)
    assert list(read_task_statuses().values()) == ["SKIPPED", "SKIPPED", "SKIPPED", "FAILED", "MAPPED", "MAPPED"]
    assert not [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "987"]]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_memory_is_capped(provider):
    write_tasks(2)
    script_first_steps(provider, "x = 'x' * 900_000_000")
    run_agents(provider, agent="agent.py", task_memory_mb=256)
    assert read_task_statuses() == {"t0": "SKIPPED", "t1": "MAPPED"}
    assert "MemoryError" in RECORDS.read_text()


def test_worker_environment_has_no_api_key(provider, monkeypatch):
    for name in ("DISTILL_API_KEY", "MY_COPY"):
        monkeypatch.setenv(name, "teacher-key-0123456789")
    monkeypatch.setenv("SEARCH_API_KEY", "the tool's own")
    write_tasks(1)
    script_first_steps(
        provider, "import os\nprint(os.getenv('DISTILL_API_KEY'), os.getenv('MY_COPY'), os.getenv('SEARCH_API_KEY'))"
    )
    run_agents(provider, agent="agent.py")
    assert "None None the tool's own" in RECORDS.read_text()


def test_grader_exception_fails_only_its_task(provider):
    write_tasks(3)
    Path("agent.py").write_text(UNRESTRICTED_AGENT + "def grade(task, answer):\n    return 1 / (answer - 1) > 0")
    for _ in range(2):
        assert run_agents(provider, agent="agent.py").get_problem(0.5) is None
    assert read_task_statuses() == {"t0": "FAILED", "t1": "MAPPED", "t2": "MAPPED"}
    assert (len(provider.paid), read_lines(OUTCOMES)[-1]["reason"]) == (6, "ZeroDivisionError: division by zero")


def test_custom_executor_is_cleaned_up_on_timeout(provider):
    write_tasks(2)
    script_first_steps(provider, "import time\ntime.sleep(999)")
    Path("agent.py").write_text("""
from pathlib import Path
from smolagents import CodeAgent, LocalPythonExecutor
def build_agent(model, task):
    executor = LocalPythonExecutor([])
    executor.cleanup = Path(f"stopped-{task.id}").touch
    return CodeAgent(tools=[], model=model, executor=executor)
""")
    run_agents(provider, agent="agent.py", task_timeout=2)
    assert sorted(path.name for path in Path().glob("stopped-*")) == ["stopped-t0", "stopped-t1"]


def test_agent_with_other_model_is_rejected(provider):
    write_tasks(1)
    Path("agent.py").write_text(UNRESTRICTED_AGENT.replace("model=model", "model=__import__('smolagents').Model()"))
    assert "must use the model given" in run_agents(provider, agent="agent.py").get_problem(0.5)


@pytest.mark.parametrize(
    ("source", "message"), [("import nowhere", "No module named"), ("def (", 'agent.py", line 1'), ("", "no function")]
)
def test_invalid_agent_file_raises_error(provider, source, message):
    write_tasks(1)
    Path("agent.py").write_text(source)
    with pytest.raises(PipelineError, match=message):
        run_agents(provider, agent="agent.py")


def test_parse_grade_accepts_documented_return_types():
    assert parse_grade(True) == Grade(True, "", 1)
    assert parse_grade((0.5, "half")) == Grade(False, "half", 0.5)
    assert parse_grade({"passed": True, "score": 0.3}) == Grade(True, "", 0.3)
    with pytest.raises(TypeError):
        parse_grade("False")


@pytest.mark.parametrize(
    ("answer", "expected", "passes"),
    [
        (" paris ", "Paris", True),
        (7.0, "7", True),
        (7, "007", False),
        (0.1 + 0.2, "0.3", True),
        ([1], "[1]", True),
        (8, "7", False),
    ],
)
def test_default_grader_compares_normalized_values(answer, expected, passes):
    assert grade(Task("t", "p", expected), answer)[0] is passes


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("2 errors.\n**Score:** 0.25", 0.25),
        ('{"score": 1}', 1),
        ("0.7", 0.7),
        ("Score: 7", None),
        ("Step 1 is off", None),
    ],
)
def test_parse_score_reads_judge_reply(reply, score):
    assert parse_score(reply) == score
