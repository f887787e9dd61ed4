"""The offset of each run's lines in an append-only file of calls, to replay them and to notice their loss."""

from contextlib import suppress
from pathlib import Path

import msgspec

from distill_pipeline.core.storage import write_atomically
from distill_pipeline.core.text import compute_digest

_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError)
_TAIL_BYTES = 4096


class _ScanState(msgspec.Struct):
    size: int = 0
    changed_ns: int = 0
    tail_hash: str = ""
    offsets: dict[str, dict[int, int]] = {}  # by run_id and call_index


class _LineKey(msgspec.Struct, gc=False):
    run_id: str
    call_index: int
    format_version: int


class CallIndex[Record]:
    def __init__(self, path: Path, cache_path: Path, record_type: type[Record], is_needed: bool = True) -> None:
        """Load `cache_path`, and scan only what was appended to `path` since `save`."""
        self._path, self._cache_path, self._decode = path, cache_path, msgspec.json.Decoder(record_type).decode
        self._scan, self._is_saved = _ScanState(), True
        if is_needed and path.exists():
            with suppress(FileNotFoundError, msgspec.DecodeError):
                self._scan = msgspec.msgpack.decode(cache_path.read_bytes(), type=_ScanState)
            self.scan_new_lines()

    @property
    def offsets(self) -> dict[str, dict[int, int]]:
        return self._scan.offsets

    def has_all(self, run_id: str, call_indexes: list[int]) -> bool:
        return all(map(self._scan.offsets.get(run_id, ()).__contains__, call_indexes))

    def read(self, run_id: str) -> list[Record]:
        """Return the last line for each call_index of `run_id`, in the order of the indexes."""
        records: list[Record] = []
        if run_id in self.offsets:
            with self._path.open("rb") as lines:
                for _, offset in sorted(self.offsets[run_id].items()):
                    lines.seek(offset)
                    with suppress(*_DECODE_ERRORS):
                        records.append(self._decode(lines.readline()))
        return [record for record in records if getattr(record, "run_id", None) == run_id]

    def save(self) -> None:
        if not self._is_saved:
            with write_atomically(self._cache_path) as temporary_path:
                temporary_path.write_bytes(msgspec.msgpack.encode(self._scan))

    def scan_new_lines(self) -> None:
        if not self._path.exists():
            return
        scan, status = self._scan, self._path.stat()
        if (scan.size, scan.changed_ns) == (status.st_size, status.st_mtime_ns):
            return
        if status.st_size <= scan.size or self._hash_tail(scan.size) != scan.tail_hash:  # it was rewritten
            scan = self._scan = _ScanState()
        decode = msgspec.json.Decoder(_LineKey).decode
        with self._path.open("rb", buffering=1 << 20) as lines:
            lines.seek(scan.size)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                with suppress(*_DECODE_ERRORS):  # another tool's line
                    key = decode(line)
                    scan.offsets.setdefault(key.run_id, {})[key.call_index] = scan.size
                scan.size += len(line)
        scan.changed_ns, scan.tail_hash, self._is_saved = status.st_mtime_ns, self._hash_tail(scan.size), False

    def _hash_tail(self, end: int) -> str:
        with self._path.open("rb") as file:
            file.seek(max(0, end - _TAIL_BYTES))
            return compute_digest(file.read(min(end, _TAIL_BYTES)))
