import json
from pathlib import Path

import dagster as dg
import polars as pl

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.orchestration import build_definitions
from distill_pipeline.training.exports.jsonl import export_jsonl
from distill_pipeline_tests.core.redaction.samples import CASES
from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.jobs import run_job
from distill_pipeline_tests.support.pipeline import (
    ALL_FORMATS,
    RECORDS,
    build_curated_table,
    get_reject_reasons,
    make_chat,
    make_tool_call,
    materialize,
    read_dataset_rows,
    release_dataset,
    write_lines,
    write_traces,
)
from distill_pipeline_tests.support.planted import PLANTED, noise
from distill_pipeline_tests.test_cli import cli


def test_published_files_have_no_planted_secret():
    configured_key = "a key with no known shape"
    values = []
    for kind, (secret, wrapper) in (PLANTED | {"own": (configured_key, "{}")}).items():
        text = f"Note {wrapper.format(secret)} end"
        call = {"role": "assistant", "content": text, "tool_calls": [make_tool_call("1", "send", {"body": text})]}
        turns = [{"role": "user", "content": f"{kind}: {text}"}, call, {"role": "tool", "content": text}]
        values += [
            {
                "messages": [*turns, {"role": "assistant", "content": f"{has_passed} {text}"}],
                "ok": has_passed,
                "model": text,
            }
            for has_passed in (True, False)
        ]
    values.append(make_chat("Hi", "Hello", ok=True, task_id=PLANTED["e-mail"][0]))
    result = release_dataset(sources=write_traces(values, outcome="ok"), api_key=configured_key, validation_share=0)
    assert not result.problems
    assert len(read_dataset_rows("dpo")) == len(PLANTED) + 1 > 20

    latest = Path(".distill/datasets/latest")
    published = [str(result.sample), *((latest / name).read_text() for name in ("README.md", "manifest.json"))]
    published += [str(pl.read_parquet(path).rows()) for path in latest.rglob("*.parquet")]
    for config in ALL_FORMATS[:5]:
        export_jsonl(latest, config, "train", Path("out.jsonl"))
        published.append(Path("out.jsonl").read_text())
    text = "".join(published)
    assert [kind for kind, (secret, _) in PLANTED.items() if secret in text] == []
    assert configured_key not in text


def test_unredacted_secret_blocks_release(monkeypatch):
    monkeypatch.setattr("distill_pipeline.core.redaction.batch.MAX_PASSES", 1)
    assert "no_secrets" in release_dataset(sources=write_traces([make_chat("I am a@x.org", "Hello")])).problems
    assert not list(Path(".distill/datasets").iterdir())


def find_leaks(secrets, *outputs):
    """Where any of them shows: in an output, or in a file that others can read, except the inputs."""
    contents = {f"output {number}": output.encode() for number, output in enumerate(outputs)}
    for path in Path().rglob("*"):
        if path.is_file() and path.stat().st_mode & 0o077 and path.parts[0] != "inputs":
            content = path.read_bytes()
            contents[str(path)] = str(pl.read_parquet(path).rows()).encode() if content[:4] == b"PAR1" else content
    return [
        (location, name)
        for location in contents
        for name, secret in secrets.items()
        if secret.encode() in contents[location]
    ]


COMMANDS = [
    "show breaks-the-grader",
    "export sft -o sft.jsonl",
    "distill-export -dd .distill/distill -o exported",
    "plan",
]
AGENT = """
from pathlib import Path
from smolagents import CodeAgent, tool

SECRETS = dict(line.split() for line in Path("inputs/secrets.txt").read_text().splitlines())

@tool
def read_settings() -> str:
    '''Returns the service's settings.'''
    return f"DB_PASS={SECRETS['tool']}\\\\nhome is /home/{SECRETS['login']}/app\\\\nwe use {SECRETS['configured']}"

def build_agent(model, task):
    return CodeAgent([read_settings], model)

def grade(task, answer):
    if task.id == "breaks-the-grader":
        raise RuntimeError(f"login failed for Server=db;Pwd={SECRETS['grader']}; with {SECRETS['header']}")
    return True
"""


def test_only_raw_files_hold_secrets(provider, monkeypatch):
    locations = ("prompt", "reasoning", "tool", "grader", "provider", "id", "line", "login", "configured", "header")
    secrets = {location: f"{location[:2]}{noise(14).lower()}" for location in locations}
    inputs = Path("inputs")
    inputs.mkdir()
    (inputs / "secrets.txt").write_text("\n".join(map(" ".join, secrets.items())))
    (inputs / "agent.py").write_text(AGENT)
    tasks = [f"{name}{secrets['id']}@uni.org,{name} has the API key: {secrets['prompt']}" for name in ("ada", "bob")]
    tasks += ["breaks-the-grader,Go on.", "breaks-the-provider,Refuse this."]
    (inputs / "tasks.csv").write_text("\n".join(["id,prompt", *tasks]))
    bad_line = {"messages": [{"role": f"password={secrets['line']}", "content": "Hi"}]}
    write_lines(inputs / "traces.jsonl", [make_chat("Hi", "Hello", task_id=f"token={secrets['id']}"), bad_line])

    def script(request):
        if "Refuse this" in str(request["messages"]):
            return 400, {"error": {"message": f"Bad request to https://h/v1?key={secrets['provider']}"}}, {}
        if len(request["messages"]) > 2:
            return "<code>\nfinal_answer(1)\n"
        return f"<think>I could pass --password {secrets['reasoning']} here.</think>\n<code>\nprint(read_settings())\n"

    provider.script = script
    Path("home").mkdir()
    settings = provider.settings | {
        "api_key": secrets["configured"],
        "headers": json.dumps({"X-Tenant": secrets["header"]}),
        "agent": "inputs/agent.py",
        "tasks": "inputs/tasks.csv",
        "sources": json.dumps([{"path": "inputs/traces.jsonl", "all_good": True}]),
        "formats": "sft,steps,kto",
        "validation_share": 0,
        "max_failed_share": 1,
    }

    for name, value in settings.items():
        monkeypatch.setenv(f"DISTILL_{name.upper()}", str(value))
    monkeypatch.setenv("DAGSTER_HOME", str(Path("home").absolute()))
    successful_run = materialize(max_bad_line_share=0.5)
    commands = [cli(*command.split()) for command in COMMANDS]
    assert (successful_run.returncode, [result.output for result in commands if result.exit_code]) == (0, []), (
        successful_run.stderr
    )
    with dg.DagsterInstance.get() as instance:
        failed_run = run_job(build_definitions(), instance=instance, asset_selection=[dg.AssetKey("curated_table")])
    assert "password=[SECRET_1]" in failed_run.get_asset_check_evaluations()[0].description

    outputs = [successful_run.stdout + successful_run.stderr, *(result.output for result in commands)]
    assert find_leaks(secrets, *outputs) == []
    raw = b"".join(path.read_bytes() for path in RECORDS.parent.iterdir()).decode()
    assert {location for location, secret in secrets.items() if secret not in raw} <= {"line", "header"}
    assert {path.stat().st_mode & 0o777 for path in RECORDS.parent.iterdir()} == {0o600}
    assert len({row["task_id"] for row in read_dataset_rows()}) == 3
    assert list(Path("home").rglob("*.db"))
    for message in ("Pwd=[SECRET_1]", "?key=[SECRET_1]", "password=[SECRET_1]"):
        assert message in outputs[0]


def test_unexpected_error_is_redacted(monkeypatch):
    def fail(*_):
        raise ValueError(f"no {key}")

    key = noise(20)
    monkeypatch.setattr("distill_pipeline.orchestration.assets.update_index", fail)
    monkeypatch.setattr("distill_pipeline.dataset.release.raw_export.export_records", fail)
    monkeypatch.setenv("DISTILL_API_KEY", key)
    result = run_job(build_definitions(sources=write_traces([make_chat("q", "a")])))
    for output in (str(result.all_events), cli("distill-export", "-dd", "a", "-o", "b").output):
        assert ("ValueError: no [API_KEY_1]" in output, key in output) == (True, False)


def test_check_warns_when_redaction_is_off():
    sources = write_traces([make_chat("DB_PASS=hunter22", "Write to ada@uni.org", task_id="ada@uni.org")])
    result = run_job(build_definitions(sources=sources, redact=False))
    (check,) = [check for check in result.get_asset_check_evaluations() if not check.passed]
    assert (result.success, check.check_name, check.severity.name) == (True, "no_secrets", "WARN")
    assert "`redact` is off. v0001 holds 1 secret(s)." in check.description
    assert (read_dataset_rows()[0]["task_id"], read_dataset_rows()[0]["messages"][0]["content"]) == (
        "ada@uni.org",
        "DB_PASS=hunter22",
    )
    assert "hunter22" not in str(result.all_events)
    assert release_dataset(sources=write_traces([make_chat("q", "a")]), redact=False, state_dir="clean").warnings == {}


def test_kept_addresses_distinguish_tasks():
    sources = write_traces([make_chat(f"Mail {name}@uni.org, PIN: 4821", "Sent") for name in ("ada", "bob")])
    release_dataset(sources=sources, formats="sft")
    assert [row["messages"][0]["content"] for row in read_dataset_rows()] == ["Mail [EMAIL_1], PIN: [SECRET_1]"]
    assert not release_dataset(sources=sources, formats="sft", redact_emails=False).warnings
    assert [row["messages"][0]["content"][5:] for row in read_dataset_rows()] == [
        f"{name}@uni.org, PIN: [SECRET_1]" for name in ("ada", "bob")
    ]
    assert "E-mail addresses were left" in Path(".distill/datasets/latest/README.md").read_text()


def test_address_as_task_id_matches_outcomes_and_withdraw():
    Path("verdicts.csv").write_text("id,passed\nada@uni.org,true\nbob@uni.org,false\ncy@uni.org,true")
    values = [make_chat(f"I am {name}", "Hello", task_id=f"{name}@uni.org") for name in ("ada", "bob", "cy")]
    assert get_reject_reasons(sources=write_traces(values, outcomes="verdicts.csv"), withdraw="cy@uni.org") == [
        None,
        "not_passed",
        "withdrawn",
    ]


def test_stored_split_survives_redaction_of_task_id():
    first = build_curated_table(
        sources=write_traces([make_chat("q", "a", task_id="ada@uni.org")]), redact_emails=False, validation_share=1
    )
    second = build_curated_table(
        sources=write_traces([make_chat("other words", "a", task_id="ada@uni.org")]), validation_share=0
    )
    assert first["split"].to_list() == second["split"].to_list() == ["validation"]
    assert find_leaks({"id": "ada@uni.org"}) == [("traces.jsonl", "id")]


def test_secret_in_older_version_is_reported_and_redacted():
    key = noise(20)
    write_lines("other.jsonl", [make_chat("Hi", "Hello")])
    sources = [*write_traces([make_chat(f"Try {key}", "No")]), {"path": "other.jsonl", "all_good": True}]
    settings = {"sources": sources, "formats": "sft", "hub_repo": "team/data", "validation_share": 0}
    assert release_dataset(**settings).warnings == {}

    for is_new in (True, False):  # nothing has changed, but that the key is known
        result = release_dataset(**settings, api_key=key)
        assert (result.is_new, result.manifest.version, key in str(read_dataset_rows())) == (is_new, "v0002", False)
        (warning,) = result.warnings.values()
        assert all(text in warning for text in ("v0001 holds 1 secret", "change them", "--keep 1", "team/data"))
    export_jsonl(Path(".distill/datasets/v0001"), "sft", "train", Path("old.jsonl"), redactor=Redactor([key]))
    assert "Try [API_KEY_1]" in Path("old.jsonl").read_text()
    assert cli("prune", "--keep", 1).exit_code == 0
    assert release_dataset(**settings, api_key=key).warnings == {}


def test_rows_have_no_secret_from_any_part_of_a_run():
    """Runs are redacted, not rows. So a scan of the rows must find nothing, however they render a part."""
    values = []
    for number, (template, value) in enumerate(CASES[::3]):
        text = template.replace("§", value)
        parts = dict.fromkeys(["system", "user", "thought", "reply", "command", "result"], f"Plain {number}.")
        parts[list(parts)[number % len(parts)]] = text
        messages = [
            {"role": "system", "content": parts["system"]},
            logs.user(parts["user"]),
            logs.reply(parts["reply"], parts["thought"], first=parts["command"]),
            logs.result("first", parts["result"]),
            logs.reply("Done."),
        ]
        values += logs.chat(str(number), messages)
    split_parts = [{"type": "text", "text": "password:"}, {"type": "text", "text": "Xk9vQ2m77"}]
    tool = {"name": "mail", "description": "Writes to ada@uni.org with API_KEY=Xk9vQ2m77"}
    values += [make_chat(split_parts, "a"), *(make_chat("Is it Xk9vQ2m77?", answer, tools=[tool]) for answer in "ab")]
    assert release_dataset(sources=write_traces(values)).manifest.counts["kept_runs"] == len(values)
    published = [row for config in ("sft", "steps", "tools", "kto") for row in read_dataset_rows(config)]
    assert Redactor().count_secrets(published) == {}
    assert "Xk9vQ2m77" not in str(published)
