"""Time `distill-pipeline review` on a large corpus. The peer is grep on the raw records."""

import argparse
import random
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

from benchmarks.corpus import append_runs
from benchmarks.measure import MATERIALIZE, WORK, compile_bytecode, count_disk_bytes, measure_command, print_row
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.storage import StateDirectory

REVIEW_COMMAND = [sys.executable, "-c", "from distill_pipeline.cli import main; main()", "review", "--port", "0"]


class PageClient:
    def __init__(self, process: subprocess.Popen) -> None:
        login_url, self.base_url = re.search(r"((http://[^/]+)\S+)", process.stdout.readline()).groups()
        self._cookies = requests.get(login_url, allow_redirects=False, timeout=60).cookies
        self.peak_gb = 0.0
        threading.Thread(target=self._sample_memory, args=(psutil.Process(process.pid),), daemon=True).start()

    def get(self, path: str, **fields: object) -> str:
        response = requests.get(self.base_url + path, fields, cookies=self._cookies, timeout=60)
        response.raise_for_status()
        return response.text

    def _sample_memory(self, root: psutil.Process) -> None:
        with suppress(psutil.Error):
            while True:
                tree = [root, *root.children(recursive=True)]
                self.peak_gb = max(self.peak_gb, sum(member.memory_info().rss for member in tree) / 1e9)
                time.sleep(0.1)


@contextmanager
def serve_review_page(directory: Path) -> Iterator[PageClient]:
    with subprocess.Popen(REVIEW_COMMAND, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield PageClient(process)
        finally:
            process.terminate()


def measure_latency(label: str, repeat_count: int, action: Callable[[int], object]) -> float:
    seconds = []
    for index in range(repeat_count):
        start = time.perf_counter()
        action(index)
        seconds.append(time.perf_counter() - start)
    print_row(label, f"{statistics.median(seconds) * 1000:,.0f} ms", f"{max(seconds) * 1000:,.0f} ms")
    return statistics.median(seconds)


def measure_first_start(directory: Path, run_ids: list[str]) -> None:
    shutil.rmtree(search := StateDirectory(directory / ".distill").search, ignore_errors=True)
    start = time.perf_counter()
    with serve_review_page(directory) as page:
        page.get("/")
        print_row("First start, to the first list", f"{time.perf_counter() - start:.1f} s", "")
        measure_latency("A list, while the search is prepared", 10, lambda index: page.get("/", page=1 + 97 * index))
        measure_latency(
            "A conversation, while the search is prepared", 10, lambda index: page.get("/run", id=run_ids[index])
        )
        while "was not searched" in page.get("/", search="no such text"):
            time.sleep(4)
        print_row("Preparing the search, once", f"{time.perf_counter() - start:.0f} s", f"{page.peak_gb:.2f} GB")
    print_row("Its size on disk", f"{count_disk_bytes(search) / 1e9:.2f} GB", "")


def measure_warm_start(directory: Path, run_ids: list[str]) -> None:
    start = time.perf_counter()
    with serve_review_page(directory) as page:
        page.get("/")
        print_row("Start, to the first list", f"{time.perf_counter() - start:.1f} s", "")
        measure_latency("A list", 20, lambda index: page.get("/", page=1 + 97 * index))
        measure_latency("A filtered sample", 20, lambda index: page.get("/", reason="kept", sample=20, seed=index))
        measure_latency("A conversation", 20, lambda index: page.get("/run", id=run_ids[index]))
        measure_latency("The mix", 5, lambda _: page.get("/mix"))
        measure_latency("Tasks", 5, lambda _: page.get("/tasks"))
        measure_latency("Versions", 5, lambda _: page.get("/versions"))
        unique_phrases = [f"ANSWER-{name.partition(':')[2]}" for name in run_ids]
        assert "<h1>1 run</h1>" in page.get("/", search=unique_phrases[-1])
        search_seconds = measure_latency(
            "A search with one hit", 5, lambda index: page.get("/", search=unique_phrases[index])
        )
        measure_latency(
            "A search that hits most runs", 4, lambda index: page.get("/", search=["don't", "tnf-α"][index % 2])
        )
        measure_latency("A search with no hit", 3, lambda index: page.get("/", search=f"no such text {index}"))
        print_row("Peak memory", f"{page.peak_gb:.2f} GB", "")
    grep = ["grep", "-ciF", unique_phrases[0], directory / "corpus/distill/records.ndjson"]
    grep_seconds = measure_latency(
        "grep -iF on the raw records", 1, lambda _: subprocess.run(grep, capture_output=True, check=True)
    )
    print_row("The search against grep", f"{grep_seconds / search_seconds:.1f}x as fast", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000, help="They take 110 KB each.")
    parser.add_argument("--directory", type=Path, default=WORK / "review", help="A corpus that is there is used again.")
    parser.add_argument("--only", choices=["build", "first", "later"])
    options = parser.parse_args()
    if not (options.directory / "corpus").exists():
        append_runs(options.directory / "corpus", options.runs, "typical", "2", 0)
    if options.only in (None, "build"):
        compile_bytecode()
        measure_command(MATERIALIZE, options.directory, sources="corpus")
    run_ids = (
        scan_table(StateDirectory(options.directory / ".distill").runs).select("run_id").collect().to_series().to_list()
    )
    print_row(f"{len(run_ids):,} runs", "Median", "Slowest, or peak memory")
    for name, measure in {"first": measure_first_start, "later": measure_warm_start}.items():
        if options.only in (None, name):
            measure(options.directory, random.Random(0).sample(run_ids, 20))
