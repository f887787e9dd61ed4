"""Time a command with all its processes, and set up peers in environments of their own."""

import compileall
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
REPO = Path(__file__).parents[1]
WORK = REPO / "benchmarks" / "work"
MATERIALIZE = [BIN / "dagster", "asset", "materialize", "--select", "*", "-m", "distill_pipeline.definitions"]


@dataclass
class Cost:
    seconds: float
    peak_gb: float

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.seconds + other.seconds, max(self.peak_gb, other.peak_gb))

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gb:.2f} GB"


def measure_command(command: list, directory: Path, should_sample_memory: bool = True, **settings: object) -> Cost:
    """Memory is the largest sum of resident sizes over the process tree, sampled five times a second."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("DISTILL_", "DAGSTER_"))}
    variables |= {f"DISTILL_{key.upper()}": str(value) for key, value in settings.items()}
    variables |= {"DAGSTER_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(REPO)}
    with tempfile.TemporaryFile() as log:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), cwd=directory, env=variables, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                tree = [root, *root.children(recursive=True)] if should_sample_memory else []
                peak = max(peak, sum(member.memory_info().rss for member in tree))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode()[-3000:]}")
    return Cost(seconds, peak / 1e9)


def measure_median(times: int, measure: Callable[[], Cost]) -> Cost:
    """The median time, and the highest peak."""
    costs = [measure() for _ in range(times)]
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_gb for cost in costs))


def warm_page_cache(directory: Path) -> None:
    """Bring a corpus into the page cache, with no writes of an earlier step still under way."""
    os.sync()
    for path in directory.rglob("*.*json*"):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 22):
                pass


def compile_bytecode() -> None:
    packages = Path(sysconfig.get_path("purelib"))
    for directory in [REPO / "distill_pipeline", *packages.glob("dagster*"), *packages.glob("polars*")]:
        compileall.compile_dir(directory, quiet=2)


def install_peer(name: str, *requirements: str) -> Path:
    """The bin directory of an environment with these packages."""
    directory = WORK / "peers" / name
    if not (directory / "ready").exists():
        uv = [BIN / "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, directory], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", directory, *requirements], check=True)
        (directory / "ready").touch()
    return directory / "bin"


def install_tablassert() -> Path:
    return install_peer("tablassert", "tablassert[distill,cli]==19.7.0") / "tablassert"


def count_disk_bytes(directory: Path) -> int:
    """Hard-linked files count once."""
    return sum({status.st_ino: status.st_size for status in map(os.lstat, directory.rglob("*"))}.values())


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
