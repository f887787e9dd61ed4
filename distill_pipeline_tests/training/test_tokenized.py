"""The tokenized export, against every chat template that TRL ships."""

import copy
import importlib.util
import re
from pathlib import Path

import pytest

from distill_pipeline.core.messages.token_counts import load_tokenizer
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.training.exports.tokenized import NO_LOSS, RowTokenizer
from distill_pipeline_tests.support.pipeline import (
    make_tool_call,
    read_dataset_rows,
    read_lines,
    release_dataset,
    write_traces,
)
from distill_pipeline_tests.support.tiny_model import SMOL
from distill_pipeline_tests.test_cli import cli

pytestmark = pytest.mark.slow
SCHEMA = {"type": "object", "properties": {"part": {"type": "string", "description": "Its name."}}}


def make_conversation(has_reasoning):
    def make_reply(marker, *parts):
        calls = {"tool_calls": [make_tool_call(part, "stock", {"part": part}) for part in parts]} if parts else {}
        return {
            "role": "assistant",
            "content": f"{marker}_TEXT é",
            "reasoning": f"{marker}_THOUGHT" * has_reasoning,
        } | calls

    def make_result(call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    messages = [{"role": "system", "content": "SHOWN_RULES"}, {"role": "user", "content": 'SHOWN_TASK "a"\nb'}]
    messages += [make_reply("FAILED", "FAILED_PART"), make_result("FAILED_PART", "Error: SHOWN_ERROR")]
    messages += [
        make_reply("GOOD1", "GOOD1_A", "GOOD1_B"),
        make_result("GOOD1_A", "SHOWN_A"),
        make_result("GOOD1_B", "SHOWN_B"),
    ]
    messages += [make_reply("GOOD2"), {"role": "user", "content": "SHOWN_MORE"}, make_reply("GOOD3")]
    return {"messages": messages, "tools": [{"name": "stock", "description": "Counts.", "parameters": SCHEMA}]}


def find_markers(tokenizer, lines, column):
    text = " ".join(tokenizer.decode([token for token in line[column] if token != NO_LOSS]) for line in lines)
    return re.findall(r"(?:GOOD\d|FAILED|SHOWN)_[A-Z]+", text)


@pytest.mark.parametrize("has_reasoning", [False, True])
def test_each_template_keeps_targets_and_context_or_raises(has_reasoning):
    release_dataset(sources=write_traces([make_conversation(has_reasoning)]))
    expected = [f"GOOD{n}_{suffix}" for n in "123" for suffix in ["TEXT", *["THOUGHT"] * has_reasoning]]
    tokenizer, refused = copy.copy(load_tokenizer(SMOL)), {}
    templates = sorted(Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    for path in templates:
        tokenizer.chat_template = path.read_text()
        for config in ("sft", "tools"):
            try:
                lines = list(RowTokenizer(tokenizer, print)(read_dataset_rows(config)[0]))
            except ConfigurationError as error:
                refused[path.stem] = str(error)
                continue
            assert sorted(find_markers(tokenizer, lines, "labels")) == sorted([*expected, "GOOD1_A", "GOOD1_B"]), (
                path.stem
            )
            context_markers = {f"SHOWN_{suffix}" for suffix in ("RULES", "TASK", "ERROR", "A", "B", "MORE")}
            assert context_markers | {"FAILED_TEXT", "FAILED_PART"} <= set(
                find_markers(tokenizer, lines[-1:], "input_ids")
            ), path.stem
    print(len(templates), "templates; refused:", refused)
    assert len(refused) < len(templates) / 5 > 20
    assert not {"smollm2", "qwen2_5", "qwen3", "llama3_1", "gemma3", "mistral_7b_v0_3", "gptoss"} & refused.keys()


def test_export_writes_one_line_and_logs_adaptation():
    release_dataset(sources=write_traces([make_conversation(False)]))
    assert "so they are text" in cli("export", "tools", "--tokenizer", SMOL, "-o", "out.jsonl").output
    (line,) = read_lines("out.jsonl")
    labelled_text = load_tokenizer(SMOL).decode([token for token in line["labels"] if token != NO_LOSS])
    assert labelled_text.split("<|im_end|>\n")[1:] == ["GOOD2_TEXT é", "GOOD3_TEXT é", ""]
    assert "tokenize dpo and kto themselves" in cli("export", "kto", "--tokenizer", SMOL, "-o", "out.jsonl").output
