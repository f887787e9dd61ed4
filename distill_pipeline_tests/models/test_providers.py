import itertools
import time
from pathlib import Path

import pytest

from distill_pipeline.errors import PipelineError
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    get_reject_reasons,
    read_lines,
    read_task_statuses,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import DROP, add_in_two_steps, code, step_of

KEY = "teacher-key-0123456789"


def fail_first_calls(provider, *faults):
    queue = list(faults)
    provider.script = lambda request: queue.pop(0) if queue else add_in_two_steps(request)


def test_errors_and_dropped_connections_are_retried_once_each(provider):
    write_tasks(1)
    fail_first_calls(provider, (500, {}, {}), DROP, (200, b"<html>", {}))
    summary = run_agents(provider)
    assert (summary.task_statuses, summary.batch.retries, len(provider.arrivals)) == ({"MAPPED": 1}, 3, 5)


def test_each_sample_gets_distinct_seed(provider):
    write_tasks(1)
    run_agents(provider, samples=3, request={"seed": 7})
    assert sorted(request["seed"] for request, _ in provider.paid) == [7, 7, 8, 8, 9, 9]


def test_retry_after_pauses_every_call(provider):
    write_tasks(2)
    queue = [(429, {}, {"Retry-After": 1})]
    provider.script = lambda request: queue.pop() if queue else time.sleep(0.3) or add_in_two_steps(request)
    assert run_agents(provider, max_retries=0).task_statuses == {"MAPPED": 2}
    assert provider.arrivals[2] - provider.arrivals[0] >= 1


@pytest.mark.parametrize("limit", [{"requests_per_minute": 60}, {"tokens_per_minute": 180_000}])
def test_rate_limits_delay_calls(provider, limit):
    write_tasks(1)
    run_agents(provider, **limit)
    assert provider.arrivals[1] - provider.arrivals[0] >= 0.8


@pytest.mark.parametrize(
    ("status", "cause"),
    [(401, f"Incorrect API key provided: {KEY}"), (404, "model_not_found"), (400, "x is not a valid model ID")],
)
def test_wrong_key_or_model_stops_run(provider, status, cause):
    write_tasks(50)
    provider.script = lambda request: (status, {"error": {"message": cause}}, {})
    with pytest.raises(PipelineError, match=f"HTTP {status}.*{cause[:17]}") as raised:
        run_agents(provider, api_key=KEY, concurrency=2)
    assert len(provider.arrivals) <= 2
    assert provider.keys == {f"Bearer {KEY}"}
    assert set(read_task_statuses().values()) == {"FAILED", "PENDING"}
    written = b"".join(path.read_bytes() for path in Path(".distill").rglob("*") if path.is_file())
    assert KEY not in str(raised.value) + written.decode()


def test_outage_fails_run_and_leaves_tasks_pending(provider):
    write_tasks(60)
    provider.script = lambda request: (503, {}, {})
    summary = run_agents(provider, max_retries=0, concurrency=4)
    assert summary.task_statuses.keys() == {"FAILED", "PENDING"}
    assert "HTTP 503" in summary.get_problem(0.5)


def test_error_in_forced_answer_fails_attempt(provider):
    write_tasks(1)
    provider.script = lambda request: (500, {}, {}) if provider.paid else code("print(1)")
    assert run_agents(provider, max_steps=1, max_retries=0).task_statuses == {"FAILED": 1}


def test_provider_timeout_fails_task(provider):
    write_tasks(1)
    provider.script = lambda request: time.sleep(3) or DROP
    assert run_agents(provider, task_timeout=1.5).task_statuses == {"FAILED": 1}


@pytest.mark.parametrize(
    ("first_reply", "reason"),
    [
        ({"content": code("print(1)"), "usage": None}, None),
        ({"content": "Thought: long\n<code>\nprint(1)\n", "finish_reason": "length"}, "cut_off_reply"),
        ("I would rather not write code.", "unparsable_reply"),
    ],
)
def test_irregular_replies_get_reject_reason(provider, first_reply, reason):
    write_tasks(1)
    after_first = code("final_answer(1)")
    provider.script = lambda request: after_first if provider.paid else first_reply
    assert run_agents(provider).task_statuses == {"MAPPED": 1}
    assert read_lines(RECORDS)[0]["token_usage"]["input_tokens"] > 0
    assert get_reject_reasons() == [reason]


@pytest.mark.parametrize("cap", [{"budget_tokens": 550}, {"budget_usd": 0.0011, "price_input": 2, "price_output": 2}])
def test_budget_stops_calls_and_next_run_resumes(provider, cap):
    write_tasks(4)
    summary = run_agents(provider, **cap)
    assert (len(provider.paid), summary.task_statuses) == (5, {"MAPPED": 2, "PENDING": 2})
    assert get_reject_reasons() == [None, None, "unknown_outcome"]
    assert run_agents(provider, **cap).task_statuses == {"MAPPED": 4}
    assert len(provider.paid) == 8


def test_reflexion_and_judge_are_recorded_and_applied(provider):
    write_tasks(4, wrong=[1, 2])
    scores = itertools.chain(["Fine.\nScore: 0.9", "Score: 8/10", "Score: 0.2"])

    def script(request):
        if request["model"] == "judge":
            return next(scores)
        return "3" if len(request["messages"]) == 1 and not step_of(request) else add_in_two_steps(request)

    provider.script = script
    prices = {"price_input": 1, "price_output": 1, "judge_price_input": 10, "judge_price_output": 10}
    summary = run_agents(provider, reflexion=True, judge_model="judge", concurrency=1, **prices)
    assert read_task_statuses() == {"t0": "MAPPED", "t1": "MAPPED", "t2": "SKIPPED", "t3": "SKIPPED"}
    assert {name: spend.calls for name, spend in summary.batch.spend.items()} == {
        "agent": 8,
        "judge": 3,
        "reflexion": 2,
    }
    assert summary.batch.spend["judge"].usd == pytest.approx(0.0033)
    assert [record["messages"] for record in read_lines(RECORDS)] == provider.conversations()
    assert get_reject_reasons() == [None, "rescued", "not_passed", "not_passed"]


def test_judge_reply_without_score_is_retried(provider):
    write_tasks(1)
    verdicts = ["I like it.", "Score: 1"]
    provider.script = lambda request: verdicts.pop(0) if request["model"] == "judge" else add_in_two_steps(request)
    assert run_agents(provider, judge_model="judge").task_statuses == {"FAILED": 1}
    assert run_agents(provider, judge_model="judge").task_statuses == {"MAPPED": 1}
    assert (len(provider.paid), get_reject_reasons()) == (4, [None])


@pytest.mark.slow
def test_litellm(provider):
    write_tasks(1)
    fail_first_calls(provider, (500, {}, {}))
    assert run_agents(provider, model_id="litellm/openai/teacher", api_key=KEY).task_statuses == {"MAPPED": 1}
    assert len(provider.arrivals) == 3
    assert [record["messages"] for record in read_lines(RECORDS)] == provider.conversations()
