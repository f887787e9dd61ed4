"""What the checks on imported logs do to the curated table, the rows and the card."""

import json
from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.curation.curate import curate
from distill_pipeline.ingest.verdicts import parse_label
from distill_pipeline_tests.support import agent_logs, logs
from distill_pipeline_tests.support.logs import reply, result, user
from distill_pipeline_tests.support.parsing import parse_records
from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    read_dataset_rows,
    release_dataset,
    write_lines,
    write_traces,
)

SOURCES = [{"path": "logs", "all_good": True}]
LISTING = [user("List."), reply("I look.", a="ls"), result("a", "x.py"), reply("One file.")]


def write_log(name, records):
    Path("logs", name).parent.mkdir(parents=True, exist_ok=True)
    write_lines(Path("logs", name), records)


def read_targets(config="sft"):
    rows = read_dataset_rows(config)
    turns = (pair for row in rows for pair in zip(row["messages"], row["is_target"], strict=True))
    return sorted(turn["content"].partition("\n")[0] for turn, is_target in turns if is_target)


def test_gap_keeps_earlier_targets_and_is_named():
    widget, image = user([{"type": "widget"}]), user([{"type": "image_url"}])
    sources = write_traces(
        [
            {
                "messages": [
                    user("Q"),
                    reply("A"),
                    widget,
                    reply("B"),
                    image,
                    reply("", a="ls") | {"finish_reason": "x"},
                ]
            },
            {"messages": [widget, reply("C")]},
            {"messages": [user("<image>Who?"), reply("D")], "images": ["1.jpg"]},
        ]
    )
    assert build_curated_table(sources=sources)["reject_reason", "context_gap"].rows() == [
        (None, "unknown block type 'widget'"),
        ("context_gap", "unknown block type 'widget'"),
        ("missing_image", None),
    ]
    log = []
    curate(load_settings({"sources": sources}), log.append)
    assert "2 conversations' replies from unknown block type 'widget'" in log[0]
    release_dataset(sources=sources)
    assert [len(row["messages"]) for row in read_dataset_rows()] == [2]
    assert [row["completion"][0]["content"] for row in read_dataset_rows("steps")] == ["A"]


def test_undeclared_tools_are_counted():
    sources = write_traces([{"messages": LISTING}, {"messages": [user("Other."), *LISTING[1:]], "tools": logs.TOOLS}])
    release_dataset(sources=sources)
    assert "whose schema their log lacks | 1 |" in Path(".distill/datasets/latest/README.md").read_text()
    table = build_curated_table(sources=sources, filter="ARRAY_LENGTH(undeclared_tools) = 0")
    assert table["undeclared_tools", "reject_reason"].rows() == [(["shell"], "filtered"), ([], None)]


def test_train_on_failed_steps():
    failed = [reply("Failed", a="make"), result("a", "Exit code 2")]
    unparsable = [reply("Broken"), user("Previous response had parsing errors:")]
    sources = write_traces([[user("Q"), *unparsable, *failed, reply("Done")], [user("R"), *failed]])
    assert release_dataset(sources=sources).manifest.rejected == {"no_target": 1}
    assert read_targets() == ["Done"]
    release_dataset(sources=sources, train_on_failed_steps=True)
    assert read_targets() == read_targets("tools") == ["Done", "Failed", "Failed"]
    assert len(read_dataset_rows("steps")) == 3


def test_codex_history_base_is_followed_and_revert_replaces_thread():
    def write_rollout(day, suffix, thread_id, messages, base=None, **meta):
        position = base and {"thread_id": base[0], "end_ordinal_exclusive": base[1]}
        lines = [
            one for one in logs.codex(thread_id, messages, history_base=position, **meta) if one["type"] != "event_msg"
        ]
        lines = [line | {"ordinal": ordinal} for ordinal, line in enumerate(lines, base[1] if base else 0)]
        write_log(f"sessions/{day}/rollout-2026-12-{day}T10-00-00-{suffix}.jsonl", lines)

    write_rollout(20, "t1", "t1", [user("Heron."), reply("Noted."), user("Delete."), reply("Reverted.")])
    write_rollout(21, "t1_r2", "t1", [user("Name?"), reply("Heron.")], ("t1", 4))
    write_rollout(22, "t3", "t3", [user("Backwards?"), reply("noreH")], ("r2", 8), forked_from_id="t1")
    write_rollout(22, "t4", "t4", [user("And?"), reply("Unknown.")], ("missing", 4))
    assert release_dataset(sources=SOURCES).manifest.rejected == {"context_gap": 1}
    assert read_targets() == ["Heron.", "Noted.", "noreH"]
    assert "Reverted." not in str(read_dataset_rows())


def test_call_of_two_instruments_is_taught_once():
    observations = logs.langfuse("other-trace", LISTING)
    for observation in observations:  # this instrument omits the tools
        observation["input"] = {"messages": json.loads(json.loads(observation["input"]))["messages"]}
    write_log("langfuse.jsonl", observations)
    write_log("spans.jsonl", logs.otel_genai("s", LISTING))
    release_dataset(sources=SOURCES)
    assert read_targets() == ["I look.", "One file."]
    assert read_dataset_rows("tools")[0]["tools"] == logs.TOOLS


def test_session_file_and_call_log_of_one_run_are_taught_once():
    call_id = "toolu_01JH2WF2prmeHwr12VBMNBcD"
    messages = [user("List."), reply("I look.", **{call_id: "ls"}), result(call_id, "x.py"), reply("One file.")]
    write_log("session.jsonl", logs.claude_code("s", [*messages, user("Thanks."), reply("Welcome.")]))
    write_log("proxy.jsonl", logs.anthropic_pairs("s", [{"role": "system", "content": "Be brief."}, *messages]))
    assert release_dataset(sources=SOURCES).manifest.rejected == {"duplicate": 1}
    assert read_targets() == ["I look.", "One file.", "Welcome."]


def test_directory_finds_traj_files_and_omits_companion_files():
    first_turn = user([{"type": "text", "text": text} for text in ("<task>Go</task>", "<environment_details>")])
    history = [first_turn, reply("A") | {"modelInfo": {"modelId": "m"}}, user("More"), reply("B")]
    write_log("task/api_conversation_history.json", [history])
    write_log("task/ui_messages.json", [[{"conversationHistoryIndex": 2, "conversationHistoryDeletedRange": [2, 3]}]])
    write_log("run.traj", agent_logs.swe_agent("s", LISTING))
    assert parse_records([history[:2]])[0].metadata.model_id == "m"
    build_curated_table(sources=SOURCES)
    summary = curate(load_settings({"sources": SOURCES}), print)
    assert [source.format for source in summary.sources[1:]] == ["swe-agent", "cline"]
    release_dataset(sources=SOURCES)
    assert read_targets() == ["A", "I look.", "One file."]


@pytest.mark.parametrize(
    ("value", "expected", "status"),
    [
        ("1,0", None, "MAPPED"),
        ("0,75", None, "SKIPPED"),
        ("1,0", 1, "MAPPED"),
        ("NaN", None, None),
        ("#N/A", None, None),
        ("nan", "pass", None),
        ("None", "none", "MAPPED"),
    ],
)
def test_decimal_comma_and_missing_label(value, expected, status):
    assert parse_label(value, expected)[0] == status
