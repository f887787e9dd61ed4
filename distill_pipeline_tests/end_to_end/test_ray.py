"""A real Ray cluster of a head and two workers with a disk each, in namespaces that have only loopback."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from distill_pipeline.core.remote import fetch_state
from distill_pipeline.core.settings import load_settings
from distill_pipeline_tests.end_to_end.test_faults import assert_state_is_complete, build_reference_dataset, wait_until
from distill_pipeline_tests.support.object_store import BUCKET, S3Server
from distill_pipeline_tests.support.pipeline import BIN, MATERIALIZE, REPO, build_environment
from distill_pipeline_tests.support.provider import Provider, add_in_two_steps

pytestmark = pytest.mark.slow
TASKS, CONCURRENCY = 60, 4


def test_ray_gives_same_dataset_after_worker_failure():
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    program = f"from {__name__} import run_cluster_scenario; run_cluster_scenario()"
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        variables = os.environ | {"PYTHONPATH": str(REPO), "HOME": str(Path.cwd()), "RAY_TMPDIR": ray_directory}
        result = subprocess.run([*isolated, sys.executable, "-c", program], env=variables, timeout=600)
    assert result.returncode == 0


def start_node(disk, *options):
    """Return the node's raylet. Nodes start one at a time: on one machine they race for sockets otherwise."""
    before = set(psutil.pids())
    node_options = ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000", "--disable-usage-stats"]
    command, variables = [BIN / "ray", "start", *options, *node_options], build_environment(state_dir=disk)
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
    return next(
        process for process in psutil.process_iter() if process.pid not in before and process.name() == "raylet"
    )


def run_cluster_scenario():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    Path("ray_bootstrap_config.yaml").write_text("{}")  # without it, a head asks cloud metadata addresses
    Path("home").mkdir()
    with Provider() as provider, S3Server(Path("s3")) as server:
        expected = build_reference_dataset(provider, TASKS)
        in_flight, peaks = [], []

        def reply_slowly(request):
            in_flight.append(1)
            peaks.append(len(in_flight))
            time.sleep(0.4)
            in_flight.pop()
            return add_in_two_steps(request)

        provider.script = reply_slowly
        address = "http://127.0.0.1:8265"
        os.environ.update(
            build_environment(tasks="tasks.csv", concurrency=CONCURRENCY, ray_address=address, **provider.settings)
        )
        os.environ.update(
            server.environment,
            DISTILL_STATE_URL=f"s3://{BUCKET}/ray",
            DISTILL_LEASE_SECONDS="16",
            DAGSTER_HOME=str(Path("home").absolute()),
            PATH=f"{BIN}:{os.environ['PATH']}",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=os.urandom(32).hex(),
            DAGSTER_STEP_DELEGATING_EXECUTOR_SLEEP_SECONDS="0.2",
        )
        start_node("head", "--head", "--port=6379", "--num-cpus=0")
        wait_until(lambda: any(socket.laddr.port == 8265 for socket in psutil.net_connections()))
        workers = [
            start_node(
                f"worker{number}",
                "--address=127.0.0.1:6379",
                "--num-cpus=1",
                f"--dashboard-agent-listen-port={52400 + number}",
            )
            for number in range(2)
        ]

        job = subprocess.Popen(MATERIALIZE)
        wait_until(lambda: max(peaks, default=0) > CONCURRENCY // 2 or job.poll() is not None, timeout=240)
        assert job.poll() is None  # both shards are calling now
        for process in [workers[0], *workers[0].children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert job.wait() == 1
        assert subprocess.run(MATERIALIZE).returncode == 0

        assert not Path(".distill/distill").exists()
        fetch_state(load_settings(), print)
        assert_state_is_complete(expected, TASKS)
        assert max(peaks) <= CONCURRENCY
        assert len(provider.paid) <= 2 * TASKS + 4 * CONCURRENCY  # the killed node's last two seconds
