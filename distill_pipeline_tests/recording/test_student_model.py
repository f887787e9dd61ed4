"""A model that repeats its training rows passes its tasks."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from smolagents import CodeAgent, LogLevel, OpenAIModel

from distill_pipeline.cli import main
from distill_pipeline.recording import StudentModel
from distill_pipeline_tests.support import stockroom
from distill_pipeline_tests.support.pipeline import (
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import add_in_two_steps, code, step_of, text


def build_memorized_script(conversations):
    """It knows the next turn after each exact beginning of a row, and nothing else."""

    def script(request):
        prompt = [{"role": message["role"], "content": text(message)} for message in request["messages"]]
        known = [turns[len(prompt)] for turns in conversations if turns[: len(prompt)] == prompt]
        return known[0]["content"] if known and "tools" not in request else code("final_answer('never seen')")

    return script


def fail_first_step(request):
    return (
        code("1 / 0")
        if not step_of(request)
        else add_in_two_steps(request | {"messages": request["messages"][:2] + request["messages"][4:]})
    )


def memorize_rows(provider, script, **settings):
    provider.script = script
    run_agents(provider, **settings)
    release_dataset()
    training_rows = [row["messages"] for row in read_dataset_rows()]
    provider.script = build_memorized_script(training_rows)
    return training_rows


@pytest.mark.parametrize("kind", ["code", "forced answer", "tools", "streamed tools"])
def test_student_in_pipeline_reproduces_rows(provider, kind):
    write_tasks(2)
    script, settings = fail_first_step, {}
    if kind == "forced answer":
        script, settings = (lambda request: "1" if step_of(request) else code("print(1)")), {"max_steps": 1}
        write_tasks(1)
    elif "tools" in kind:
        Path("tasks.csv").write_text(stockroom.TASKS.format(stream=kind != "tools"))
        script, settings = stockroom.script, {"agent": stockroom.__file__}
    training_rows = memorize_rows(provider, script, **settings)

    served = run_agents(provider, **settings, state_dir="served", is_student=True)
    assert served.task_statuses == {"MAPPED": 2 if kind == "code" else 1}
    release_dataset(state_dir="served")
    assert sorted((row["messages"] for row in read_dataset_rows(state_dir="served")), key=str) == sorted(
        training_rows, key=str
    )
    unwrapped = run_agents(provider, **settings, state_dir="unwrapped", allow_low_pass_rate=True)
    assert ("MAPPED" in unwrapped.task_statuses) == (kind == "forced answer")  # its row has smolagents' own prompt


@pytest.mark.parametrize("kind", ["code", "tools"])
def test_student_gets_exported_system_prompt(provider, monkeypatch, kind):
    write_tasks(1)
    script, settings = fail_first_step, {}
    if kind == "tools":
        Path("tasks.csv").write_text(stockroom.TASKS.format(stream=False))
        script, settings = stockroom.script, {"agent": stockroom.__file__}
    (published,) = memorize_rows(provider, script, **settings)
    monkeypatch.setenv("DISTILL_STUDENT_SYSTEM_PROMPT", "Do it.")
    assert CliRunner().invoke(main, ["export", "--keep-mask", "-o", "out.jsonl"]).exit_code == 0
    (row,) = read_lines("out.jsonl")
    system = row["messages"][0]["content"]
    assert (system.partition("\n<tools>")[0], "<tools>" in system) == ("Do it.", kind == "tools")
    assert (row["messages"][1:], row["is_target"]) == (published[1:], read_dataset_rows()[0]["is_target"])

    provider.script = build_memorized_script([row["messages"]])
    served = run_agents(provider, **settings, state_dir="served", is_student=True, student_system_prompt="Do it.")
    assert served.task_statuses == {"MAPPED": 1}


def test_one_student_model_serves_consecutive_tasks(provider):
    write_tasks(2)
    memorize_rows(provider, fail_first_step)
    model = StudentModel(OpenAIModel("student", api_base=provider.url, api_key="none"))
    agent = CodeAgent([], model, verbosity_level=LogLevel.OFF)
    assert [agent.run(f"Add {left} and 1.") for left in (0, 1, 1, 0)] == [1, 2, 2, 1]
