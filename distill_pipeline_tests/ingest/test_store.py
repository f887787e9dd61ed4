"""All formats take one path into the trajectory store, and later stages read only the store."""

import os
import random
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from distill_pipeline.core import parallel
from distill_pipeline.ingest import chunks, scanner
from distill_pipeline.ingest.runs import store_tables
from distill_pipeline.ingest.summary import CONTENT_HASHES
from distill_pipeline_tests.ingest.test_linking import generate_conversation
from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.pipeline import (
    ALL_FORMATS,
    OUTCOMES,
    RECORDS,
    build_curated_table,
    get_reject_reasons,
    make_chat,
    make_tool_call,
    read_dataset_rows,
    release_dataset,
    write_lines,
    write_traces,
)
from distill_pipeline_tests.support.records import build_records
from distill_pipeline_tests.support.reviews import STATE, review_rows
from distill_pipeline_tests.support.tablassert import TablassertDirectory

SOURCES = [{"path": "logs", "all_good": True}]
ORIGIN_COLUMNS = dict.fromkeys(["task_id", "run_id", "source_path", "source_line"])
# Prints the peak memory of a build in MB.
MEASURED_BUILD = """
from pathlib import Path
from distill_pipeline_tests.support.pipeline import release_dataset
release_dataset(sources=[{"path": "traces.jsonl", "all_good": True}], formats=["steps"])
print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024)
"""


def write_own_records(conversations, tools, rng):
    """Interleave the runs' lines, as concurrent attempts do."""
    runs = [build_records(name, messages, tools) for name, messages in conversations.items()]
    pending = [list(records) for records, _ in runs]
    order = rng.sample(range(len(runs)), counts=list(map(len, pending)), k=sum(map(len, pending)))
    RECORDS.parent.mkdir(parents=True)
    write_lines(RECORDS, [pending[index].pop(0) for index in order])
    write_lines(OUTCOMES, [outcome for _, outcome in runs])


def write_logs(conversations, writers):
    Path("logs").mkdir(exist_ok=True)
    for write in writers:
        for name, messages in conversations.items():
            write_lines(f"logs/{write.__name__}-{name}.jsonl", write(f"{write.__name__}-{name}", messages))


@pytest.mark.parametrize("seed", range(4))
def test_every_format_gives_one_content_hash_the_same_rows_and_one_rejection(seed, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 6000)
    rng, has_schemas = random.Random(seed), seed % 2 == 0
    # Session files hold neither the tools' schemas nor always the system prompt.
    writers = [write for write in logs.ALL if (write not in logs.SESSIONS) == has_schemas]
    conversations = {name: generate_conversation(rng, name)[not has_schemas :] for name in "abc"}
    write_own_records(conversations, logs.TOOLS * has_schemas, rng)
    write_logs(conversations, writers)
    copy_count = len(writers) + 1

    release_dataset(sources=SOURCES, keep_duplicates=True)
    hashes = pl.read_parquet(STATE.locations).group_by(CONTENT_HASHES).len()
    assert hashes["len"].to_list() == [copy_count] * 3
    for config in ("sft", "tools", "steps", "kto"):
        rows = [str(row | ORIGIN_COLUMNS) for row in read_dataset_rows(config)]
        assert rows and len(rows) == copy_count * len(set(rows)), config

    assert get_reject_reasons(sources=SOURCES).count(None) == 3
    review_rows("rejected", rng.randrange(3 * copy_count))
    release = release_dataset(sources=SOURCES, allow_shrink=True)
    assert release.manifest.rejected == {"rejected_in_review": copy_count, "duplicate": 2 * (copy_count - 1)}
    assert len(read_dataset_rows()) == 2


def test_worker_processes_give_the_rows_of_one_process(monkeypatch):
    rng = random.Random(0)
    conversations = {name: generate_conversation(rng, name) for name in "abcdef"}
    write_own_records(conversations, logs.TOOLS, rng)
    write_logs({"g": generate_conversation(rng, "g")}, logs.ALL)
    TablassertDirectory().invoke([(f"PMC{number}", "passes", 3) for number in range(6)])
    settings = {"sources": [*SOURCES, "source"], "keep_duplicates": True}
    release_dataset(**settings)
    expected = [read_dataset_rows(config) for config in ALL_FORMATS]

    executor, functions = parallel._get_executor, []

    class RecordingExecutor:
        def map(self, function, jobs):
            functions.append(getattr(function, "func", function).__name__)
            return executor(2).map(function, jobs)

    monkeypatch.setattr(parallel, "_get_executor", lambda _: RecordingExecutor())
    monkeypatch.setattr(parallel, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 8000)
    monkeypatch.setattr(store_tables, "DERIVED_BATCH_BYTES", 20_000)
    STATE.index.unlink()
    release_dataset(**settings)
    assert {"scan_chunks", "_build_rows", "write_shard"} <= set(functions)
    assert [read_dataset_rows(config) for config in ALL_FORMATS] == expected


@pytest.mark.parametrize(
    "change",
    [
        {"keep_reasoning": False, "redact_emails": False, "token_limit": 9999, "near_duplicates": 0.9},
        {"sources": [{"path": "logs", "all_good": True, "model_id": "other", "license": "MIT"}, "source"]},
        {"sources": [{"path": "logs", "outcomes": "outcomes.csv"}, "source"]},
    ],
)
def test_changed_setting_opens_no_raw_file(change, monkeypatch):
    write_logs({"a": generate_conversation(random.Random(1), "a")}, [logs.chat, logs.litellm, logs.codex])
    TablassertDirectory().invoke([("PMC1", "passes", 2)], schema=2)
    Path("outcomes.csv").write_text("file,outcome\ncodex-a.jsonl,pass\n")
    first = release_dataset(sources=[*SOURCES, "source"])
    opened, open_path = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *args, **kw: opened.append(path) or open_path(path, *args, **kw))
    second = release_dataset(**{"sources": [*SOURCES, "source"], "allow_shrink": True} | change)
    assert second.manifest.content_hash != first.manifest.content_hash
    assert opened and [path for path in opened if {"logs", "source"} & set(path.parts)] == []


def test_appended_lines_are_the_only_ones_parsed_again(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    source = TablassertDirectory()
    source.invoke([(f"PMC{number}", "passes", 3) for number in range(4)])
    build_curated_table(sources="source")
    size, starts, scan = source.records.stat().st_size, [], scanner._ChunkScanner.scan
    monkeypatch.setattr(scanner._ChunkScanner, "scan", lambda own, *a: starts.append(own._job.start) or scan(own, *a))
    source.invoke([("PMC9", "passes", 2)])
    assert get_reject_reasons(sources="source") == [None] * 5
    assert min(starts) == size


def test_store_holds_repeated_messages_once_and_is_private():
    steps = [turn for index in range(40) for turn in (logs.user(f"{index} " * 500), logs.reply(f"Reply {index}"))]
    write_own_records({"a": steps}, [], random.Random(0))
    build_curated_table()
    assert sum(path.stat().st_size for path in STATE.trajectories.glob("*.pack")) < RECORDS.stat().st_size / 15
    assert {path.stat().st_mode & 0o077 for path in [STATE.trajectories, *STATE.trajectories.iterdir()]} == {0}


def test_integer_beyond_64_bits_survives_the_store():
    reply = {"role": "assistant", "content": "", "tool_calls": [make_tool_call(1, "f", {"n": 2**70})]}
    release_dataset(sources=write_traces([[logs.user("q"), reply]]))
    assert str(2**70) in read_dataset_rows()[0]["messages"][1]["content"]


def test_store_of_other_code_is_discarded():
    write_logs({"a": generate_conversation(random.Random(1), "a")}, [logs.litellm])
    build_curated_table(sources=SOURCES)
    pl.DataFrame({"key": ["of another schema"]}).write_parquet(STATE.trajectories / "threads" / "rows.parquet")
    STATE.index.write_bytes(STATE.index.read_bytes().replace(b'"code_version":"', b'"code_version":"other'))
    assert get_reject_reasons(sources=SOURCES) == [None]


def test_missing_pack_is_parsed_again():
    sources = write_traces([make_chat("q", "a")])
    release_dataset(sources=sources)
    for path in STATE.trajectories.glob("*.pack"):
        path.unlink()
    assert release_dataset(sources=sources, formats=["steps"]).manifest.row_count == 1


@pytest.mark.slow
def test_steps_of_a_long_conversation_take_bounded_memory():
    turns = [turn for index in range(1000) for turn in (logs.user(f"{index} " * 110), logs.reply(f"{index} " * 110))]
    write_traces([turns])
    build = subprocess.run([sys.executable, "-c", MEASURED_BUILD], capture_output=True, text=True, env=os.environ)
    assert int(build.stdout) < 400, build.stderr
