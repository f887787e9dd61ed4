"""The package outside its checkout, from a wheel and from a git URL."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from distill_pipeline_tests.support.mapper_script import read_the_observation
from distill_pipeline_tests.support.pipeline import BIN, MATERIALIZE, REPO, build_environment, read_dataset_rows
from distill_pipeline_tests.support.provider import shop_script

pytestmark = pytest.mark.slow


def run_uv(*arguments):
    subprocess.run([BIN / "uv", "--quiet", *arguments], check=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_main_job_runs_from_empty_directory(provider, origin):
    if origin == "wheel":
        run_uv("build", "--wheel", "--out-dir", "dist", REPO)
    requirement = next(Path("dist").glob("*.whl")) if origin == "wheel" else f"git+{REPO.as_uri()}"
    run_uv("venv", "--python", sys.executable, "venv")
    run_uv("pip", "install", "--python", "venv", "--constraint", REPO / "constraints.txt", requirement)
    assert not list(Path("venv").glob("lib/*/site-packages/torch"))
    bin_directory = Path("venv/bin").absolute()

    for directory, script, count in [("sample", read_the_observation, 7), ("starter", shop_script, 4)]:
        Path(directory).mkdir()
        if directory == "starter":
            subprocess.run([bin_directory / "distill-pipeline", "init", directory], check=True)
        provider.script = script
        subprocess.run(
            [bin_directory / "dagster", *MATERIALIZE[1:]],
            cwd=directory,
            env=build_environment(**provider.settings),
            check=True,
        )
        assert len(read_dataset_rows("sft", f"{directory}/.distill")) == count
    shutil.rmtree("venv")
