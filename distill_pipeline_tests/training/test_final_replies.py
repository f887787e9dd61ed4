"""`student_final_reply_limit`."""

import shutil
from pathlib import Path

import pytest

from distill_pipeline.core.messages.token_counts import load_tokenizer
from distill_pipeline.core.settings import load_settings
from distill_pipeline.training.final_replies import limit_final_replies
from distill_pipeline.training.fine_tuning import export_training_rows
from distill_pipeline_tests.support.pipeline import (
    REPO,
    discard_log,
    make_tool_call,
    read_lines,
    release_dataset,
    run_agents,
)
from distill_pipeline_tests.support.provider import native_call


def make_row(*replies):
    """A reply is its content or its fields. One that begins with "failed" is no target."""
    messages, is_target = [], []
    for reply in replies:
        fields = reply if isinstance(reply, dict) else {"content": reply}
        messages += [{"role": "user", "content": "next"}, {"role": "assistant", **fields}]
        is_target += [False, not fields["content"].startswith("failed")]
    return {"messages": messages, "is_target": is_target}


def apply_limit(limit, rows):
    convert_row = limit_final_replies(lambda row: [row], limit)
    return [converted for row in rows for converted in convert_row(row)]


def test_rows_past_limit_end_at_previous_target():
    rows = [make_row("a", "done"), make_row("b", "other"), make_row("c", "done"), make_row("d", "e", "failed", "done")]
    assert apply_limit(2, rows) == [*rows[:3], make_row("d", "e")]


def test_rows_with_one_target_are_unchanged_and_not_counted():
    step = {"prompt": [{"role": "user", "content": "next"}], "completion": [{"role": "assistant", "content": "done"}]}
    rows = [make_row("done"), make_row("failed", "done"), step, step, make_row("a", "done")]
    assert apply_limit(1, rows) == rows


def test_replies_differ_by_reasoning_and_arguments_but_not_by_call_id():
    def make_call_row(call_id, answer, **fields):
        return make_row("a", {"content": "", "tool_calls": [make_tool_call(call_id, "end", {"x": answer})], **fields})

    rows = [make_call_row(1, "yes"), make_call_row(2, "no"), make_call_row(3, "yes", reasoning_content="Hm.")]
    assert apply_limit(1, [*rows, make_call_row(4, "yes")]) == [*rows, make_row("a")]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["sft", "tools"])
def test_limit_applies_to_training_rows_of_support_example(provider, config):
    shutil.copytree(REPO / "examples" / "support", ".", dirs_exist_ok=True)

    def serve_customer(request):
        if request["model"] == "customer":
            return "###STOP###"
        if len(request["messages"]) > 2:
            return native_call("final_answer", answer="That is all.")
        if "knife" in str(request["messages"][1]):
            return native_call("cancel_order", order_id=104)
        return native_call("refund_order", order_id=101)

    provider.script = serve_customer
    values = {"user_model": "customer", "samples": 1, "validation_share": 0, "formats": [config]} | provider.settings
    run_agents(provider, **values)
    manifest = release_dataset(**values).manifest
    settings = load_settings(
        values | {"student_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "student_final_reply_limit": 1}
    )
    export_training_rows(settings, manifest, Path("rows.jsonl"), discard_log)
    decode = load_tokenizer(settings.student_model).decode
    targets = [decode([label for label in row["labels"] if label != -100]) for row in read_lines("rows.jsonl")]
    assert [("_order" in target, "That is all." in target) for target in targets] == [(True, True)] + [
        (True, False)
    ] * 3
