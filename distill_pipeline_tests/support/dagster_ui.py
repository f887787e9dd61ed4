"""Start Dagster's services, and open its UI in headless Chromium."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from distill_pipeline_tests.support.pipeline import REPO, build_environment

QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def run_dagster_service(command, **settings):
    """Run `command` with the working directory as DAGSTER_HOME."""
    shutil.copy(REPO / "distill_pipeline/cli/starter/dagster.yaml", ".")
    variables = {"DAGSTER_HOME": str(Path.cwd()), "PATH": f"{command[0].parent}:{os.environ['PATH']}"}
    process = subprocess.Popen(command, env=build_environment(**settings) | variables)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@contextmanager
def open_dagster_ui(command, allowed_urls=(), **settings):
    """Yield a page that can reach only the webserver that `command` starts, and `allowed_urls`."""
    from playwright.sync_api import sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    base_url = f"http://127.0.0.1:{port}"
    with run_dagster_service([*command, "--port", str(port)], **settings) as process, sync_playwright() as playwright:
        deadline = time.monotonic() + 180
        while not _is_listening(port):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER)
        page = browser.new_page(viewport={"width": 1500, "height": 1000}, base_url=base_url)
        page.route(lambda url: not url.startswith((base_url, "data:", *allowed_urls)), lambda route: route.abort())
        page.set_default_timeout(60_000)
        page.add_init_script("localStorage.setItem('communityNux', '1')")
        yield page


def show_metadata_entry(page, name):
    """Scroll to the entry `name` of an asset's page, and open it if the UI shows only a link."""
    row = page.get_by_role("row").filter(has=page.get_by_text(name, exact=True)).first
    row.scroll_into_view_if_needed()
    if (link := row.get_by_text("Show Markdown")).count():
        link.click()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
