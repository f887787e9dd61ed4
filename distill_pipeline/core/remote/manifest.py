"""What `state_url` holds: immutable objects, and one manifest that names them and is replaced atomically."""

import time

import msgspec

LAYOUT_VERSION = 1


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """One compressed object. Its `name` is never reused, so deleting it cannot race with another upload."""

    name: str
    size: int  # this and the next two describe the uncompressed bytes
    digest: str
    line_count: int
    merge_level: int = 0


class LogEntry(msgspec.Struct, frozen=True):
    """An append-only file, in chunks of whole lines. Within one `generation`, bytes are only ever appended."""

    generation: int = 0
    chunks: tuple[Chunk, ...] = ()

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def line_count(self) -> int:
        return sum(chunk.line_count for chunk in self.chunks)

    @property
    def position(self) -> tuple[int, int]:
        """Identifies the content, however it is divided into chunks."""
        return self.generation, self.size


class FileEntry(msgspec.Struct, frozen=True, array_like=True):
    """Any other file, or a symbolic link to `link_target`."""

    chunks: tuple[Chunk, ...] = ()
    mtime_ns: int = 0
    mode: int = 0
    link_target: str = ""


class LeaseRecord(msgspec.Struct):
    id: str = ""
    group: str | None = None  # the holders of one group share the lease
    hostname: str = ""
    expiry_times: dict[str, float] = {}  # by holder, in seconds since the epoch

    @property
    def is_held(self) -> bool:
        return max(self.expiry_times.values(), default=0) > time.time()


class StateManifest(msgspec.Struct):
    layout_version: int
    state_id: str
    logs: dict[str, LogEntry] = {}
    file_index: Chunk | None = None  # a dict of FileEntry by path; separate, since it is large and changes seldom
    lease: LeaseRecord = msgspec.field(default_factory=LeaseRecord)
    commit_ids: list[str] = []  # of the latest updates, to recognize one whose response was lost

    def get_log(self, name: str) -> LogEntry:
        return self.logs.get(name, LogEntry())
