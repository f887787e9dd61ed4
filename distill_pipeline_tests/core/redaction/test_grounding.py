"""No target has a placeholder that its context lacks, in any config or export."""

import json
import random
import re
from pathlib import Path

import pytest

from distill_pipeline.core.redaction import logins
from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    make_chat,
    read_dataset_rows,
    read_lines,
    release_dataset,
    write_traces,
)
from distill_pipeline_tests.test_cli import cli

CONFIGS = ("sft", "tools", "steps", "dpo", "kto")
# The last two are identified only by another fragment, which may come later in the run.
FRAGMENTS = ["ada@uni.org", "bob@uni.org", "DB_PASS=Xk9vQ2m77", "/home/jsmith/src", "Xk9vQ2m77", "jsmith"]


def generate_runs(seed):
    """Return two attempts at each of 40 tasks, one passed and one failed, with sensitive values in random parts."""
    rng = random.Random(seed)

    def generate_text():
        return f"Text {rng.getrandbits(32)} {rng.choice(FRAGMENTS) if rng.random() < 0.25 else 'plain'} end"

    def generate_attempt(opening, has_passed):
        messages = list(opening)
        for step in range(rng.randint(0, 3)):
            command = rng.choice(["ls", generate_text()])
            messages.append(logs.reply(generate_text(), generate_text(), **{f"call{step}": command}))
            messages.append(logs.result(f"call{step}", "a.txt" if command == "ls" else generate_text()))
        return {"messages": [*messages, logs.reply(generate_text())], "tools": logs.TOOLS, "ok": has_passed}

    openings = [[{"role": "system", "content": generate_text()}, logs.user(generate_text())] for _ in range(40)]
    return [generate_attempt(opening, has_passed) for opening in openings for has_passed in (True, False)]


def find_placeholders(value):
    return set(re.findall(r"\[[A-Z_]+_\d+\]", json.dumps(value)))


def list_examples(row):
    """Return (context, target) for each target of a published or exported `row`."""
    row = row | row.get("input", {})
    names = ("completion", "chosen", "rejected", "preferred_output", "non_preferred_output")
    if replies := [row[name] for name in names if name in row]:
        return [(row.get("prompt") or row["messages"], reply) for reply in replies]
    turns = row["messages"]
    is_target = row.get("is_target") or [turn["role"] == "assistant" and turn.get("weight", 1) for turn in turns]
    if "label" in row:
        return [(turns[:-1], turns[-1])]
    return [(turns[:index], turn) for index, turn in enumerate(turns) if is_target[index]]


def assert_targets_are_grounded(rows):
    assert all(map(list_examples, rows))
    examples = [example for row in rows for example in list_examples(row)]
    assert [target for context, target in examples if find_placeholders(target) - find_placeholders(context)] == []
    return sum(bool(find_placeholders(target)) for _, target in examples)


@pytest.mark.parametrize("seed", range(2))
def test_no_target_has_a_placeholder_that_its_context_lacks(seed, monkeypatch):
    assert not release_dataset(sources=write_traces(generate_runs(seed), outcome="ok"), validation_share=0).problems
    for config in CONFIGS:
        assert assert_targets_are_grounded(read_dataset_rows(config)) > 0
    if seed:
        monkeypatch.setenv("DISTILL_STUDENT_SYSTEM_PROMPT", "Be brief.")
    for options, configs in {
        (): CONFIGS,
        ("--keep-mask",): CONFIGS,
        ("--openai",): ("sft", "tools", "steps", "dpo"),
        ("--llama-factory",): ("sft", "dpo", "kto"),
    }.items():
        for config in configs:
            assert cli("export", config, "-o", "out.jsonl", *options).exit_code == 0
            assert_targets_are_grounded(read_lines("out.jsonl"))


@pytest.mark.slow
def test_tokenized_export_has_no_placeholder_that_its_context_lacks():
    import trl
    from transformers import AutoTokenizer

    from distill_pipeline_tests.support.tiny_model import SMOL

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    tokenizer.save_pretrained("tokenizer")
    release_dataset(sources=write_traces(generate_runs(0), outcome="ok"), validation_share=0)
    assert cli("export", "tools", "-o", "out.jsonl", "--tokenizer", "tokenizer").exit_code == 0
    target_count = 0
    for line in read_lines("out.jsonl"):
        context = [token for token, label in zip(line["input_ids"], line["labels"], strict=True) if label == -100]
        placeholders = find_placeholders(tokenizer.decode([label for label in line["labels"] if label != -100]))
        assert placeholders <= find_placeholders(tokenizer.decode(context))
        target_count += bool(placeholders)
    assert target_count > 0


def test_curated_table_counts_replies_that_become_context():
    messages = [logs.user("Write a test."), logs.reply("check('ada@acme.org')"), logs.user("Explain.")]
    runs = [
        {"messages": [*messages, logs.reply("It checks ada@acme.org.")]},
        make_chat("Mail ada@acme.org.", "Sent to ada@acme.org."),
        make_chat("Write another test.", "check('ada@acme.org')"),
    ]
    sources = write_traces(runs)

    def get_columns(**settings):
        return build_curated_table(sources=sources, **settings).select("redacted_turns", "reject_reason").rows()

    assert get_columns(redact_emails=False) == get_columns(redact=False) == [(0, None)] * 3
    assert get_columns() == [(1, None), (0, None), (1, "no_target_after_redaction")]
    release_dataset(sources=sources)
    assert [row["is_target"] for row in read_dataset_rows()] == [[False, False, False, True], [False, True]]


def test_corrected_rule_restores_text_in_next_version(monkeypatch):
    sources = write_traces([make_chat("Open /home/settings.", "Opened /home/settings.")])
    with monkeypatch.context() as older_release:
        older_release.setattr(logins, "_can_be_login", lambda name: True)
        for module in ("core.redaction.redactor", "dataset.release.publish", "dataset.release.staging"):
            older_release.setattr(f"distill_pipeline.{module}.compute_code_version", lambda: "older")
        release_dataset(sources=sources)
    assert read_dataset_rows()[0]["messages"][1]["content"] == "Opened /home/[USER_1]."
    assert release_dataset(sources=sources).manifest.version == "v0002"
    assert read_dataset_rows()[0]["messages"][1]["content"] == "Opened /home/settings."
