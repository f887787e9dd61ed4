import json
import random
import resource
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from distill_pipeline.errors import PipelineError
from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    get_reject_reasons,
    make_chat,
    read_dataset_rows,
    read_lines,
    release_dataset,
    write_lines,
    write_traces,
)
from distill_pipeline_tests.support.tablassert import TablassertDirectory
from distill_pipeline_tests.support.tiny_model import SMOL


def generate_prose(seed, count=300):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(5000)}" for _ in range(count))


def test_duplicates_after_redaction_are_rejected():
    sources = write_traces(
        [make_chat("I am a@x.org", "Hi"), make_chat("I am b@y.org", "Hi"), make_chat("I am a@x.org", "Ho")]
    )
    found = get_reject_reasons(sources=sources)
    assert (set(found[:2]), found[2]) == ({None, "duplicate"}, None)
    assert get_reject_reasons(sources=sources, redact=False) == [None] * 3
    assert get_reject_reasons(sources=sources, keep_duplicates=True) == [None] * 3


def test_replies_that_differ_in_decorator_are_no_duplicates():
    source = TablassertDirectory()
    source.invoke([("PMC1", "passes", 1)] * 2, schema=2, judge=False)
    lines = read_lines(source.records)
    for line, method in zip(lines, ("get", "post"), strict=True):
        line["messages"][-1]["content"] = f"<code>\n@app.{method}('/')\ndef page(): final_answer(1)\n"
    write_lines(source.records, lines)
    assert get_reject_reasons(sources="source") == [None, None]


def test_more_source_files_than_may_be_open_at_once():
    Path("many").mkdir()
    for number in range(120):
        write_lines(f"many/{number}.jsonl", [make_chat(f"q{number}", generate_prose(number, 20))])
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 80, hard))
    try:
        assert get_reject_reasons(sources=[{"path": "many", "all_good": True}], near_duplicates=0.8) == [None] * 120
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_best_n_ranks_by_score_then_tokens():
    values = [make_chat("q", "a" * size, reward=reward) for reward, size in [(1, 4), (2, 80), (2, 40), (0, 1)]]
    sources = write_traces([*values, make_chat("other", "a", reward=1)], outcome="reward")
    assert get_reject_reasons(sources=sources, best_n=1) == ["not_best", "not_best", None, "not_passed", None]


def test_near_duplicates():
    sources = write_traces(
        [
            make_chat("q", generate_prose(1)),
            make_chat("Q!", f"{generate_prose(1)} more"),
            make_chat("q", generate_prose(2)),
            make_chat("q", "short"),
        ]
    )
    found = get_reject_reasons(sources=sources, near_duplicates=0.8)
    assert (set(found[:2]), found[2:]) == ({None, "near_duplicate"}, [None, None])


def test_decontamination_excludes_task_from_every_config():
    write_lines("eval.jsonl", [{"question": generate_prose(1, 40), "answer": "a b c"}, {"question": "Who wrote Dune?"}])
    quote = " ".join(generate_prose(1, 40).upper().split()[5:18])
    values = [
        make_chat(f"See: {quote}.", "x", ok=True),
        make_chat("So, who wrote 'Dune'", "x", ok=False),
        make_chat("a b c", "x", ok=True),
    ]
    result = release_dataset(sources=write_traces(values, outcome="ok"), decontaminate="eval.jsonl")
    assert result.manifest.rejected == {"contaminated": 1, "not_passed": 1}
    assert [row["source_line"] for row in read_dataset_rows("kto")] == [3]


def test_token_limit_rejects_without_truncating():
    result = release_dataset(
        sources=write_traces([make_chat("q", "a" * 1000), make_chat("q", "b" * 100)]), token_limit=100
    )
    assert (result.manifest.rejected, read_dataset_rows()[0]["messages"][1]["content"]) == ({"too_long": 1}, "b" * 100)


@pytest.mark.slow
def test_token_limit_is_exact_with_tokenizer():
    from transformers import AutoTokenizer

    value = make_chat("q", generate_prose(1))
    exact = len(AutoTokenizer.from_pretrained(SMOL).apply_chat_template(value["messages"], return_dict=False))
    verdicts = [
        get_reject_reasons(sources=write_traces([value]), tokenizer=SMOL, token_limit=limit)
        for limit in (exact, exact - 1)
    ]
    assert verdicts == [[None], ["too_long"]]


def test_filters_statuses_and_withdrawals():
    source = TablassertDirectory()
    source.invoke([("PMC1", "passes", 1), ("PMC2", "passes", 3), ("PMC3", "judged_down", 1)], schema=2)
    assert get_reject_reasons(sources="source", filter="coverage > 0.5 AND turns < 3") == [
        None,
        "filtered",
        "not_passed",
    ]
    assert get_reject_reasons(sources="source", passed_statuses="mapped,skipped") == [None] * 3
    release_dataset(sources="source", withdraw="PMC2,PMC3")
    assert {row["task_id"] for config in ("sft", "kto", "judge") for row in read_dataset_rows(config)} == {"PMC1"}
    with pytest.raises(PipelineError, match=r"filter.*covrage.*The columns are"):
        get_reject_reasons(sources="source", filter="covrage > 1")


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=5), min_size=1, max_size=3)
)
@example([[(0, 0), (1, 0), (1, 1)], [(0, 0)], [(0, 0)]])
def test_splits_share_no_task_or_text(nights):
    """A text never changes its split. An id has one split in each build, as a rewritten file may reuse it."""
    state_dir, values, text_splits = f"state-{len(list(Path().iterdir()))}", [], {}
    for number, night in enumerate(nights):
        values = [
            make_chat(f"text {text}", f"{number} {index}", task_id=task) for index, (task, text) in enumerate(night)
        ] + values[:3]
        table = build_curated_table(
            sources=write_traces(values), state_dir=state_dir, validation_share=0.3 + number / 5
        )
        id_splits = {}
        for value, (split, reason) in zip(values, table.select("split", "reject_reason").rows(), strict=True):
            assert (split is None) == (reason == "split_conflict")
            if split:
                assert text_splits.setdefault(json.dumps(value["messages"][0]), split) == split
                assert id_splits.setdefault(value["task_id"], split) == split


def test_first_rows_make_train_split():
    assert list(
        release_dataset(sources=write_traces([make_chat("q", "a")]), validation_share=0.999).manifest.rows["sft"]
    ) == ["train"]
