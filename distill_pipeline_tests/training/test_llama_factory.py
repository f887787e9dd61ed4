import re

from distill_pipeline_tests.support.pipeline import make_chat, release_dataset, write_traces
from distill_pipeline_tests.test_cli import cli


def test_export_prints_cutoff_length_that_covers_longest_row():
    chats = [make_chat("q", "good", ok=True), make_chat("q", "7" * 5000, ok=False)]
    release_dataset(sources=write_traces(chats, outcome="ok"), validation_share=0)
    outputs = [cli("export", config, "-o", "out.jsonl", "--llama-factory").output for config in ("sft", "dpo", "kto")]
    assert [int(re.search(r"cutoff_len: (\d+)", output)[1]) for output in outputs] == [512, 5376, 5376]
