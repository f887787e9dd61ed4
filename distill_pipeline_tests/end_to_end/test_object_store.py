"""`state_url` against a real S3-compatible server, with the real CLI and an empty disk for each run."""

import subprocess
import time
from pathlib import Path

import pytest
import requests

from distill_pipeline.core.remote import fetch_state, lease_state
from distill_pipeline.core.settings import load_settings
from distill_pipeline_tests.end_to_end.test_faults import (
    CONCURRENCY,
    assert_state_is_complete,
    build_reference_dataset,
    wait_until,
)
from distill_pipeline_tests.support.object_store import BUCKET, S3Server
from distill_pipeline_tests.support.pipeline import (
    MATERIALIZE,
    build_environment,
    discard_log,
    make_chat,
    read_dataset_rows,
    read_lines,
    release_dataset,
    write_tasks,
    write_traces,
)
from distill_pipeline_tests.support.provider import add_in_two_steps
from distill_pipeline_tests.support.review import follow_link, open_page, press_and_navigate
from distill_pipeline_tests.test_cli import cli

pytestmark = pytest.mark.slow
TASK_COUNT, LEASE_SECONDS = 48, 6


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def server(running_server, monkeypatch, project):
    settings = {"DISTILL_STATE_URL": f"s3://{BUCKET}/{project.name}", "DISTILL_LEASE_SECONDS": str(LEASE_SECONDS)}
    for name, value in (running_server.environment | settings).items():
        monkeypatch.setenv(name, value)
    return running_server


def start_run(provider, disk, command=MATERIALIZE, **settings):
    settings = {"tasks": "tasks.csv", "concurrency": CONCURRENCY, "state_dir": disk, **provider.settings, **settings}
    with Path(f"{disk}.log").open("w") as log:
        return subprocess.Popen(command, env=build_environment(**settings), stdout=log, stderr=log)


def assert_run_exits(process, disk, exit_code=0):
    assert process.wait(timeout=180) == exit_code, Path(f"{disk}.log").read_text()[-3000:]


def count_stored_calls(disk=".distill"):
    fetch_state(load_settings({"state_dir": disk}), discard_log)
    return len(read_lines(f"{disk}/distill/records.ndjson"))


def test_nights_on_empty_disks_survive_kill_outage_and_second_writer(provider, server, project):
    expected = build_reference_dataset(provider, TASK_COUNT)
    tasks = Path("tasks.csv").read_text()
    write_tasks(8, wrong=[0, 7])
    assert_run_exits(start_run(provider, "first"), "first")
    assert count_stored_calls() == len(provider.paid) == 16
    assert (
        requests.get(f"{server.environment['AWS_ENDPOINT_URL']}/{BUCKET}/{project.name}/manifest.json.zst").status_code
        == 403
    )

    Path("tasks.csv").write_text(tasks)
    provider.script = lambda request: time.sleep(0.7) or add_in_two_steps(request)
    process = start_run(provider, "killed")
    wait_until(lambda: len(provider.paid) >= 32)
    process.kill()
    process.wait()
    time.sleep(1)
    lost_count = len(provider.paid) - count_stored_calls()
    assert lost_count <= 3 * CONCURRENCY

    process, paid_count = start_run(provider, "outage"), len(provider.paid)
    wait_until(lambda: len(provider.paid) >= paid_count + 8)
    server.kill()
    assert_run_exits(process, "outage", 1)
    assert "The step was stopped" in Path("outage.log").read_text()
    request_count = len(provider.arrivals)
    assert_run_exits(start_run(provider, "unreachable"), "unreachable", 1)
    assert "cannot be reached" in Path("unreachable.log").read_text()
    assert len(provider.arrivals) == request_count

    server.start()
    missing_count, paid_count = 2 * TASK_COUNT - count_stored_calls(), len(provider.paid)
    assert missing_count > 0
    provider.script = lambda request: time.sleep(0.2) or add_in_two_steps(request)
    for disk, process in [(disk, start_run(provider, disk)) for disk in ("left", "right")]:
        assert_run_exits(process, disk)
    assert "Waiting for it" in Path("left.log").read_text() + Path("right.log").read_text()
    assert len(provider.paid) - paid_count == missing_count

    # The disk of the outage holds calls that the store never got, and that have been repeated since.
    assert_run_exits(start_run(provider, "outage"), "outage")
    assert (count_stored_calls(), len(provider.paid) - paid_count) == (2 * TASK_COUNT, missing_count)
    assert_state_is_complete(expected, TASK_COUNT)


HOST_PROJECT = """
import os
from pathlib import Path

import dagster as dg
from distill_pipeline.orchestration import build_definitions

@dg.asset(ins={"dataset": dg.AssetIn(["a", "hf_dataset"])})
def report(dataset) -> None:
    Path("report.txt").write_text(str(len(dataset.load("sft", split="train"))))

settings = {"state_dir": f"disks/{os.getpid()}", "shards": 2, "validation_share": 0}
defs = dg.Definitions.merge(dg.Definitions([report]), build_definitions("a", **settings))
"""


def test_each_step_runs_on_its_own_disk_and_reviews_come_from_another(provider, server):
    write_tasks(12)
    Path("host.py").write_text(HOST_PROJECT)
    provider.script = lambda request: time.sleep(0.3) or add_in_two_steps(request)
    assert_run_exits(start_run(provider, "host", [*MATERIALIZE[:-2], "-f", "host.py"]), "host")
    assert (Path("report.txt").read_text(), len(provider.paid), count_stored_calls()) == ("12", 24, 24)
    assert len(list(Path("disks").iterdir())) == 8

    assert cli("reject", read_dataset_rows()[0]["run_id"], "--state-dir", "laptop").exit_code == 0
    assert_run_exits(start_run(provider, "next"), "next")
    assert (len(read_dataset_rows("sft", "next")), len(provider.paid)) == (11, 24)


def test_review_page_on_another_disk_uploads_reviews(server):
    def read_stored_reviews():
        fetch_state(settings, discard_log)
        return read_lines(path) if (path := Path("runner/memory/verdicts.ndjson")).exists() else []

    settings = load_settings({"state_dir": "runner"})
    with lease_state(settings, discard_log):
        release_dataset(state_dir="runner", sources=write_traces([make_chat("Question", "Answer")]))
    with open_page() as page:
        follow_link(page, page.locator("a.row"))
        press_and_navigate(page, "r")
        wait_until(read_stored_reviews)
    assert [review["decision"] for review in read_stored_reviews()] == ["rejected"]
