"""Other shapes, formats, options and commands, each on about a gigabyte."""

import argparse
import json
import sys
import time
from pathlib import Path

import polars as pl
from smolagents import ChatMessage, MessageRole, Model

from benchmarks.corpus import ProseGenerator
from benchmarks.dataset_speed import add_runs, check_against_truth, measure_duckdb, measure_pipeline, recreate_directory
from benchmarks.measure import (
    BIN,
    REPO,
    WORK,
    compile_bytecode,
    count_disk_bytes,
    install_peer,
    install_tablassert,
    measure_command,
    print_row,
)
from distill_pipeline.recording import Recorder

OWN_GENERATOR = REPO / "benchmarks/corpus.py"
CLI = BIN / "distill-pipeline"


def measure_shapes(generator: Path) -> None:
    for seed, (shape, schema, runs) in enumerate(
        [("typical", "1", 10_000), ("typical", "ours", 10_000), ("long-prompt", "2", 5_000), ("long-runs", "2", 800)],
        11,
    ):
        directory = recreate_directory(WORK / "wide")
        add_runs(OWN_GENERATOR if schema == "ours" else generator, directory / "corpus", runs, seed, schema, shape)
        size, cost = count_disk_bytes(directory / "corpus"), measure_pipeline(directory)
        check_against_truth(directory)
        beside = f"DuckDB {measure_duckdb(directory)}" if schema != "1" else ""
        print_row(
            f"{shape}, schema {schema}, {size / 1e9:.1f} GB",
            cost,
            f"disk {count_disk_bytes(directory / '.distill') / size:.1%}",
            beside,
        )


def measure_traces(paths: list[Path]) -> None:
    for path in paths:
        directory, data = recreate_directory(WORK / "wide"), path.read_bytes()
        (directory / "traces.jsonl").write_bytes(data * (300_000_000 // len(data)))
        sources = json.dumps([{"path": "traces.jsonl", "all_good": True}])
        print_row(f"{path.name} repeated to 0.3 GB", measure_pipeline(directory, sources=sources, keep_duplicates=True))


def measure_pairs() -> None:
    directory, prose = recreate_directory(WORK / "wide"), ProseGenerator(5)
    with (directory / "traces.jsonl").open("w") as file:
        for _ in range(20_000):
            start = [{"role": role, "content": prose.take(1500)} for role in ("user", "assistant", "user")]
            for reward in (0, 1):
                ending = {"role": "assistant", "content": prose.take(500)}
                file.write(json.dumps({"messages": [*start, ending], "reward": reward}) + "\n")
    sources = json.dumps([{"path": "traces.jsonl", "outcome": "reward"}])
    print_row("40,000 traces, 0.2 GB, as sft and 20,000 dpo pairs", measure_pipeline(directory, sources=sources))


def measure_options_and_commands(generator: Path) -> None:
    directory = recreate_directory(WORK / "wide")
    add_runs(generator, directory / "corpus", 10_000, seed=21)
    print_row("typical, schema 2, 1.1 GB", plain := measure_pipeline(directory), f"DuckDB {measure_duckdb(directory)}")
    print_row(
        "the same with every config",
        measure_pipeline(directory, state_dir="all", formats="sft,steps,dpo,kto,judge,reflexion"),
    )

    prose = ProseGenerator(99)
    (directory / "eval.jsonl").write_text(
        "".join(json.dumps({"question": prose.take(300)}) + "\n" for _ in range(2000))
    )
    texts = pl.read_parquet(directory / ".distill/datasets/latest/data/sft").select(
        text=pl.col("messages").list.slice(1).list.eval(pl.element().struct["content"]).list.join("\n"), id="run_id"
    )
    for half in range(2):
        texts.gather_every(2, half).write_ndjson(recreate_directory(directory / "texts" / str(half)) / "texts.jsonl")
    datatrove = install_peer("datatrove", "datatrove[io]", "regex", "xxhash<4", "tokenizers", "nltk") / "python"
    for name, setting in [("minhash", {"near_duplicates": 0.8}), ("ngrams", {"decontaminate": "eval.jsonl"})]:
        cost = measure_pipeline(directory, state_dir=name, **setting)
        peer_cost = measure_command([datatrove, REPO / "benchmarks/datatrove_by_hand.py", name], directory)
        print_row(
            f"the same with {next(iter(setting))}",
            f"{cost} ({cost.seconds - plain.seconds:+.1f} s)",
            f"datatrove {peer_cost}",
        )

    export = ["distill-export", "-dd", "corpus/distill", "-o"]
    cost = measure_command([CLI, *export, "ours"], directory)
    (directory / "corpus/distill/outcomes.ndjson").rename(directory / "outcomes")  # Tablassert reads it as records
    print_row(
        "distill-export", cost, f"Tablassert {measure_command([install_tablassert(), *export, 'theirs'], directory)}"
    )
    (directory / "outcomes").rename(directory / "corpus/distill/outcomes.ndjson")

    add_runs(generator, directory / "corpus", 100, seed=22)
    measure_pipeline(directory)
    for command in (
        ["diff", "1", "2"],
        ["show", texts["id"][-1]],
        ["export", "-o", "sft.jsonl"],
        ["versions"],
        ["--help"],
    ):
        print_row(command[0], measure_command([CLI, *command], directory))
    print_row("Tablassert's --help", measure_command([install_tablassert(), "--help"], directory))


def measure_recorder() -> None:
    class Instant(Model):
        def generate(self, messages: list, **options: object) -> ChatMessage:
            return ChatMessage(MessageRole.ASSISTANT, "A reply.")

    prose, calls = ProseGenerator(0), 3000
    messages = [ChatMessage(role, [{"type": "text", "text": prose.take(1500)}]) for role in ["user", "assistant"] * 6]
    model = Recorder(recreate_directory(WORK / "wide")).start_run("task").wrap(Instant())
    start = time.perf_counter()
    for _ in range(calls):
        model.generate(messages)
    print_row("recording a call of 18 kB", f"{(time.perf_counter() - start) / calls * 1e3:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generator", type=Path, default=OWN_GENERATOR)
    parser.add_argument("traces", type=Path, nargs="*", help="trace files to repeat to size")
    arguments = parser.parse_args(sys.argv[1:])
    compile_bytecode()
    measure_shapes(arguments.generator)
    measure_traces(arguments.traces)
    measure_pairs()
    measure_options_and_commands(arguments.generator)
    measure_recorder()
