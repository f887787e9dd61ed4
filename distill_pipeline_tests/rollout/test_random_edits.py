"""Random edits and faults through the real pipeline, beside a model of what the dataset should hold.

For more edits: python -m distill_pipeline_tests.rollout.test_random_edits SEED ROUNDS, in an empty directory.
"""

import csv
import itertools
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from distill_pipeline_tests.support.pipeline import build_environment, read_dataset_rows, release_dataset, run_agents
from distill_pipeline_tests.support.provider import DROP, Provider, code, step_of, text

AGENT = '''
import json, os
from functools import cache
from pathlib import Path
from smolagents import CodeAgent, tool
import checks

@cache
def get_shared_log():
    return []

def create_environment(task):
    yield []

def build_agent(model, task, context):
    @tool
    def add(a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: The other.
        """
        if Path("tools-are-down").exists():
            raise ConnectionError("no route to the adder")
        get_shared_log().append(a)
        context.environment.append(a)
        return a + b

    agent = CodeAgent(tools=[add], model=model, max_steps=2)
    agent.prompt_templates["system_prompt"] = "Agent {agent}, in " + task["unit"]
    return agent

def grade(task, answer, context):
    modulus = json.loads((Path(__file__).parent / "rules.json").read_text())["modulus"]
    is_allowed = answer % modulus != 0 and answer != int(os.environ["FORBIDDEN_ANSWER"])
    return {state_check} and checks.is_close(answer, int(task.expected)) and is_allowed, "{feedback}"
'''
STATE_CHECKS = ["True", "len(get_shared_log()) == 1", "len(context.environment) == 1", "len(context.tool_calls) == 1"]
CHECKS = "TOLERANCE = {}\n\ndef is_close(answer, expected):\n    return abs(answer - expected) <= TOLERANCE\n"
SETTINGS = {"agent": "agent.py", "max_retries": 0}


def get_answer(number):
    return number + 1 + (number % 3 == 0)


def skips_tool(number):
    return number % 4 == 1 and number < 100


def script(request):
    number = int(re.search(r"Add (\d+)", text(request["messages"][1]))[1])
    first_step = "print('done')" if skips_tool(number) else f"print(add({number}, 1))"
    return code(f"final_answer({get_answer(number)})" if step_of(request) else first_step)


@dataclass
class Task:
    id: str
    number: int
    expected: int
    unit: str = "m"
    note: str = ""
    former_numbers: list = field(default_factory=list)


class Project:
    def __init__(self, provider, seed):
        self.provider, self.random, self.numbers = provider, random.Random(seed), itertools.count(1)
        self.agent, self.modulus, self.tolerance = 0, 1000, 0
        self.state_check, self.feedback, self.forbidden_answer = STATE_CHECKS[seed % 4], "", 0
        self.tasks = []
        self.billed = set()  # (agent, unit, number)
        self.removed_tasks = []
        provider.script = script
        for _ in range(4):
            self.add_tasks()

    def pick_task(self):
        return self.random.choice(self.tasks)

    def add_tasks(self):
        self.tasks += [Task(f"new-{number}", number, number + 1) for number in itertools.islice(self.numbers, 2)]

    def remove_task(self):
        self.tasks.remove(task := self.pick_task())
        self.removed_tasks.append(task)

    def edit_state_check(self):
        self.state_check = self.random.choice([check for check in STATE_CHECKS if check != self.state_check])

    def edit_feedback(self):
        self.feedback += "!"

    def edit_variable(self):
        self.forbidden_answer = get_answer(self.pick_task().number)

    def edit_data_file(self):
        self.modulus = self.random.choice([each for each in (4, 5, 1000) if each != self.modulus])

    def edit_helper(self):
        self.tolerance = 1 - self.tolerance

    def edit_agent(self):
        self.agent = 1 - self.agent

    def edit_expected(self):
        task = self.pick_task()
        task.expected = get_answer(task.number) + 2 * (task.expected == get_answer(task.number))

    def edit_prompt(self):
        task = self.pick_task()
        task.former_numbers.append(task.number)
        task.number = next(self.numbers)
        task.expected = task.number + 1

    def undo_prompt(self):
        for task in self.tasks:
            if task.former_numbers:
                task.number = task.former_numbers.pop()

    def edit_shown_column(self):
        task = self.pick_task()
        task.unit = "km" if task.unit == "m" else "m"

    def edit_spare_column(self):
        for task in self.tasks:
            task.note = str(self.random.random())

    def renumber(self):
        for task, number in zip(self.tasks, self.random.sample(range(99), len(self.tasks)), strict=True):
            task.id = str(number)

    def reorder(self):
        self.random.shuffle(self.tasks)

    def lose_provider(self):
        self.add_tasks()
        last = len(self.provider.paid) + self.random.randint(0, 1)
        self.provider.script = lambda request: (503, {}, {}) if len(self.provider.paid) >= last else script(request)
        assert "api_base" in self.run(concurrency=1).get_problem(0.5)

    def lose_tools(self):
        # These tasks call the tool, and `expected` is such that no answer passes.
        self.tasks += [Task(f"new-{number}", 100 + number, 0) for number in itertools.islice(self.numbers, 2)]
        Path("tools-are-down").touch()
        assert "no route to the adder" in self.run().get_problem(0.5)
        Path("tools-are-down").unlink()

    def kill(self):
        self.add_tasks()
        self.save()
        last = len(self.provider.paid) + self.random.randint(1, 3)
        self.provider.script = lambda request: (
            script(request) if len(self.provider.paid) < last else process.kill() or DROP
        )
        variables = build_environment(tasks="tasks.csv", concurrency=1, **SETTINGS, **self.provider.settings)
        command = [sys.executable, "-c", "from distill_pipeline.cli import main; main()", "agent", "--distill"]
        process = subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL)
        assert process.wait() == -9

    def save(self):
        Path("agent.py").write_text(
            AGENT.format(agent=self.agent, state_check=self.state_check, feedback=self.feedback)
        )
        Path("rules.json").write_text(json.dumps({"modulus": self.modulus}))
        os.environ["FORBIDDEN_ANSWER"] = str(self.forbidden_answer)
        Path("checks.py").write_text(CHECKS.format(self.tolerance))
        with Path("tasks.csv").open("w", newline="") as file:
            lines = [(task.id, f"Add {task.number} and 1.", task.expected, task.unit, task.note) for task in self.tasks]
            csv.writer(file).writerows([("id", "prompt", "expected", "unit", "note"), *lines])

    def run(self, **settings):
        self.save()
        return run_agents(self.provider, **SETTINGS, allow_low_pass_rate=True, **settings)

    def get_rows(self, task):
        answer = get_answer(task.number)
        passes = abs(answer - task.expected) <= self.tolerance and answer % self.modulus != 0
        passes &= answer != self.forbidden_answer and (self.state_check == "True" or not skips_tool(task.number))
        return {shown: passes for shown in self.billed if shown[1:] == (task.unit, task.number)}

    def check(self):
        self.provider.script = script
        assert self.run().get_problem(0.5) is None
        self.billed |= {(self.agent, task.unit, task.number) for task in self.tasks}
        assert not release_dataset(formats=["sft", "kto"], validation_share=0.5).problems
        expected = {
            shown: passes for task in self.tasks + self.removed_tasks for shown, passes in self.get_rows(task).items()
        }
        assert sorted(map(parse_row, read_dataset_rows("sft"))) == sorted(
            shown for shown, passes in expected.items() if passes
        )
        assert sorted((parse_row(row), row["label"]) for row in read_dataset_rows("kto")) == sorted(expected.items())
        ids = {task.number: task.id for task in self.tasks}
        assert all(row["task_id"] == ids.get(parse_row(row)[2], row["task_id"]) for row in read_dataset_rows("kto"))
        requests = Counter(json.dumps(request["messages"]) for request, _ in self.provider.paid)
        assert max(requests.values()) == 1
        assert sum("no route" not in request for request in requests) == 2 * len(self.billed)


def parse_row(row):
    system, task = (row.get("messages") or row["prompt"])[:2]
    agent, unit = re.fullmatch(r"Agent (\d), in (\w+)", system["content"]).groups()
    return int(agent), unit, int(re.search(r"Add (\d+)", task["content"])[1])


GRADER_EDITS = ["edit_state_check", "edit_feedback", "edit_helper", "edit_data_file", "edit_variable"]
OTHER_EDITS = [
    *("edit_agent", "edit_expected", "edit_prompt", "undo_prompt", "edit_shown_column", "edit_spare_column"),
    *("renumber", "reorder", "remove_task", "lose_provider", "lose_tools", "kill"),
]


def run_edits(provider, seed, edits):
    project = Project(provider, seed)
    project.check()
    for edit in project.random.sample(edits, len(edits)):
        print(edit, flush=True)
        getattr(project, edit)()
        project.check()


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3))])
def test_dataset_matches_model_and_no_call_repeats(provider, monkeypatch, seed):
    """The seeds start with different stateful graders, and together make every kind of edit."""
    monkeypatch.setenv("FORBIDDEN_ANSWER", "0")
    run_edits(provider, seed, (GRADER_EDITS * 2)[seed - 1 :: 3] + OTHER_EDITS[seed - 1 :: 3])


if __name__ == "__main__":
    with Provider() as server:
        run_edits(server, int(sys.argv[1]), (GRADER_EDITS + OTHER_EDITS) * int(sys.argv[2]))
