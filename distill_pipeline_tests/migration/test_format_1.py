"""format-1.tar.xz is a project that format 1 ran for two nights.

It has own runs, of which t5 lost its provider after one call; a source with a pass that only memory/ still knows;
and traces, of which eight open with one of two greetings.
"""

import itertools
import os
import re
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from distill_pipeline.dataset.release.manifest import read_manifest
from distill_pipeline.dataset.release.reading import read_rows
from distill_pipeline.recording import Recorder
from distill_pipeline.training.exports.jsonl import export_jsonl
from distill_pipeline_tests.recording.test_recorder import solve
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    load_hf_dataset,
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
)

DATASETS = Path(".distill/datasets")
FORMATS = ["sft", "kto"]
# Dies, as by kill -9, just before its nth rename.
KILLED_MIGRATION = """
import itertools, os, signal, sys
from pathlib import Path
from distill_pipeline.migration import migrate
from distill_pipeline.core.storage import StateDirectory
renames = itertools.count(1)
sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == {} and os.kill(os.getpid(), signal.SIGKILL))
migrate(StateDirectory(Path(".distill")))
"""


def unpack(directory="."):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(directory, filter="data")


def get_text(row):
    """Format 1 replaced the addresses of example domains, which are kept now."""
    return re.sub(r"a\d@example.org", "[EMAIL_1]", str(row.get("messages") or row["completion"]))


def read_published_rows(version):
    directory = DATASETS / version
    return {
        (config, split, row["source_path"], row["source_line"], get_text(row))
        for config, split in itertools.product(FORMATS, ("train", "validation"))
        for row in read_rows(directory, read_manifest(directory), config, split)
    }


def read_old_files():
    return {path: path.read_bytes() for path in DATASETS.glob("v000[12]/**/*") if path.is_file()}


def test_upgrade_keeps_calls_rows_and_splits(provider):
    unpack()
    before = read_old_files()
    run_agents(provider)
    assert len(provider.paid) == 1  # the second call of t5
    result = release_dataset(formats=FORMATS)
    assert (result.problems, result.manifest.changes.removed) == ({}, {})
    assert result.manifest.changes.added == {"sft": 1, "kto": 1}
    assert read_published_rows("v0002") < read_published_rows("v0003")
    assert "PMC1" in {row["task_id"] for row in read_dataset_rows()}
    assert read_old_files() == before
    assert export_jsonl(DATASETS / "v0001", "sft", "train", Path("old.jsonl")) == len(read_lines("old.jsonl")) > 0


@pytest.mark.parametrize("entry_point", ["pipeline", "recorder"])
def test_every_record_has_every_key(provider, entry_point):
    unpack()
    before = [[turn | {"extra": ""} for turn in line["messages"]] for line in read_lines(RECORDS)]
    run_agents(provider) if entry_point == "pipeline" else solve(provider, Recorder().start_run("new"))
    lines = read_lines(RECORDS)
    assert len({(frozenset(line), frozenset(line["token_usage"]), line["format_version"]) for line in lines}) == 1
    assert load_hf_dataset("json", data_files=str(RECORDS))["train"]["messages"][: len(before)] == before != lines


def test_task_that_was_withdrawn_by_its_old_id_stays_withdrawn():
    unpack()
    greeted = next(row for row in read_dataset_rows() if row["messages"][0]["content"] == "Hello 0")
    release_dataset(formats=FORMATS, withdraw=greeted["task_id"], allow_shrink=True)
    assert [row["messages"][0]["content"] for row in read_dataset_rows() if "Hello" in str(row)] == ["Hello 1"] * 4


def test_kill_at_any_step_of_migration_loses_nothing(project):
    for step in itertools.count(1):
        unpack(project / str(step))
        os.chdir(project / str(step))
        code = subprocess.run([sys.executable, "-c", KILLED_MIGRATION.format(step)]).returncode
        assert not release_dataset(formats=FORMATS).problems
        assert read_published_rows("latest") == read_published_rows("v0002")
        assert {line["format_version"] for line in read_lines(RECORDS)} == {3}
        if code != -signal.SIGKILL:
            break
    assert (code, step > 4) == (0, True)
