"""The trajectory store: the parsed, unredacted text of every source.

A pack is one immutable file of numbered records, followed by their offsets. A record is a message, a list of tool
schemas, or a trajectory or a list of calls that refers to those by number. A pack holds each distinct message once.
Records are not compressed, so reading one costs one slice of a memory map.
"""

import mmap
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import msgspec
from xxhash import xxh3_128_intdigest as hash128

from distill_pipeline.core.messages.trajectory import Message, ModelCall, Origin, ToolSchema, Trajectory
from distill_pipeline.core.storage import open_private, sync_to_disk
from distill_pipeline.errors import StateError
from distill_pipeline.ingest.parse_results import LoggedCall

PACK_SUFFIX = ".pack"
MAX_OPEN_PACKS = 4  # the mapped pages of an open pack count as resident memory


class _StoredTrajectory(msgspec.Struct, array_like=True, gc=False):
    messages: list[int]
    tools: int
    answer: str
    expected: str
    request: str
    line_offset: int  # lines are relative to the run's, which moves when lines are inserted before it
    children: list[_StoredTrajectory]
    histories: list[list[int]]
    calls: list[tuple[int, int, int, int, int]] | None  # history index, prompt length, reply, tools and line offset


_encode, _encode_json = msgspec.msgpack.Encoder().encode, msgspec.json.Encoder().encode
_decode_message, _decode_json_message = msgspec.msgpack.Decoder(Message).decode, msgspec.json.Decoder(Message).decode
_decode_trajectory = msgspec.msgpack.Decoder(_StoredTrajectory).decode
_decode_calls = msgspec.msgpack.Decoder(list[tuple[LoggedCall, list[int], list[int], int]]).decode


class PackWriter:
    """Appends records to one pack. Each `add_` method returns the new record's number."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self._write = file.write
        self.offsets = array("Q", [0, 0])  # record 0 is empty, so that every number is truthy
        self._numbers_by_hash: dict[int, int] = {}
        self._last_tools: tuple[list[ToolSchema], int] = [], 0
        # The list keeps the messages alive, so that no id() is reused.
        self._numbers_by_id: dict[int, int] = {}
        self._messages: list[Message] = []

    def add_calls(self, calls: list[LoggedCall]) -> int:
        rows = [
            (
                msgspec.structs.replace(call, prompt=None, reply=None, tools=[]),
                self._add_messages(call.prompt or []),
                self._add_messages(call.reply or []),
                self._add_tools(call.tools),
            )
            for call in calls
        ]
        return self._append(_encode(rows))

    def add_trajectory(self, trajectory: Trajectory) -> int:
        return self._append(_encode(self._to_stored(trajectory, trajectory.origin.line)))

    def release_messages(self) -> None:
        """Drop the references to the messages added so far. Call it between runs, to bound memory."""
        self._numbers_by_id.clear()
        self._messages.clear()

    def _to_stored(self, trajectory: Trajectory, run_line: int) -> _StoredTrajectory:
        histories: list[list[int]] = []
        calls = None
        if trajectory.explicit_calls is not None:
            calls, history = [], None
            for call in trajectory.explicit_calls:
                if call.history is not history:
                    histories.append(self._add_messages(history := call.history))
                reply = self._numbers_by_id.get(id(call.reply)) or self._add_message(call.reply)
                line_offset = call.line and call.line - run_line
                calls.append((len(histories) - 1, call.prompt_length, reply, self._add_tools(call.tools), line_offset))
        return _StoredTrajectory(
            self._add_messages(trajectory.messages),
            self._add_tools(trajectory.tools),
            trajectory.answer,
            trajectory.expected,
            trajectory.request,
            trajectory.origin.line - run_line,
            [self._to_stored(child, run_line) for child in trajectory.children],
            histories,
            calls,
        )

    def _add_messages(self, messages: list[Message]) -> list[int]:
        get_number = self._numbers_by_id.get
        return [get_number(id(message)) or self._add_message(message) for message in messages]

    def _add_message(self, message: Message) -> int:
        try:
            data = _encode(message)
        except OverflowError:  # MessagePack has no integers beyond 64 bits
            data = _encode_json(message)
        self._messages.append(message)
        number = self._numbers_by_id[id(message)] = self._add_distinct(data)
        return number

    def _add_tools(self, tools: list[ToolSchema]) -> int:
        if tools and tools is not self._last_tools[0]:
            self._last_tools = tools, self._add_distinct(_encode_json(tools))
        return self._last_tools[1] if tools else 0

    def _add_distinct(self, data: bytes) -> int:
        if (number := self._numbers_by_hash.get(key := hash128(data))) is None:
            number = self._numbers_by_hash[key] = self._append(data)
        return number

    def _append(self, data: bytes) -> int:
        self.offsets.append(self.offsets[-1] + self._write(data))
        return len(self.offsets) - 2


@contextmanager
def create_pack(directory: Path) -> Iterator[PackWriter]:
    """Write a pack with a unique name. Nothing refers to it until the caller stores that name."""
    name = uuid4().hex
    with open(directory / f"{name}{PACK_SUFFIX}", "wb", buffering=1 << 20, opener=open_private) as file:
        yield (writer := PackWriter(name, file))
        writer.offsets.append(len(writer.offsets))
        file.write(writer.offsets)


def sync_pack(directory: Path, name: str) -> None:
    """Flush a pack and its tables. The parent process does it, so that no worker waits for the disk."""
    for path in directory.glob(f"{name}.*"):
        sync_to_disk(path)


class _PackReader:
    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                self._data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except FileNotFoundError:
            raise StateError(f"{path} is missing from the trajectory store. Materialize all assets again.") from None
        count = self._data[-8:].cast("Q")[0]
        self._offsets = self._data[-8 * (count + 1) : -8].cast("Q")
        # Runs share these objects, which later caches compare by identity.
        self._shared: dict[int, Any] = {0: []}

    def read_record(self, number: int) -> memoryview:
        return self._data[self._offsets[number] : self._offsets[number + 1]]

    def read_message(self, number: int) -> Message:
        if (message := self._shared.get(number)) is None:
            data = self._data[self._offsets[number] : self._offsets[number + 1]]
            message = _decode_json_message(data) if data[0] == 0x7B else _decode_message(data)
            if message.role == "system":
                self._shared[number] = message
        return message

    def read_tools(self, number: int) -> list[ToolSchema]:
        if number not in self._shared:
            self._shared[number] = msgspec.json.decode(self.read_record(number))
        return self._shared[number]


class TrajectoryStore:
    """Loads records by pack name and record number. It takes no lock, since packs are immutable."""

    def __init__(self, directory: Path) -> None:
        self._open_pack = lru_cache(MAX_OPEN_PACKS)(lambda name: _PackReader(directory / f"{name}{PACK_SUFFIX}"))

    def load_trajectory(
        self,
        pack: str,
        record: int,
        origin: Origin | None = None,
        *,
        calls: bool = True,
        max_messages: int | None = None,
    ) -> Trajectory:
        """Load the run whose last reply is at `origin`. With `calls=False`, `explicit_calls` is not decoded.

        `max_messages` truncates each conversation, and needs `calls=False`.
        """
        reader = self._open_pack(pack)
        stored = _decode_trajectory(reader.read_record(record))
        for conversation in [stored, *stored.children] if max_messages else ():
            del conversation.messages[max_messages:]
        return _to_trajectory(stored, reader, origin or Origin("", 0), calls)

    def load_calls(self, records: list[tuple[str, int]]) -> list[list[LoggedCall]]:
        """Load the calls of each (pack, record). Calls that repeat a message share one object."""
        messages: dict[str, dict[int, Message]] = {}
        groups = []
        for pack, record in records:
            reader, known = self._open_pack(pack), messages.setdefault(pack, {})
            rows = _decode_calls(reader.read_record(record))
            for call, prompt, reply, tools in rows:
                call.prompt = _read_messages(prompt, known, reader.read_message)
                call.reply, call.tools = list(map(reader.read_message, reply)), reader.read_tools(tools)
            groups.append([row[0] for row in rows])
        return groups


def _read_messages(numbers: list[int], known: dict[int, Message], read: Callable[[int], Message]) -> list[Message]:
    return [known.get(number) or known.setdefault(number, read(number)) for number in numbers]


def _to_trajectory(stored: _StoredTrajectory, reader: _PackReader, origin: Origin, has_calls: bool) -> Trajectory:
    trajectory = Trajectory(
        messages=list(map(reader.read_message, stored.messages)),
        tools=reader.read_tools(stored.tools),
        answer=stored.answer,
        expected=stored.expected,
        request=stored.request,
        origin=Origin(origin.path, origin.line + stored.line_offset),
        children=[_to_trajectory(child, reader, origin, has_calls) for child in stored.children],
    )
    if has_calls and stored.calls is not None:
        known = dict(zip(stored.messages, trajectory.messages, strict=True))
        histories = [_read_messages(numbers, known, reader.read_message) for numbers in stored.histories]
        trajectory.explicit_calls = [
            ModelCall(
                histories[history],
                prompt_length,
                known.get(reply) or reader.read_message(reply),
                reader.read_tools(tools),
                origin.line + line_offset,
            )
            for history, prompt_length, reply, tools, line_offset in stored.calls
        ]
    return trajectory
