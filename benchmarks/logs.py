"""Other tools' logs to a dataset: `python -m benchmarks.logs [coding] [traces] [readers]`."""

import argparse
import json
import random
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path

import msgspec

from benchmarks.measure import (
    MATERIALIZE,
    WORK,
    Cost,
    compile_bytecode,
    install_peer,
    measure_command,
    print_row,
    warm_page_cache,
)
from distill_pipeline_tests.support import logs

ATIF_MAKE_LOOP = """
import sys, pathlib
from atif_make.cli import main
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.jsonl")):
    main(["convert", str(path), "-o", "atif.json", "--indent", "0", "-q"])
"""


@cache
def _read_text_sources() -> tuple[str, str]:
    """Code and prose to cut pieces from: the standard library's source, and its topics of help."""
    from pydoc_data.topics import topics

    code = "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    return code, " ".join("".join(topics.values()).split())


def generate_conversation(name: str, mean_steps: int, mean_result_chars: int) -> list[dict]:
    """A coding agent at work. No text but the system prompt is in it twice, so nothing gains from repeats."""
    rng, (code, prose) = random.Random(name), _read_text_sources()

    def piece(source: str, mean: int) -> str:
        start = rng.randrange(len(source) - 50_000)
        return f"{source[start : start + 10 + int(min(rng.expovariate(1 / mean), 30_000))]} {rng.getrandbits(32)}"

    messages = [{"role": "system", "content": prose[:6000]}, logs.user(piece(prose, 400))]
    for _ in range(1 + int(rng.expovariate(1 / mean_steps))):
        ids = [f"call_{rng.getrandbits(96):x}" for _ in range(rng.choice([1, 1, 1, 2, 3]))]
        commands = {call_id: f"cd /home/ada/project && {piece(code, rng.choice([60, 60, 900]))}" for call_id in ids}
        text, thought = (piece(prose, mean) if rng.random() < 0.5 else "" for mean in (150, 400))
        messages.append(logs.reply(text, thought, **commands))
        messages += [logs.result(call_id, piece(code, mean_result_chars)) for call_id in ids]
        if rng.random() < 0.05:
            messages += [logs.reply(piece(prose, 600)), logs.user(piece(prose, 200))]
    return [*messages, logs.reply(piece(prose, 600))]


def generate_logs(write: Callable, steps: int, result_chars: int) -> Iterator[list[dict]]:
    return (write(f"run-{number}", generate_conversation(f"run-{number}", steps, result_chars)) for number in count())


def repeat_sample(sample: Path) -> Iterator[list[dict]]:
    """Yield copies of `sample`. Each copy has its number at the end of every id and every longer text."""

    def marked(value: object, mark: str, key: str = "") -> object:
        if isinstance(value, dict):
            return {name: item if name == "tools" else marked(item, mark, name) for name, item in value.items()}
        if isinstance(value, list):
            return [marked(item, mark) for item in value]
        if not isinstance(value, str) or (len(value) < 40 and not key.lower().endswith("id")):
            return value
        return f"{value[:-2]}{mark}{value[-2:]}" if value.endswith('"}') else value + mark * (value[-1:] not in "]}")

    records = [json.loads(line) for line in sample.read_bytes().splitlines()]
    return ([marked(record, f" {number}") for record in records] for number in count())


def write_corpus(name: str, conversations: Iterator[list[dict]], megabytes: int, is_file_each: bool) -> Path:
    directory = WORK / "logs" / f"{name}-{megabytes}"
    if not (directory / "ready").exists():
        shutil.rmtree(directory, ignore_errors=True)
        (directory / "source").mkdir(parents=True)
        size = 0
        for number, records in enumerate(conversations):
            with (directory / "source" / f"{number if is_file_each else 'all'}.jsonl").open("ab") as file:
                size += file.write(msgspec.json.Encoder().encode_lines(records))
            if size >= megabytes * 1e6:
                break
        (directory / "ready").touch()
    return directory


def measure_pipeline(directory: Path) -> tuple[Cost, int]:
    """Return the cost of a first build, and the number of rows that it published."""
    shutil.rmtree(directory / ".distill", ignore_errors=True)
    sources = json.dumps([{"path": "source", "all_good": True}])
    cost = measure_command(MATERIALIZE, directory, sources=sources, formats="sft,tools")
    manifest = json.loads((directory / ".distill/datasets/latest/manifest.json").read_text())
    return cost, sum(manifest["rows"]["sft"].values())


def compare_coding_agents(options: argparse.Namespace) -> None:
    teich = options.teich or install_peer("teich", "teich") / "teich"
    for write in logs.SESSIONS:
        sample = getattr(options, write.__name__)
        sessions = repeat_sample(sample) if sample else generate_logs(write, 60, 2000)
        directory = write_corpus(
            write.__name__ + "-copies" * bool(sample), sessions, options.megabytes, is_file_each=True
        )
        if options.only_write:
            continue
        warm_page_cache(directory / "source")
        cost, rows = measure_pipeline(directory)
        files = len(list((directory / "source").iterdir()))
        assert rows >= files, f"{files} sessions gave {rows} rows"
        peer_cost = measure_command([teich, "convert", "source", "-o", "teich.jsonl"], directory)
        (directory / "teich.jsonl").unlink()
        peers = [f"teich convert {peer_cost} ({peer_cost.seconds / cost.seconds:.2f}x)"]
        seconds = estimate_atif_make_seconds(install_peer("atif-make", "atif-make") / "python", directory)
        peers.append(f"atif-make about {seconds:.0f} s ({seconds / cost.seconds:.1f}x)")
        print_row(f"{write.__name__}, {options.megabytes} MB in {files} files", cost, *peers)


def estimate_atif_make_seconds(python: Path, directory: Path, every: int = 50) -> float:
    """Extrapolate from a share of the files, since all of them take too long."""
    share, files = directory / "share", sorted((directory / "source").iterdir())
    shutil.rmtree(share, ignore_errors=True)
    share.mkdir()
    for file in files[::every]:
        shutil.copy(file, share)
    return (
        measure_command([python, "-c", ATIF_MAKE_LOOP, "share"], directory).seconds * len(files) / len(files[::every])
    )


def measure_traces(options: argparse.Namespace) -> None:
    rows = repeat_sample(options.traces) if options.traces else generate_logs(logs.chat, 8, 600)
    directory = write_corpus("traces" + "-copies" * bool(options.traces), rows, 300, False)
    if not options.only_write:
        warm_page_cache(directory / "source")
        print_row("Traces with tool calls, 300 MB", measure_pipeline(directory)[0])


def measure_formats(options: argparse.Namespace) -> None:
    for write in logs.ALL:
        directory = write_corpus(
            write.__name__, generate_logs(write, 8, 600), options.reader_megabytes, write in logs.SESSIONS
        )
        if not options.only_write:
            warm_page_cache(directory / "source")
            cost, rows = measure_pipeline(directory)
            print_row(write.__name__, f"{rows} runs", cost, f"{options.reader_megabytes / cost.seconds:.0f} MB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["coding", "traces", "readers"])
    parser.add_argument("--megabytes", type=int, default=1000, help="of Claude Code's logs, and of Codex's")
    parser.add_argument("--reader-megabytes", type=int, default=200)
    parser.add_argument("--only-write", action="store_true", help="make the inputs, and time nothing")
    for name in ("--claude-code", "--codex", "--traces"):
        parser.add_argument(name, type=Path, help="a real file to repeat, in the place of made-up ones")
    parser.add_argument("--teich", type=Path, help="its command, if it is installed already")
    options = parser.parse_args()
    compile_bytecode()
    for part in options.parts:
        {"coding": compare_coding_agents, "traces": measure_traces, "readers": measure_formats}[part](options)


if __name__ == "__main__":
    main()
