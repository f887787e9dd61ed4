"""What people decide about a run holds for its text."""

import polars as pl
import pytest

from distill_pipeline.core import identity
from distill_pipeline.core.human_reviews import HumanReview, append_reviews, read_reviews
from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.curation.curate import curate
from distill_pipeline.dataset.curation.manual_overrides import add_review_columns
from distill_pipeline.errors import PipelineError
from distill_pipeline_tests.dataset.curation.test_rules import generate_prose
from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    get_reject_reasons,
    make_chat,
    read_dataset_rows,
    release_dataset,
    write_traces,
)
from distill_pipeline_tests.support.reviews import STATE, review_rows

DUPLICATES = [
    make_chat("q", "same", task_id="a"),
    make_chat("q", "same", task_id="b"),
    make_chat("other", "text", task_id="c"),
]


def test_rejection_applies_to_duplicates_until_undone():
    release_dataset(sources=write_traces(DUPLICATES))
    review_rows("rejected", 0)
    moved = write_traces([DUPLICATES[2], make_chat("q", "same", task_id="renamed"), DUPLICATES[1]])
    assert release_dataset(sources=moved).manifest.rejected == {"rejected_in_review": 2}  # and no shrink is suspected
    assert [row["task_id"] for config in ("sft", "kto") for row in read_dataset_rows(config)] == ["c", "c"]
    assert get_reject_reasons(sources=moved, keep_duplicates=True) == [None, "rejected_in_review", "rejected_in_review"]
    review_rows("undone", 2)
    table = build_curated_table(sources=moved)
    assert (
        table.drop_nulls("duplicate_of")["duplicate_of"].item()
        in table.filter(pl.col("reject_reason").is_null())["run_id"]
    )


@pytest.mark.parametrize("task", "ab")
@pytest.mark.parametrize(
    "setting",
    [
        "withdraw={task}",
        "filter=task_id <> '{task}'",
        "filter=run_id NOT IN ('{run}')",
        "filter=task_id NOT LIKE '{task}%'",
    ],
)
def test_naming_run_never_promotes_its_duplicate(task, setting):
    run = build_curated_table(sources=write_traces(DUPLICATES)).filter(task_id=task)["run_id"].item()
    key, value = setting.format(task=task, run=run).split("=")
    assert [reason is None for reason in get_reject_reasons(sources=write_traces(DUPLICATES), **{key: value})] == [
        False,
        False,
        True,
    ]


def test_inclusive_filter_does_not_exclude_duplicates():
    values = [value | {"model": value["task_id"]} for value in DUPLICATES]
    for condition in ("task_id IN ('b', 'c')", "model_id <> 'a'"):
        assert get_reject_reasons(sources=write_traces(values), filter=condition) == ["filtered", None, None]


def test_filter_by_id_excludes_negatives():
    values = [make_chat("q", "wrong", task_id="a", ok=False), make_chat("p", "right", task_id="b", ok=True)]
    release_dataset(sources=write_traces(values, outcome="ok"), filter="task_id <> 'a'")
    assert [row["task_id"] for row in read_dataset_rows("kto")] == ["b"]


def test_rejection_promotes_no_near_duplicate():
    options = {
        "sources": write_traces([make_chat("q", generate_prose(1)), make_chat("q", f"{generate_prose(1)} more")]),
        "near_duplicates": 0.8,
    }
    table = build_curated_table(**options)
    kept = table["reject_reason"].to_list().index(None)
    assert table["duplicate_of"][1 - kept] == table["run_id"][kept]
    review_rows("rejected", kept)
    assert set(get_reject_reasons(**options)) == {"rejected_in_review", "near_duplicate"}


def test_approval_overrides_grader_and_no_other_rule():
    values = [
        make_chat("wrong", "a", ok=False),
        make_chat("unjudged", "a", ok=None),
        make_chat("cut off", "a", ok=False, finish_reason="length"),
        make_chat("withdrawn", "a", ok=False, task_id="gone"),
        make_chat("long", "a" * 999, ok=False),
    ]
    options = {"sources": write_traces(values, outcome="ok"), "withdraw": "gone", "token_limit": 100}
    build_curated_table(**options)
    review_rows("approved", *range(5))
    assert get_reject_reasons(**options) == [None, None, "cut_off_reply", "withdrawn", "too_long"]
    release_dataset(**options)
    assert [row["label"] for row in read_dataset_rows("kto")] == [True, True]


def test_review_matches_published_content():
    sources = write_traces([make_chat("q", "<think>sound</think>a"), make_chat("q", "<think>muddled</think>a")])
    build_curated_table(sources=sources)
    review_rows("rejected", 1)
    assert get_reject_reasons(sources=sources) == [None, "rejected_in_review"]
    assert get_reject_reasons(sources=sources, keep_reasoning=False) == ["rejected_in_review"] * 2


@pytest.mark.parametrize(
    ("decision", "turns", "review"), [("rejected", 3, "rejected"), ("rejected", 2, None), ("approved", 3, None)]
)
def test_rejection_applies_to_appended_log(decision, turns, review):
    verdict = HumanReview(decision=decision, content_id=identity.format_content_id(1, 0, 0), run_id="session", turns=2)
    now = pl.DataFrame({"run_id": ["session"], "turns": [turns], "text_hash": pl.Series([2], dtype=pl.UInt64)})
    assert add_review_columns(now, [verdict], ["text_hash"])["review"].item() == review


def test_unmatched_overrides_are_reported():
    name = build_curated_table(sources=write_traces(DUPLICATES))["run_id"][2]
    review_rows("rejected", 2)
    options = {"sources": write_traces(DUPLICATES[:2]), "withdraw": "a,typo", "filter": "task_id NOT IN ('b', 'it''s')"}
    build_curated_table(**options)
    curate(load_settings(options), (said := []).append)
    assert [line.partition(": ")[2] for line in said[:3]] == ["'typo'.", '"it\'s".', f"'{name}'."]


def test_reviews_survive_partial_line_and_corruption_raises():
    first, second = (
        HumanReview(decision="rejected", content_id=identity.format_content_id(n, 0, 2**64 - 1)) for n in (1, 2)
    )
    assert first.content_id == "00000000000000010000000000000000ffffffffffffffff"
    append_reviews(STATE.verdicts, [first])
    with STATE.verdicts.open("ab") as file:
        file.write(b'{"decision":"rej')
    assert read_reviews(STATE.verdicts) == [first]
    append_reviews(STATE.verdicts, [second])
    assert read_reviews(STATE.verdicts) == [first, second]
    STATE.verdicts.write_bytes(STATE.verdicts.read_bytes().replace(b"rejected", b"bad", 1))
    with pytest.raises(PipelineError, match=r"verdicts.ndjson, line 1: not a verdict"):
        read_reviews(STATE.verdicts)
