import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from datasets import load_from_disk

from distill_pipeline.cli import main
from distill_pipeline.dataset.release import raw_export
from distill_pipeline.tasks import SAMPLE_DIRECTORY
from distill_pipeline_tests.ingest.test_traces import SHAPES
from distill_pipeline_tests.support.mapper_script import read_the_observation
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    make_chat,
    read_lines,
    read_task_statuses,
    release_dataset,
    write_traces,
)
from distill_pipeline_tests.support.tablassert import TablassertDirectory


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("flag", "local"),
    [("-d", f"PMC5={SAMPLE_DIRECTORY}/articles/sample-gwas"), ("-dt", SAMPLE_DIRECTORY / "articles/sample-gwas")],
)
def test_agent_records_only_with_the_flag(provider, flag, local):
    provider.script = read_the_observation
    command = ["agent", "PMC5", "--local", local, "--vocabulary", SAMPLE_DIRECTORY / "vocabulary.tsv"]
    command += ["--model-id", "teacher", "--api-base", provider.url, "--max-steps", 3, "--map-threshold", 0.5]
    assert cli(*command).exit_code == 0
    assert (read_task_statuses(), RECORDS.exists()) == ({"PMC5": "MAPPED"}, False)
    assert cli(*command, flag).exit_code == 0
    assert [record["pmc_id"] for record in read_lines(RECORDS)] == ["PMC5", "PMC5"]


def test_agent_takes_tablassert_short_flags(provider):
    provider.script = read_the_observation
    command = [
        "agent",
        "PMC5",
        "-l",
        SAMPLE_DIRECTORY / "articles/sample-gwas",
        "--vocabulary",
        SAMPLE_DIRECTORY / "vocabulary.tsv",
        "-d",
    ]
    command += ["-m", "teacher", "-ab", provider.url, "-ak", "a-key", "-b", "openai", "-ms", 3, "-mt", 0.5]
    assert cli(*command, "-sd", ".distill", "--judge-threshold", 0.9, "-mr", 50).exit_code == 0
    assert (read_task_statuses(), provider.paid) == ({"PMC5": "SKIPPED"}, [])
    assert cli(*command, "-mr", 8).exit_code == 0
    assert (read_task_statuses(), provider.keys) == ({"PMC5": "MAPPED"}, {"Bearer a-key"})


def test_unknown_task_is_an_error():
    result = cli("agent", "nope")
    assert (result.exit_code, "There is no task 'nope'" in result.output) == (1, True)


def test_distill_export(monkeypatch):
    monkeypatch.setattr(raw_export, "SHARD_BYTES", 1000)
    source = TablassertDirectory()
    source.invoke([("PMC1", "passes", 2)], schema=1)
    source.invoke([("PMC2", "low", 1)], schema=2)
    with source.records.open("a") as file:
        file.write("torn\n")
    for _ in range(2):
        assert "line 6: not JSON" in cli("distill-export", "-dd", "source/distill", "-o", "out").output
    exported = load_from_disk("out")
    assert exported["purpose"][:] == ["agent", "agent", "judge", "agent", "reflexion"]
    assert exported["source_line"][:] == [1, 2, 3, 4, 5]
    assert [turn["role"] for turn in exported[1]["messages"]] == ["system", "user", "assistant", "user", "assistant"]
    assert exported[1]["messages"][1]["content"] == "New task:\nMap PMC1."
    assert cli("distill-export", "-dd", "source/distill", "-o", "source").exit_code == 2


def test_distill_export_without_records():
    result = cli("distill-export", "--distill-dir", "nowhere", "--out", "out")
    assert (result.exit_code, "There are no records" in result.output, Path("out").exists()) == (2, True, False)


@pytest.mark.slow
def test_versions_diff_show_and_prune():
    values = [make_chat(f"question {n}", f"answer {n}\x1b[2J", task_id=f"t{n}") for n in range(6)]
    release_dataset(sources=write_traces(values[:5]), formats="sft")
    values[1] = make_chat("question 1", "corrected", task_id="t1")
    release_dataset(sources=write_traces(values), formats="sft", withdraw="t0", allow_shrink=True)

    assert [line[:5] for line in cli("versions").output.splitlines()[:2]] == ["v0001", "v0002"]
    assert sorted(line.strip() for line in cli("diff", "1", "latest").output.splitlines()[:3]) == [
        "1 removed in sft: it is gone from its source",
        "1 removed in sft: withdrawn",
        "2 added in sft: new run, or newly kept (settings changed: withdrawn_tasks)",
    ]
    output = cli("show", "t0").output
    assert all(text in output for text in ("rejected as withdrawn", "traces.jsonl, line 1", "answer 0\ufffd[2J"))
    assert "corrected" in cli("show", "t1").output
    assert cli("prune", "--keep", 1).output == "Deleted: v0001\n"
    assert "has no version '1'" in cli("diff", "1", "2").output


def test_export_in_openai_format():
    release_dataset(sources=write_traces([SHAPES["openai"]]))
    for config in ("tools", "steps"):
        assert cli("export", config, "-o", f"{config}.jsonl", "--openai").exit_code == 0
    assert read_lines("tools.jsonl") == [SHAPES["openai"] | {"messages": SHAPES["openai"]["messages"][:4]}]
    assert [turn.get("weight") for turn in read_lines("steps.jsonl")[1]["messages"]] == [None, None, 0, None, None]
    assert "has no train rows of 'dpo'" in cli("export", "dpo", "-o", "x").output


def test_export_in_llama_factory_format():
    release_dataset(
        sources=write_traces([make_chat("q", "good", ok=True), make_chat("q", "bad", ok=False)], outcome="ok")
    )
    for config in ("sft", "dpo", "kto"):
        assert cli("export", config, "-o", f"data/{config}.jsonl", "--llama-factory").exit_code == 0
    question, good = make_chat("q", "good")["messages"]
    assert read_lines("data/dpo.jsonl") == [
        {"messages": [question], "chosen": good, "rejected": good | {"content": "bad"}}
    ]
    assert read_lines("data/kto.jsonl") == [make_chat("q", "good", label=True), make_chat("q", "bad", label=False)]
    entries = json.loads(Path("data/dataset_info.json").read_text())
    assert {name: entry["ranking"] for name, entry in entries.items()} == {"sft": False, "dpo": True, "kto": False}
    assert cli("export", "-o", "x", "--llama-factory", "--openai").exit_code == 2
