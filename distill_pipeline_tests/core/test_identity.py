"""Runs and tasks are known by their content, not by their file, their line or their JSON's escapes."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distill_pipeline.core import identity
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.ingest import chunks
from distill_pipeline.ingest.summary import CONTENT_HASHES
from distill_pipeline_tests.support.pipeline import (
    ALL_FORMATS,
    build_curated_table,
    get_reject_reasons,
    make_chat,
    make_tool_call,
    read_dataset_rows,
    read_lines,
    release_dataset,
    write_lines,
    write_traces,
)
from distill_pipeline_tests.support.tablassert import TablassertDirectory

WRITERS = [
    json.dumps,
    lambda value: json.dumps(value, ensure_ascii=False, separators=(",", ":")),
    lambda value: json.dumps(value, sort_keys=True).replace("/", "\\/").replace("<", "\\u003C"),
]
TEXT = st.sampled_from(["é/1", "<β>", "a@x.org", "b@y.org", "😀"])


def make_dialogue(*texts, **fields):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": turns, **fields}


@st.composite
def trace(draw):
    value = make_dialogue(*draw(st.lists(TEXT, min_size=2, max_size=4)), ok=draw(st.sampled_from([0, 1, 2])))
    if draw(st.booleans()):
        value["messages"][1]["tool_calls"] = [make_tool_call(1, "f", {"x": draw(TEXT)})]
    return value | {"model": draw(st.sampled_from(["a", "b"]))}


def read_all_rows(state_dir):
    """Every row, without its place in the files."""
    return sorted(
        json.dumps([config, split, row | {"source_path": 0, "source_line": 0}], sort_keys=True)
        for config in ALL_FORMATS
        for split in ("train", "validation")
        for row in read_dataset_rows(config, state_dir, [split])
    )


def clear_directory():
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def test_stored_hashes_keep_their_values():
    table = build_curated_table(sources=write_traces([make_dialogue("Hi é", "<think>Hm.</think>Hello a@x.org")]))
    assert table.select("run_id", "task_id").row(0) == ("df3aec4dd9e81162", "56da6b13ddb61a21")
    assert scan_table(Path(".distill/cache/locations.parquet")).collect().select(CONTENT_HASHES).row(0) == (
        14796171837968327561,
        369063218948097205,
        8469918625112409845,
    )
    assert (
        identity.compute_task_hash("New task:\nWhat is 2 + 7?")
        == identity.compute_task_hash("what is 2 + 7? ")
        == 7216793234335101495
    )
    assert [identity.is_in_validation_split("text 1", share) for share in (0.49, 0.51)] == [False, True]
    TablassertDirectory().invoke([("PMC1", "passes", 2)])
    build_curated_table(sources="source")
    assert scan_table(Path(".distill/memory/outcomes.parquet")).collect()["memory_key"].to_list() == [
        "PMC1 2026-09-04T00:00:00.250000+00:00 3670377335618836804 0"
    ]


@settings(max_examples=12)
@given(st.lists(trace(), min_size=3, max_size=10), st.sampled_from([{}, {"best_n": 1}]), st.randoms())
@pytest.mark.slow
def test_reordering_splitting_renaming_and_escaping_traces_changes_no_row(values, options, random):
    clear_directory()
    values.append(make_chat("always", "there", ok=1))
    options = options | {"validation_share": 0.5}
    release_dataset(sources=write_traces(values, outcome="ok"), **options)
    before = read_all_rows(".distill")

    Path("moved").mkdir()
    for value in random.sample(values, len(values)):
        with Path(f"moved/{random.randint(1, 3)}.jsonl").open("a") as file:
            file.write(random.choice(WRITERS)(value) + "\n")
    options["sources"] = [{"path": "moved", "outcome": "ok"}]
    result = release_dataset(**options)
    release_dataset(**options, state_dir="fresh")
    assert before == read_all_rows(".distill") == read_all_rows("fresh") != []
    assert (result.problems, result.manifest.changes.removed, result.manifest.changes.added) == ({}, {}, {})


@settings(max_examples=5)
@given(st.sampled_from([1, 2]), st.randoms())
def test_moved_and_reescaped_records_keep_rows_and_outcomes(schema, random):
    clear_directory()
    source = TablassertDirectory()
    for runs in ([("PMC1", "passes", 2), ("PMC2", "passes", 1)], [("PMC1", "judged_down", 1)]):
        source.invoke(runs, schema=schema)
        release_dataset(sources="source")
    before = read_all_rows(".distill")
    source.records.write_text("".join(random.choice(WRITERS)(line) + "\n" for line in read_lines(source.records)))
    source.root.rename("moved")
    assert not release_dataset(sources="moved").problems
    assert (read_all_rows(".distill"), len(read_dataset_rows())) == (before, 2)


def test_duplicates_among_records_do_not_depend_on_escaping():
    source = TablassertDirectory()
    source.invoke([("PMC1", "passes", 2)] * 3, schema=2, judge=False)
    lines = [
        json.loads(json.dumps(line).replace(f"RUN-{index // 2}-", "é/"))
        for index, line in enumerate(read_lines(source.records))
    ]
    source.records.write_text("".join(WRITERS[index // 2](line) + "\n" for index, line in enumerate(lines)))
    assert get_reject_reasons(sources="source") == [None, "duplicate", "duplicate"]


def test_package_versions_are_not_email_addresses():
    values = [make_chat("Install it.", f"npm i {package}") for package in ("foo@1.2.3", "bar@4.5.6", "baz@1.0.0-rc.x")]
    assert get_reject_reasons(sources=write_traces(values)) == [None] * 3


def test_replaced_file_fails_shrink_check():
    release_dataset(sources=write_traces([make_chat(f"old {n}", "a") for n in range(10)]))
    problems = release_dataset(
        sources=write_traces([make_chat(f"new {n}", "a") for n in range(10)]), formats="sft"
    ).problems
    assert "10 of 10 rows" in problems["no_sudden_shrink"]


def test_equal_task_ids_of_different_files_do_not_collide():
    sources = []
    for name, shift in [("a", 0), ("b", 20), ("c", 1)]:
        write_lines(f"{name}.jsonl", [make_chat(f"text {(n + shift) % 40}", name, task_id=n) for n in range(20)])
        sources.append({"path": f"{name}.jsonl", "all_good": True})
        assert set(get_reject_reasons(sources=sources, best_n=1, validation_share=0.5)) == {None}
    table = build_curated_table(sources=sources)
    assert table["split"][1:20].to_list() == table["split"][40:59].to_list()  # the same texts


def test_task_id_groups_different_prompts():
    values = [make_chat(f"wording {n}", "a", task_id=n % 5) for n in range(30)]
    table = build_curated_table(sources=write_traces(values), validation_share=0.5, best_n=1)
    assert table.select("task_id", "split").n_unique() == table["reject_reason"].null_count() == 5


@pytest.mark.parametrize("greeting", ["Hi", "Hello there, I could use some help with a thing today."])
def test_task_hash_skips_greeting_turn(greeting):
    values = [make_dialogue(greeting, "What can I do?", f"question {n // 2}", f"answer {n}") for n in range(40)]
    table = build_curated_table(sources=write_traces(values), validation_share=0.5)
    assert (table["task_id"].n_unique(), table.select("task_id", "split").n_unique()) == (20, 20)
    assert table["split"].n_unique() == 2


def test_task_hash_skips_observations():
    values = [make_dialogue("Count them.", f"<code>count({n})</code>", f"It gave {n}", "Done.") for n in range(3)]
    assert build_curated_table(sources=write_traces(values))["task_id"].n_unique() == 1


def test_edit_in_appended_file_is_detected(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)
    values = [make_chat(f"question {n:02}", "old") for n in range(40)]
    release_dataset(sources=write_traces(values), formats="sft")
    for index in (5, 7, 22):
        values[index] = make_chat(f"question {index:02}", "new")
        values.append(make_chat(f"more {index}", "old"))
        release_dataset(sources=write_traces(values), formats="sft")
        assert read_dataset_rows()[index]["messages"][1]["content"] == "new"
