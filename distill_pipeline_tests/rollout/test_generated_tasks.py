import itertools
import re
import shutil
from collections import Counter
from pathlib import Path

import polars as pl
import pytest
from PIL import Image

from distill_pipeline.core.settings import load_settings
from distill_pipeline.errors import ConfigurationError, RunError
from distill_pipeline.orchestration import build_definitions
from distill_pipeline.rollout.forecast import make_forecast
from distill_pipeline.rollout.generation.writer import MAX_CALLS_WITHOUT_NEW_TASK, generate_tasks
from distill_pipeline_tests.support.jobs import run_job
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    REPO,
    build_curated_table,
    discard_log,
    load_hf_dataset,
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
)
from distill_pipeline_tests.support.provider import code, native_call, text

AGENT = '''
from smolagents import CodeAgent, tool

@tool
def get_price(item: str) -> list:
    """Returns the price of an item.

    Args:
        item: Its name.
    """
    if item == "broken":
        raise KeyError(item)
    return [] if item == "unknown" else [len(item)]

def build_agent(model, task):
    agent = CodeAgent([get_price], model, max_steps=1)
    agent.prompt_templates["system_prompt"] = "You know prices."
    return agent

def grade(task, answer):
    return answer == [int(task.expected)]
'''

HTTP_AGENT = """
import json, urllib.request

TOOLS = [{"type": "function", "function": {"name": "get_price", "parameters": {"properties": {"item": {}}}}}]

def run_agent(task, context):
    messages = [{"role": "system", "content": "You know prices."}, {"role": "user", "content": task.prompt}]
    headers = {"Authorization": f"Bearer {context.api_key}", "Content-Type": "application/json"}
    while True:
        body = json.dumps({"model": "any", "messages": messages, "tools": TOOLS}).encode()
        with urllib.request.urlopen(urllib.request.Request(f"{context.base_url}/chat/completions", body, headers)) as f:
            reply = json.load(f)["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return reply["content"]
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "3"}]
"""


def is_writer_request(request):
    return "You write example tasks" in text(request["messages"][0])


class PriceScript:
    """The writer's replies list the items of `batches`. An item's name decides how its attempts answer."""

    def __init__(self, *batches):
        self.batches, self.attempt_counts = list(batches), Counter()

    def __call__(self, request):
        if is_writer_request(request):
            items = self.batches.pop(0) if self.batches else ["apple"]
            return "Sure:\n" + "\n".join(f"{index}. What does {item} cost?" for index, item in enumerate(items, 1))
        if request["model"] == "judge":
            return f"Score: {int('get_price' in str(request) and 'fig' in str(request))}"
        item = re.search(r"does (\w+) cost", str(request))[1]
        self.attempt_counts[item] += 1
        count = self.attempt_counts[item]
        offset = {"random": count, "unsure": count == 1}.get(item, 0)
        lookup = "[5]" if item == "typed" else f"[price + {offset} for price in get_price({item!r})]"
        return code(f"final_answer({lookup})")


@pytest.fixture
def settings(provider):
    Path("agent.py").write_text(AGENT)
    rows = [f"{item},What does {item} cost?,{len(item)},SECRET" for item in ("apple", "pear", "plum", "lime")]
    Path("tasks.csv").write_text("\n".join(["id,prompt,expected,solution", *rows]))
    values = {"tasks": "tasks.csv", "agent": "agent.py", "samples": 4, "enough_passes": 1, "concurrency": 2}
    return values | {"validation_share": 0, "max_errors": 1} | provider.settings


def generate(settings, count, **changes):
    return generate_tasks(load_settings(settings | {"generated_task_count": count} | changes), discard_log)


def get_reasons_by_item(settings, tasks):
    """Return the sorted reject reasons of each generated task's runs, with "kept" for none."""
    runs = build_curated_table(**settings, keep_duplicates=True).filter("is_generated")
    reasons = runs.group_by("task_id").agg(pl.col("reject_reason").fill_null("kept").sort())
    items = {task.id: task.prompt.split()[2] for task in tasks}
    return {items[task_id]: names for task_id, names in reasons.rows()}


def test_agreement_verifies_answers_with_few_attempts(provider, settings):
    script = provider.script = PriceScript(["fig", "unsure", "FIG", "random", "Apple", "typed", "unknown", "broken"])
    tasks = generate(settings, 6).tasks
    request = str(provider.paid[0][0])
    assert "You know prices." in request and "get_price(item)" in request and "SECRET" not in request
    settings |= {"generated_task_count": 6}
    assert run_agents(provider, **settings).get_problem(max_failed_share=0) is None
    assert set(list(script.attempt_counts)[:4]) == {"apple", "pear", "plum", "lime"}
    assert get_reasons_by_item(settings, tasks) == {
        "fig": ["kept", "kept"],
        "unsure": ["kept", "kept", "unverified"],
        "random": ["unverified"] * 3,
        "typed": ["unverified"] * 2,
        "unknown": ["unverified"] * 2,
        "broken": ["failed"] * 2,
    }
    release = release_dataset(**settings)
    assert not release.problems and "dpo" not in release.manifest.rows
    assert all(row["label"] for row in read_dataset_rows("kto"))
    assert sum(row["is_generated"] for row in read_dataset_rows()) == 2
    reasons = set(build_curated_table(**settings).filter("is_generated", status="MAPPED")["reason"])
    assert reasons == {f"Verified by agreement: 2 of {count} attempts give this answer." for count in (2, 3)}

    call_count = len(provider.paid)
    assert generate(settings, 6).tasks == tasks and generate(settings, 2).tasks == tasks[:2]
    assert not run_agents(provider, **settings | {"generated_task_count": 2, "regrade": True}).batch.changes
    assert not release_dataset(**settings | {"generated_task_count": 0}).is_new
    assert len(provider.paid) == call_count


@pytest.mark.slow
def test_writer_resumes_after_budget_and_stops_without_new_tasks(provider, settings):
    provider.script = PriceScript(["fig", "kiwi"], ["date", "fig"])
    first = generate(settings, 100, budget_tokens=100)
    assert (first.new_count, len(provider.paid)) == (2, 1) and "budget" in first.report.stop_reason
    second = generate(settings, 100, concurrency=1)
    assert second.tasks[:2] == first.tasks and second.new_count == 1
    assert "no new task" in generate(settings, 200).report.stop_reason
    assert len(provider.paid) == 2 + MAX_CALLS_WITHOUT_NEW_TASK
    assert len({str(request["messages"][:2]) for request, _ in provider.paid}) == 1  # the prefix is constant


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "changes", "message"),
    [
        ("", "", {"temperature": 0}, "temperature 0"),
        ("", "", {"validation_share": 1}, "validation"),
        ("    return agent", "    model.kwargs['temperature'] = 0\n    return agent", {}, "temperature 0"),
        ("    return agent", "    print(task.expected)\n    return agent", {}, "reads task.expected"),
        ("    return agent", "    {'apple': 1}[task.id]\n    return agent", {}, "new id.*KeyError"),
    ],
)
def test_writer_refuses_before_any_call(provider, settings, old, new, changes, message):
    Path("agent.py").write_text(AGENT.replace(old, new))
    with pytest.raises(ConfigurationError, match=message):
        generate(settings, 5, **changes)
    assert not provider.paid


def test_writer_refuses_tasks_with_images(settings):
    Image.new("RGB", (4, 4)).save("a.png")
    Path("tasks.csv").write_text("id,prompt,expected,images\n1,What is this?,3,a.png")
    with pytest.raises(ConfigurationError, match="has images"):
        generate(settings, 1)


def test_support_example_gets_tasks_with_user_instructions(provider):
    shutil.copytree(REPO / "examples" / "support", ".", dirs_exist_ok=True)
    teapot_orders = itertools.cycle([101, 102, 104])

    def script(request):
        history = "\n".join(map(text, request["messages"][1:]))
        if is_writer_request(request):
            return "".join(
                f"<task>\nMy {item} broke.\nRefund it.\n<user_instructions>Say {order}.</user_instructions>\n</task>\n"
                for item, order in (("kettle", 101), ("teapot", 102))
            )
        if request["model"] == "customer":
            order = re.search(r"10\d", text(request["messages"][0]))[0]
            return f"It is order {order}." if len(request["messages"]) == 4 else "###STOP###"
        if not (order := re.search(r"It is order (\d+)", history)):
            return native_call("final_answer", answer="Which order?")
        if history.count("Observation:") == 1:
            return native_call("refund_order", order_id=next(teapot_orders) if "teapot" in history else int(order[1]))
        return native_call("final_answer", answer="Done.")

    provider.script = script
    settings = provider.settings | {"user_model": "customer", "samples": 1, "generated_task_count": 2}
    kettle, teapot = generate(settings, 2).tasks
    assert (kettle.prompt, kettle.fields) == ("My kettle broke.\nRefund it.", {"user_instructions": "Say 101."})
    assert "refund_order(order_id)" in str(provider.paid[0][0]) and "<user_instructions>Your" in str(
        provider.paid[0][0]
    )
    run_agents(provider, **settings)
    # The teapot's attempts say the same, and refund different orders.
    runs = build_curated_table(**settings, validation_share=1).filter("is_generated")
    assert runs.filter(task_id=teapot.id)["reject_reason"].to_list() == ["unverified"] * 3
    assert runs.filter(pl.col("reject_reason").is_null()).select("task_id", "split").rows() == [(kettle.id, "train")]


@pytest.mark.slow
def test_writer_survives_one_rejection_and_reports_outage(provider, settings):
    rejection, outage = (400, {"error": {"message": "Filtered."}}, {}), (503, {}, {})
    replies = iter([rejection, "1. What does fig cost?"])
    provider.script = lambda request: next(replies, outage)
    with pytest.raises(RunError, match="continues from the 1 stored task"):
        generate(settings, 2, max_retries=0)
    provider.script = PriceScript(["kiwi"])
    assert (generate(settings, 2).new_count, len(provider.paid)) == (1, 2)


@pytest.mark.slow
def test_rows_gain_column_only_with_generated_tasks(provider, settings):
    provider.script = PriceScript(["fig"])
    settings |= {"validation_share": 0.5}
    run_agents(provider, **settings)
    release_dataset(**settings)
    assert "is_generated" not in read_dataset_rows()[0]
    (task,) = generate(settings, 1).tasks
    run_agents(provider, **settings, generated_task_count=1)
    changes = release_dataset(**settings).manifest.changes
    assert (changes.added["sft"], changes.changed, changes.removed) == (1, {}, {})
    assert "rows with `is_generated`" in Path(".distill/datasets/latest/README.md").read_text()
    dataset = load_hf_dataset(".distill/datasets/latest")
    assert not any(dataset["validation"]["is_generated"])
    assert [row["task_id"] for row in dataset["train"] if row["is_generated"]] == [task.id]


@pytest.mark.slow
def test_judge_replaces_agreement_and_sees_tool_calls(provider, settings):
    provider.script = PriceScript(["fig", "kiwi", "typed"])
    tasks = generate(settings, 3).tasks
    settings |= {"generated_task_count": 3, "samples": 1, "temperature": 0, "judge_model": "judge"}
    run_agents(provider, **settings)
    expected = {"fig": ["kept"], "kiwi": ["unverified"], "typed": ["unverified"]}
    assert get_reasons_by_item(settings, tasks) == expected
    assert "Verified by the judge, which gave 1." in build_curated_table(**settings)["reason"]
    # Without the judge, those attempts at temperature 0 are no evidence.
    settings |= {"judge_model": None, "temperature": 0.7, "task_ids": ["apple"]}
    run_agents(provider, **settings)
    assert get_reasons_by_item(settings, tasks) == expected | {"fig": ["unverified"]}


@pytest.mark.slow
def test_later_test_and_given_tasks_exclude_generated_ones(provider, settings):
    provider.script = PriceScript(["fig", "kiwi", "date"])
    settings |= {"generated_task_count": 3, "validation_share": 0.5}
    tasks = generate(settings, 3).tasks
    run_agents(provider, **settings)
    runs = build_curated_table(**settings)
    validation_ids = set(runs.filter(split="validation")["task_id"])
    assert validation_ids and not validation_ids & set(runs.filter("is_generated")["task_id"])
    assert not any(task_id in str(provider.paid[0][0]) for task_id in validation_ids)

    Path("test.csv").write_text("id,prompt,expected\ntest,what does FIG cost,3")
    Path("tasks.csv").write_text(Path("tasks.csv").read_text() + "\nkiwi,What does  kiwi cost,4,")
    settings |= {"test_tasks": "test.csv"}
    expected = {"fig": ["test_task"] * 2, "kiwi": ["repeats_given_task"] * 2, "date": ["kept"] * 2}
    assert get_reasons_by_item(settings, tasks) == expected
    provider.script = PriceScript(["fig", "kiwi", "yam", "leek"])
    assert [task.prompt.split()[2] for task in generate(settings, 3).tasks] == ["date", "yam", "leek"]
    # The variants of a task that becomes a test task go with it.
    shown_prompt = text(provider.paid[0][0]["messages"][2]).split("\n")[0].removeprefix("1. ")
    Path("test.csv").write_text(f"id,prompt,expected\ntest,{shown_prompt},3")
    assert get_reasons_by_item(settings, tasks)["date"] == ["test_task"] * 2


@pytest.mark.slow
def test_tasks_are_replaced_if_agent_reads_column_after_first_call(provider, settings):
    Path("agent.py").write_text(AGENT.replace("max_steps=1", "final_answer_checks=[lambda *_, **__: task['shop']]"))
    Path("tasks.csv").write_text(
        "id,prompt,expected,shop,solution\n1,What does apple cost?,5,north,a\n2,What does pear cost?,4,south,b"
    )
    script = provider.script = PriceScript(["fig"], ["kiwi"])
    settings |= {"generated_task_count": 1}
    assert generate(settings, 1).tasks[0].fields == {}
    run_agents(provider, **settings)
    assert "fig" not in script.attempt_counts
    (task,) = generate(settings, 1).tasks
    shown = text(provider.paid[-1][0]["messages"][2])
    assert task.fields == {"shop": {"1. What does apple cost?": "north", "1. What does pear cost?": "south"}[shown]}
    assert run_agents(provider, **settings).task_statuses == {"MAPPED": 3}


@pytest.mark.slow
def test_student_neither_writes_nor_votes(provider, settings):
    provider.script = PriceScript(["random"])
    teacher = {"model_id": "large", "api_base": settings["api_base"]}
    settings |= {"generated_task_count": 1, "is_student": True, "stronger_teachers": [teacher]}
    tasks = generate(settings, 1).tasks
    assert provider.paid[0][0]["model"] == "large"
    run_agents(provider, **settings)
    assert get_reasons_by_item(settings, tasks) == {"random": ["unverified"] * 3}
    assert {line["model_id"] for line in read_lines(RECORDS) if line["task_id"] == tasks[0].id} == {"large"}


@pytest.mark.slow
def test_http_agent_is_described_and_verified(provider, settings):
    Path("agent.py").write_text(HTTP_AGENT)
    script = PriceScript(["fig", "typed"])

    def answer(request):
        if is_writer_request(request):
            return script(request)
        is_done = len(request["messages"]) > 2 or "typed" in str(request)
        return "3" if is_done else native_call("get_price", item="fig")

    provider.script = answer
    tasks = generate(settings, 2).tasks
    assert "You know prices." in str(provider.paid[0][0]) and "get_price(item)" in str(provider.paid[0][0])
    run_agents(provider, **settings, generated_task_count=2)
    assert get_reasons_by_item(settings, tasks) == {"fig": ["kept"] * 2, "typed": ["unverified"] * 2}


@pytest.mark.slow
@pytest.mark.parametrize("is_in_launchpad", [False, True])
def test_job_writes_tasks_within_its_budget(provider, settings, is_in_launchpad):
    provider.script, count = PriceScript(["fig", "kiwi"]), {"generated_task_count": 2}
    forecast = make_forecast(load_settings(settings | count))
    assert forecast.at_most.attempts == 4 * 4 + 2 * 3
    definitions = build_definitions(**settings | ({} if is_in_launchpad else count))
    run_job(definitions, settings=count | {"budget_tokens": 220})
    assert len(provider.paid) == 2
    result = run_job(definitions, settings=count)
    assert result.success and len(provider.paid) == 1 + 4 + 2 * 2
    names = [event.asset_key.path[-1] for event in result.get_asset_materialization_events()]
    assert names[0] == ("agent_runs" if is_in_launchpad else "generated_tasks")
