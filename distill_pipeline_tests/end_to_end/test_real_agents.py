"""Unmodified agents through the real CLI. Each is killed in mid-run and resumed, in a namespace with only loopback."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from distill_pipeline_tests.support import programs
from distill_pipeline_tests.support.api_provider import ApiProvider, Reply
from distill_pipeline_tests.support.pipeline import BIN, REPO, build_environment, read_dataset_rows, release_dataset
from distill_pipeline_tests.support.tiny_model import SMOL

pytestmark = pytest.mark.slow

QUESTION = "Add 20 and 1, and double it."
OPENAI_AGENTS = (REPO / "docs/gateway.md").read_text().split("```python")[1].split("```")[0]
PYDANTIC_AI = """
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

def add(left: int, right: int) -> int:
    return left + right

def run_agent(task, context):
    provider = OpenAIProvider(base_url=context.base_url, api_key=context.api_key)
    return Agent(OpenAIChatModel(context.model_id, provider=provider), tools=[add]).run_sync(task.prompt).output
"""
ANTHROPIC_SDK = """
from distill_pipeline_tests.support.sdk_clients import run_anthropic

def run_agent(task, context):
    return run_anthropic(context.anthropic_base_url, context.api_key, stream=True, question=task.prompt)
"""
# mini-swe-agent prints its whole session.
OUTPUT_GRADER = """
def grade(task, answer):
    return task.expected in answer
"""


def build_codex_command():
    provider = 'model_providers.gateway={name="gateway", base_url="{base_url}", env_key="OPENAI_API_KEY"}'
    options = ["-c", provider, "-c", "model_provider=gateway", "-c", "analytics.enabled=false"]
    command = [programs.install_codex(), "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return [*command, *options, "--", "{prompt}"]


def build_mini_command():
    options = ["--model", "openai/{model_id}", "--yolo", "--exit-immediately", "--task={prompt}"]
    return [
        programs.install_mini_swe_agent(),
        *options,
        "--config",
        "mini.yaml",
        "--config",
        "model.context_window=99999",
    ]


def call_add(left, right):
    return "add", {"left": left, "right": right}


def call_bash(left, right):
    return "bash", {"command": f"echo $(({left} + {right}))"}


def call_exec(left, right):
    return "exec", f"text(await tools.exec_command({json.dumps({'cmd': f'echo $(({left} + {right}))'})}))"


SUBMIT = ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})
# By name: the agent file, the command, the API, the tool call for a sum, and the calls of the last reply.
AGENTS = {
    "openai-agents": (OPENAI_AGENTS, list, "responses", call_add, []),
    "pydantic-ai": (PYDANTIC_AI, list, "chat", call_add, []),
    "anthropic": (ANTHROPIC_SDK, list, "anthropic", call_add, []),
    "mini-swe-agent": (OUTPUT_GRADER, build_mini_command, "chat", call_bash, [SUBMIT]),
    "codex": (OUTPUT_GRADER, build_codex_command, "responses", call_exec, []),
}


def build_replies(name):
    *_, build_call, last_calls = AGENTS[name]
    return [
        Reply("First the sum.", "Two steps are needed.", [build_call(20, 1)]),
        Reply("Now twice that.", "One is left.", [build_call(21, 21)]),
        Reply("42", "That is all.", last_calls),
    ]


def kill_and_resume(name):
    """Run inside the namespace. Write what the provider was paid for to wire.json."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    replies, processes = build_replies(name), []

    def script(exchange):
        if len(exchange.results) == 2 and len(processes) == 1:
            os.killpg(processes[0].pid, signal.SIGKILL)
            return 500, {}, {}
        return replies[len(exchange.results)]

    with ApiProvider() as provider:
        provider.script = script
        environment = build_environment(tasks="tasks.csv", agent="agent.py", **provider.settings)
        for expected_code in (-signal.SIGKILL, 0):
            command = [BIN / "distill-pipeline", "agent", "--distill"]
            processes.append(subprocess.Popen(command, env=environment, start_new_session=True))
            assert processes[-1].wait(120) == expected_code
    Path("wire.json").write_text(json.dumps([[exchange.api, exchange.results] for exchange in provider.paid]))


@pytest.mark.parametrize("name", AGENTS)
def test_agent_resumes_and_its_row_matches_the_wire(name):
    source, build_command, api, _, _ = AGENTS[name]
    Path("agent.py").write_text(source)
    Path("tasks.csv").write_text(f'id,prompt,expected\nt,"{QUESTION}",42\n')
    Path("home").mkdir()
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": str(REPO), "HOME": str(Path("home").absolute())}
    variables |= {
        "MSWEA_CONFIGURED": "1",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    variables["DISTILL_AGENT_COMMAND"] = json.dumps(list(map(str, build_command())))
    program = f"from {__name__} import kill_and_resume; kill_and_resume({name!r})"
    subprocess.run(["unshare", "--map-root-user", "--net", sys.executable, "-c", program], env=variables, check=True)

    wire = json.loads(Path("wire.json").read_text())
    assert [(used_api, len(results)) for used_api, results in wire] == [(api, 0), (api, 1), (api, 2)]
    release_dataset()
    # Codex adds a new duration to each repeated command's output, so the last reply saw another history.
    rows = read_dataset_rows("tools")
    assert len(rows) == (2 if name == "codex" else 1)
    targets = [turn for row in rows for turn in itertools.compress(row["messages"], row["is_target"])]
    assert [(turn["content"], turn["reasoning_content"]) for turn in targets] == [
        (reply.text, reply.reasoning) for reply in build_replies(name)
    ]
    assert [[call["function"]["arguments"] for call in turn.get("tool_calls") or []] for turn in targets] == [
        [{"input": arguments} if isinstance(arguments, str) else arguments for _, arguments in reply.calls]
        for reply in build_replies(name)
    ]
    assert [turn["content"] for turn in rows[-1]["messages"] if turn["role"] == "tool"] == wire[-1][1]
    assert any(QUESTION in turn["content"] for turn in rows[0]["messages"] if turn["role"] == "user")


def test_readme_agent_makes_a_dataset_with_a_real_local_model():
    source = (REPO / "README.md").read_text().split("# pydantic_agent.py")[1].split("```")[0]
    Path("agent.py").write_text(source + OUTPUT_GRADER)
    Path("tasks.csv").write_text("prompt,expected\nWhat is the capital of France? Answer in one sentence.,Paris\n")
    environment = build_environment(tasks="tasks.csv", agent="agent.py", model_id=SMOL, max_tokens=60)
    subprocess.run([BIN / "distill-pipeline", "agent", "--distill"], env=environment, check=True)
    release_dataset()
    (row,) = read_dataset_rows()
    assert (row["is_target"], "Paris" in row["messages"][1]["content"]) == ([False, True], True)
