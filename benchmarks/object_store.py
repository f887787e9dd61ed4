"""A 1% night with `state_url`, from a warm and from an empty disk, beside the same night without it.

It needs SeaweedFS's `weed` on PATH. The server shares the machine's cores.
"""

import argparse
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from socket import SHUT_WR, create_connection, socket
from socketserver import BaseRequestHandler, ThreadingTCPServer

from benchmarks.measure import MATERIALIZE, WORK, compile_bytecode, measure_command, print_row
from distill_pipeline_tests.support.object_store import BUCKET, S3Server


class CountingProxy(ThreadingTCPServer):
    """Forwards TCP connections to `target_port`, and counts the bytes in each direction."""

    daemon_threads = True

    def __init__(self, target_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target_port = target_port
        self.uploaded: list[int] = []
        self.downloaded: list[int] = []


class _ProxyHandler(BaseRequestHandler):
    def handle(self) -> None:
        with create_connection(("127.0.0.1", self.server.target_port)) as target:
            threading.Thread(target=_forward, args=(self.request, target, self.server.uploaded), daemon=True).start()
            _forward(target, self.request, self.server.downloaded)


def _forward(source: socket, destination: socket, sizes: list[int]) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 20):
            sizes.append(len(data))
            destination.sendall(data)
        destination.shutdown(SHUT_WR)


def append_runs(state_dir: Path, run_count: int, seed: int) -> None:
    options = [f"--runs={run_count}", f"--seed={seed}", "--schema=ours"]
    subprocess.run([sys.executable, "-m", "benchmarks.corpus", state_dir, *options], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50_000, help="50,000 are about 5 GB")
    run_count, directory = parser.parse_args().runs, WORK / "object-store"
    state_dir, night_dir = directory / ".distill", directory / "night"
    shutil.rmtree(directory, ignore_errors=True)
    compile_bytecode()
    append_runs(state_dir, run_count, seed=1)
    corpus_bytes = (state_dir / "distill/records.ndjson").stat().st_size

    with S3Server(directory / "server") as server, CountingProxy(server.port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        os.environ.update(server.environment, AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_address[1]}")

        def measure(label: str, **settings: object) -> None:
            proxy.uploaded.clear()
            proxy.downloaded.clear()
            cost = measure_command(MATERIALIZE, directory, **settings)
            uploaded, downloaded = sum(proxy.uploaded), sum(proxy.downloaded)
            print_row(
                label, cost, f"{uploaded / 1e6:,.1f} MB ({uploaded / corpus_bytes:.2%})", f"{downloaded / 1e6:,.1f} MB"
            )

        state_url = f"s3://{BUCKET}/benchmark"
        print_row(f"{corpus_bytes / 1e9:.1f} GB of records", "Time and memory", "Uploaded", "Downloaded")
        measure("First build, without state_url")
        append_runs(state_dir, run_count // 100, seed=2)
        measure("1% night, without state_url")
        measure("First upload", state_url=state_url)
        append_runs(state_dir, run_count // 100, seed=3)
        measure("1% night, warm disk", state_url=state_url)

        # The empty disk starts with the night's lines alone, as if the night's agents had appended them.
        logs = list((state_dir / "distill").glob("*.ndjson"))
        sizes = [path.stat().st_size for path in logs]
        append_runs(state_dir, run_count // 100, seed=4)
        (night_dir / "distill").mkdir(parents=True)
        for path, size in zip(logs, sizes, strict=True):
            with path.open("rb") as file:
                file.seek(size)
                (night_dir / "distill" / path.name).write_bytes(file.read())
        shutil.rmtree(state_dir)
        night_dir.rename(state_dir)
        measure("1% night, empty disk", state_url=state_url)
        proxy.shutdown()
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
