"""Run TRL's trainers on the published configs, with no column mapping."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from distill_pipeline.dataset.release.card import EXAMPLE_STUDENT
from distill_pipeline.orchestration import build_definitions
from distill_pipeline_tests.ingest.test_traces import SHAPES
from distill_pipeline_tests.support import logs, stockroom
from distill_pipeline_tests.support.pipeline import (
    BIN,
    REPO,
    load_hf_dataset,
    make_tool_call,
    materialize,
    read_dataset_rows,
    release_dataset,
    write_tasks,
    write_traces,
)
from distill_pipeline_tests.support.tablassert import TablassertDirectory
from distill_pipeline_tests.support.tiny_model import save_tiny_model

pytestmark = pytest.mark.slow
LATEST = ".distill/datasets/latest"


@pytest.fixture
def dataset():
    source = TablassertDirectory()
    source.invoke([(f"PMC{n}", ending, 2) for n in range(3) for ending in ("low", "passes")], schema=2)
    release_dataset(sources=["source", *write_traces([SHAPES["openai"]])], validation_share=0)


def read_chat_template(name):
    import trl

    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def decode_labels(trainer):
    """Return the decoded labels of each training row."""
    batches = (trainer.data_collator([row]) for row in trainer.train_dataset)
    return [trainer.processing_class.decode(batch["labels"][batch["labels"] != -100]) for batch in batches]


def run_card_snippet(model):
    snippet = re.search(r"```python\n(.*?)```", Path(LATEST, "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(snippet.replace(EXAMPLE_STUDENT, model), names)
    return names["trainer"]


@pytest.mark.parametrize(("config", "chat_template"), [("sft", None), ("tools", "qwen3")])
def test_reasoning_agent_rows_have_loss_on_targets_only(provider, config, chat_template):
    provider.script = stockroom.script
    Path("tasks.csv").write_text(stockroom.TASKS.format(stream=False))
    result = materialize(tasks="tasks.csv", agent=stockroom.__file__, formats=config, **provider.settings)
    assert result.returncode == 0, result.stderr
    (text,) = decode_labels(
        run_card_snippet(save_tiny_model("tiny", chat_template and read_chat_template(chat_template)))
    )

    def format_call(name, **arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    assert [turn_text.strip() for turn_text in text.split("<|im_end|>")] == [
        f"<think>\nSECOND It is bolt.\n</think>\n\n{format_call('stock', part='bolt')}\n"
        f"{format_call('stock', part='nut')}",
        f"<think>\nTHIRD I add them.\n</think>\n\n{format_call('final_answer', answer='912')}",
        "",
    ]


@pytest.mark.parametrize("config", ["sft", "tools"])
def test_card_snippet_raises_if_chat_template_drops_earlier_reasoning(config):
    messages = [logs.user("q1"), logs.reply("a1", "First thought.", first="ls"), logs.result("first", "a.txt")]
    messages += [logs.reply("a2", "Second thought."), logs.user("q2"), logs.reply("a3", "Third thought.")]
    release_dataset(sources=write_traces(logs.chat("run", messages)), formats=config, validation_share=0)
    with pytest.raises(ValueError, match="drops reasoning"):
        run_card_snippet(save_tiny_model("tiny", read_chat_template("nemotron_3_nano")))


def test_card_snippet_labels_teacher_replies_only(dataset):
    trainer = run_card_snippet(save_tiny_model("tiny"))
    assert trainer.state.global_step > 0
    assert Path("student/model.safetensors").exists()
    for text, row in zip(decode_labels(trainer), load_hf_dataset(LATEST, split="train"), strict=True):
        replies = [turn["content"] for turn in row["messages"] if turn["role"] == "assistant"]
        assert [turn_text.strip() for turn_text in text.split("<|im_end|>")] == [*replies, ""]


@pytest.mark.parametrize(("kind", "config"), [("SFT", "steps"), ("SFT", "tools"), ("DPO", "dpo"), ("KTO", "kto")])
def test_trainer_runs_on_config(dataset, kind, config):
    import trl

    model = save_tiny_model("tiny", read_chat_template("qwen2_5") if config == "tools" else None)
    options = {"assistant_only_loss": True} if config == "tools" else {}
    arguments = getattr(trl, f"{kind}Config")(
        "out", max_steps=2, per_device_train_batch_size=2, use_cpu=True, **options
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model, args=arguments, train_dataset=load_hf_dataset(LATEST, config, split="train")
    )
    assert trainer.train().training_loss > 0
    if config == "tools":
        assert '{"name": "weigh", "arguments": {"kg": 0.7}}' in decode_labels(trainer)[0]
    if config == "steps":
        targets = [row["completion"][0]["content"] for row in load_hf_dataset(LATEST, config, split="train")]
        assert [text.strip().removesuffix("<|im_end|>") for text in decode_labels(trainer)] == targets


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_nothink", "llama3", "llama3_1", "gemma3"])
def test_sft_renders_with_no_text_lost(dataset, name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(EXAMPLE_STUDENT)
    for row in read_dataset_rows():
        text = tokenizer.apply_chat_template(row["messages"], chat_template=read_chat_template(name), tokenize=False)
        assert [turn for turn in row["messages"] if turn["content"].strip() not in text] == []


def load_with_datasets_4_3(arguments):
    program = f"import datasets, json; print(json.dumps(datasets.load_dataset({arguments})['train'].to_list()))"
    # That release does not run on Python 3.14.
    isolated = [BIN / "uv", "run", "--quiet", "--no-project", "--isolated", "--python", ">=3.11,<3.14"]
    return json.loads(subprocess.check_output([*isolated, "--with", "datasets==4.3.0", "python", "-c", program]))


def test_sft_loads_with_datasets_4_3(dataset):
    assert load_with_datasets_4_3(f"{LATEST!r}, 'sft'") == read_dataset_rows()


def test_tools_export_gains_no_keys_with_datasets_4_3():
    arguments = [{"a": 0.7}, {"b": "x", "c": None}, {"a": [1, "two"]}]
    schemas = [
        [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]
        for properties in arguments
    ]
    values = [
        {
            "messages": [
                {"role": "user", "content": "q"},
                {"role": "assistant", "tool_calls": [make_tool_call(1, "f", call_arguments)]},
            ]
        }
        | {"tools": tools}
        for call_arguments, tools in zip(arguments, schemas, strict=True)
    ]
    release_dataset(sources=write_traces(values), validation_share=0)
    subprocess.run([BIN / "distill-pipeline", "export", "tools", "-o", "out.jsonl"], check=True)
    loaded = load_with_datasets_4_3("'json', data_files='out.jsonl'")
    actual = [(row["messages"][-1]["tool_calls"][0]["function"]["arguments"], row["tools"]) for row in loaded]
    assert sorted(([*map(json.loads, pair)] for pair in actual), key=str) == sorted(
        map(list, zip(arguments, schemas, strict=True)), key=str
    )


def test_student_assets_train_and_evaluate(provider):
    write_tasks(8)
    Path("agent.py").write_text((REPO / "distill_pipeline/cli/starter/agent.py").read_text())
    student = {"student_model": save_tiny_model("tiny"), "student_steps": 3, "max_tokens": 8, "max_steps": 2}
    defs = build_definitions(tasks="tasks.csv", agent="agent.py", validation_share=0.4, **student, **provider.settings)
    result = defs.resolve_job_def("refresh_dataset").execute_in_process()
    metadata = result.asset_materializations_for_node("student_evaluation")[0].metadata
    assert (metadata["student_pass_rate"].value, metadata["teacher_pass_rate"].value) == (0, 1)
    (weights,) = Path(".distill/students").glob("v0001-*/model/model.safetensors")
    assert weights.read_bytes() != Path("tiny/model.safetensors").read_bytes()
    assert len(provider.paid) == 16

    write_tasks(12)
    Path("test.csv").write_text("id,prompt,expected\nx,Add 70 and 1.,71\ny,Add 80 and 1.,0")
    run_config = {"resources": {"settings": {"config": {"test_tasks": "test.csv"}}}}
    result = defs.resolve_job_def("refresh_dataset").execute_in_process(run_config=run_config)
    metadata = result.asset_materializations_for_node("student_evaluation")[0].metadata
    assert [metadata[f"{agent_name}_pass_rate"].value for agent_name in ("student", "previous_student", "teacher")] == [
        0,
        0,
        0.5,
    ]
    assert len(provider.paid) == 2 * (12 + 2)
    assert metadata["lead_over_best_student"].value == 0
    assert Path(".distill/students/best/model").resolve().parent.name.startswith("v0002-")
