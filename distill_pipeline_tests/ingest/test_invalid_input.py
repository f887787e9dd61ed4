import json
from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.errors import PipelineError
from distill_pipeline.ingest import chunks, lines
from distill_pipeline.ingest.update import update_index
from distill_pipeline_tests.support.pipeline import (
    get_reject_reasons,
    load_hf_dataset,
    make_chat,
    read_dataset_rows,
    read_lines,
    release_dataset,
    write_traces,
)
from distill_pipeline_tests.support.tablassert import TablassertDirectory


@pytest.fixture
def source():
    directory = TablassertDirectory()
    directory.invoke([(f"PMC{number}", "passes", 3) for number in range(6)], schema=2)
    return directory


def edit_records(source, change):
    source.records.write_bytes(b"".join(change(source.records.read_bytes().splitlines(keepends=True))))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [{"role": "us', "not JSON"),
        (b"[1, 2]", "wrong shape"),
        (b'{"messages": "text", "purpose": "agent"}', "wrong shape"),
        (json.dumps(make_chat("a", 7, purpose="judge", call_index=0)).encode(), "wrong shape"),
        (
            json.dumps(make_chat("é", "b", purpose="judge", call_index=0), ensure_ascii=False).encode("cp1252"),
            "not UTF-8",
        ),
        pytest.param(b'{"a": ' + b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_invalid_line_is_reported_and_skipped(source, line, cause):
    edit_records(source, lambda good: [*good[:2], line + b"\n", *good[2:]])
    assert get_reject_reasons(sources="source") == [None] * 6
    (bad,) = read_lines(".distill/bad_lines.ndjson")
    assert (bad["file"], bad["line"], bad["cause"].startswith(cause)) == (str(source.records), 3, True)


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_run_with_missing_call_is_rejected(source, lost):
    edit_records(source, lambda good: [line for index, line in enumerate(good) if index != lost])
    assert get_reject_reasons(sources="source") == ["incomplete"] + [None] * 5


def test_many_bad_lines_block_release(source):
    edit_records(source, lambda good: [*good, *[b"oops\n"] * 5])
    with pytest.raises(PipelineError, match=r"5 of 29 lines are bad.*line 25: not JSON"):
        release_dataset(sources="source")


def test_line_over_size_limit_is_skipped(source, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 5000)
    edit_records(source, lambda good: [good[0], b"x" * 12_000 + b"\n", *good[1:]])
    assert get_reject_reasons(sources="source") == [None] * 6
    assert "longer than the limit" in read_lines(".distill/bad_lines.ndjson")[0]["cause"]


def test_bom_crlf_blank_lines_and_no_last_newline_change_nothing(source):
    release_dataset(sources="source", state_dir="clean")
    edit_records(source, lambda good: [b"\xef\xbb\xbf", b"\r\n \r\n".join(line.rstrip() for line in good)])
    release_dataset(sources="source")
    for config in ("sft", "judge"):
        assert [row["messages"] for row in read_dataset_rows(config)] == [
            row["messages"] for row in read_dataset_rows(config, "clean")
        ]
    assert [row["source_line"] for row in read_dataset_rows("steps")[:3]] == [1, 3, 5]


def test_lone_surrogate_is_replaced_and_counted(source):
    edit_records(source, lambda good: [line.replace(b"step 2.", rb"step \ud83d.") for line in good])
    release_dataset(sources="source")
    assert "step \ufffd." in read_dataset_rows()[0]["messages"][-1]["content"]
    assert sum(part.repaired_lines for part in update_index(load_settings({"sources": "source"})).chunks) == 6


def test_large_and_typed_looking_strings_round_trip():
    answers = ["x y " * 5_000_000, "007", "2024-01-01"]
    release_dataset(
        sources=write_traces([make_chat(str(index), answer) for index, answer in enumerate(answers)]),
        formats="sft",
        validation_share=0,
    )
    assert [
        row["messages"][1]["content"] for row in load_hf_dataset(".distill/datasets/latest", split="train")
    ] == answers


@pytest.mark.parametrize("change", ["truncated", "same size", "rewritten and longer"])
def test_rewritten_source_is_read_again(source, monkeypatch, change):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2500)
    release_dataset(sources="source")
    edit_records(
        source,
        lambda good: [line.replace(b"Map PMC1.", b"Pam PMC1.") for line in good][
            : 12 if change == "truncated" else None
        ],
    )
    if change == "rewritten and longer":
        source.invoke([("PMC7", "passes", 1)], schema=2)
    release_dataset(sources="source", allow_shrink=True)
    assert "Pam PMC1" in read_dataset_rows()[1]["messages"][1]["content"]
    assert len(read_dataset_rows()) == {"truncated": 3, "same size": 6, "rewritten and longer": 7}[change]


def test_sources_are_never_written_to(source):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in [source.root, *source.root.rglob("*")]}

    before = snapshot()
    release_dataset(sources=["source", "source/distill", str(source.records.absolute())])
    assert (snapshot(), len(read_dataset_rows())) == (before, 6)


def test_corrupt_state_in_source_stops_run(source):
    Path("source/state.json").write_text('{"records": []}')
    with pytest.raises(PipelineError, match=r"source/state\.json is corrupt"):
        release_dataset(sources="source")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"question": "a", "answer": "b"}', "no known format.*fields question, answer.*Claude Code"),
        (json.dumps(make_chat("a", "b", reward=1)).encode(), r"(?s)all_good = true.*messages, reward"),
    ],
)
def test_unusable_source_error_names_remedy(data, message):
    Path("traces.json").write_bytes(data)
    with pytest.raises(PipelineError, match=message):
        release_dataset(sources="traces.json")
