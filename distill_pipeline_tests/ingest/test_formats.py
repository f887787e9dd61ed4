"""What is particular to each format, from the file to the published row."""

import json
from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.curation.curate import curate
from distill_pipeline.ingest import scanner
from distill_pipeline.ingest.store import TrajectoryStore
from distill_pipeline.ingest.update import update_index
from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.logs import reply, result, user
from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    discard_log,
    read_dataset_rows,
    release_dataset,
    write_lines,
)

LISTING = [user("List."), reply("I look.", "Hm.", a="ls"), result("a", "x.py"), reply("One file.")]


def read_logs(*files, **source):
    """Each conversation's texts, with a star on its targets, and what was left out."""
    import polars as pl

    Path("logs").mkdir(exist_ok=True)
    for number, records in enumerate(files):
        write_lines(f"logs/{number}.jsonl", records)
    settings = load_settings({"sources": [{"path": "logs"} | source]})
    update_index(settings, discard_log)
    summary = curate(settings, discard_log)
    locations = pl.read_parquet(".distill/cache/locations.parquet").select("pack", "record").rows()
    store = TrajectoryStore(Path(".distill/cache/store"))
    runs = [store.load_trajectory(*location) for location in locations]
    return sorted([turn.text + "*" * turn.is_target for turn in run.messages] for run in runs), summary.unusable


def test_claude_code_keeps_the_live_branch_and_results_on_side_branches():
    parallel = [user("Go."), reply("", a="one", b="two"), result("a", "1"), result("b", "2"), reply("Done.")]
    lines = logs.claude_code("s", parallel)
    lines[3]["parentUuid"], lines[4]["parentUuid"] = lines[1]["uuid"], lines[2]["uuid"]
    reverted, kept = (logs.claude_code("s", [user(text), reply(f"Re: {text}")]) for text in ("Oops", "More"))
    error = logs.claude_code("e", [reply("API Error: 529")])[0] | {"isApiErrorMessage": True}
    reverted[0]["parentUuid"] = error["parentUuid"] = lines[-1]["uuid"]
    kept[0]["parentUuid"] = error["uuid"]
    assert read_logs([{"type": "summary", "leafUuid": "x"}, *lines, *reverted, error, *kept]) == (
        [["Go.", "*", "1", "2", "Done.*", "More", "Re: More*"]],
        {"failed calls": 1, "replies that the user took back": 1},
    )


@pytest.mark.parametrize("preserves", [False, True])
def test_claude_code_compaction_starts_new_conversation(preserves):
    before, after = logs.claude_code("s", LISTING), logs.claude_code("s", [user("Summary"), reply("Next.")])
    segment = {"headUuid": before[-1]["uuid"], "tailUuid": before[-1]["uuid"], "anchorUuid": after[0]["uuid"]}
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "parentUuid": None}
    boundary["compactMetadata"] = {"preservedSegment": segment} if preserves else {}
    asked = logs.claude_code("s", [user("And?")])[0] | {"parentUuid": after[0]["uuid"]}
    after[0]["parentUuid"], after[1]["parentUuid"] = "b", asked["uuid"]
    second = ["Summary", "One file.", "And?", "Next.*"] if preserves else ["Summary\nAnd?", "Next.*"]
    assert read_logs([*before, boundary, after[0], asked, after[1]])[0] == [
        ["List.", "I look.*", "x.py", "One file.*"],
        second,
    ]


@pytest.mark.parametrize("write", logs.SESSIONS)
def test_invalid_session_line_stops_targets(write):
    lines = write("s", [user("A"), reply("B"), user("Lost"), reply("C")])
    Path("logs").mkdir()
    Path("logs/s.jsonl").write_text("".join(json.dumps(line).replace('"Lost"', "Lost") + "\n" for line in lines))
    (conversation,), _ = read_logs()
    assert [text for text in conversation if text.endswith("*")] == ["B*"]


@pytest.mark.parametrize("write", logs.SESSIONS)
def test_forked_session_targets_copied_replies_once(write):
    fork = write("s", [*LISTING[:3], reply("Just x.py.")])
    runs, _ = read_logs(write("s", LISTING), fork)
    assert sorted(run[1] for run in runs) == ["I look.", "I look.*"]
    assert sorted(run[-1] for run in runs) == ["Just x.py.*", "One file.*"]


def test_sub_agent_rows_share_parent_split():
    Path("logs").mkdir()
    for n in range(16):
        main, helper = ([user(f"{who} {n}"), reply(f"family {n}")] for who in ("Task", "Help with"))
        if n % 2:
            Path(f"logs/s{n}/subagents").mkdir(parents=True)
            write_lines(f"logs/s{n}.jsonl", logs.claude_code(f"s{n}", main))
            write_lines(f"logs/s{n}/subagents/agent-1.jsonl", logs.claude_code(f"s{n}", helper, isSidechain=True))
        else:
            spawn = {"subagent": {"thread_spawn": {"parent_thread_id": f"s{n}"}}}
            write_lines(f"logs/s{n}.jsonl", logs.codex(f"s{n}", main))
            write_lines(f"logs/child{n}.jsonl", logs.codex(f"c{n}", helper, source=spawn))
    manifest = release_dataset(
        sources=[{"path": "logs", "all_good": True}], validation_share=0.5, formats=["sft"]
    ).manifest
    train, validation = (
        [row["messages"][-1]["content"] for row in read_dataset_rows(splits=[one])] for one in manifest.rows["sft"]
    )
    assert len(train) + len(validation) == 32 and not set(train) & set(validation)
    assert len(manifest.files) <= 4  # small files share parts
    assert build_curated_table(sources=["logs/s1.jsonl"]).height == 2  # a session brings its sub-agents along


def codex_line(kind, **payload):
    return {"type": kind, "payload": payload}


def test_codex_rollbacks_compactions_exit_codes_and_free_text():
    failed = "Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 2\nOutput:\n"
    lines = logs.codex(
        "s", [user("Fix."), reply("Try.", a="make"), result("a", failed), reply("Ok."), user("No"), reply("Oh")]
    )
    summary = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Summary"}]}
    lines += [
        codex_line("event_msg", type="thread_rolled_back", num_turns=1),
        codex_line("compacted", message="", replacement_history=[summary]),
        codex_line("response_item", type="custom_tool_call", call_id="p", name="apply_patch", input="*** Begin"),
        codex_line("response_item", type="custom_tool_call_output", call_id="p", output="Exit code: 0"),
    ]
    assert read_logs(lines) == (
        [["Fix.", "Try.", failed, "Ok.*"], ["Summary", "*", "Exit code: 0"]],
        {"replies that the user took back": 1},
    )
    assert build_curated_table(sources=[{"path": "logs", "all_good": True}])["reject_reason"].to_list() == [None, None]


def test_task_hash_skips_boilerplate():
    def session(directory, task):
        return logs.codex(
            directory + task, [user(f"<environment_context>{directory}</environment_context>"), user(task), reply("Ok")]
        )

    read_logs(session("/a", "Sort"), session("/b", "Sort"), session("/a", "Merge"))
    first, second, third = build_curated_table(sources="logs")["task_id"]
    assert first == second != third


def test_atif_handoffs_copied_context_and_the_trials_reward():
    (trajectory,) = logs.atif("s", LISTING)
    trajectory["steps"] += [
        {"source": "system", "message": "Handoff", "extra": {"context_management": {"boundary": "replace"}}},
        {"source": "user", "message": "Summary"},
        {"source": "agent", "message": "Old", "is_copied_context": True},
        {"source": "user", "message": "Go on"},
        {"source": "agent", "message": "New"},
    ]
    Path("logs/trial/agent").mkdir(parents=True)
    Path("logs/trial/agent/trajectory.json").write_text(json.dumps(trajectory, indent=2))
    for reward, status in ((1.0, "MAPPED"), (0, "SKIPPED")):
        Path("logs/trial/result.json").write_text(json.dumps({"verifier_result": {"rewards": {"reward": reward}}}))
        assert build_curated_table(sources="logs")["status"].to_list() == [status, status]
    assert read_logs()[0] == [["List.", "I look.*", "x.py", "One file.*"], ["Summary", "Old", "Go on", "New*"]]


def test_inspect_resolves_attachments_and_leaves_the_scorers_calls_out():
    (log,) = logs.inspect_log("1", [user("attachment://ab12"), reply("2")])
    graded = logs.inspect_log("g", [user("Grade it."), reply("GRADE: C")])[0]["samples"][0]["events"]
    log["samples"][0]["events"] += [{"event": "span_begin", "type": "scorers"}, *graded]
    log["samples"][0]["attachments"] = {"ab12": "1 + 1?"}
    log["samples"].append({"id": 2, "epoch": 1, "error": {"message": "timeout"}})
    assert read_logs([log]) == ([["1 + 1?", "2*"]], {"samples that ended in an error or were invalidated": 1})


def test_anthropic_server_tools_get_their_own_turns_and_citations_are_joined():
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"url": "u", "encrypted_content": "zz"}]},
        {"type": "text", "text": "It is "},
        {"type": "text", "text": "sunny", "citations": [{"url": "u"}]},
    ]
    answer = {"role": "assistant", "content": blocks}
    for record in (
        {"messages": [user("Weather?"), answer]},
        {"request": {"messages": [user("Weather?")]}, "response": answer},
    ):
        assert read_logs([record])[0] == [["Weather?", "*", '[{"url": "u"}]', "It is sunny*"]]


def span(span_id, parent=None, **attributes):
    return {"trace_id": "t", "span_id": span_id, "parent_span_id": parent, "attributes": attributes}


def test_nested_empty_and_truncated_spans_are_skipped():
    flat = {"prompt.0.role": "user", "prompt.0.content": "Hi", "completion.0.content": "Hello"}
    flat = {f"gen_ai.{key}": value for key, value in flat.items()}
    cut = {"openinference.span.kind": "LLM", "llm.input_messages.5.message.role": "user"}
    spans = [
        span("1", **flat),
        span("2", "1", **flat),
        span("3", **{"gen_ai.operation.name": "chat"}),
        span("4", **cut),
    ]
    assert read_logs([{"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]}]) == (
        [["Hi", "Hello*"]],
        {
            "calls that were logged twice": 1,
            "calls whose messages were not logged": 1,
            "spans that lost messages to a limit on their attributes": 1,
        },
    )


def test_spans_with_gemini_bodies():
    request = {"config": {"system_instruction": "Be brief."}, "contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
    response = {"content": {"role": "model", "parts": [{"text": "Hello"}]}, "finish_reason": "STOP"}
    fields = {
        "gcp.vertex.agent.llm_request": json.dumps(request),
        "gcp.vertex.agent.llm_response": json.dumps(response),
    }
    assert read_logs([span("1", **fields, **{"gen_ai.usage.output_tokens": 5})])[0] == [["Be brief.", "Hi", "Hello*"]]


def test_event_messages_with_bare_function_names_and_error_fields():
    messages = [
        {"type": "user", "message": user("Pay.")},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": "pay", "args": {}}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "content": ""}], "error": "No account"},
        {"role": "assistant", "tool_calls": [{"id": "b", "function": "pay", "args": {"account": 1}}]},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "content": "Paid"}], "error": None},
        {"type": "assistant", "message": reply("Done.")},
    ]
    assert read_logs([{"messages": messages}])[0] == [["Pay.", "", "No account", "*", "Paid", "Done.*"]]


def test_claude_code_publishes_no_reply_without_its_prompt():
    assert read_logs(logs.claude_code("s", [reply("Out of nowhere.")])) == (
        [],
        {"replies whose earlier turns are not in the log": 1},
    )


def test_smolagents_telemetry_lists_reasoning_as_text_and_leaves_the_code_block_open():
    texts = {
        "llm.output_messages.0.message.contents.0": "<code>\nf()\n",
        "llm.output_messages.0.message.contents.1": "Hm.",
    }
    fields = {f"{key}.message_content.text": text for key, text in texts.items()}
    for index, (role, text) in enumerate([("system", "End with </code>"), ("user", "Go")]):
        fields |= {
            f"llm.input_messages.{index}.message.role": role,
            f"llm.input_messages.{index}.message.content": text,
        }
    fields["output.value"] = json.dumps({"content": "<code>\nf()\n", "raw": "Choice(finish_reason='stop')"})
    assert read_logs([span("1", **fields)])[0] == [["End with </code>", "Go", "<code>\nf()\n</code>*"]]


def test_langfuse_takes_schemas_out_of_the_prompt_and_a_score_only_by_its_name():
    prompt = [user("Hi"), {"role": "tool", "content": logs.TOOLS[0]}]
    call = {"id": "1", "traceId": "t", "type": "GENERATION", "input": json.dumps(prompt), "output": "Hello"}
    download = {"trace": {"id": "t", "scores": [{"name": "toxicity", "value": 1}]}, "observations": [call]}
    assert read_logs([download])[0] == [["Hi", "Hello*"]]
    assert build_curated_table(sources="logs")["reject_reason"].to_list() == ["unjudged"]
    assert build_curated_table(sources=[{"path": "logs", "outcome": "toxicity", "pass_value": 0}])[
        "status"
    ].to_list() == ["SKIPPED"]


@pytest.mark.parametrize(
    ("request_body", "response"),
    [
        (
            {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
            {"candidates": [{"content": {"role": "model", "parts": [{"text": "Hello"}]}, "finishReason": "STOP"}]},
        ),
        (
            {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]},
            {"output": {"message": {"role": "assistant", "content": [{"text": "Hello"}]}}, "stopReason": "end_turn"},
        ),
    ],
)
def test_call_log_with_gemini_or_bedrock_bodies(request_body, response):
    assert read_logs([{"request": request_body, "response": response}])[0] == [["Hi", "Hello*"]]


def test_usage_is_summed_over_the_replies_in_every_format():
    read_logs(*(write(write.__name__, [user(write.__name__), *LISTING[1:]]) for write in logs.ALL[1:]))
    assert build_curated_table(sources="logs").select("input_tokens", "output_tokens").rows() == [(200, 20)] * len(
        logs.ALL[1:]
    )


def test_only_changed_files_are_scanned(monkeypatch):
    read_logs(*(logs.codex(name, [user(name), reply("Ok")]) for name in "abc"))
    scanned, open_lines = [], scanner.open_lines
    monkeypatch.setattr(scanner, "open_lines", lambda path: scanned.append(path.name) or open_lines(path))
    write_lines("logs/1.jsonl", logs.codex("b", [user("b"), reply("Changed")]))
    assert read_logs()[0] == [["a", "Ok*"], ["b", "Changed*"], ["c", "Ok*"]]
    assert scanned == ["1.jsonl"]
