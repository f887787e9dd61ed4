"""Run real agents through the gateway, and compare the rows from their own files with the rows from the wire."""

import json
import os
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from distill_pipeline_tests.models.test_http_gateway import KEY, run_gateway
from distill_pipeline_tests.support import programs
from distill_pipeline_tests.support.api_provider import ApiProvider, Reply
from distill_pipeline_tests.support.pipeline import read_dataset_rows, release_dataset

pytestmark = pytest.mark.slow

FIRST_TASK, SECOND_TASK = "Say hi.", "Now say bye."


def run_program(*command, stdin="", **variables):
    home, directory = Path("home").absolute(), Path("work")
    directory.mkdir(exist_ok=True)
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "OPENAI_API_KEY": KEY} | variables
    done = subprocess.run(
        command, cwd=directory, env=environment, input=stdin, text=True, capture_output=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def run_codex(base_url):
    write_file(
        "home/.codex/config.toml",
        'model_provider = "gateway"\ncheck_for_update_on_startup = false\n[analytics]\nenabled = false\n'
        f'[model_providers.gateway]\nname = "gateway"\nbase_url = "{base_url}"\nwire_api = "responses"\n'
        'env_key = "OPENAI_API_KEY"\n',
    )
    command = [programs.install_codex(), "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    run_program(*command, FIRST_TASK)
    run_program(*command, "resume", "--last", SECOND_TASK)
    return "home/.codex/sessions"


def run_pi(base_url):
    provider = {"baseUrl": base_url, "api": "openai-completions", "apiKey": KEY, "models": [{"id": "teacher"}]}
    write_file("home/.pi/agent/models.json", json.dumps({"providers": {"gateway": provider}}))
    command = [programs.install_pi(), "--provider", "gateway", "--model", "teacher", "--print"]
    for arguments in ([FIRST_TASK], ["--continue", SECOND_TASK]):
        run_program(*command, *arguments, PI_OFFLINE="1", PI_TELEMETRY="0")
    return "home/.pi/agent/sessions"


def run_mini_swe_agent(base_url):
    command = [programs.install_mini_swe_agent(), "--model", "openai/teacher", "--task", FIRST_TASK, "--yolo"]
    command += ["--config", "mini.yaml", "--config", "model.context_window=100000", "--output", "../run.traj.json"]
    variables = {
        "MSWEA_CONFIGURED": "1",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    run_program(*command, stdin=f"{SECOND_TASK}\n\n", OPENAI_BASE_URL=base_url, **variables)
    return "run.traj.json"


def build_codex_call(command):
    return "exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))"


def build_bash_call(command):
    return "bash", {"command": command}


SUBMIT = [build_bash_call("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]


@pytest.mark.parametrize(
    ("run_agent", "build_call", "final_calls", "logs_tools"),
    [
        (run_codex, build_codex_call, [], True),
        (run_pi, build_bash_call, [], True),
        (run_mini_swe_agent, build_bash_call, SUBMIT, False),
    ],
)
def test_rows_from_files_equal_rows_from_wire(run_agent, build_call, final_calls, logs_tools):
    replies = [
        Reply("I try.", "A typo follows.", [build_call("ecco hi")]),
        Reply("Again.", calls=[build_call("echo hi")]),
        Reply("Hi.", calls=final_calls),
        Reply("Bye.", calls=final_calls),
    ]
    with ApiProvider() as provider:
        provider.script = lambda _: replies[len(provider.paid)]
        with run_gateway(provider.settings | {"state_dir": "recorded", "price_input": 1, "price_output": 1}) as url:
            own_files = run_agent(f"{url}/runs/session/v1")
            headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
            urlopen(Request(f"{url}/runs/session/outcome", b'{"passed": true}', headers)).close()

    rows = {}
    for state_dir, path in (("from-wire", "recorded"), ("from-files", own_files)):
        release_dataset(state_dir=state_dir, sources=[{"path": path, "all_good": True}], formats=["sft", "tools"])
        (rows[state_dir],) = read_dataset_rows("tools", state_dir)
    wire, files = rows.values()
    assert files["messages"] == wire["messages"]
    assert files["tools"] == (wire["tools"] if logs_tools else [])
    assert files["is_target"] == wire["is_target"]
    targets = [
        turn["content"] for turn, is_target in zip(wire["messages"], wire["is_target"], strict=True) if is_target
    ]
    assert targets == ["Again.", "Hi.", "Bye."]
    assert SECOND_TASK in wire["messages"][-2]["content"]
