"""Record runs with screenshots of 200 KB, and measure their way to a dataset."""

import argparse
import base64
import random
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import MATERIALIZE, WORK, compile_bytecode, count_disk_bytes, measure_command, print_row
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.dataset.release.manifest import read_manifest
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.models.session import GatewaySession
from distill_pipeline.recording.call_log import CallLog

WIDTH, HEIGHT, RANDOM_LINE_COUNT = 1280, 720, 50


def generate_screenshots() -> Iterator[bytes]:
    """Yield PNGs that are white above lines of random pixels. Pillow would take minutes to compress them all."""

    def encode_chunk(content: bytes) -> bytes:
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    generator, compressor = random.Random(0), zlib.compressobj()
    white_lines = (b"\0" + b"\xff" * 3 * WIDTH) * (HEIGHT - RANDOM_LINE_COUNT)
    white_data = compressor.compress(white_lines) + compressor.flush(zlib.Z_FULL_FLUSH)
    white_checksum = zlib.adler32(white_lines)
    header = b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR" + WIDTH.to_bytes(4) + HEIGHT.to_bytes(4) + b"\x08\x02\0\0\0")
    while True:
        lines = b"".join(b"\0" + generator.randbytes(3 * WIDTH) for _ in range(RANDOM_LINE_COUNT))
        data = white_data + zlib.compress(lines, 0, -zlib.MAX_WBITS) + zlib.adler32(lines, white_checksum).to_bytes(4)
        yield header + encode_chunk(b"IDAT" + data) + encode_chunk(b"IEND")


def build_user_turn(text: str, image: bytes) -> dict:
    url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    parts = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
    return {"role": "user", "content": parts}


def record_runs(state: StateDirectory, numbers: range, start_page: bytes, screenshots: Iterator[bytes]) -> None:
    """Record two calls for each run as the gateway does: on `start_page`, and then on a screenshot of its own."""
    for number in numbers:
        call_log = CallLog(state, f"task-{number}", f"run-{number}")
        session, messages = GatewaySession(call_log), []
        steps = [
            (f"Open order {number}.", start_page, "click(310, 88)"),
            ("Clicked.", next(screenshots), "It is open."),
        ]
        for text, image, reply in steps:
            messages.append(build_user_turn(text, image))
            call = session.prepare(ModelRequest("agent", {"messages": messages}, api="chat"))
            session.record(call, ModelResponse(content=reply, finish_reason="stop"))
            messages.append({"role": "assistant", "content": reply})
        call_log.finish(passed=True)


def measure_images(directory: Path, run_count: int) -> None:
    state, screenshots = StateDirectory(directory / ".distill"), generate_screenshots()
    start_page, added_count = next(screenshots), run_count // 100
    record_runs(state, range(run_count), start_page, screenshots)
    file_count, stored_bytes = len(list(state.recorded_images.iterdir())), count_disk_bytes(state.recorded_images)
    records_mb = state.records.stat().st_size / 1e6
    print_row(
        f"{3 * run_count:,} images of {len(start_page) / 1e3:.0f} KB in the requests of {run_count:,} runs",
        f"{file_count:,} files, {stored_bytes / 1e9:.2f} GB; records.ndjson has {records_mb:.0f} MB",
    )
    cost = measure_command(MATERIALIZE, directory, formats="vision")
    row_count, dataset_bytes = read_manifest(state.latest).row_count, count_disk_bytes(state.datasets)
    print_row(f"to {row_count:,} `vision` rows, {dataset_bytes / 1e9:.2f} GB", cost)
    record_runs(state, range(run_count, run_count + added_count), start_page, screenshots)
    print_row(f"after {added_count:,} more runs", measure_command(MATERIALIZE, directory, formats="vision"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000, help="10,000 need 7 GB of disk")
    arguments, work_directory = parser.parse_args(), WORK / "images"
    compile_bytecode()
    shutil.rmtree(work_directory, ignore_errors=True)
    try:
        measure_images(work_directory, arguments.runs)
    finally:
        shutil.rmtree(work_directory, ignore_errors=True)
