from pathlib import Path

import pytest

from distill_pipeline.core.storage import append_line, write_atomically
from distill_pipeline.errors import StateError
from distill_pipeline_tests.support.pipeline import make_chat, read_dataset_rows, release_dataset, write_traces


@pytest.mark.parametrize("torn", [b'{"a": "b', b'{"a": "' + b"x" * 300_000], ids=["short", "long"])
def test_partial_last_line_moves_to_torn_file(torn):
    path = Path("lines.ndjson")
    path.write_bytes(b"{}\n" + torn)
    append_line(path, b"[]")
    assert (path.read_bytes(), Path("lines.torn").read_bytes()) == (b"{}\n[]\n", torn + b"\n")


def test_complete_last_line_without_newline_is_kept():
    Path("lines").write_bytes(b"{}")
    append_line(Path("lines"), b"[]")
    assert Path("lines").read_bytes() == b"{}\n[]\n"


def test_failed_write_keeps_old_file():
    Path("file").write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(Path("file")) as temporary_path:
        temporary_path.write_text("half")
        raise OSError("full")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("file", "old")]


def test_state_dir_may_contain_glob_characters():
    state_dir = Path("run [1]*/a=b").absolute()
    for count in (2, 3):
        sources = write_traces([make_chat(f"q{n}", "a") for n in range(count)])
        release_dataset(sources=sources, state_dir=state_dir, token_limit=100)
    assert len(read_dataset_rows("sft", state_dir)) == 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has a device that is always full")
@pytest.mark.parametrize("file", ["curated/.runs.parquet.tmp", "cache/store/.index.json.tmp"])
def test_full_disk_raises_state_error(file):
    release_dataset(sources=write_traces([make_chat("earlier", "a")]))
    Path(".distill", file).symlink_to("/dev/full")
    with pytest.raises(StateError, match=r"The disk of \.distill is full"):
        release_dataset(sources=write_traces([make_chat("q", "a")]))
    assert release_dataset(sources=write_traces([make_chat("q", "a")])).is_new
