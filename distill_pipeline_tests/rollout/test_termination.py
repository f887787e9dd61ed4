import signal
import subprocess
import sys
import threading
from pathlib import Path

from distill_pipeline.core.settings import load_settings
from distill_pipeline.rollout.batch import run_batch
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    build_curated_table,
    build_environment,
    read_lines,
    write_tasks,
)
from distill_pipeline_tests.support.provider import DROP, add_in_two_steps

AGENT = """
from pathlib import Path
from distill_pipeline.rollout.agents.plain_agent import build_agent

def create_environment(task):
    Path(f"open-{task.id}").touch()
    yield
    Path(f"open-{task.id}").unlink()
"""


def test_totals_count_recorded_calls_and_report_abandoned_ones(provider):
    all_in_flight, is_killed = threading.Barrier(5), threading.Event()

    def script(request):
        if len(provider.paid) < 9:
            return add_in_two_steps(request)
        all_in_flight.wait(60)
        is_killed.wait(60)
        return DROP

    write_tasks(12)
    Path("agent.py").write_text(AGENT)
    provider.script = script
    settings = {"tasks": "tasks.csv", "agent": "agent.py", "concurrency": 4} | provider.settings
    command = [sys.executable, "-c", "from distill_pipeline.cli import main; main()", "agent", "--distill"]
    with subprocess.Popen(command, env=build_environment(**settings), stderr=subprocess.DEVNULL) as process:
        all_in_flight.wait(60)
        process.send_signal(signal.SIGKILL)
    is_killed.set()

    provider.script, lines = add_in_two_steps, []
    summary = run_batch(load_settings(settings), lines.append)
    assert summary.tasks.abandoned_call_count == 4
    assert "A terminated run abandoned 4 calls in flight" in "\n".join(lines)
    assert len(read_lines(RECORDS)) == len(provider.paid) == 24
    assert build_curated_table()["paid_tokens"].sum() == 24 * 110
    assert not list(Path().glob("open-*"))
