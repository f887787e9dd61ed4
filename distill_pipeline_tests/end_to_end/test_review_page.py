"""The review page in headless Chromium."""

from pathlib import Path
from urllib.parse import urlencode

import pytest

from distill_pipeline_tests.support.pipeline import (
    make_chat,
    make_tool_call,
    read_dataset_rows,
    release_dataset,
    run_agents,
    write_lines,
    write_tasks,
    write_traces,
)
from distill_pipeline_tests.support.review import (
    follow_link,
    get_run_id,
    get_titles,
    launch_browser,
    make_tool_trace,
    open_page,
    press_and_navigate,
    serve_review_page,
)
from distill_pipeline_tests.test_cli import cli

pytestmark = pytest.mark.slow


def test_keyboard_review_of_sample_changes_next_version():
    traces = [make_chat(f"Question {n}", f"Answer {n}", task_id=f"t{n}", ok=n > 0) for n in range(4)]
    options = {"sources": write_traces([*traces, traces[1] | {"task_id": "duplicate"}], outcome="ok")}
    release_dataset(**options)
    with open_page() as page:
        page.goto("/")
        press_and_navigate(page, "s")
        assert page.locator("h1").inner_text() == "A sample of 5 runs"
        press_and_navigate(page, "Enter")
        for _ in range(5):
            question = page.locator(".task .prose").inner_text()
            if question == "Question 2":  # an accidental rejection
                press_and_navigate(page, "r")
                press_and_navigate(page, "z")
            if question == "Question 1":
                page.keyboard.type("nIt guessed, as a rule")
                page.keyboard.press("Enter")
            press_and_navigate(page, "r" if question == "Question 1" else "a")
        assert "All reviewed." in page.locator(".heading").inner_text()
        assert page.locator("a.pending").inner_text() == "4 verdicts for the next version"

        release_dataset(**options)
        assert [row["messages"][1]["content"] for row in read_dataset_rows()] == ["Answer 0", "Answer 2", "Answer 3"]
        page.get_by_role("link", name="Versions").click()
        assert "1 run removed: rejected in review" in page.locator("#v0002").inner_text()
        page.get_by_text("Read the runs it removed").click()
        page.locator("a.row").click()
        assert page.locator("blockquote").inner_text() == "It guessed, as a rule"
        press_and_navigate(page, "u")
        assert "Its verdict was undone" in page.locator(".run-status").inner_text()


def test_filters_search_duplicates_and_tasks(provider, monkeypatch):
    monkeypatch.setenv("DISTILL_TASKS", "tasks.csv")
    write_tasks(2, wrong=[1])
    run_agents(provider, price_input=1, price_output=1)
    release_dataset(
        sources=write_traces([make_chat("Twice", "Said <code>\nprint(1)\n</code> twice", model="other")] * 2)
    )
    write_tasks(3, wrong=[1])
    with open_page() as page:
        page.goto("/")
        with page.expect_navigation():
            page.get_by_label("Teacher").select_option("other")
        page.get_by_role("navigation", name="Funnel").get_by_text("duplicate").click()
        page.wait_for_url("**/?reason=duplicate&teacher=other")
        page.locator("a.row").click()
        page.get_by_text("Open the run it repeats").click()
        assert page.locator(".chip.kept").inner_text() == "kept"

        page.goto("/")
        page.keyboard.type("/add 1 AND")
        press_and_navigate(page, "Enter")
        page.keyboard.press("j")
        press_and_navigate(page, "Enter")
        assert page.locator(".task mark").inner_text() == "Add 1 and"
        sidebar = page.locator("aside").inner_text()
        assert all(text in sidebar for text in ("Wrong answer", "Given\n2", "Expected\n3", "$0.0002"))
        assert page.locator(".turn .code").first.inner_text() == "<code>\ntotal = 1 + 1\nprint(total)\n</code>"
        assert (page.locator(".turn.target").count(), page.locator(".collapsible pre").first.is_visible()) == (2, False)

        page.goto("/tasks?show=untried")
        page.locator("a.row").click()
        assert page.locator(".notice").inner_text() == "It waits for the next materialization."


def test_markup_is_escaped_and_fits_phone_width(provider):
    image = f"{provider.url}/seen.png"
    text = (
        f'</pre></textarea>"><script>alert(1)</script><img src="{image}" onerror=alert(2)> ![a]({image}) {{{{ 7*7 }}}}'
    )
    name = f"../?x=1&y#{text}"
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": f"{text} \u202e {'w' * 500}"},
        {"role": "assistant", "reasoning_content": text, "tool_calls": [make_tool_call(1, text, {text: text})]},
        {"role": "tool", "tool_call_id": "1", "content": text},
        {"role": "assistant", "content": f"```python\n{text}\n```\nOPENAI_API_KEY=sk-{'a1B2' * 12}"},
    ]
    tools = [{"type": "function", "function": {"name": text, "description": text, "parameters": {}}}]
    release_dataset(sources=write_traces([{"messages": messages, "tools": tools, "task_id": name, "model": text}]))
    with open_page(width=390) as page:
        page.goto("/")
        page.locator("a.row").click()
        run_url = page.url
        page.get_by_label("Note").fill(text)
        page.get_by_role("button", name="Reject").click()
        page.locator(".toast").wait_for()
        for url in ("/mix", "/tasks", f"/task?{urlencode({'id': name})}", f"/?{urlencode({'search': text})}", run_url):
            page.goto(url)
            assert text in page.locator("body").inner_text()
            assert page.locator("body script, main img, a[href^=http]").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator(".turn .code").inner_text() == f"```python\n{text}\n```"
        assert ("U+202E" in page.content(), "a1B2" in page.content()) == (True, False)
    assert provider.arrivals == []


def test_token_sets_cookie_that_survives_restart():
    release_dataset(sources=write_traces([make_chat("Question", "Answer")]))
    with launch_browser() as browser:
        page = browser.new_page()
        with serve_review_page() as (base_url, login_url):
            assert page.goto(f"{base_url}/versions").status == 403
            page.get_by_label("Token").fill(login_url.partition("token=")[2])
            follow_link(page, page.get_by_role("button", name="Open"))
            assert (page.url, page.locator("#v0001").count()) == (f"{base_url}/versions", 1)
        with serve_review_page() as (base_url, _):
            page.goto("about:blank")
            page.set_content(f'<a href="{base_url}/">A link from another site</a>')
            follow_link(page, page.locator("a"))
            assert get_titles(page) == ["Question"]
            assert browser.new_page().goto(base_url).status == 403


def test_undo_restores_previous_review_and_navigation_keeps_draft_note():
    release_dataset(sources=write_traces([make_chat(f"Question {n}", "Answer") for n in range(2)]))
    with open_page() as page:
        follow_link(page, page.locator("a.row").first)
        page.get_by_label("Note").fill("It guessed")
        page.keyboard.press("Enter")
        press_and_navigate(page, "j")
        assert page.get_by_label("Note").input_value() == ""
        press_and_navigate(page, "k")
        assert page.get_by_label("Note").input_value() == "It guessed"
        for keys in ("rk", "az", "uz"):
            for key in keys:
                press_and_navigate(page, key)
            assert page.locator(".chip.rejected").count() == 1
            assert page.locator("blockquote").inner_text() == "It guessed"
            assert page.get_by_label("Note").input_value() == ""


def test_sample_is_drawn_after_review_filter_and_is_not_refilled():
    traces = [make_chat(f"Question {n}", "Answer", task_id=f"t{n}") for n in range(12)]
    duplicates = [trace | {"task_id": "duplicate"} for trace in traces[:3]]
    release_dataset(sources=write_traces(traces + duplicates))
    cli("reject", *(get_run_id(f"t{n}") for n in range(3)))
    with open_page() as page:
        assert page.locator("a.pending").inner_text() == "3 verdicts for the next version"
        page.goto("/sample?review=rejected&reason=kept&sample=3")
        assert get_titles(page) == ["Question 0", "Question 1", "Question 2"]
        assert page.locator(".funnel-step b").all_inner_texts() == ["6", "3", "3", "3"]

        page.goto("/sample?review=none&sample=3")
        titles = get_titles(page)
        for key in ("Enter", "a", "a", "a"):
            press_and_navigate(page, key)
        assert (len(titles), get_titles(page)) == (3, titles)
        assert "All reviewed." in page.locator(".heading").inner_text()


def test_search_matches_arguments_notes_and_errors(provider, monkeypatch):
    monkeypatch.setenv("DISTILL_TASKS", "tasks.csv")
    write_tasks(2)
    script = provider.script
    provider.script = lambda request: (400, {"error": "Gremlins"}, {}) if "Add 1 " in str(request) else script(request)
    run_agents(provider)
    edit = {"new": '<div className="search-box">\n', "path": "C:\\src\\a.jsx"}
    traces = [
        make_tool_trace("Commit", "run", {"command": 'git commit -m "fix it"'}, task_id="Commit"),
        make_tool_trace("Edit", "edit", {"edits": [edit]}, task_id="Edit"),
    ]
    release_dataset(sources=write_traces(traces))
    cli("reject", get_run_id("Commit"), "--note", "A vague message")
    cli("runs", "--search", "builds the index")
    expected_task_ids = {
        'commit -m "fix': "Commit",
        '<div className="search-box">': "Edit",
        "c:\\src": "Edit",
        "vague": "Commit",
        "gremlins": "t1",
    }
    with open_page() as page:
        for phrase, task_id in expected_task_ids.items():
            page.goto(f"/?{urlencode({'search': phrase})}")
            assert page.locator(".row .id").all_inner_texts() == [task_id]
            follow_link(page, page.locator("a.row"))
            assert page.locator("mark").first.inner_text().lower() == phrase.lower()
        page.goto("/tasks?search=gremlins")
        assert get_titles(page) == ["Add 1 and 1."]


def test_coding_log_shows_request_and_links_sub_agent_to_parent():
    def make_item(role, text):
        content = [{"type": "output_text" if role == "assistant" else "input_text", "text": text}]
        return {"type": "response_item", "payload": {"type": "message", "role": role, "content": content}}

    def make_line(uuid, parent_uuid, role, text, is_sidechain):
        message = {"id": uuid, "role": role, "content": [{"type": "text", "text": text}]}
        fields = {"uuid": uuid, "parentUuid": parent_uuid, "sessionId": "s", "isSidechain": is_sidechain}
        return {"type": role, "message": message, **fields}

    preamble = f"# AGENTS.md instructions for /repo\n\n<INSTRUCTIONS>\n{'Use tabs. ' * 400}\n</INSTRUCTIONS>"
    Path("logs").mkdir()
    items = [make_item("user", preamble), make_item("user", "Fix the parser"), make_item("assistant", "Fixed.")]
    write_lines("logs/codex.jsonl", [{"type": "session_meta", "payload": {"id": "c"}}, *items])
    write_lines("logs/chat.jsonl", [make_chat(f"{preamble}\n<user_info>x</user_info>\nFix the lexer", "Fixed.")])
    command = "<command-name>/audit</command-name>\n<command-args>the repo</command-args>"
    lines = [
        make_line("1", None, "user", command, False),
        make_line("2", "1", "assistant", "Audited.", False),
        make_line("3", None, "user", "List the files", True),
        make_line("4", "3", "assistant", "Listed.", True),
    ]
    write_lines("logs/claude.jsonl", lines)
    release_dataset(sources=[{"path": "logs", "all_good": True}])
    with open_page() as page:
        assert get_titles(page) == ["/audit the repo", "Fix the lexer", "Fix the parser", "List the files"]
        follow_link(page, page.get_by_text("Fix the parser"))
        assert page.locator(".task .prose").inner_text() == "Fix the parser"
        page.get_by_text("Whole first message").click()
        assert "<INSTRUCTIONS>" in page.locator("details[open] pre").inner_text()

        page.goto("/")
        for title in ("List the files", "/audit the repo", "List the files"):
            follow_link(page, page.get_by_role("link", name=title))
            assert page.locator(".task .prose").inner_text() == title


def test_plan_of_run_is_displayed_and_searched(provider, monkeypatch):
    monkeypatch.setenv("DISTILL_TASKS", "tasks.csv")
    write_tasks(1)
    Path("agent.py").write_text(
        "from smolagents import CodeAgent\n\n"
        "def build_agent(model, task):\n    return CodeAgent(tools=[], model=model, planning_interval=5)\n"
    )
    provider.script = lambda request: (
        "Count on fingers." if len(request["messages"]) == 1 else "<code>\nfinal_answer(1)\n</code>"
    )
    run_agents(provider, agent="agent.py")
    release_dataset()
    assert "══ another conversation of this run ══" in cli("show", "t0").output
    cli("runs", "--search", "builds the index")
    with open_page() as page:
        page.goto("/?search=facts+survey")  # only in the planning prompt
        follow_link(page, page.locator("a.row"))
        assert "Count on fingers." in page.locator("details.child[open] .turn.target").inner_text()
