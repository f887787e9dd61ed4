"""The pipeline between an upstream and a downstream asset."""

from pathlib import Path

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner

from distill_pipeline.cli import main
from distill_pipeline.core.settings import load_settings
from distill_pipeline.errors import ConfigurationError, InputError
from distill_pipeline.orchestration import DatasetVersion, build_definitions
from distill_pipeline.orchestration.upstream_tasks import parse_upstream_value
from distill_pipeline.tasks import load_tasks
from distill_pipeline_tests.support.jobs import get_failure_messages, run_job
from distill_pipeline_tests.support.pipeline import write_tasks

ROWS = [{"id": f"t{n}", "prompt": f"Add {n} and 1.", "expected": n + 1} for n in range(3)]


@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        pl.DataFrame(ROWS),
        pl.LazyFrame(ROWS),
        pa.Table.from_pylist(ROWS),
        pd.DataFrame(ROWS, index=[7, 3, 5]),
        pd.DataFrame(ROWS).set_index("id"),
        "tasks.csv",
        Path("tasks.csv"),
        {"2027-01-02": pl.DataFrame(ROWS[1:]), "2027-01-01": ROWS[:1], "2027-01-03": []},
    ],
    ids=lambda value: type(value).__name__,
)
def test_upstream_value_gives_same_tasks_as_file(value):
    write_tasks(3)
    assert parse_upstream_value(value, "questions", load_settings()) == load_tasks(
        load_settings({"tasks": "tasks.csv"})
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "questions is a NoneType"),
        ([], "questions has no rows"),
        ([{"question": "q"}], "asset questions.*prompt"),
    ],
)
def test_invalid_upstream_value_names_asset(value, message):
    with pytest.raises(InputError, match=message):
        parse_upstream_value(value, "questions", load_settings())


def test_conflicting_task_sources_are_rejected():
    with pytest.raises(ConfigurationError, match="Remove one"):
        build_definitions(tasks_asset="questions", tasks="tasks.csv")
    with pytest.raises(ConfigurationError, match="Set key_prefix"):
        build_definitions(tasks_asset="tasks")


def test_partitioned_upstream_dependency_and_downstream_asset(provider):
    received = []

    @dg.asset(partitions_def=dg.StaticPartitionsDefinition(["0", "1", "missing"]))
    def questions(context):
        return [ROWS[int(context.partition_key)]]

    @dg.asset
    def warehouse() -> None:
        assert not provider.paid

    @dg.asset(ins={"dataset": dg.AssetIn(["a", "hf_dataset"])})
    def report(dataset: DatasetVersion) -> None:
        received.append((dataset.name, len(dataset.load("sft", split="train", cache_dir="datasets-cache"))))

    condition = dg.AutomationCondition.eager()
    options = {"automation_condition": condition, "pool": "teacher", "validation_share": 0, **provider.settings}
    jobs = [
        dg.define_asset_job("upstream", [questions]),
        dg.define_asset_job(
            "rest", dg.AssetSelection.assets(warehouse).downstream() | dg.AssetSelection.assets("a/tasks")
        ),
    ]
    defs = dg.Definitions.merge(
        dg.Definitions([questions, warehouse, report], jobs=jobs),
        build_definitions("a", tasks_asset=questions, deps=["warehouse"], **options),
    )
    instance = dg.DagsterInstance.ephemeral(tempdir=str(Path.cwd()))
    result = run_job(defs, "a_refresh_dataset", asset_selection=[dg.AssetKey(["a", "agent_runs"])])
    assert "Materialize tasks first" in get_failure_messages(result)
    assert all(run_job(defs, "upstream", instance=instance, partition_key=key).success for key in "01")
    assert run_job(defs, "rest", instance=instance).success
    assert received == [("v0001", 2)]
    assert "2 tasks" in CliRunner().invoke(main, ["plan", "--state-dir", ".distill/a"]).output

    graph = defs.resolve_asset_graph()
    nodes = [graph.get(key) for key in graph.materializable_asset_keys if key.path[0] == "a"]
    assert [(node.automation_condition, node.pools) for node in nodes] == [(condition, {"teacher"})] * 5
