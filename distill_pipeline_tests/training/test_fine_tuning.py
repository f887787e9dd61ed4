"""The student's directory, its training script, LoRA and checkpoints."""

import json
import multiprocessing
import random
import time
from pathlib import Path

import pytest

from distill_pipeline.core.settings import Settings
from distill_pipeline.training.fine_tuning import (
    compute_settings_hash,
    fine_tune,
    read_training_cost,
    write_training_script,
)
from distill_pipeline_tests.support.pipeline import make_chat, release_dataset, write_lines, write_traces


@pytest.fixture
def manifest():
    return release_dataset(sources=write_traces([make_chat("q", "a")]), formats="sft", validation_share=0).manifest


def write_rows(directory, lengths):
    generator, path = random.Random(0), Path(directory, "rows.jsonl")
    path.parent.mkdir(exist_ok=True)
    sequences = [generator.choices(range(10, 500), k=length) for length in lengths]
    write_lines(path, [{"input_ids": tokens, "labels": tokens} for tokens in sequences])
    return path


def test_settings_hash_ignores_defaults_and_checkpoint_interval():
    def compute_hash(**values):
        return compute_settings_hash(Settings(student_model="m", **values))

    assert compute_hash() == compute_hash(student_seed=42, student_checkpoint_seconds=1) == "d165c14e"
    assert len({compute_hash(), compute_hash(student_seed=1), compute_hash(student_lora_rank=8)}) == 3


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (1000, ["per_device_train_batch_size=2,", "gradient_checkpointing=has_gpu,"]),
        (4097, ["per_device_train_batch_size=1,", "gradient_checkpointing=True,", "max_length=4097,"]),
    ],
)
def test_long_rows_train_one_at_a_time_with_gradient_checkpointing(manifest, length, expected):
    script = write_training_script(Settings(student_model="m"), manifest, write_rows("student", [10, length]))
    assert [option for option in expected if option not in script.read_text()] == []


def test_checkpoint_directory_depends_on_rows(manifest):
    first, second = (
        write_training_script(Settings(student_model="m"), manifest, write_rows("student", lengths)).read_text()
        for lengths in ([10, 20], [11, 20])
    )
    assert first != second


@pytest.mark.slow
def test_killed_lora_training_resumes_to_same_merged_weights(manifest, capfd):
    from safetensors.torch import load_file

    from distill_pipeline.models.local.provider import LocalProvider
    from distill_pipeline_tests.support.tiny_model import save_tiny_model

    values = {"student_model": save_tiny_model("tiny"), "student_lora_rank": 4, "student_steps": 24}
    lengths = range(4, 12)
    fine_tune(Settings(**values), manifest, write_rows("uninterrupted", lengths))

    arguments = (Settings(**values, student_checkpoint_seconds=0), manifest, write_rows("resumed", lengths))
    parent = multiprocessing.get_context("spawn").Process(target=fine_tune, args=arguments)
    parent.start()
    while not (markers := list(Path("resumed").glob("checkpoints.tmp/*/checkpoint-*/elapsed_seconds"))):
        assert parent.is_alive()
        time.sleep(0.01)
    parent.kill()
    parent.join()
    incomplete_checkpoint = markers[0].parent.with_name("checkpoint-1000")
    incomplete_checkpoint.mkdir()
    fine_tune(*arguments)
    output = capfd.readouterr().err
    assert "The parent process has exited" in output and "Resuming from checkpoint-" in output

    base, expected, actual = (
        load_file(f"{directory}/model.safetensors") for directory in ("tiny", "uninterrupted/model", "resumed/model")
    )
    assert actual.keys() == base.keys()
    assert [name for name in base if not actual[name].equal(expected[name])] == []
    assert {name for name in base if not actual[name].equal(base[name])} == {name for name in base if "_proj" in name}
    assert read_training_cost(Path("resumed")).token_count == 12 * sum(lengths)
    assert json.loads(Path("resumed/adapter/adapter_config.json").read_text())["r"] == 4
    assert not list(Path("resumed").glob("*.tmp")) and not list(Path("resumed/model").glob("adapter*"))
    LocalProvider("resumed/model")


@pytest.mark.slow
def test_student_seed_changes_order_of_rows(manifest):
    from distill_pipeline_tests.support.tiny_model import save_tiny_model

    values = {"student_model": save_tiny_model("tiny"), "student_steps": 1}
    lengths = [2**exponent for exponent in range(1, 9)]  # the token count of a step identifies its rows
    for seed in (1, 2):
        fine_tune(Settings(**values, student_seed=seed), manifest, write_rows(f"seed-{seed}", lengths))
    assert read_training_cost(Path("seed-1")).token_count != read_training_cost(Path("seed-2")).token_count
