"""format-2.tar.xz is a project that format 2 materialized twice.

It has own runs, of which t5 failed after one call; a Tablassert source with a pass that only memory/ still knows; logs
that the judge graded; traces; and reviews of runs of each kind, one of them undone.
"""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import polars as pl
import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.curation.curate import judge_and_curate
from distill_pipeline.dataset.release.manifest import read_manifest
from distill_pipeline.dataset.release.publish import publish_version
from distill_pipeline.dataset.release.reading import read_rows
from distill_pipeline.ingest.update import update_index
from distill_pipeline_tests.support.pipeline import discard_log, run_agents
from distill_pipeline_tests.support.provider import add_in_two_steps
from distill_pipeline_tests.support.reviews import STATE

COMPARED_COLUMNS = ["run_id", "task_id", "reject_reason", "review", "review_note", "split", "status", "judge_score"]
# Upgrades and curates once for each n, in a child process that is killed just before its nth rename.
KILLED_UPGRADES = """
import itertools, os, signal, sys
from distill_pipeline_tests.support.pipeline import build_curated_table
import distill_pipeline.dataset.curation.table
for step in range(1, 100):
    if not (child := os.fork()):
        os.chdir(str(step))
        renames = itertools.count(1)
        sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == step and os.kill(os.getpid(), 9))
        build_curated_table()
        os._exit(0)
    print(os.waitstatus_to_exitcode(status := os.waitpid(child, 0)[1]), flush=True)
    if status != signal.SIGKILL:
        break
"""


@pytest.fixture(autouse=True)
def keep_targets_of_format_2(monkeypatch):
    """Some stored replies introduce an address. Masking them is a change of redaction, and not of the upgrade."""
    monkeypatch.setattr("distill_pipeline.core.redaction.runs._mask_ungrounded_replies", lambda *_: None)


def unpack(directory="."):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(directory, filter="data")


def read_table():
    return pl.read_parquet(STATE.runs).select(COMPARED_COLUMNS).sort("run_id")


def read_version(name):
    directory = STATE.datasets / name
    manifest = read_manifest(directory)
    return sorted(
        str((config, split, row))
        for config, splits in manifest.rows.items()
        for split in splits
        for row in read_rows(directory, manifest, config, split)
    )


def materialize(provider):
    settings = load_settings(provider.settings)
    update_index(settings, discard_log)
    judge_and_curate(settings, discard_log)
    return publish_version(settings, discard_log)


@pytest.mark.parametrize("has_curated_table", [True, False])
def test_upgrade_keeps_every_row_split_review_and_judgement(provider, has_curated_table):
    unpack()
    table = read_table()
    old_files = {path: path.read_bytes() for path in STATE.datasets.rglob("*") if path.is_file()}
    if not has_curated_table:
        shutil.rmtree(STATE.curated)
    release = materialize(provider)
    assert (release.problems, provider.paid) == ({}, [])
    assert read_table().equals(table)
    assert read_version("latest") == read_version("v0002")
    assert not STATE.former_identities.exists()
    assert {path: path.read_bytes() for path in old_files} == old_files


def test_run_keeps_its_id_and_review_if_a_parser_now_reads_it_otherwise(provider):
    unpack()
    table, traces = read_table(), Path("traces.jsonl")
    modified = traces.stat().st_mtime
    traces.write_text(traces.read_text().replace("Answer", "The answer is"))
    os.utime(traces, (modified, modified))
    changes = materialize(provider).manifest.changes
    assert (changes.added, changes.removed, changes.changed.get("sft")) == ({}, {}, 2)
    shutil.rmtree(STATE.cache)
    materialize(provider)
    assert read_table().equals(table)


def test_upgrade_pays_only_for_the_unfinished_run(provider):
    unpack()
    provider.script = lambda request: "Score: 1" if request["model"] == "judge" else add_in_two_steps(request)
    run_agents(provider)
    assert [request["model"] for request, _ in provider.paid] == ["teacher", "judge"]
    changes = materialize(provider).manifest.changes
    assert (changes.added["sft"], changes.removed, changes.changed) == (1, {}, {})


def test_review_waits_for_a_source_that_is_added_after_the_upgrade(provider):
    unpack()
    table = read_table()
    settings = load_settings({"sources": []})
    update_index(settings, discard_log)
    judge_and_curate(settings, discard_log)
    materialize(provider)
    assert read_table().equals(table)


@pytest.mark.slow
def test_kill_at_any_step_of_the_upgrade_loses_nothing(project, provider):
    for step in range(1, 30):
        unpack(project / str(step))
    output = subprocess.run([sys.executable, "-c", KILLED_UPGRADES], capture_output=True, text=True).stdout
    codes = list(map(int, output.split()))
    assert codes == [-signal.SIGKILL] * (len(codes) - 1) + [0] and len(codes) > 8
    unpack()
    table = read_table()
    for step, _ in zip(itertools.count(1), codes, strict=False):
        os.chdir(project / str(step))
        materialize(provider)
        assert (read_table().equals(table), read_version("latest"), provider.paid) == (True, read_version("v0002"), [])
