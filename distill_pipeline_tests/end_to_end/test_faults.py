"""Kills, interrupts, a full disk and concurrent runs, with the real CLI."""

import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from distill_pipeline_tests.support.pipeline import (
    MATERIALIZE,
    OUTCOMES,
    RECORDS,
    build_environment,
    get_dataset_content,
    materialize,
    read_lines,
    release_dataset,
    run_agents,
    write_tasks,
)
from distill_pipeline_tests.support.provider import DROP, add_in_two_steps

pytestmark = pytest.mark.slow
CONCURRENCY = 4


def start_materialization(provider, log, **options):
    settings = build_environment(tasks="tasks.csv", concurrency=CONCURRENCY, max_retries=20, **provider.settings)
    with Path(log).open("w") as output:
        return subprocess.Popen(MATERIALIZE, env=settings, stdout=output, stderr=output, **options)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def list_orphan_processes():
    working_directory = str(Path.cwd())
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == working_directory and p.pid != os.getpid()]


def build_reference_dataset(provider, count):
    write_tasks(count, wrong=range(0, count, 7))
    run_agents(provider, state_dir="reference")
    release_dataset(state_dir="reference")
    provider.paid.clear()
    return get_dataset_content("reference")


def assert_state_is_complete(expected, count):
    assert get_dataset_content(".distill") == expected
    assert (
        len({(line["run_id"], line["call_index"]) for line in read_lines(RECORDS)})
        == len(read_lines(RECORDS))
        == 2 * count
    )
    assert len([line for line in read_lines(OUTCOMES) if line["run_status"] != "FAILED"]) == count


def test_kills_and_provider_faults_leave_dataset_unchanged(provider):
    count, rng = 80, random.Random(0)
    expected = build_reference_dataset(provider, count)
    faults = [(429, {}, {"Retry-After": "0.05"}), (500, {}, {}), DROP]
    provider.script = lambda request: (
        time.sleep(0.03) or (rng.choice(faults) if rng.random() < 0.1 else add_in_two_steps(request))
    )

    for kill in range(9):
        process, before = start_materialization(provider, "log"), len(provider.paid)
        if kill < 5:  # among the calls
            target = before + rng.randint(1, 25)
            wait_until(
                lambda target=target, process=process: len(provider.paid) >= target or process.poll() is not None
            )
        else:  # in each later step
            step = ["finish", "raw_records", "curated_table", "hf_dataset"][kill - 5]
            wait_until(lambda step=step: f"{step} - STEP_START" in Path("log").read_text())
        time.sleep(rng.random() * (0.05 if kill < 5 else 0.3))
        process.send_signal(signal.SIGINT if kill % 7 == 3 else signal.SIGKILL)
        process.wait()
        wait_until(lambda: not list_orphan_processes(), timeout=10)
        if Path(".distill/datasets/latest").exists():
            assert get_dataset_content(".distill") == expected

    assert start_materialization(provider, "log").wait() == 0
    assert_state_is_complete(expected, count)
    print(f"{len(provider.paid) - 2 * count} of {2 * count} calls were paid again")
    assert len(provider.paid) - 2 * count <= 5 * CONCURRENCY


def test_full_disk_loses_no_call(provider):
    expected = build_reference_dataset(provider, 40)
    # Writes past this size fail as they do on a full disk. Dagster's own files stay below it.
    limit = (500_000, 500_000)
    settings = build_environment(tasks="tasks.csv", concurrency=CONCURRENCY, **provider.settings)
    command = [Path(MATERIALIZE[0]).with_name("distill-pipeline"), "agent", "--distill"]
    result = subprocess.run(
        command,
        env=settings,
        text=True,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )
    assert (result.returncode, "could not be recorded" in result.stderr) == (1, True)
    assert materialize(tasks="tasks.csv", **provider.settings).returncode == 0
    assert_state_is_complete(expected, 40)
    assert len(provider.paid) <= 80 + 2 * CONCURRENCY


def test_concurrent_runs_request_each_call_once(provider):
    expected = build_reference_dataset(provider, 40)
    provider.script = lambda request: time.sleep(0.1) or add_in_two_steps(request)
    processes = [start_materialization(provider, log) for log in ("first", "second")]
    assert [process.wait() for process in processes] == [0, 0]
    assert_state_is_complete(expected, 40)
    assert len(provider.paid) == 80
    assert "Waiting for it" in Path("first").read_text() + Path("second").read_text()
