"""The Mix and Versions views of the review page, in headless Chromium."""

from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.release.publish import prune_versions
from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    make_chat,
    materialize,
    read_dataset_rows,
    release_dataset,
    run_agents,
    write_tasks,
    write_traces,
)
from distill_pipeline_tests.support.review import (
    follow_link,
    get_run_id,
    get_titles,
    make_tool_trace,
    open_page,
    press_and_navigate,
)
from distill_pipeline_tests.test_cli import cli

pytestmark = pytest.mark.slow


def get_statistics(page, version):
    return page.locator(f"#{version} .statistics dd").all_inner_texts()


def test_each_bar_of_mix_opens_the_runs_it_counts(provider, monkeypatch):
    monkeypatch.setenv("DISTILL_TASKS", "tasks.csv")
    Path("tasks.csv").write_text(
        "id,prompt,expected,topic\nt0,Add 0 and 1.,1,a&b\nt1,Add 1 and 1.,9,a&b\nt2,Add 2 and 1.,3,c"
    )
    run_agents(provider, price_input=1, price_output=1)
    Path("tasks.csv").write_text("id,prompt,expected,topic\nt0,Add 0 and 1.,1,a&b")  # the other tasks keep their topic
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("find", "refund")]
    release_dataset(sources=write_traces([make_tool_trace(f"Find {n}", "find", {}, tools=tools) for n in range(2)]))
    with open_page() as page:
        follow_link(page, page.get_by_role("link", name="Mix"))
        topic = page.locator("[id='column.topic'] .group", has_text="a&b")
        kept_count, _, pass_rate, cost = topic.locator(".bar-value").all_inner_texts()
        assert (kept_count, pass_rate, cost) == ("1", "50%", "$0.0004")
        assert page.locator("#tool .group-name").all_inner_texts() == ["final_answer", "find"]
        assert page.locator("#uncalled .bar-name").all_inner_texts() == ["refund"]

        bars = page.locator(".bar.kept-count").evaluate_all(
            "bars => bars.map(bar => [bar.href, bar.children[2].innerText])"
        )
        assert len(bars) >= 12
        for url, count in bars:
            assert f"<h1>{count} run" in page.request.get(url).text()

        follow_link(page, topic.locator(".pass-rate"))
        assert (get_titles(page), page.get_by_label("topic").input_value()) == (["Add 0 and 1.", "Add 1 and 1."], "a&b")
        follow_link(page, page.get_by_text("See their mix"))
        assert page.locator("#teacher .kept-count .bar-value").all_inner_texts() == ["1"]
        page.set_viewport_size({"width": 360, "height": 700})
        cli("approve", get_run_id("t1"))
        page.reload()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_versions_list_restored_runs_and_report_blocked_release():
    traces = [make_chat(f"Question {n}", "Answer", task_id=f"t{n}") for n in range(3)]
    options = {"sources": write_traces(traces, all_good=False), "formats": "sft"}
    first_run = materialize(sources="traces.jsonl")
    output = first_run.stdout + first_run.stderr
    assert (first_run.returncode, output.count("distill-pipeline review"), output.count("all_good")) == (0, 1, 1)
    with open_page() as page:
        assert "Nothing is released yet" in page.locator("main").inner_text()
        cli("approve", get_run_id("t0"), get_run_id("t1"))
        release_dataset(**options)

        cli("undo", get_run_id("t1"))
        build_curated_table(**options)
        page.reload()
        assert page.locator("a.pending").inner_text() == "1 verdict for the next version"
        assert (release_dataset(**options).problems, len(read_dataset_rows())) == ({}, 1)

        cli("approve", get_run_id("t1"))
        release_dataset(**options)
        page.goto("/versions")
        assert page.locator("a.pending").count() == 0
        follow_link(page, page.locator("#v0003").get_by_text("Read the runs it added"))
        assert get_titles(page) == ["Question 1"]

        cli("approve", get_run_id("t2"))
        release_dataset(**options, filter="task_id = 't2'")
        page.reload()
        assert "2 of 2 rows (all) of v0003 would be lost" in page.locator(".release-blocked").inner_text()
        assert page.locator("a.pending").inner_text() == "1 verdict for the next version"
        release_dataset(**options)
        page.reload()
        assert page.locator(".release-blocked, a.pending").count() == 0


def test_versions_attribute_cost_after_prune_and_name_grader_change(provider, monkeypatch):
    def write_agent(condition):
        imports = "from distill_pipeline.rollout.agents.plain_agent import build_agent"
        Path("agent.py").write_text(f"{imports}\n\ndef grade(task, answer):\n    return {condition}\n")

    monkeypatch.setenv("DISTILL_TASKS", "tasks.csv")
    monkeypatch.setenv("DISTILL_AGENT", "agent.py")
    for task_count, condition in [(3, "True"), (4, "True"), (4, "int(answer) > 2")]:
        write_tasks(task_count)
        write_agent(condition)
        run_agents(provider, price_input=1, price_output=1)
        release_dataset(formats="sft")
    release_dataset(formats="sft", withdraw="t2", allow_shrink=True)
    prune_versions(load_settings(), keep=3)
    with open_page() as page:
        page.goto("/versions")
        assert get_statistics(page, "v0002")[2:] == ["220", "$0.0002"]
        assert get_statistics(page, "v0003")[2:] == ["0", "$0.00"]
        assert ["The grader changed" in page.locator(f"#v000{n}").inner_text() for n in (2, 3, 4)] == [
            False,
            True,
            False,
        ]
        follow_link(page, page.locator("#v0002").get_by_text("Read the runs it added"))
        assert get_titles(page) == ["Add 3 and 1."]

        page.goto("/versions")
        follow_link(page, page.locator("#v0003").get_by_text("Read the runs it removed"))
        assert get_titles(page) == ["Add 0 and 1.", "Add 1 and 1."]
        follow_link(page, page.locator("a.row").first)
        press_and_navigate(page, "j")
        assert page.locator(".list-position").inner_text() == "2 of 2"

        page.goto("/tasks")
        assert page.locator(".row .chip").all_inner_texts() == ["wrong answer", "wrong answer", "withdrawn", "passed"]
