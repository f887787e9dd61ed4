"""Run the real `distill-pipeline review`, and open it in headless Chromium."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from distill_pipeline_tests.support.pipeline import make_chat, make_tool_call
from distill_pipeline_tests.test_cli import cli

REVIEW_COMMAND = [sys.executable, "-c", "from distill_pipeline.cli import main; main()", "review"]


@contextmanager
def serve_review_page(port=0):
    """Yield the base URL and the printed URL, which has the token. The cookie secret goes in the test's directory."""
    environment = os.environ | {"XDG_CONFIG_HOME": str(Path("config").absolute())}
    command = [*REVIEW_COMMAND, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            match = re.search(r"(http://[^/]+)\S+", process.stdout.readline())
            yield match[1], match[0]
        finally:
            process.terminate()


@contextmanager
def launch_browser():
    from playwright.sync_api import sync_playwright

    from distill_pipeline_tests.support.dagster_ui import QUIET_BROWSER

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER)


@contextmanager
def open_page(width=1300):
    """Yield a browser page. Fail on a console message, a dialog or a request to another origin."""
    with serve_review_page() as (base_url, login_url), launch_browser() as browser:
        page, errors = browser.new_page(base_url=base_url, viewport={"width": width, "height": 800}), []
        page.route(
            lambda url: not url.startswith(base_url), lambda route: (errors.append(route.request.url), route.abort())
        )
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: errors.append(message))
        page.set_default_timeout(20_000)
        page.goto(login_url)
        yield page
        assert errors == []


def press_and_navigate(page, key):
    page.wait_for_load_state()  # after a click the text is there before the script that listens for keys
    with page.expect_navigation():
        page.keyboard.press(key)


def follow_link(page, locator):
    with page.expect_navigation():
        locator.click()


def get_run_id(task_id):
    return cli("runs", "--task", task_id, "--ids").stdout.strip()


def make_tool_trace(question, tool_name, arguments, **fields):
    user, answer = make_chat(question, "Done.")["messages"]
    call = {"role": "assistant", "tool_calls": [make_tool_call(1, tool_name, arguments)]}
    return {"messages": [user, call, {"role": "tool", "tool_call_id": "1", "content": "ok"}, answer], **fields}


def get_titles(page):
    return sorted(page.locator(".row .title").all_inner_texts())
