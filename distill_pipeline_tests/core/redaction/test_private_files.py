"""The raw records are not redacted, so only their owner may read them."""

import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from distill_pipeline.cli import main
from distill_pipeline.core.storage import StateDirectory, append_line, write_atomically
from distill_pipeline_tests.support.pipeline import RECORDS


def get_file_modes():
    return {path.name: path.stat().st_mode & 0o777 for path in RECORDS.parent.iterdir()}


def test_raw_files_are_owner_only_after_create_replace_and_lock():
    append_line(RECORDS, b"{}")
    with RECORDS.open("ab") as file:
        file.write(b'{"torn')
    append_line(RECORDS, b"{}")
    with write_atomically(RECORDS) as temporary_path:
        temporary_path.write_text("{}\n")
    assert get_file_modes() == {"records.ndjson": 0o600, "records.torn": 0o600}
    RECORDS.chmod(0o664)
    with StateDirectory(Path(".distill")).lock():
        assert get_file_modes()["records.ndjson"] == 0o600


@pytest.mark.parametrize("existing_gitignore", [None, "mine"])
def test_init_adds_records_and_keys_to_gitignore(existing_gitignore):
    if existing_gitignore:
        Path(".gitignore").write_text(existing_gitignore)
    for _ in range(2):
        CliRunner().invoke(main, ["init"])
    subprocess.run(["git", "init", "-q"], check=True)
    ignored = [str(RECORDS), ".env", existing_gitignore or "history/runs.db"]
    result = subprocess.run(["git", "check-ignore", *ignored, "agent.py"], capture_output=True, text=True)
    assert result.stdout.split() == ignored
    assert Path(".gitignore").read_text().count(".distill") == 1
