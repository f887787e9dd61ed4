"""The docs' examples run, and their tables match the code. Run this module to rewrite the tables."""

import json
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import dagster as dg
import pytest
import yaml
from pydantic_core import to_jsonable_python

from distill_pipeline.core.settings import Settings
from distill_pipeline.dataset.curation.schema import CURATED_COLUMNS, REJECT_REASONS
from distill_pipeline.orchestration import DistillPipelineComponent
from distill_pipeline_tests.support.pipeline import (
    REPO,
    get_reject_reasons,
    make_chat,
    release_dataset,
    run_agents,
    write_tasks,
    write_traces,
)
from distill_pipeline_tests.support.tablassert import TablassertDirectory
from distill_pipeline_tests.test_cli import cli

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def _format_table(header, rows):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def update_tables(text):
    defaults = to_jsonable_python(Settings())
    settings = [
        (f"`{name}`", field.description, "" if defaults[name] in (None, []) else f"`{json.dumps(defaults[name])}`")
        for name, field in Settings.model_fields.items()
    ]
    tables = {
        "settings": _format_table(["Key", "Meaning", "Default"], settings),
        "reasons": _format_table(
            ["Reason", "Meaning"], [(f"`{name}`", meaning) for name, meaning in REJECT_REASONS.items()]
        ),
        "columns": _format_table(
            ["Column", "Type", "Meaning"], [(f"`{name}`", *rest) for name, rest in CURATED_COLUMNS.items()]
        ),
    }
    return re.sub(
        r"(?s)<!-- (?!end)(\w+) -->\n.*?(?=<!-- end)", lambda match: f"<!-- {match[1]} -->\n{tables[match[1]]}", text
    )


def write_example(name):
    """Save the code block whose first line is the comment `# name`."""
    (block,) = re.findall(rf"(?s)```\w+\n(# {re.escape(name)}\n.*?)```", "".join(page.read_text() for page in PAGES))
    Path(name).write_text(block)
    return name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current_and_links_resolve(page):
    text = page.read_text()
    assert text == update_tables(text)
    assert [link for link in re.findall(r"\]\(([^)#:]+)[)#]", text) if not (page.parent / link).exists()] == []


def test_curation_and_release_name_no_source_format():
    names = (
        "tablassert|smolagents|sharegpt|openai|anthropic|swift|litellm|langfuse|langsmith|claude|codex|openinference"
    )
    files = list((REPO / "distill_pipeline" / "dataset").rglob("*.*"))
    texts = {path.name: path.read_text() for path in files if path.suffix != ".pyc"}
    assert len(texts) > 20
    assert [name for name, text in texts.items() if re.search(names, text, re.IGNORECASE)] == []


def test_agent_file_and_commands_run(provider):
    for count in (20, 21):
        write_tasks(count)
        assert run_agents(provider, agent=write_example("agent.py")).task_statuses == {"MAPPED": count}
        release_dataset(validation_share=0.3)
    blocks = re.findall(r"(?s)```sh\n(.*?)```", "".join(page.read_text() for page in PAGES))
    commands = [
        shlex.split(line)[1:] for block in blocks for line in block.splitlines() if line.startswith("distill-pipeline")
    ]
    assert len(commands) >= 6
    assert [command for command in commands if cli(*command).exit_code] == []


def test_recorder_script_runs(provider, monkeypatch):
    monkeypatch.setenv("TEACHER_URL", provider.url)
    runpy.run_path(write_example("script.py"))
    assert get_reject_reasons() == [None]


def test_sources_and_factory_examples_run():
    TablassertDirectory().invoke([("PMC1", "passes", 1)])
    write_traces([make_chat("q", "a", reward=1)])
    Path(write_example("distill.toml")).rename("support.toml")
    defs = runpy.run_path(write_example("my_definitions.py"))["defs"]
    dg.Definitions.validate_loadable(defs)
    for name, rows in [("support", 2), ("tables", 1)]:
        result = defs.resolve_job_def(f"{name}_refresh_dataset").execute_in_process()
        assert result.get_asset_materialization_events()[-1].materialization.metadata["rows_sft"].value == rows


def test_workflow_fails_without_state_url():
    step = yaml.safe_load((REPO / "docs/refresh-dataset.yml").read_text())["jobs"]["refresh"]["steps"][-1]
    result = subprocess.run(["bash", "-ec", step["run"]], capture_output=True, text=True)
    assert (result.returncode, "Add STATE_URL" in result.stderr, "DISTILL_STATE_URL" in step["env"]) == (1, True, True)


def test_component_example_loads():
    (block,) = re.findall(r"(?s)```yaml\n(type: distill_pipeline.*?)```", (REPO / "docs/dagster.md").read_text())
    component = DistillPipelineComponent.from_attributes_dict(attributes=yaml.safe_load(block)["attributes"])
    defs = dg.Definitions.merge(dg.Definitions([dg.AssetSpec(["warehouse", "questions"])]), component.build_defs(None))
    node = defs.resolve_asset_graph().get(dg.AssetKey(["support", "tasks"]))
    assert node.parent_keys == {dg.AssetKey(["warehouse", "questions"])}
    assert (node.automation_condition, node.pools) == (dg.AutomationCondition.eager(), {"teacher"})


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(update_tables(path.read_text()))
