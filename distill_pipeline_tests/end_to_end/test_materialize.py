"""The real `dagster asset materialize` and the starter project."""

import subprocess
from pathlib import Path

import dagster as dg

from distill_pipeline_tests.support.pipeline import BIN, load_hf_dataset, materialize, write_tasks
from distill_pipeline_tests.support.provider import shop_script

KEY = "teacher-key-0123456789"


def test_starter_project_is_idempotent_and_stores_no_api_key(provider, monkeypatch):
    subprocess.run([BIN / "distill-pipeline", "init"], check=True)
    monkeypatch.setenv("DAGSTER_HOME", str(Path.cwd()))
    provider.script = shop_script
    results = [materialize(api_key=KEY, **provider.settings) for _ in range(2)]
    assert [result.returncode for result in results] == [0, 0], results[0].stderr
    assert len(provider.paid) == sum(map(len, load_hf_dataset(".distill/datasets/latest", "sft").values())) == 4
    assert sorted(path.name for path in Path(".distill/datasets").iterdir()) == ["latest", "v0001"]
    with dg.DagsterInstance.get() as instance:  # the pooled event log has lost nothing
        assert [run.status.name for run in instance.get_runs()] == ["SUCCESS"] * 2
        assert len(instance.fetch_materializations(dg.AssetKey("hf_dataset"), limit=9).records) == 2
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert KEY.encode() not in written + results[0].stderr.encode()


def test_invalid_api_key_exits_with_1_and_redacted_cause(provider):
    write_tasks(3)
    provider.script = lambda request: (401, {"error": f"Incorrect API key: {KEY}"}, {})
    result = materialize(tasks="tasks.csv", api_key=KEY, **provider.settings)
    assert (result.returncode, "Incorrect API key: [API_KEY]" in result.stderr, KEY in result.stderr) == (
        1,
        True,
        False,
    )
