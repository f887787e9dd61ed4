"""Agent throughput beside smolagents on threads, and the cost per task as the number of tasks grows."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import msgspec
from msgspec.structs import replace

from benchmarks.dataset_speed import recreate_directory
from benchmarks.measure import BIN, MATERIALIZE, WORK, compile_bytecode, measure_command, print_row
from distill_pipeline.core.outcomes import MAPPED, Answer, GradeBasis
from distill_pipeline.core.settings import load_settings
from distill_pipeline.rollout.planning.planner import AttemptPlanner

AGENT_RUNS = [*MATERIALIZE[:4], "agent_runs", *MATERIALIZE[5:]]
CALLS_PER_TASK, TASKS_PER_SLOT = 3, 8


@contextmanager
def start_provider(delay: float) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", "benchmarks.slow_provider", str(port), str(delay)]) as process:
        time.sleep(2)
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def create_project(count: int) -> Path:
    directory = recreate_directory(WORK / "agents")
    (directory / "tasks.csv").write_text(
        "id,prompt,expected\n" + "".join(f"{n},Question {n},42\n" for n in range(count))
    )
    return directory


def measure_call_rate(address: str, calls: int, delay: float) -> float:
    """Return the calls per second from the first request to the last reply, by the provider's clock."""
    times = json.load(urlopen(f"{address}/times"))
    if len(times) != calls:
        raise SystemExit(f"The provider answered {len(times)} calls, not {calls}.")
    return calls / (times[-1] - times[0] + delay)


def write_passed_outcomes(directory: Path, teacher: dict[str, str]) -> None:
    """Write a passed attempt for each task, as a run would have."""
    settings = load_settings(teacher | {"tasks": str(directory / "tasks.csv"), "state_dir": directory / ".distill"})
    outcomes = []
    for job in AttemptPlanner(settings).take_all_jobs():
        attempt = replace(job.outcome.attempt, columns_read={}, answer=Answer("42", "42"), tokens=(7200, 60))
        grade = {"run_status": MAPPED, "grading": GradeBasis(job.state.grading_key), "answer": "42", "score": 1.0}
        outcomes.append(replace(job.outcome, attempt=attempt, grader_version=job.state.versions.grader, **grade))
    (directory / ".distill/distill").mkdir(parents=True)
    (directory / ".distill/distill/outcomes.ndjson").write_bytes(msgspec.json.Encoder().encode_lines(outcomes))


def main() -> None:
    compile_bytecode()
    with start_provider(delay=1) as address:
        teacher = {"tasks": "tasks.csv", "model_id": "teacher", "api_base": address}
        for concurrency in (64, 256):
            tasks = TASKS_PER_SLOT * concurrency
            directory = create_project(tasks)
            our_cost = measure_command(
                AGENT_RUNS, directory, should_sample_memory=False, concurrency=concurrency, **teacher
            )
            ours = measure_call_rate(address, CALLS_PER_TASK * tasks, 1)
            their_cost = measure_command(
                [sys.executable, "-m", "benchmarks.plain_threads", address, tasks, concurrency], directory
            )
            theirs = measure_call_rate(address, CALLS_PER_TASK * tasks, 1)
            whole = f"whole process {our_cost.seconds:.1f} s against {their_cost.seconds:.1f} s"
            print_row(
                f"Concurrency {concurrency}",
                f"{ours:.0f} calls/s",
                f"{theirs:.0f} calls/s",
                f"{ours / theirs:.2f}x",
                whole,
            )

    with start_provider(delay=0) as address:
        teacher["api_base"] = address
        for tasks in (1_000, 10_000):
            measure_command(AGENT_RUNS, create_project(tasks), should_sample_memory=False, **teacher)
            per_task = 1000 * CALLS_PER_TASK / measure_call_rate(address, CALLS_PER_TASK * tasks, 0)
            print_row(f"{tasks:,} tasks, instant provider", f"{per_task:.1f} ms a task")

        directory = create_project(100_000)
        write_passed_outcomes(directory, teacher)
        measure_command([BIN / "distill-pipeline", "agent", "--distill"], directory, **teacher)  # writes state.json
        print_row("100,000 finished tasks, nothing to do", measure_command(AGENT_RUNS, directory, **teacher))


if __name__ == "__main__":
    main()
