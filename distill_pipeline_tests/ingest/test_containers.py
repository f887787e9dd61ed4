"""The same records give the same rows however they were saved, and damage gives a message."""

import gzip
import json
import random
import zipfile
from compression import zstd
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distill_pipeline.errors import PipelineError
from distill_pipeline.ingest.containers import limits
from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.fuzzing import damaged_bytes, damaged_value
from distill_pipeline_tests.support.logs import reply, result, user
from distill_pipeline_tests.support.pipeline import build_curated_table, read_dataset_rows, release_dataset, write_lines

MESSAGES = [user("Née\u2028?"), reply("I look.", "Hm.", a="ls"), result("a", "x.py"), reply("One file.")]
RECORDS = [*logs.chat("a", MESSAGES), *logs.chat("b", [user("Hi"), reply("Hello")])]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


FILE_CONTENTS = {
    "lines.jsonl": LINES.encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "in-a-row.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "wrapped.json": json.dumps({"data": RECORDS, "meta": {"page": float("nan")}}, indent=1).encode(),
    "mac.jsonl": LINES.replace("\n", "\r").encode(),
    "powershell.jsonl": LINES.encode("utf-16"),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "layers.json.zst": zstd.compress(json.dumps(RECORDS, indent=1).encode("utf-16")),
    "table.parquet": parquet(RECORDS),
}


def test_every_container_gives_the_same_rows():
    from datasets import Dataset, DatasetDict

    Path("logs").mkdir()
    for name, data in FILE_CONTENTS.items():
        Path("logs", name).write_bytes(data)
    DatasetDict(train=Dataset.from_list(RECORDS)).save_to_disk("logs/saved")
    Path("logs/config.json").write_text('{"retries": 3}')
    release_dataset(sources=[{"path": "logs", "all_good": True}], keep_duplicates=True)
    published = [json.dumps([row["messages"], row["tools"]], sort_keys=True) for row in read_dataset_rows("tools")]
    assert len(published) == len(FILE_CONTENTS) + 1 and len(set(published)) == 1
    assert len(read_dataset_rows("sft")) == 2 * len(published)


def test_inspect_archive_with_zstd_members():
    (log,) = logs.inspect_log("1", MESSAGES, {"match": "C"})
    with zipfile.ZipFile("run.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("_journal/start.json", json.dumps({"eval": log["eval"]}))
        archive.writestr("samples/1_epoch_1.json", json.dumps(log["samples"][0], indent=1))
    assert build_curated_table(sources="run.eval").select("task_id", "status", "turns").rows() == [
        ("shell/1", "MAPPED", 2)
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b"{}\n" * 2_000_000), "compression bomb"),
        (zstd.compress(bytes(6_000_000)), "compression bomb"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"{}"))))), "packed more than"),
        (gzip.compress(LINES.encode())[:-20], "cannot be read"),
        (b"[\n" * 100_000, "nested too deeply"),
        (b'[\n {"messages": []},\n {"mess', "not JSON.*line 3"),
        (b"PAR1 and no more", "damaged table"),
        (b"id,text\n1,hi\n", "no known format. No line of it is JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_names_file_and_cause(data, message, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    Path("file.data").write_bytes(data)
    with pytest.raises(PipelineError, match=rf"file\.data .*{message}"):
        build_curated_table(sources="file.data")


def test_format_overrides_what_was_detected():
    write_lines("a.jsonl", [{"messages": MESSAGES, "response": {"choices": [{"message": reply("A review.")}]}}])
    assert build_curated_table(sources="a.jsonl")["errors", "calls", "turns"].rows() == [(0, 1, 2)]
    assert (
        build_curated_table(sources=[{"path": "a.jsonl", "format": "chat", "all_good": True}])["output_tokens"][0] < 20
    )
    with pytest.raises(PipelineError, match=r"format 'csv' is none of .*langfuse"):
        build_curated_table(sources=[{"path": "a.jsonl", "format": "csv"}])


def test_corrupt_records_and_files_raise_no_unhandled_error():
    rng = random.Random(0)
    Path("logs").mkdir()
    for write in logs.ALL:
        for number in range(25):
            write_lines(f"logs/{write.__name__}{number}.jsonl", damaged_value(write(f"r{number}", MESSAGES), rng))
    assert release_dataset(sources=[{"path": "logs", "all_good": True}], max_bad_line_share=1).manifest.counts[
        "bad_lines"
    ]
    refused = 0
    for name, data in FILE_CONTENTS.items():
        Path(name).write_bytes(damaged_bytes(data, rng))
        try:
            build_curated_table(sources=name)
        except PipelineError as error:
            refused += name in str(error)
    assert refused
