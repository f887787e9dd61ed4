"""What a model or a file wrote is shown by Dagster's UI, and never acted on."""

import shutil
from pathlib import Path

import dagster as dg
import pytest

from distill_pipeline.orchestration import build_definitions
from distill_pipeline_tests.support.dagster_ui import open_dagster_ui, show_metadata_entry
from distill_pipeline_tests.support.pipeline import BIN, REPO, make_chat, write_traces
from distill_pipeline_tests.support.server import LoopbackServer

pytestmark = pytest.mark.slow


class ImageHost(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.fetched = set()

    def answer(self, method, path, headers, body):
        self.fetched.add(path)
        return 404, {}, {}


def test_ui_renders_model_markdown_as_plain_text():
    from playwright.sync_api import expect

    shutil.copy(REPO / "distill_pipeline/cli/starter/dagster.yaml", ".")
    with ImageHost() as host, dg.DagsterInstance.from_config(str(Path.cwd())) as instance:
        text = f"![]({host.url}/a) __init__"
        values = [
            make_chat("q", f"```\n{text}", ok=True),
            make_chat("r", "a", ok=False, task_id=text),
            {"messages": [{"role": text, "content": "a"}], "ok": True},
        ]
        sources = write_traces(values, outcome="ok")
        for share in (0.5, 0):  # a version, and then a failed check
            job = build_definitions(sources=sources, max_bad_line_share=share).resolve_job_def("refresh_dataset")
            assert job.execute_in_process(instance=instance, raise_on_error=False).success == bool(share)
        # Shows that this browser would fetch an image that reached it as Markdown.
        control = {"image": dg.MetadataValue.md(f"![]({host.url}/control)")}
        instance.report_runless_asset_event(dg.AssetMaterialization("agent_runs", metadata=control))

        command = [BIN / "dagster-webserver", "--workspace", REPO / "workspace.yaml"]
        with open_dagster_ui(command, allowed_urls=[host.url]) as page:

            def open_asset_page(address, entry=None):
                page.goto(f"/assets/{address}")
                if entry:
                    show_metadata_entry(page, entry)

            for address, entry in [
                ("curated_table?view=checks&checkDetail=few_bad_lines", None),
                ("raw_records", "first_bad_lines"),
                ("curated_table", "why_runs_are_rejected"),
                ("hf_dataset", "sample_conversation"),
            ]:
                open_asset_page(address, entry)
                page.locator("code").filter(has_text=f"![]({host.url}/a)").first.wait_for(state="attached")
                expect(page.locator(f"img[src^='{host.url}'], a[href^='{host.url}']")).to_have_count(0)
            with page.expect_response(f"{host.url}/control"):
                open_asset_page("agent_runs", "image")
    assert host.fetched == {"/control"}
