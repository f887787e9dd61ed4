"""Grade stored attempts again after an edit of the grader, beside the time that it took to make them."""

import json
import sys
from collections import Counter
from urllib.request import urlopen

from benchmarks.agent_speed import AGENT_RUNS, CALLS_PER_TASK, create_project, start_provider
from benchmarks.measure import compile_bytecode, measure_command, print_row

AGENT = """
from smolagents import CodeAgent

def build_agent(model, task):
    return CodeAgent(tools=[], model=model)

def grade(task, answer):
    return {}
"""
LAX, STRICT = "str(answer) == task.expected", "str(answer) == task.expected and int(task.id) % 2 == 0"


def main(tasks: int = 10_000) -> None:
    compile_bytecode()
    directory, seconds = create_project(tasks), []
    with start_provider(delay=0) as address:
        settings = {"tasks": "tasks.csv", "agent": "agent.py", "model_id": "teacher", "api_base": address}
        for label, grader, expected_calls, passes in [
            ("Run", LAX, CALLS_PER_TASK * tasks, tasks),
            ("Graded again", STRICT, 0, tasks // 2),
        ]:
            (directory / "agent.py").write_text(AGENT.format(grader))
            seconds.append(measure_command(AGENT_RUNS, directory, should_sample_memory=False, **settings).seconds)
            calls = len(json.load(urlopen(f"{address}/times")))
            records = json.loads((directory / ".distill/state.json").read_bytes())["records"]
            passed = Counter(record["status"] for record in records.values())["MAPPED"]
            if (calls, passed) != (expected_calls, passes):
                raise SystemExit(f"{label}: {calls} calls and {passed} passes, not {expected_calls} and {passes}.")
            print_row(f"{label}, {tasks:,} attempts", f"{seconds[-1]:.1f} s", f"{calls:,} calls", f"{passed:,} pass")
    print_row("Ratio", f"{seconds[0] / seconds[1]:.1f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
