"""Random histories of Tablassert invocations, against their known truth."""

import itertools
import re
import shutil

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from distill_pipeline.dataset.release import segments
from distill_pipeline.ingest import chunks
from distill_pipeline_tests.support.pipeline import (
    ALL_FORMATS,
    build_curated_table,
    get_reject_reasons,
    read_dataset_rows,
    release_dataset,
)
from distill_pipeline_tests.support.tablassert import ENDINGS, TablassertDirectory

ENDING = st.sampled_from(["passes", "passes", *ENDINGS])
RUNS = st.lists(st.tuples(st.sampled_from(["PMC1", "PMC2", "PMC3"]), ENDING, st.integers(1, 3)), min_size=1, max_size=3)
OPTIONS = {"schema": st.sampled_from([1, 2]), "judge": st.booleans(), "reflexion": st.booleans()}
PROCESS = st.fixed_dictionaries({"runs": RUNS, "records": st.sampled_from([True, True, True, False]), **OPTIONS})


def create_source():
    for directory in ("source", ".distill", "full"):
        shutil.rmtree(directory, ignore_errors=True)
    source = TablassertDirectory()
    source.invoke([("PMC9", "passes", 1)])  # so that a build which publishes nothing fails
    return source


def build_dataset(**options):
    assert not release_dataset(sources="source", allow_shrink=True, **options).problems
    assert "PMC9" in [row["task_id"] for row in read_dataset_rows("sft", options.get("state_dir", ".distill"))]


def find_markers(row):
    return set(re.findall(r"RUN-\d+-", str(row)))


@settings(max_examples=30, phases=[Phase.generate])  # shrinking takes minutes
@given(nights=st.lists(st.lists(PROCESS, min_size=1, max_size=2), min_size=1, max_size=3), random=st.randoms())
def test_reruns_kills_and_interleaved_writers_never_publish_failed_run(nights, random):
    source = create_source()
    # If one process overwrites another's state and an unrecorded run then passes, the files look like one passed run.
    has_concurrent_processes = any(len(night) > 1 for night in nights)
    for night in nights:
        for options in night:
            options["records"] |= has_concurrent_processes
        lifetimes = [random.choice([None, None, random.randint(1, 8)]) for _ in night]
        running = [
            itertools.islice(source.process(**options), lifetime)
            for options, lifetime in zip(night, lifetimes, strict=True)
        ]
        while running:
            if next(process := random.choice(running), "ended") == "ended":
                running.remove(process)
        if random.random() < 0.3:
            build_curated_table(sources="source")
    build_dataset()
    for row in read_dataset_rows("sft") + read_dataset_rows("steps"):
        assert [source.endings[marker] for marker in find_markers(row)] == ["passes"]


@settings(max_examples=20)
@given(st.lists(st.fixed_dictionaries({"runs": RUNS.map(lambda runs: runs[:1]), **OPTIONS}), min_size=1, max_size=4))
def test_proven_pass_is_kept_after_later_runs(nights):
    source = create_source()
    for night in nights:
        source.invoke(**night)
        build_curated_table(sources="source")
    build_dataset()
    kept = {marker for row in read_dataset_rows("sft") for marker in find_markers(row)}
    passed = {marker for marker, ending in source.endings.items() if ending == "passes"}
    # These two leave counters that an unrecorded run, or an edit of a later answer, would leave too.
    is_provable = not {"no_calls", "rule_rescue", "max_steps"} & set(source.endings.values())
    assert kept == passed if is_provable else kept <= passed


@settings(max_examples=12)
@given(nights=st.lists(RUNS, min_size=1, max_size=3), schema=st.sampled_from([1, 2]), random=st.randoms())
def test_nightly_builds_give_rows_of_one_full_build(monkeypatch, nights, schema, random):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1500)
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 3000)
    source, numbers = create_source(), itertools.count(10)
    for runs in nights:
        # Schema 1 forgets an outcome when its article runs again, so there each article is new.
        source.invoke([(pmc if schema == 2 else f"PMC{next(numbers)}", *rest) for pmc, *rest in runs], schema=schema)
        whole = source.records.read_bytes()
        with source.records.open("r+b") as file:  # a build can find the last line half written
            file.truncate(cut := len(whole) - random.randint(0, 60))
            build_curated_table(sources="source")
            file.seek(cut)
            file.write(whole[cut:])
        build_dataset()
    build_dataset(state_dir="full")
    for config in ALL_FORMATS:
        assert read_dataset_rows(config) == read_dataset_rows(config, "full")


@pytest.mark.parametrize(
    ("schema", "expected"),
    [(1, ["unknown_outcome", "unknown_outcome", None, "not_passed"]), (2, ["not_passed", None, None, "not_passed"])],
)
def test_state_json_applies_to_latest_run_only(schema, expected):
    source = TablassertDirectory()
    source.invoke([("PMC1", "low", 3), ("PMC2", "passes", 1)], schema=schema)
    source.invoke([("PMC1", "passes", 1), ("PMC2", "judged_down", 2)], schema=schema)
    assert get_reject_reasons(sources="source") == expected


@pytest.mark.parametrize("schema", [1, 2])
def test_rescued_runs_give_only_their_revision(schema):
    source = TablassertDirectory()
    source.invoke([("PMC1", "reflexion_rescue", 1), ("PMC2", "rule_rescue", 1), ("PMC3", "low", 1)], schema=schema)
    source.invoke([("PMC4", "passes", 2)], schema=schema)
    assert get_reject_reasons(sources="source") == ["rescued", "rescued", "not_passed", None]
    release_dataset(sources="source")
    assert [row["task_id"] for row in read_dataset_rows("reflexion")] == ["PMC1"]
    assert [row["task_id"] for row in read_dataset_rows("judge")] == ["PMC1", "PMC2", "PMC4"]


def test_unrecorded_pass_is_not_assigned_to_previous_run():
    source = TablassertDirectory()
    source.invoke([("PMC1", "judged_down", 1)])
    source.invoke([("PMC1", "passes", 1)], records=False)
    assert get_reject_reasons(sources="source") == ["unknown_outcome"]


def test_pass_is_not_assigned_to_concurrent_run():
    source = TablassertDirectory()
    wrong, right = (source.process([("PMC1", ending, 1)], judge=False, reflexion=False) for ending in ("low", "passes"))
    for process in (wrong, right, right, wrong, wrong, right):
        next(process)
    assert get_reject_reasons(sources="source") == ["unknown_outcome"] * 2


def test_text_and_roles_are_recovered():
    TablassertDirectory().invoke([("PMC1", "passes", 2)])
    release_dataset(sources="source")
    first = "Thought: step 0.\n<code>\nprint('RUN-0-')\n</code>"
    assert [(turn["role"], turn["content"]) for turn in read_dataset_rows()[0]["messages"]] == [
        ("system", 'You map tables.\nIt\'s "quoted" β\u2028.'),
        ("user", "New task:\nMap PMC1."),
        ("assistant", first),
        ("user", "Observation:\nrow\\0"),
        ("assistant", "Thought: step 1.\n<code>\nfinal_answer('RUN-0-')\n</code>"),
    ]
    assert read_dataset_rows("steps")[1]["prompt"][2]["content"] == f"{first}\nCalling tools:\n[{{'id': 'call_0'}}]"


def test_pass_after_run_that_hit_max_steps_is_proven_by_its_judge_line():
    source = TablassertDirectory()
    source.invoke([("PMC1", "max_steps", 2)])
    source.invoke([("PMC1", "passes", 2)])
    assert get_reject_reasons(sources="source") == ["unknown_outcome", None]


@pytest.mark.parametrize("schema", [1, 2])
def test_run_whose_first_reply_is_null_stays_one_run(schema):
    TablassertDirectory().invoke([("PMC1", "passes", 2)], schema=schema, has_null_reply=True)
    table = build_curated_table(sources="source")
    assert table.select("status", "turns", "reject_reason").rows() == [("MAPPED", 3, "empty_reply")]
