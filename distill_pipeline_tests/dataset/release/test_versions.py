import shutil
from pathlib import Path

import pytest

from distill_pipeline.dataset.configs import sft
from distill_pipeline.dataset.release import segments
from distill_pipeline.dataset.release.manifest import read_manifest
from distill_pipeline.errors import PipelineError
from distill_pipeline_tests.support.pipeline import (
    load_hf_dataset,
    make_chat,
    read_dataset_rows,
    release_dataset,
    write_traces,
)

DATASETS = Path(".distill/datasets")


def write_numbered_traces(count):
    return write_traces([make_chat(f"question {n}", f"answer {n}", task_id=f"t{n}") for n in range(count)])


def test_same_content_makes_no_new_version():
    assert release_dataset(sources=write_numbered_traces(3)).is_new
    assert not release_dataset(sources=write_numbered_traces(3), best_n=5).is_new
    shutil.rmtree(".distill/cache")
    assert not release_dataset(sources=write_numbered_traces(3)).is_new
    assert sorted(path.name for path in DATASETS.iterdir()) == ["latest", "v0001"]


def test_latest_loads_new_rows_and_unchanged_files_are_shared(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1000)
    for count in (20, 22):
        release_dataset(sources=write_numbered_traces(count), formats="sft")
        assert sum(map(len, load_hf_dataset(str(DATASETS / "latest")).values())) == count
    links = [path.stat().st_nlink for path in (DATASETS / "v0002").rglob("*.parquet")]
    assert links.count(2) >= 2
    assert links.count(1) <= 2
    assert sum(map(len, load_hf_dataset(str(DATASETS / "v0001"), "sft").values())) == 20


def test_empty_dataset_error_names_cause():
    with pytest.raises(PipelineError, match=r"all 2 runs were rejected \(1 empty_reply, 1 not_passed\)"):
        release_dataset(
            sources=write_traces([make_chat("q", "a", ok=False), make_chat("r", "", ok=True)], outcome="ok")
        )
    assert not list(DATASETS.glob("*"))


def test_shrinkage_is_blocked_without_allow_shrink():
    release_dataset(sources=write_numbered_traces(10))
    assert (
        "it is gone from its source" in release_dataset(sources=write_numbered_traces(4)).problems["no_sudden_shrink"]
    )
    assert len(read_dataset_rows()) == 10
    assert release_dataset(sources=write_numbered_traces(4), allow_shrink=True).manifest.changes.removed["sft"] == 6


@pytest.mark.parametrize(
    ("turns", "check"),
    [
        ([("user", "q"), ("tool-call", "a")], "roles_alternate"),
        ([("user", "q"), ("assistant", " ")], "no_empty_targets"),
    ],
)
def test_malformed_row_blocks_release(monkeypatch, turns, check):
    messages = [{"role": role, "content": text} for role, text in turns]
    row = {"messages": messages, "is_target": [False, True], "source_line": 1}
    monkeypatch.setattr(sft, "build_conversation_row", lambda *_: row)
    assert list(release_dataset(sources=write_numbered_traces(1), formats="sft").problems) == [check]
    assert not list(DATASETS.glob("*"))


def test_interrupted_latest_link_is_updated_by_next_run():
    release_dataset(sources=write_numbered_traces(2))
    (DATASETS / "latest").unlink()
    (DATASETS / ".staging").mkdir()
    Path(".distill/cache/release.json").unlink()
    assert not release_dataset(sources=write_numbered_traces(2)).is_new
    assert sorted(path.name for path in DATASETS.iterdir()) == ["latest", "v0001"]


def test_card_matches_manifest_and_escapes_text():
    release_dataset(sources=write_numbered_traces(8), validation_share=0)
    model_id = "evil` | <img src=x>\n# heading"
    sources = [write_numbered_traces(10)[0] | {"model_id": model_id, "license": "MIT"}]
    release_dataset(sources=sources, withdraw="t0", validation_share=0)
    card = (DATASETS / "latest/README.md").read_text()
    assert "| `` evil` \\| <img src=x> # heading `` | 9 |" in card
    assert "| `traces.jsonl` | 10 | `MIT` |" in card
    assert "| Rejected: `withdrawn` | 1 |\n| Runs kept | 9 |" in card
    assert "| `sft` | 2 | 1 | 7 |" in card


def test_manifest_of_later_format_is_refused():
    Path("manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(PipelineError, match="Upgrade"):
        read_manifest(Path())
