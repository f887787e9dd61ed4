"""Decode the lines of a records file. Most of a line repeats an earlier prompt, and those bytes are not parsed."""

import msgspec
from stringzilla import find, rfind
from xxhash import xxh3_128_intdigest as hash128

from distill_pipeline.core.messages.trajectory import Message
from distill_pipeline.core.records import EXAMPLE_MARK, FORMAT_VERSION
from distill_pipeline.ingest.formats.records.lines import RawMessage, RecordLine, to_logged_call, to_prompt_message
from distill_pipeline.ingest.lines import InvalidLineError
from distill_pipeline.ingest.outcome_lines import OutcomeLine
from distill_pipeline.ingest.parse_results import LoggedCall

MAX_CACHED_MESSAGES = 20_000
_MESSAGE_START = b'{"role"'
_OUTCOME_STARTS = (b'{"record_type":"outcome"', b'{"record_type": "outcome"')
# The bytes around a message's values, with and without `extra`, as msgspec and as Python's json write them.
_FRAMES = (
    '{"role":"","content":},',
    '{"role": "", "content": }, ',
    '{"role":"","content":,"extra":},',
    '{"role": "", "content": , "extra": }, ',
)
_FRAME_SIZES = frozenset(map(len, _FRAMES))
_EXAMPLE_START = msgspec.json.encode(EXAMPLE_MARK)[:-1]  # inside the JSON string of `extra`
_decode_record = msgspec.json.Decoder(RecordLine, strict=False).decode
_decode_outcome = msgspec.json.Decoder(OutcomeLine, strict=False).decode


class _PromptPrefix(msgspec.Struct, gc=False):
    """The first messages of a line, as bytes and as parsed."""

    data: memoryview | bytes = b""
    messages: list[Message] = []
    dialect: tuple[bool, str] = (False, "")


_EMPTY_PREFIX = _PromptPrefix()


class RecordDecoder:
    """Decodes consecutive lines. The result for a line does not depend on the lines before it."""

    def __init__(self) -> None:
        self.last_record = RecordLine()
        self._last_prompt = self._last_system = _EMPTY_PREFIX
        self._messages: dict[tuple[int, str, bytes, tuple[bool, str]], Message] = {}

    def __call__(self, line: bytes) -> LoggedCall | OutcomeLine:
        start, prefix = find(line, _MESSAGE_START), self._last_prompt
        if (
            start < 0
            and line.startswith(_OUTCOME_STARTS)
            and (outcome := _decode_outcome(line)).format_version <= FORMAT_VERSION
        ):
            return outcome.flatten()
        if not line.startswith(prefix.data, start):
            prefix = self._last_system if line.startswith(self._last_system.data, start) else _EMPTY_PREFIX
        try:
            return self._decode(line, start, prefix) or self._decode_whole(line, start)
        except ValueError:
            if prefix is _EMPTY_PREFIX:
                raise
            return self._decode_whole(line, start)

    def _decode_whole(self, line: bytes, start: int) -> LoggedCall | OutcomeLine:
        result = self._decode(line, start, _EMPTY_PREFIX)
        assert result is not None
        return result

    def _decode(self, line: bytes, start: int, prefix: _PromptPrefix) -> LoggedCall | OutcomeLine | None:
        """Decode `line` without the bytes of `prefix`. Return None if they turn out not to be its own messages."""
        view, prefix_end = memoryview(line), start + len(prefix.data)
        record = self.last_record = _decode_record(line[:start] + view[prefix_end:] if prefix.messages else line)
        if record.format_version > FORMAT_VERSION:
            raise InvalidLineError(f"format_version {record.format_version} needs a newer distill-pipeline")
        if record.record_type == "outcome":
            return _decode_outcome(line).flatten()
        added, end = record.messages[:-1], rfind(line, _MESSAGE_START)
        dialect = (record.format_version > 0, record.api)
        # The sizes add up only if the bytes from `start` to `end` are exactly this line's list of messages.
        frame_bytes = end - prefix_end
        for raw in added:
            frame_bytes -= len(raw.role) + len(raw.content) + len(raw.extra)
        is_plain = bool(added) and frame_bytes / len(added) in _FRAME_SIZES
        if prefix.messages and not (is_plain and dialect == prefix.dialect):
            return None
        if not added:
            raise InvalidLineError("wrong shape: 'messages' must hold a prompt and a reply")

        prompt = prefix.messages.copy()
        is_continuation = len(prompt) > 1  # then the added messages are new, and not worth a look-up
        for raw in added:
            if len(raw.extra) > 2 and bytes(raw.extra).startswith(_EXAMPLE_START):
                continue  # so no row, hash or student's prompt holds a retrieved example
            message = to_prompt_message(raw, record) if is_continuation else self._get_message(raw, record, dialect)
            if prompt and prompt[-1].role == message.role != "tool":
                is_masked = prompt[-1].is_masked or message.is_masked
                prompt[-1] = Message(message.role, prompt[-1].parts + message.parts, is_masked)
            else:
                prompt.append(message)
        if not prompt:
            raise InvalidLineError("wrong shape: the prompt holds only retrieved examples")
        if is_plain and prompt[0].role == "system":  # a judge's line has none, and must not evict the agent's prompt
            self._last_prompt = _PromptPrefix(view[start:end], prompt, dialect)
            if not prefix.messages:
                raw = added[0]
                size = len(raw.role) + len(raw.content) + len(raw.extra) + frame_bytes // len(added)
                system = [self._get_message(raw, record, dialect)]
                self._last_system = _PromptPrefix(view[start : start + size], system, dialect)
        return to_logged_call(record, prompt)

    def _get_message(self, raw: RawMessage, record: RecordLine, dialect: tuple[bool, str]) -> Message:
        """Parse `raw` once. The lines of concurrent runs interleave, so they repeat prompts other than the last."""
        key = hash128(raw.content), raw.role, bytes(raw.extra), dialect
        if (message := self._messages.get(key)) is None:
            if len(self._messages) >= MAX_CACHED_MESSAGES:
                self._messages.clear()
            message = self._messages[key] = to_prompt_message(raw, record)
        return message
