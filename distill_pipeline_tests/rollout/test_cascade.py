from collections import Counter

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.rollout.forecast import make_forecast
from distill_pipeline_tests.support.pipeline import (
    OUTCOMES,
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import code, step_of, text

CASCADE = {
    "samples": 3,
    "enough_passes": 1,
    "price_input": 1,
    "price_output": 1,
    "stronger_teachers": [{"model_id": "strong", "price_input": 10, "price_output": 10}],
}


def test_sampling_stops_at_first_pass_and_escalates_otherwise(provider):
    request_counts = Counter()

    def script(request):
        number, model = int(text(request["messages"][1]).split()[3]), request["model"]
        request_counts[model, number] += 1
        is_right = number < 3 if model == "strong" else number == 0 or (number, request_counts[model, number]) == (1, 2)
        return code(f"final_answer({number + 1 if is_right else -request_counts[model, number]})")

    provider.script = script
    write_tasks(4)
    interrupted = run_agents(provider, budget_tokens=9 * 110, concurrency=1, **CASCADE)
    assert (interrupted.batch.attempts, interrupted.batch.waiting) == (9, 2)
    forecast = make_forecast(load_settings({"tasks": "tasks.csv"} | provider.settings | CASCADE))
    assert forecast.sections["Attempts to run"] == {"strong: teacher did not pass it": ["t2", "t3"]}
    assert (forecast.at_most.attempts, forecast.at_most.usd) == (6, pytest.approx(6 * 0.0011))

    summary = run_agents(provider, **CASCADE)
    assert request_counts == {("teacher", n): count for n, count in enumerate([1, 2, 3, 3])} | {
        ("strong", 2): 1,
        ("strong", 3): 3,
    }
    assert list(map(str, summary.tasks.teachers)) == [
        "teacher: 22% of 9 attempts passed, 2 of 4 tasks solved. Per solved task: $0.0005 (495 tokens).",
        "strong: 25% of 4 attempts passed, 1 of 2 tasks solved. Per solved task: $0.0044 (440 tokens).",
    ]
    assert run_agents(provider, **CASCADE).batch.attempts == 0
    release_dataset()
    assert Counter(row["task_id"] for row in read_dataset_rows("dpo")) == {"t1": 1, "t2": 3}


def test_repeated_steps_end_attempt(provider):
    scripts = [
        ["print(1)"] * 5,
        ["print(1)", "print(2)"] * 3,
        ["n = 0", *["n += 1; print(n)"] * 3, "final_answer(3)"],  # the same words, but other results
        ["print(1)", "print(2)", "print(1)", "final_answer(4)"],
    ]
    provider.script = lambda request: code(scripts[int(text(request["messages"][1]).split()[3])][step_of(request)])
    write_tasks(4)
    run_agents(provider)
    ended = sorted((line["task_id"], line["run_status"], len(line["call_indexes"])) for line in read_lines(OUTCOMES))
    assert ended == [("t0", "SKIPPED", 2), ("t1", "SKIPPED", 4), ("t2", "MAPPED", 5), ("t3", "MAPPED", 4)]


def test_unsetting_max_errors_resumes_ended_attempt(provider):
    steps = ["1 / 0", "print(1)", "nope", "final_answer(1)"]
    provider.script = lambda request: code(steps[step_of(request)])
    write_tasks(1)
    assert run_agents(provider, max_errors=2).task_statuses == {"SKIPPED": 1}
    assert (len(provider.paid), read_lines(OUTCOMES)[-1]["reason"]) == (3, "Ended after 2 failed steps (max_errors).")
    assert run_agents(provider).task_statuses == {"MAPPED": 1}
    assert len(provider.paid) == 4
