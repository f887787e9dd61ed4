"""The real webserver in headless Chromium, and the real daemon."""

import shutil
from pathlib import Path

import pytest

from distill_pipeline_tests.end_to_end.test_faults import wait_until
from distill_pipeline_tests.support.dagster_ui import (
    open_dagster_ui,
    run_dagster_service,
    show_metadata_entry,
)
from distill_pipeline_tests.support.mapper_script import read_the_observation
from distill_pipeline_tests.support.pipeline import BIN, REPO, make_chat, read_dataset_rows, write_traces

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def workspace_file(project):
    shutil.copy(REPO / "workspace.yaml", project)


def test_ui_materializes_assets_and_shows_metadata(provider):
    from playwright.sync_api import expect

    provider.script = read_the_observation
    with open_dagster_ui([BIN / "dagster", "dev"], **provider.settings) as page:
        page.goto("/asset-groups")
        page.get_by_role("button", name="Materialize all (4)").click()
        page.get_by_text("Launched run").first.wait_for()
        page.goto("/runs")
        expect(page.get_by_text("Success", exact=True).first).to_be_visible(timeout=90_000)

        for asset, first_entry, entry, selector in [
            ("agent_runs", "tasks_passed", "commonest_failures", "text=wrong answer: Ended for repeating"),
            ("curated_table", "kept", "funnel", "img[alt='Runs by reject reason']"),
            ("curated_table", "tokens_spent_in_total", "why_runs_are_rejected", "text=Ended for repeating"),
            ("hf_dataset", "messages", "lengths", "img[alt^='Rows of sft']"),
            ("hf_dataset", "messages", "sample_conversation", "text=final_answer"),
        ]:
            page.goto(f"/assets/{asset}")
            expect(page.get_by_text(first_entry, exact=True).first).to_be_in_viewport(timeout=60_000)
            page.screenshot(path=f"{asset}.png")
            show_metadata_entry(page, entry)
            element = page.locator(selector).first
            expect(element).to_be_visible()
            assert element.evaluate("node => node.naturalWidth !== 0")
            element.scroll_into_view_if_needed()
            expect(element).to_be_in_viewport(ratio=0.99)  # its box does not cut it off
            page.screenshot(path=f"{entry}.png", animations="disabled")
    assert len(read_dataset_rows()) == 7


def test_daemon_runs_schedule():
    write_traces([make_chat("q", "a")])
    Path("distill.toml").write_text('schedule_cron = "* * * * *"\nsources = [{path = "traces.jsonl", all_good = true}]')
    with run_dagster_service([BIN / "dagster-daemon", "run"]):
        wait_until(lambda: Path(".distill/datasets/latest").exists(), timeout=240)
    assert len(read_dataset_rows()) == 1
