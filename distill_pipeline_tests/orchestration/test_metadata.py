"""The metadata, staleness and run statuses that the UI shows."""

import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import dagster as dg
import psutil
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest
from dagster._core.test_utils import create_run_for_test

from distill_pipeline.orchestration import build_definitions, killed_runs
from distill_pipeline_tests.support.jobs import get_failure_messages, get_metadata, run_job
from distill_pipeline_tests.support.pipeline import OUTCOMES, make_chat, write_lines, write_tasks, write_traces
from distill_pipeline_tests.support.tablassert import TablassertDirectory


def list_stale_assets(defs, instance):
    resolver = CachingStaleStatusResolver(instance, defs.resolve_asset_graph(), LoadingContextForTest(instance))
    names = ("agent_runs", "raw_records", "curated_table", "hf_dataset")
    return [name for name in names if resolver.get_status(dg.AssetKey(name)).name != "FRESH"]


def tick_sensor(defs, instance):
    for event in defs.sensors[0](dg.build_sensor_context(instance)).asset_events:
        instance.report_runless_asset_event(event)
    return list_stale_assets(defs, instance)


def test_cost_includes_unfinished_runs_and_row_count_excludes_duplicates(provider, capsys):
    write_tasks(3)
    TablassertDirectory().invoke([("PMC1", "passes", 3)])
    defs = build_definitions(tasks="tasks.csv", sources="source", price_input=1, price_output=1, **provider.settings)
    result = run_job(defs, run_config={"loggers": {"console": {}}})
    assert get_metadata(result, "hf_dataset")["dagster/row_count"] == 4
    assert get_metadata(result, "curated_table")["usd_per_kept_run"] == pytest.approx(0.00022)
    printed = capsys.readouterr().err
    assert "v0001 is new. Rows: sft 4, judge 1." in printed
    assert [word for word in ("DEBUG", "MAPPED", "{'") if word in printed] == []

    OUTCOMES.write_bytes(b"".join(OUTCOMES.read_bytes().splitlines(keepends=True)[:2]))  # as after a kill
    Path(".distill/state.json").unlink()
    entries = get_metadata(
        run_job(defs, asset_selection=[dg.AssetKey("raw_records"), dg.AssetKey("curated_table")]), "curated_table"
    )
    assert (entries["tokens_spent_in_total"], entries["tokens_of_unfinished_runs"]) == (660, 220)
    assert entries["usd_spent_in_total"] == pytest.approx(0.00066)


def test_metadata_lists_each_file_with_invalid_lines():
    write_lines("second.jsonl", [make_chat("p", "a"), {"no": "messages"}])
    sources = [
        *write_traces([make_chat("q", "a"), *[{"no": "messages"}] * 30]),
        {"path": "second.jsonl", "all_good": True},
    ]
    assert "second.jsonl" in get_metadata(run_job(build_definitions(sources=sources)), "raw_records")["first_bad_lines"]


def test_assets_are_fresh_only_without_pending_tasks(provider):
    write_tasks(4)
    defs, instance = (
        build_definitions(tasks="tasks.csv", concurrency=1, **provider.settings),
        dg.DagsterInstance.ephemeral(),
    )

    assert run_job(defs, instance=instance, settings={"budget_tokens": 400}).success
    assert list_stale_assets(defs, instance) == tick_sensor(defs, instance) == ["agent_runs"]
    assert run_job(defs, instance=instance).success
    assert list_stale_assets(defs, instance) == tick_sensor(defs, instance) == []
    write_tasks(5)
    assert tick_sensor(defs, instance) == ["agent_runs"]
    (record,) = instance.fetch_materializations(dg.AssetKey("tasks"), limit=1).records
    assert record.asset_materialization.metadata["statuses"].value == "4 passed, 1 waiting"


def test_withdrawal_marks_assets_stale_and_blocks_release_from_old_table():
    sources = write_traces([make_chat(f"q{n}", "a", task_id=f"t{n}") for n in range(5)])
    defs, instance = build_definitions(sources=sources), dg.DagsterInstance.ephemeral()
    assert run_job(defs, instance=instance).success
    assert defs.sensors[0](dg.build_sensor_context(instance)).asset_events == []
    dataset_only = [dg.AssetKey("hf_dataset")]
    assert run_job(defs, instance=instance, asset_selection=dataset_only).success

    Path("distill.toml").write_text('withdraw = ["t0"]')
    assert tick_sensor(defs, instance) == ["curated_table", "hf_dataset"]
    assert "Materialize curated_table first" in get_failure_messages(run_job(defs, asset_selection=dataset_only))
    result = run_job(defs, instance=instance, asset_selection=[dg.AssetKey("curated_table"), *dataset_only])
    assert (get_metadata(result, "hf_dataset")["rows_sft"], tick_sensor(defs, instance)) == (4, [])


def test_null_in_launchpad_resets_only_that_setting(provider):
    write_tasks(3)
    Path("distill.toml").write_text('budget_tokens = 1\nwithdraw = "t0"\nfilter = "false"\ntask_ids = "t0, t1"')
    defs = build_definitions(tasks="tasks.csv", **provider.settings)
    result = run_job(defs, settings={"budget_tokens": None, "filter": None})
    assert (get_metadata(result, "agent_runs")["tasks_passed"], get_metadata(result, "curated_table")["kept"]) == (2, 1)


def test_sensor_fails_only_killed_runs():
    instance = dg.DagsterInstance.ephemeral()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        signatures = [killed_runs.get_process_signature(psutil.Process(pid)) for pid in (process.pid, None)]
        process.kill()
    runs = [
        create_run_for_test(instance, status=dg.DagsterRunStatus.STARTED, tags={killed_runs.PROCESS_TAG: signature})
        for signature in [*signatures, "another-machine 1 python"]
    ]
    build_definitions().sensors[0](dg.build_sensor_context(instance))
    assert [instance.get_run_by_id(run.run_id).status.name for run in runs] == ["FAILURE", "STARTED", "STARTED"]


@pytest.mark.parametrize(
    ("cron", "days"), [("@daily", 1), ("@weekly", 7), ("@monthly", 31), ("0 2 * * 1", 7), ("0 0 1 */3 *", 92)]
)
def test_freshness_window_exceeds_schedule_interval(cron, days):
    policy = build_definitions(schedule_cron=cron).resolve_assets_def("hf_dataset").get_asset_spec().freshness_policy
    assert timedelta(days=days) < policy.warn_window.to_timedelta() < timedelta(days=6 * days)


def test_prefilled_launchpad_values_do_not_override_edited_file():
    Path("distill.toml").write_text("budget_usd = 5")
    defs = build_definitions(sources=write_traces([make_chat("q", "a"), make_chat("r", "a")]))
    entries = json.loads(defs.resources["settings"].config_schema.as_field().default_value_as_json_str)
    assert (entries["budget_usd"], entries["allow_shrink"]) == (5, False)
    assert run_job(defs).success
    write_traces([make_chat("q", "a")])
    Path("distill.toml").write_text("allow_shrink = true")
    assert run_job(defs, settings=entries).success
