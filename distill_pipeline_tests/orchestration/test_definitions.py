from pathlib import Path

import dagster as dg
import pytest

from distill_pipeline.orchestration import build_definitions
from distill_pipeline_tests.support.jobs import get_failure_messages, run_job
from distill_pipeline_tests.support.pipeline import make_chat, read_dataset_rows, write_tasks, write_traces
from distill_pipeline_tests.support.provider import add_in_two_steps


def test_assets_report_versions_and_counts_with_launchpad_overrides(provider):
    write_tasks(3, wrong=[2])
    defs = build_definitions(tasks="tasks.csv", price_input=1, price_output=1, **provider.settings)
    result = run_job(defs, settings={"formats": ["steps"], "shards": 2})
    materializations = {
        event.asset_key.path[-1]: event.materialization for event in result.get_asset_materialization_events()
    }
    assert list(materializations) == ["agent_runs", "raw_records", "curated_table", "hf_dataset"]
    assert all(item.tags["dagster/data_version_is_user_provided"] == "true" for item in materializations.values())
    assert [item.metadata["dagster/row_count"].value for item in list(materializations.values())[1:]] == [6, 3, 4]
    assert materializations["agent_runs"].metadata["cost_usd"].value == pytest.approx(0.00066)
    assert materializations["curated_table"].metadata["usd_per_kept_run"].value == pytest.approx(0.00033)
    assert {check.passed for check in result.get_asset_check_evaluations()} == {True}


def test_keys_are_not_part_of_the_run_config():
    fields = build_definitions().resources["settings"].config_schema.as_field().config_type.fields
    assert "api_key" not in fields
    assert all(field.description for field in fields.values())


@pytest.mark.parametrize(("asset", "missing"), [("curated_table", "raw_records"), ("hf_dataset", "curated_table")])
def test_single_asset_names_missing_input(asset, missing):
    assert f"Materialize {missing} first" in get_failure_messages(
        run_job(build_definitions(), asset_selection=[dg.AssetKey(asset)])
    )


def test_failed_check_fails_run_without_release(provider):
    defs = build_definitions(sources=write_traces([make_chat("q", "a"), {"no": "messages"}]))
    assert "few_bad_lines" in get_failure_messages(run_job(defs))
    write_tasks(2)
    provider.script = lambda request: (503, {}, {})
    assert "check api_base" in get_failure_messages(
        run_job(build_definitions(tasks="tasks.csv", max_retries=0, **provider.settings))
    )
    assert not Path(".distill/datasets").exists()


def test_shrinking_version_is_not_materialized():
    assert run_job(build_definitions(sources=write_traces([make_chat("q", "a"), make_chat("r", "a")]))).success
    result = run_job(build_definitions(sources=write_traces([make_chat("q", "a")])))
    assert "no_sudden_shrink" in get_failure_messages(result)
    assert not result.asset_materializations_for_node("hf_dataset")


def test_schedule_starts_running_only_with_inputs():
    (idle,) = build_definitions().schedules
    (busy,) = build_definitions(tasks="t.csv", schedule_cron="30 1 * * *", schedule_timezone="Asia/Tokyo").schedules
    assert (idle.default_status.name, busy.default_status.name) == ("STOPPED", "RUNNING")
    assert (busy.cron_schedule, busy.execution_timezone) == ("30 1 * * *", "Asia/Tokyo")


def test_two_corpora_in_another_project():
    @dg.asset(deps=[dg.AssetKey(["a", "hf_dataset"])])
    def downstream():
        pass

    sources = write_traces([make_chat("q", "a", task_id="x"), make_chat("r", "a", task_id="y")])
    corpora = [build_definitions("a", sources=sources), build_definitions("b", sources=sources, withdraw="x")]
    defs = dg.Definitions.merge(dg.Definitions(assets=[downstream]), *corpora)
    dg.Definitions.validate_loadable(defs)
    assert run_job(defs, "a_refresh_dataset").success
    assert run_job(defs, "b_refresh_dataset").success
    assert [len(read_dataset_rows("sft", f".distill/{name}")) for name in "ab"] == [2, 1]


def test_failed_attempts_fail_run_after_passed_runs_are_released(provider):
    write_tasks(4)
    provider.script = lambda request: add_in_two_steps(request) if "Add 0 and" in str(request) else (503, {}, {})
    defs = build_definitions(tasks="tasks.csv", max_retries=0, **provider.settings)
    for asset_selection in (None, [dg.AssetKey("agent_runs")]):
        result = run_job(defs, asset_selection=asset_selection)
        assert [event.step_key for event in result.get_step_failure_events()] == ["agent_runs.check"]
        assert (result.success, "503" in get_failure_messages(result)) == (False, True)
    assert len(read_dataset_rows()) == 1
