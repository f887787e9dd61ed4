"""Both kinds of agent through each provider's ways, with no setting but the model and the address."""

import json
from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.errors import PipelineError
from distill_pipeline.rollout.batch import run_batch
from distill_pipeline_tests.support import dialects
from distill_pipeline_tests.support.dialects import THOUGHT, write_both_agents
from distill_pipeline_tests.support.pipeline import (
    OUTCOMES,
    RECORDS,
    get_reject_reasons,
    read_lines,
    read_task_statuses,
)

BOTH_PASS = {"code": "MAPPED", "tools": "MAPPED"}


def run_both_agents(provider, script, model_id="teacher"):
    """Returns what was logged."""
    provider.script, log = script, []
    if not Path("agent.py").exists():
        write_both_agents()
    run_batch(
        load_settings({"tasks": "tasks.csv", "agent": "agent.py"} | provider.settings | {"model_id": model_id}),
        log.append,
    )
    return "\n".join(log)


def read_sent_parameters(task_id):
    return [json.loads(record["request"]) for record in read_lines(RECORDS) if record["task_id"] == task_id]


def test_openai_adaptations_are_applied_and_logged_once(provider):
    log = run_both_agents(provider, dialects.openai_reasoning)
    assert (read_task_statuses(), get_reject_reasons()) == (BOTH_PASS, [None, None])
    assert read_sent_parameters("code") == [{"max_completion_tokens": 500}] * 2
    assert (
        read_sent_parameters("tools")
        == [{"max_completion_tokens": 500, "reasoning_effort": "none", "tool_choice": "required"}] * 2
    )
    assert [log.count(note) for note in ("`stop`", "`max_tokens`", "`temperature`", "takes tools only")] == [1] * 4
    assert len(provider.arrivals) - len(provider.paid) <= 7  # all in the two first calls


@pytest.mark.parametrize("name", ["deepseek", "vllm", "without_reasoning_parser", "mistral"])
def test_reasoning_is_recorded_but_not_executed_or_resent(provider, name):
    run_both_agents(provider, getattr(dialects, name))
    assert (read_task_statuses(), get_reject_reasons()) == (BOTH_PASS, [None, None])
    records = read_lines(RECORDS)
    assert [record["reasoning"] for record in records] == [THOUGHT] * 4
    assert "I could write" not in json.dumps([record["messages"] for record in records])
    assert ("stop" in read_sent_parameters("code")[-1]) == (name in ("deepseek", "mistral"))
    assert ("tool_choice" in read_sent_parameters("tools")[-1]) == (name != "deepseek")


@pytest.mark.parametrize("name", ["breaks_off", "openrouter", "alibaba"])
def test_transient_errors_are_retried(provider, name):
    run_both_agents(provider, getattr(dialects, name)())
    assert (read_task_statuses(), get_reject_reasons(), len(read_lines(RECORDS))) == (BOTH_PASS, [None, None], 4)


def test_refusal_ends_attempt_with_its_text(provider):
    run_both_agents(provider, lambda request: {"content": None, "refusal": "I can't help with that."})
    assert (len(provider.arrivals), len(read_lines(RECORDS))) == (2, 2)
    assert all("I can't help with that." in outcome["reason"] for outcome in read_lines(OUTCOMES))
    assert set(read_task_statuses().values()) == {"SKIPPED"}


def test_anthropic_without_credit_stops_the_run(provider):
    with pytest.raises(PipelineError, match="credit balance is too low"):
        run_both_agents(provider, dialects.anthropic_without_credit)
    assert len(provider.arrivals) <= 2


@pytest.mark.parametrize(
    ("name", "counts"),
    [("gemini", {"output_tokens": 220, "cached_tokens": 0}), ("caching", {"output_tokens": 10, "cached_tokens": 900})],
)
def test_thinking_and_cached_tokens_are_counted(provider, name, counts):
    run_both_agents(provider, getattr(dialects, name))
    assert read_task_statuses() == BOTH_PASS
    assert [record["token_usage"] for record in read_lines(RECORDS)] == [
        {"input_tokens": 1000, "cache_write_tokens": 0} | counts
    ] * 4
    # A provider can only cache a prompt that the next one begins with.
    for uses_tools in (True, False):
        first, second = (request for request, _ in provider.paid if ("tools" in request) == uses_tools)
        assert second["messages"][:2] == first["messages"]


def test_prompt_truncated_by_ollama_gives_no_row(provider):
    write_both_agents()
    Path("tasks.csv").write_text(
        Path("tasks.csv").read_text().replace("Add", "Think of the sum first. " * 1000 + "Add")
    )
    run_both_agents(provider, dialects.ollama)
    assert set(read_task_statuses().values()) == {"FAILED"}
    assert all("OLLAMA_CONTEXT_LENGTH" in outcome["reason"] for outcome in read_lines(OUTCOMES))


def test_long_tool_error_is_truncated(provider):
    write_both_agents()
    Path("agent.py").write_text(dialects.AGENTS.replace("return left + right", "raise ValueError('x' * 10**7 + 'why')"))
    run_both_agents(provider, dialects.solve)
    assert max(len(json.dumps(request)) for request, _ in provider.paid) < 100_000
    assert all("xwhy" in json.dumps(request) for request, _ in provider.paid if len(request["messages"]) > 2)
    assert max(len(json.dumps(record["messages"])) for record in read_lines(RECORDS)) < 100_000
