"""Corpus to dataset: us, Tablassert and DuckDB by hand, in turn, on one corpus."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl

from benchmarks.measure import (
    MATERIALIZE,
    REPO,
    WORK,
    Cost,
    compile_bytecode,
    count_disk_bytes,
    install_tablassert,
    measure_command,
    measure_median,
    print_row,
    warm_page_cache,
)


def add_runs(generator: Path, corpus: Path, runs: int, seed: int, schema: str = "2", shape: str = "typical") -> None:
    options = [f"--runs={runs}", f"--seed={seed}", f"--schema={schema}", f"--shape={shape}"]
    subprocess.run([sys.executable, generator, corpus, *options], check=True)


def check_against_truth(directory: Path) -> None:
    truth = pl.read_ndjson(directory / "corpus/truth.ndjson").filter(status="MAPPED")
    expected = dict(truth.select("pmc_id", "agent_calls").iter_rows())
    found = []
    for path in (directory / ".distill/datasets/latest/data/sft").iterdir():
        last = pl.col("messages").list.last().struct["content"]
        turns = (pl.col("messages").list.len() - 1) // 2
        found += pl.read_parquet(path).select(last.str.extract(r"ANSWER-(PMC\d+)'\)\n</code>$"), turns).rows()
    if sorted(found) != sorted(expected.items()):
        raise SystemExit("The dataset's rows differ from the truth.")


def measure_pipeline(directory: Path, **settings: object) -> Cost:
    warm_page_cache(directory / "corpus")
    return measure_command(MATERIALIZE, directory, **{"sources": "corpus"} | settings)


def measure_duckdb(directory: Path) -> Cost:
    warm_page_cache(directory / "corpus")
    return measure_command([sys.executable, "-m", "benchmarks.duckdb_by_hand", "corpus", "duckdb.parquet"], directory)


def measure_tablassert(directory: Path) -> Cost:
    for name in ("weighed", "exported"):
        shutil.rmtree(directory / name, ignore_errors=True)
    warm_page_cache(directory / "corpus")
    weigh = [
        install_tablassert(),
        "distill-weigh",
        "-dd",
        "corpus/distill",
        "-o",
        "weighed/rows.ndjson",
        "--final-call-only",
    ]
    return measure_command(weigh, directory) + measure_command(
        [install_tablassert(), "distill-export", "-dd", "weighed", "-o", "exported"], directory
    )


def recreate_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def compare_tools(label: str, directory: Path) -> None:
    """The short runs are made three times, ours each time from the same state."""
    state, before = directory / ".distill", directory / "state-before"
    state.mkdir(exist_ok=True)
    state.rename(before)

    def measure_from_same_state() -> Cost:
        shutil.rmtree(state, ignore_errors=True)
        shutil.copytree(before, state, symlinks=True)
        return measure_pipeline(directory)

    pipeline_cost, duckdb_cost = (
        measure_median(3, measure_from_same_state),
        measure_median(3, lambda: measure_duckdb(directory)),
    )
    peer_cost = measure_tablassert(directory)
    shutil.rmtree(before)
    check_against_truth(directory)
    print_row(
        label,
        pipeline_cost,
        f"{peer_cost} ({peer_cost.seconds / pipeline_cost.seconds:.1f}x)",
        f"{duckdb_cost} ({duckdb_cost.seconds / pipeline_cost.seconds:.2f}x)",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50_000, help="50,000 are about 5.5 GB")
    parser.add_argument(
        "--generator", type=Path, default=REPO / "benchmarks/corpus.py", help="one with the same options"
    )
    options = parser.parse_args()
    runs, directory = options.runs, recreate_directory(WORK / "dataset")
    state, raw = directory / ".distill", directory / "corpus/distill/records.ndjson"
    compile_bytecode()

    def first_build_alone(more_runs: int, seed: int) -> None:
        add_runs(options.generator, directory / "corpus", more_runs, seed)
        print_row(
            f"First build, {raw.stat().st_size / 1e9:.1f} GB", measure_pipeline(directory, state_dir=f"state-{seed}")
        )

    print_row("", "distill-pipeline", "Tablassert", "DuckDB by hand")
    first_build_alone(runs // 5, seed=1)
    add_runs(options.generator, directory / "corpus", runs - runs // 5, seed=2)
    compare_tools(f"First build, {raw.stat().st_size / 1e9:.1f} GB", directory)
    first_disk, first_raw = count_disk_bytes(state), raw.stat().st_size
    add_runs(options.generator, directory / "corpus", runs // 100, seed=3)
    compare_tools("After 1% more runs", directory)

    empty_job = [*MATERIALIZE[:-1], "benchmarks.empty_job"]
    pairs = [
        (measure_command(MATERIALIZE, directory, sources="corpus"), measure_command(empty_job, directory))
        for _ in range(5)
    ]
    idle, empty = (sorted(cost.seconds for cost in costs)[2] for costs in zip(*pairs, strict=True))
    print_row("Nothing changed", f"{idle:.1f} s, {idle / empty:.2f}x four empty assets ({empty:.1f} s)")
    night_mb = (count_disk_bytes(state) - first_disk) / 1e6
    print_row(
        "Disk",
        f"{first_disk / first_raw:.1%} of the raw file; the night added {night_mb:.1f} MB",
    )
    first_build_alone(runs, seed=4)
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
