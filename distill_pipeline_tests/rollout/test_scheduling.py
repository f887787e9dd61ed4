import json
from pathlib import Path

import pytest

from distill_pipeline.errors import PipelineError
from distill_pipeline_tests.support.pipeline import (
    OUTCOMES,
    RECORDS,
    get_reject_reasons,
    read_dataset_rows,
    read_lines,
    read_task_statuses,
    release_dataset,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import add_in_two_steps, code, step_of


def test_only_new_and_changed_tasks_run(provider):
    write_tasks(3, wrong=[2])
    assert run_agents(provider).batch.attempts == 3
    assert read_task_statuses() == {"t0": "MAPPED", "t1": "MAPPED", "t2": "SKIPPED"}
    assert run_agents(provider, api_key="another", api_base=f"{provider.url}/v2", concurrency=2).batch.attempts == 0
    write_tasks(4)
    assert run_agents(provider).batch.statuses == {"MAPPED": 1}
    assert set(read_task_statuses().values()) == {"MAPPED"}
    assert run_agents(provider, samples=2).batch.attempts == 4
    assert len(provider.paid) == len(read_lines(RECORDS)) == 16


def test_only_model_change_schedules_new_attempt(provider):
    write_tasks(1)
    source = "from distill_pipeline.rollout.agents.plain_agent import build_agent\n"
    attempts = []
    for text, model_id in [(source, "a"), (f"# a note\n{source}", "a"), (f"{source}X = 1", "a"), (source, "b")]:
        Path("agent.py").write_text(text)
        attempts.append(run_agents(provider, agent="agent.py", model_id=model_id).batch.attempts)
    assert attempts == [1, 0, 0, 1]


@pytest.mark.parametrize("passes_on_monday", [False, True])
def test_each_run_keeps_its_own_outcome(provider, passes_on_monday):
    write_tasks(1)
    for day, passes in [("Monday", passes_on_monday), ("Tuesday", not passes_on_monday)]:
        provider.script = lambda request, day=day, passes=passes: day + code(f"final_answer({int(passes)})")
        run_agents(provider, rerun=passes_on_monday, retry_skipped=not passes_on_monday)
    release_dataset()
    (row,) = read_dataset_rows()
    assert row["messages"][-1]["content"].startswith("Monday" if passes_on_monday else "Tuesday")
    assert read_task_statuses() == {"t0": "SKIPPED" if passes_on_monday else "MAPPED"}


def test_failed_attempt_resumes_without_repeating_calls(provider):
    write_tasks(2)
    provider.script = lambda request: (503, {}, {}) if step_of(request) else add_in_two_steps(request)
    assert run_agents(provider, max_retries=0).task_statuses == {"FAILED": 2}
    assert get_reject_reasons() == ["failed", "failed"]
    provider.script = add_in_two_steps
    assert run_agents(provider).task_statuses == {"MAPPED": 2}
    assert len(provider.paid) == len(read_lines(RECORDS)) == 4
    assert get_reject_reasons() == [None, None]


def test_unused_calls_of_resumed_run_are_in_no_row(provider):
    write_tasks(1)
    steps = ["import time\nprint(time.time())", "print('second')", "final_answer(1)"]
    provider.script = lambda request: (503, {}, {}) if step_of(request) == 2 else code(steps[step_of(request)])
    run_agents(provider, max_retries=0)
    provider.script = lambda request: code(steps[step_of(request)])
    run_agents(provider)
    release_dataset()
    assert read_lines(OUTCOMES)[-1]["call_indexes"] == [0, 2, 3]
    assert [row["source_line"] for row in read_dataset_rows("steps")] == [1, 3, 4]


def test_runs_whose_outcomes_were_lost_are_replayed(provider):
    write_tasks(2)
    run_agents(provider)
    OUTCOMES.unlink()
    run_agents(provider)
    release_dataset()
    assert (len(read_dataset_rows()), len(provider.paid)) == (2, 4)


def test_unrecorded_attempts_run_again_once_recording_is_on(provider):
    write_tasks(1)
    run_agents(provider, distill=False)
    assert not RECORDS.exists()
    assert run_agents(provider).batch.attempts == 1
    assert get_reject_reasons() == [None, "no_calls"]


def test_corrupt_state_raises_error_and_is_unchanged(provider):
    write_tasks(1)
    state = Path(".distill/state.json")
    state.parent.mkdir()
    state.write_text('{"records": {"t0": ')
    with pytest.raises(PipelineError, match=r"state\.json is corrupt.*line 1"):
        run_agents(provider)
    assert (state.read_text(), provider.paid) == ('{"records": {"t0": ', [])


def test_state_of_other_tool_is_kept(provider):
    write_tasks(1)
    Path(".distill").mkdir()
    Path(".distill/state.json").write_text(json.dumps({"records": {"PMC1": {"status": "MAPPED"}}, "own": 1}))
    run_agents(provider)
    assert read_task_statuses() == {"PMC1": "MAPPED", "t0": "MAPPED"}
    assert json.loads(Path(".distill/state.json").read_text())["own"] == 1
