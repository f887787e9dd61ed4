"""Reduce a call to the hashes that identify the call which it continues."""

import msgspec
from stringzilla import contains
from xxhash import xxh3_64_intdigest as hash64

from distill_pipeline.core.images.references import remove_references
from distill_pipeline.core.messages.parsing import split_reasoning
from distill_pipeline.core.messages.rendering import merge_adjacent_messages
from distill_pipeline.core.messages.trajectory import MEDIA_PREFIX, Image, Message, Text, ToolResult
from distill_pipeline.ingest import smolagents
from distill_pipeline.ingest.parse_results import LoggedCall

# A call continues the last reply in its prompt, unless that one was not logged or the framework wrote it.
MAX_HISTORY_REFERENCES = 8
# A reply of this length, or with a tool call, is distinctive enough to be recognized in a trimmed history.
_DISTINCTIVE_CHARS = 200
_PLAN_MESSAGES = 2  # a plan, and the instruction to follow it, may come after an error
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class HistoryReference(msgspec.Struct, array_like=True, gc=False):
    """An earlier reply, as a prompt repeats it."""

    key: int  # of the history up to and including it
    end: int  # the index after it in the prompt
    tool_call_ids: int


class PromptFingerprint(msgspec.Struct, array_like=True, gc=False):
    key: int = 0
    length: int = 0
    retry_key: int = 0  # the same for a retry of the call
    # smolagents omits a failed step, and appends its error to the message before it. For each such message near the
    # end: the key of the prompt up to that error, and the index after the message.
    failed_prompts: list[tuple[int, int]] = []
    opening_key: int = 0  # of the first two messages
    system_key: int = 0
    tools_key: int = 0
    previous_response_id: int = 0
    references: list[HistoryReference] = []
    last_reply_key: int = 0  # of the last of `references`, without its history
    quoted_reply_key: int = 0  # its `distinctive_key`


class CallFingerprint(msgspec.Struct, array_like=True, gc=False):
    """Each id is its hash, or 0 if the log has none."""

    numbers: list[int]  # the call's index in the caller's list, or those of its request and its response
    time: float
    response_id: int
    trace_id: int
    span_id: int
    parent_span_id: int
    pair_id: int
    is_sequential: bool
    prompt: PromptFingerprint
    reply_keys: list[int] = []
    distinctive_key: int = 0  # of the reply alone, or 0 if other runs may give the same reply
    tool_call_ids: int = 0
    is_unfinished: bool = False  # the reply waits for a tool's result, or was cut off
    directory_key: int = 0  # batches in different directories may number their requests alike
    instrument: int = 0
    has_reasoning: bool = False

    def compute_end_key(self) -> int:
        """Return the key of the prompt followed by the reply."""
        key = self.prompt.key
        for message_key in self.reply_keys:
            key = _chain_keys(key, message_key)
        return key


def hash_id(text: str) -> int:
    return hash64(text.encode()) if text else 0


def compute_fingerprint(call: LoggedCall, number: int, message_keys: dict[int, int]) -> CallFingerprint:
    """`message_keys` caches the key of each message by its id(), for calls that are alive at the same time."""
    ids = map(hash_id, (call.response_id, call.trace_id, call.span_id, call.parent_span_id, call.pair_id))
    prompt = _compute_prompt_fingerprint(call, message_keys) if call.prompt else PromptFingerprint()
    fingerprint = CallFingerprint([number], call.metadata.time, *ids, call.is_sequential, prompt)  # type: ignore[call-arg,arg-type]
    fingerprint.instrument = hash_id(call.instrument)
    if call.reply:
        reply = merge_adjacent_messages(call.reply)
        fingerprint.reply_keys = list(map(_compute_message_key, reply))
        fingerprint.has_reasoning = bool(reply[-1].reasoning)
        fingerprint.tool_call_ids = _hash_tool_call_ids(reply[-1])
        fingerprint.distinctive_key = _compute_distinctive_key(reply[-1], fingerprint.reply_keys[-1])
        fingerprint.is_unfinished = reply[-1].is_cut_off or bool(reply[-1].tool_calls)
    return fingerprint


def _compute_prompt_fingerprint(call: LoggedCall, message_keys: dict[int, int]) -> PromptFingerprint:
    prompt = merge_adjacent_messages(call.prompt or [])
    if len(prompt) != len(call.prompt or []):  # merged messages are temporary, so their ids get reused
        message_keys = {}
    if call.is_sequential and any(contains(message.text, MEDIA_PREFIX) for message in prompt):
        prompt, message_keys = list(map(_remove_images, prompt)), {}  # agents drop old screenshots from their history
    result = PromptFingerprint(length=len(prompt), previous_response_id=hash_id(call.previous_response_id))
    key = key_before_last = result.previous_response_id
    reply_ends = []
    for end, message in enumerate(prompt, 1):
        message_key = message_keys.get(id(message)) or message_keys.setdefault(
            id(message), _compute_message_key(message)
        )
        key_before_last, key = key, _chain_keys(key, message_key)
        if message.role == "assistant":
            reply_ends.append((key, end))
            result.last_reply_key = message_key
        elif end >= len(prompt) - _PLAN_MESSAGES:
            for start in reversed(smolagents.list_error_offsets(text := message.text)):
                result.failed_prompts.append((_chain_keys(key_before_last, hash64(text[: start - 1].encode())), end))
        if end <= 2:
            result.opening_key = key
    result.key = key
    result.references = [
        HistoryReference(key, end, _hash_tool_call_ids(prompt[end - 1]))
        for key, end in reply_ends[-MAX_HISTORY_REFERENCES:]
    ]
    if reply_ends:
        result.quoted_reply_key = _compute_distinctive_key(prompt[reply_ends[-1][1] - 1], result.last_reply_key)
    result.system_key = message_keys[id(prompt[0])] if prompt[0].role == "system" else 0
    result.tools_key = hash64(b"".join(sorted(map(_encode_sorted, call.tools)))) if call.tools else 0
    without_errors = smolagents.split_trailing_errors(prompt[-1].text)[0]
    result.retry_key = _chain_keys(key_before_last, hash64(without_errors.strip().encode()))
    return result


def _remove_images(message: Message) -> Message:
    return message if message.role == "assistant" else Message(message.role, [Text(remove_references(message.text))])


def _chain_keys(key: int, message_key: int) -> int:
    return hash64(message_key.to_bytes(8), key)


def _compute_message_key(message: Message) -> int:
    """Hash a reply and its repetition in a prompt alike. Clients drop its reasoning, rename its calls and strip it."""
    if message.role != "assistant":
        texts = [part.text if isinstance(part, (Text, ToolResult, Image)) else "\1" for part in message.parts]
        return hash64("\n".join(texts).encode(), message.role == "system")
    text, calls = message.text, message.tool_calls
    if "think>" in text:
        text = Message("assistant", split_reasoning(text)).text
    if smolagents.has_framework_text(text):
        text, repeated_calls = smolagents.strip_framework_text(text)
        calls = calls or repeated_calls
    encoded_calls = sorted(_encode_sorted((call.name, call.arguments)) for call in calls)
    return hash64(b"\0".join([smolagents.strip_stop_sequence(text).encode(), *encoded_calls]), 2)


def _hash_tool_call_ids(reply: Message) -> int:
    return hash_id(" ".join(sorted(call.id for call in reply.tool_calls)))


def _compute_distinctive_key(reply: Message, message_key: int) -> int:
    is_distinctive = reply.tool_calls or len(reply.text) > _DISTINCTIVE_CHARS
    return _chain_keys(_hash_tool_call_ids(reply), message_key) if is_distinctive else 0
