"""Logs that their tool deletes keep their rows, until `forget`."""

import shutil
from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.curation.curate import curate
from distill_pipeline.errors import InputError, StateError
from distill_pipeline.ingest import chunks
from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.logs import reply, user
from distill_pipeline_tests.support.pipeline import read_dataset_rows, release_dataset, write_lines
from distill_pipeline_tests.support.reviews import STATE
from distill_pipeline_tests.test_cli import cli

LOST_ROWS = "no_rows_lost_with_a_file"


def write_log(name, write=logs.claude_code, answer="Done."):
    Path("logs").mkdir(exist_ok=True)
    write_lines(f"logs/{name}.jsonl", write(name, [user(f"Task {name}"), reply("Hm."), user("Go."), reply(answer)]))


def release(allow_shrink=False, **source):
    sources = [{"path": "logs", "all_good": True} | source]
    return release_dataset(sources=sources, formats=["sft"], allow_shrink=allow_shrink)


@pytest.mark.parametrize("write", [logs.claude_code, logs.codex, logs.litellm, logs.otel_genai])
def test_deleted_log_keeps_its_rows_also_without_the_cache(write, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 400)
    for name in "abc":
        write_log(name, write)
    release()
    before = read_dataset_rows()
    Path("logs/a.jsonl").unlink()
    assert not release().is_new
    shutil.rmtree("logs")
    shutil.rmtree(STATE.cache)
    assert (release().warnings, read_dataset_rows()) == ({}, before)
    messages = []
    summary = curate(load_settings({"sources": [{"path": "logs", "all_good": True}]}), messages.append)
    assert summary.kept_from_deleted_files == 3
    assert any("copies of 3 files that no longer exist gave 3 kept runs" in message for message in messages)
    assert STATE.imported.stat().st_mode & 0o077 == 0


def test_existing_file_is_read_as_it_now_is():
    write_log("a")
    release()
    write_log("a", answer="Changed.")
    release()
    Path("logs/a.jsonl").rename("logs/b.jsonl")
    assert release().manifest.counts["runs"] == 1
    assert [(row["source_path"], row["messages"][-1]["content"]) for row in read_dataset_rows()] == [
        ("logs/b.jsonl", "Changed.")
    ]
    assert len(list(STATE.imported.glob("*.zst"))) == 1


@pytest.mark.parametrize(
    ("write", "source", "row_count"),
    [(logs.chat, {}, 4), (logs.chat, {"keep_deleted": True}, 5), (logs.codex, {"keep_deleted": False}, 4)],
)
def test_row_lost_with_its_file_is_a_warning(write, source, row_count):
    for name in "abcde":
        write_log(name, write)
    release(**source)
    Path("logs/a.jsonl").unlink()
    result = release(**source)
    assert (result.problems, len(read_dataset_rows())) == ({}, row_count)
    assert ("1 row of deleted files: logs/a.jsonl" in result.warnings.get(LOST_ROWS, "")) == (row_count == 4)


def test_keep_deleted_applies_to_files_that_were_read_before_it_was_set():
    for name in "ab":
        write_log(name, logs.chat)
    release()
    release(keep_deleted=True)
    Path("logs/a.jsonl").unlink()
    assert release(keep_deleted=True).manifest.row_count == 2


def test_forget_deletes_the_copy_and_its_rows(monkeypatch):
    monkeypatch.setenv("DISTILL_SOURCES", "logs")
    write_log("a", answer="A private answer.")
    write_log("b")
    release()
    assert "still exists" in cli("forget", "logs/a.jsonl").output
    assert "no copy of logs/x.jsonl" in cli("forget", "logs/x.jsonl").output
    Path("logs/a.jsonl").unlink()
    assert cli("forget", Path("logs").absolute()).output == "Forgot logs/a.jsonl\n"
    result = release()
    assert (result.problems, result.warnings, result.manifest.row_count) == ({}, {}, 1)
    assert len(list(STATE.imported.glob("*.zst"))) == 1
    assert not any(b"private answer" in path.read_bytes() for path in STATE.cache.rglob("*.pack"))


def test_damaged_copy_is_written_again_while_the_file_exists_and_is_an_error_afterwards():
    write_log("a")
    release()
    (copy,) = STATE.imported.glob("*.zst")
    content = copy.read_bytes()
    copy.write_bytes(content[:10])
    release()
    assert copy.read_bytes() == content
    copy.unlink()
    Path("logs/a.jsonl").unlink()
    with pytest.raises(StateError, match=r"logs/a\.jsonl was deleted, and its stored copy is missing"):
        release()


def test_missing_source_without_copies_is_an_error():
    with pytest.raises(InputError, match="logs does not exist"):
        release()
