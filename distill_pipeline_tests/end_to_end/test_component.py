"""A `dg` project with an upstream asset, the component and a downstream asset."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from distill_pipeline_tests.end_to_end.test_installs import run_uv
from distill_pipeline_tests.support.dagster_ui import open_dagster_ui
from distill_pipeline_tests.support.pipeline import REPO, build_environment, read_dataset_rows
from distill_pipeline_tests.support.provider import shop_script

pytestmark = pytest.mark.slow

PROJECT_FILES = {
    "pyproject.toml": """
[project]
name = "shop"
version = "0"

[tool.dg]
directory_type = "project"

[tool.dg.project]
root_module = "shop"
""",
    "shop/__init__.py": "",
    "shop/defs/__init__.py": "",
    "shop/definitions.py": """
from pathlib import Path

import dagster as dg

defs = dg.load_from_defs_folder(project_root=Path(__file__).parents[1])
""",
}
HOST_ASSETS = """
from pathlib import Path

import dagster as dg
import polars as pl

@dg.asset
def questions():
    return pl.read_csv("tasks.csv").head(int(Path("count.txt").read_text()))

@dg.asset(ins={"dataset": dg.AssetIn(["support", "hf_dataset"])})
def report(dataset) -> None:
    Path("report.txt").write_text(f"{dataset.name} {sum(dataset.load('sft').num_rows.values())}")
"""


def install_dg():
    """Return the `dg` of a new environment. It pins its own releases of Dagster, gRPC and protobuf."""
    pins = [
        line
        for line in (REPO / "constraints.txt").read_text().splitlines()
        if not line.startswith(("dagster", "grpcio", "protobuf"))
    ]
    Path("constraints.txt").write_text("\n".join(pins))
    run_uv("venv", "--python", sys.executable, ".venv")
    run_uv("pip", "install", "--python", ".venv", "--constraint", "constraints.txt", REPO, "dagster-dg-cli")
    return Path(".venv/bin/dg").absolute()


def test_component_is_scaffolded_checked_and_launched_from_cli_and_ui(provider, monkeypatch):
    from playwright.sync_api import expect

    dg = install_dg()
    for name, text in PROJECT_FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    variables = {
        "VIRTUAL_ENV": str(dg.parents[1]),
        "DG_CLI_CONFIG": str(Path("cli.toml").absolute()),
        "PYTHONPATH": ".",
    }
    Path("cli.toml").write_text("[cli.telemetry]\nenabled = false\n")
    for name, value in (
        variables | {"PATH": f"{dg.parent}:{os.environ['PATH']}", "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0"}
    ).items():
        monkeypatch.setenv(name, value)
    provider.script = shop_script

    def run_dg(*arguments, exit_code=0):
        result = subprocess.run(
            [dg, *arguments], env=build_environment(**provider.settings), capture_output=True, text=True
        )
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result.stdout + result.stderr

    run_dg("scaffold", "defs", "distill_pipeline.orchestration.DistillPipelineComponent", "support")
    defs_file, settings_file = Path("shop/defs/support/defs.yaml"), Path("distill.toml")
    scaffolded = defs_file.read_text()
    defs_file.write_text(scaffolded + "    sampels: 2\n")
    assert "Did you mean 'samples'" in run_dg("check", "defs", exit_code=1)

    defs_file.write_text(
        scaffolded + '  tasks_asset: questions\n  automation_condition: "{{ dg.AutomationCondition.eager() }}"\n'
    )
    settings_file.write_text(settings_file.read_text().replace('tasks = "tasks.csv"', ""))
    Path("shop/defs/host.py").write_text(HOST_ASSETS)
    Path("count.txt").write_text("2")
    assert "multiprocess executor" in run_dg("launch", "--assets", "*")
    assert (Path("report.txt").read_text(), len(provider.paid)) == ("v0001 2", 2)

    Path("count.txt").write_text("4")
    with open_dagster_ui([dg, "dev", "--no-check-yaml"], **provider.settings) as page:
        page.goto("/asset-groups")
        page.get_by_role("button", name="Materialize all (7)").click()
        page.get_by_text("Launched run").first.wait_for()
        page.goto("/runs")
        expect(page.get_by_text("Success", exact=True).first).to_be_visible(timeout=200_000)
    assert (Path("report.txt").read_text(), len(provider.paid), len(read_dataset_rows())) == ("v0002 4", 4, 4)
