import re
import shutil
from collections import Counter
from pathlib import Path

from distill_pipeline.core.settings import load_settings
from distill_pipeline.rollout.forecast import make_forecast
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    REPO,
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
)
from distill_pipeline_tests.support.provider import native_call, text

BEHAVIORS = ("correct", "lies", "refunds_teapot", "checks_first")


class ShopScript:
    """The four samples of a task each have one of `BEHAVIORS`, which the first reply names."""

    def __init__(self):
        self.behaviors = {}

    def __call__(self, request):
        messages = request["messages"]
        history = "\n".join(map(text, messages[1:]))
        if request["model"] == "customer":
            order_id = re.search(r"number is (\d+)", text(messages[0]))[1]
            return f"It is order {order_id}." if len(messages) == 4 else "Thanks. ###STOP###"
        if not (order := re.search(r"It is order (\d+)", history)):
            behavior = self.behaviors.setdefault(history, list(BEHAVIORS)).pop()
            return native_call("final_answer", answer=f"Which order? ({behavior})")
        action = ("refund_order" if "refund" in text(messages[1]) else "cancel_order", int(order[1]))
        plans = {
            "correct": [action],
            "lies": [],
            "refunds_teapot": [("refund_order", 102), action],
            "checks_first": [("get_order", action[1]), action],
        }
        plan = plans[re.search(r"Which order\? \((\w+)", history)[1]]
        for name, order_id in plan[history.count("Observation:") - 1 :]:
            return native_call(name, order_id=order_id)
        return native_call("final_answer", answer="That is all I can do.")


def count_published_behaviors():
    assert not release_dataset(formats=["sft", "tools", "dpo"]).problems
    return Counter((row["task_id"], re.search(r"order\? \((\w+)", str(row))[1]) for row in read_dataset_rows())


def test_samples_have_own_databases_and_grader_edit_makes_no_call(provider):
    shutil.copytree(REPO / "examples" / "support", ".", dirs_exist_ok=True)
    provider.script = ShopScript()
    settings = {"user_model": "customer", "concurrency": 16}
    summary = run_agents(provider, **settings)
    assert summary.batch.spend["user"].calls == 32 == sum(line["purpose"] == "user" for line in read_lines(RECORDS))
    # Doing nothing leaves the right state where the shop must refuse.
    expected = {(task, behavior) for task in ("late-refund", "late-cancel") for behavior in BEHAVIORS}
    expected |= {(task, behavior) for task in ("refund", "cancel") for behavior in BEHAVIORS if behavior != "lies"}
    assert count_published_behaviors() == Counter(expected)
    assert not list(Path(".distill/work").iterdir())

    call_count = len(provider.paid)
    source = Path("agent.py").read_text()
    Path("agent.py").write_text(
        source.replace("== task.expected,", '== task.expected and statuses[102] != "refunded",')
    )
    notes = make_forecast(load_settings(provider.settings | settings)).notes
    assert "Replays will execute up to 20 recorded tool calls again." in notes
    summary = run_agents(provider, **settings)
    assert (len(provider.paid), summary.batch.rerun_tool_call_count) == (call_count, 20)
    assert count_published_behaviors() == Counter(pair for pair in expected if pair[1] != "refunds_teapot")

    for row in read_dataset_rows("tools"):
        assert [message["role"] for message in row["messages"] if "It is order" in message["content"]] == ["user"]
        # The shop's refusal is no failed step.
        assert row["is_target"] == [message["role"] == "assistant" for message in row["messages"]]
    assert "You play a user" not in str([read_dataset_rows(config) for config in ("sft", "tools", "dpo")])
