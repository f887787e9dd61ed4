"""Calls per second, added latency and memory of the gateway, beside rllm-model-gateway and LiteLLM's proxy.

Each proxy records every call. The load generator, the proxy and the provider share the machine.
"""

import argparse
import asyncio
import json
import os
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import tenacity
import uvloop

from benchmarks.measure import BIN, REPO, install_peer, print_row

IN_FLIGHT, KEY = 64, "sk-benchmark-key"
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it rests. "
# 12 KB: a system prompt and four steps. Each request gets its own number in place of NUMBER.
MESSAGES = [
    {"role": "system", "content": SENTENCE * 110},
    {"role": "user", "content": "Task NUMBER"},
    *[{"role": "assistant", "content": SENTENCE * 6}, {"role": "user", "content": SENTENCE * 12}] * 4,
]
LITELLM_CALLBACK = """
import json
from litellm.integrations.custom_logger import CustomLogger

class Recorder(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        with open("calls.ndjson", "a") as file:
            file.write(json.dumps([kwargs["messages"], response_obj.model_dump()], default=str) + "\\n")

recorder = Recorder()
"""


@dataclass
class Proxy:
    url: str
    pid: int
    count_records: Callable[[], int]


@contextmanager
def serve(command: list, directory: Path, **variables: str) -> Iterator[tuple[str, int]]:
    """Run `command` with a free port as its last argument. Yield its URL and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory), "PYTHONPATH": str(REPO)} | variables
    with (directory / f"{port}.log").open("w") as log:
        process = subprocess.Popen([*command, str(port)], cwd=directory, env=environment, stdout=log, stderr=log)
    try:
        retrying = tenacity.Retrying(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(90))
        retrying(socket.create_connection, ("127.0.0.1", port)).close()
        yield f"http://127.0.0.1:{port}", process.pid
    finally:
        process.kill()
        process.wait()


def count_lines(path: Path) -> int:
    with path.open("rb") as lines:
        return sum(1 for _ in lines)


@contextmanager
def start_ours(provider_url: str, directory: Path) -> Iterator[Proxy]:
    settings = {"MODEL_ID": "gpt-4o-mini", "API_BASE": f"{provider_url}/v1", "GATEWAY_KEY": KEY}
    variables = {f"DISTILL_{name}": value for name, value in settings.items()}
    with serve([BIN / "distill-pipeline", "gateway", "--port"], directory, **variables) as (url, pid):
        yield Proxy(f"{url}/runs/run", pid, lambda: count_lines(directory / ".distill/distill/records.ndjson"))


@contextmanager
def start_rllm(provider_url: str, directory: Path) -> Iterator[Proxy]:
    def count_records() -> int:
        with closing(sqlite3.connect(directory / "traces.db")) as database:
            return database.execute("select count(*) from traces").fetchone()[0]

    program = install_peer("rllm", "rllm-model-gateway==0.1.0") / "rllm-model-gateway"
    options = ["--worker", f"{provider_url}/v1", "--db-path", "traces.db", "--log-level", "warning"]
    with serve([program, *options, "--host", "127.0.0.1", "--port"], directory) as (url, pid):
        yield Proxy(f"{url}/sessions/run", pid, count_records)


@contextmanager
def start_litellm(provider_url: str, directory: Path) -> Iterator[Proxy]:
    model = {"model": "openai/teacher", "api_base": f"{provider_url}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "teacher", "litellm_params": model}],
        "litellm_settings": {"callbacks": "recording.recorder", "telemetry": False},
        "general_settings": {"master_key": KEY},
    }
    (directory / "config.yaml").write_text(json.dumps(config))
    (directory / "recording.py").write_text(LITELLM_CALLBACK)
    program = install_peer("litellm", "litellm[proxy]==1.117.1") / "litellm"
    command = [program, "--config", "config.yaml", "--host", "127.0.0.1", "--port"]
    variables = dict.fromkeys(["LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"], "True")
    with serve(command, directory, LITELLM_LOG="ERROR", **variables) as (url, pid):
        yield Proxy(url, pid, lambda: count_lines(directory / "calls.ndjson"))


async def send_calls(url: str, is_streamed: bool, in_flight: int, seconds: float, limit: int) -> list[float]:
    """Send calls for `seconds`, and `limit` at most. Return the latency of each."""
    template = json.dumps({"model": "teacher", "messages": MESSAGES, "stream": is_streamed}).encode()
    numbers, latencies, deadline = iter(range(limit)), [], time.perf_counter() + seconds

    async def send_in_sequence(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            if (start := time.perf_counter()) > deadline:
                return
            data = template.replace(b"NUMBER", b"%d" % number)
            async with session.post(f"{url}/v1/chat/completions", data=data, raise_for_status=True) as response:
                assert b"word19" in await response.read()
            latencies.append(time.perf_counter() - start)

    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    async with aiohttp.ClientSession(headers=headers) as session:
        await asyncio.gather(*(send_in_sequence(session) for _ in range(in_flight)))
    return latencies


def measure(url: str, seconds: float) -> tuple[list[float], list[float], int]:
    """Return the calls per second and the median latency, each whole and streamed, and the number of calls."""
    rates, medians, call_count = [], [], 0
    for is_streamed in (False, True):
        call_count += len(uvloop.run(send_calls(url, is_streamed, IN_FLIGHT, 60, 2 * IN_FLIGHT)))  # warm-up
        start = time.perf_counter()
        loaded = uvloop.run(send_calls(url, is_streamed, IN_FLIGHT, seconds, 100_000))
        rates.append(len(loaded) / (time.perf_counter() - start))
        single = uvloop.run(send_calls(url, is_streamed, 1, seconds / 3, 1000))
        medians.append(statistics.median(single))
        call_count += len(loaded) + len(single)
    return rates, medians, call_count


def measure_memory(proxy: Proxy, call_count: int) -> None:
    sizes = []
    for index in range(10):
        uvloop.run(send_calls(proxy.url, index % 2 == 1, IN_FLIGHT, 600, call_count // 10))
        sizes.append(f"{psutil.Process(proxy.pid).memory_info().rss / 1e6:.0f}")
    print_row(f"MB after each {call_count // 10:,} calls", ", ".join(sizes), f"{proxy.count_records():,} recorded")


def main() -> None:
    starters = {"ours": start_ours, "rllm": start_rllm, "litellm": start_litellm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("proxies", nargs="*", default=list(starters), help="ours, rllm or litellm")
    parser.add_argument("--seconds", type=float, default=6, help="of each load; 0 measures memory only")
    parser.add_argument("--memory-calls", type=int, default=100_000)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as root,
        serve([sys.executable, "-m", "benchmarks.instant_provider"], Path(root)) as (provider_url, _),
    ):
        if options.seconds:
            rates, direct, _ = measure(provider_url, options.seconds / 3)
            print_row("Proxy", "Calls/s", "Streamed", "Added latency", "Streamed", "Recorded")
            print_row("none", *(f"{rate:.0f}" for rate in rates))
        for name in options.proxies if options.seconds else ():
            with starters[name](provider_url, Path(tempfile.mkdtemp(dir=root))) as proxy:
                rates, medians, call_count = measure(proxy.url, options.seconds)
                added = [f"{1000 * (median - base):.1f} ms" for median, base in zip(medians, direct, strict=True)]
                time.sleep(0.5)  # the peers record after they answer
                print_row(name, *(f"{rate:.0f}" for rate in rates), *added, f"{proxy.count_records()} of {call_count}")
        if options.memory_calls:
            with start_ours(provider_url, Path(tempfile.mkdtemp(dir=root))) as proxy:
                measure_memory(proxy, options.memory_calls)


if __name__ == "__main__":
    main()
