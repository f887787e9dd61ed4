"""What curation knows of a trajectory: its hashes, counts and defects, and none of its text."""

from typing import Annotated

import msgspec
from stringzilla import Str, contains
from xxhash import xxh3_64_intdigest as hash64

from distill_pipeline.core import identity
from distill_pipeline.core.images import references
from distill_pipeline.core.memo import cache_last_call
from distill_pipeline.core.messages.rendering import truncate_after_last_reply
from distill_pipeline.core.messages.trajectory import (
    MEDIA_PLACEHOLDER,
    MEDIA_PREFIX,
    ContextGap,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSchema,
    Trajectory,
)
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.ingest import smolagents
from distill_pipeline.ingest.code_tools import find_code_tools

Hash = Annotated[int, "hash"]
CONTENT_HASHES = ["text_hash", "address_hash", "reasoning_hash"]

# A longer reply is work on the task. A shorter one may only answer a greeting or ask what the task is.
_WORKING_REPLY_CHARS = 400
_MAX_TASK_TURNS = 3
_CHARS_PER_TOKEN = 4
_RANDOM_ID_CHARS = 20  # a shorter id of a tool call may be a counter, which other runs repeat
_ACTION_MARKERS = ("<code>", "```", "<tool_call>", "<function", "Action:", "Act:")
# Each message's role and is_target, as the content hash spells them.
_HEADINGS = {"system": "system False", "user": "user False", "tool": "tool False"}
_TARGET_HEADING, _CONTEXT_HEADING = "assistant True", "assistant False"
_MEDIA_PREFIX = MEDIA_PREFIX.encode()
_DEFAULT_REDACTOR = Redactor()
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class TrajectorySummary(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    task_hash: Hash = 0
    turn_hashes: list[Hash] | None = None  # of each user turn, if the task takes several, as after a greeting
    first_turn_hash: Hash | None = None  # if it differs from task_hash; format 1 used it as the task's id
    text_hash: Hash = 0  # without reasoning and e-mail addresses, which settings may remove
    address_hash: Hash = 0
    reasoning_hash: Hash = 0
    turns: int | None = None
    errors: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    target_count: int = 0
    sensitive_prefix_length: int = 0  # the messages up to the last target in which a redaction rule matches
    target_tokens: int = 0
    conversation_tokens: int = 0
    tools_called: list[str] = []
    tools_declared: list[str] = []
    failed_step_count: int = 0  # of those that are not masked, and so are targets with `train_on_failed_steps`
    first_call_key: Hash | None = None  # of the id of its first own tool call, which every log of that call holds
    context_gap: str | None = None  # the cause of its first ContextGap; the flags below ignore what follows it
    image_ids: list[str] = []  # in order, with repetitions
    has_media: bool = False  # besides those images
    has_unanswered_call: bool = False
    is_cut_off: bool = False
    is_empty: bool = False
    is_unparsable: bool = False


def summarize_trajectory(trajectory: Trajectory, opening: list[Message] | None, summary: TrajectorySummary) -> None:
    """Fill `summary`, which is a new row of any table. `opening` holds the task, if not all `messages` count."""
    texts: list[str] = []
    thoughts: list[str] = []
    gap_indexes = [
        _summarize_messages(truncate_after_last_reply(conversation.messages), texts, thoughts, summary)
        for conversation in trajectory.conversations
    ]
    text = b"\0".join(map(Str, texts))  # Str leaves the UTF-8 bytes with each string, where the store finds them
    published = text if gap_indexes[-1] is None or trajectory.children else "\0".join(texts[: gap_indexes[-1]]).encode()
    if contains(text, _MEDIA_PREFIX):
        _summarize_media(trajectory, published.decode(), summary)
        text = text if summary.image_ids else references.to_placeholders(text.decode()).encode()
    encoded_tools, summary.tools_declared = _describe_tools(trajectory.tools)
    hashes = compute_content_hash(text, encoded_tools, "".join(thoughts))
    summary.text_hash, summary.address_hash, summary.reasoning_hash = hashes
    for conversation in trajectory.conversations:
        declared, called = find_code_tools(conversation.messages)
        if declared:
            summary.tools_declared = sorted({*summary.tools_declared, *declared})
            summary.tools_called += called
    summary.tools_called = sorted(set(summary.tools_called))
    summary.is_unparsable |= smolagents.has_parse_error(published)
    summary.conversation_tokens = (sum(map(len, texts)) + sum(map(len, thoughts))) // _CHARS_PER_TOKEN
    summary.output_tokens //= _CHARS_PER_TOKEN
    summary.target_tokens //= _CHARS_PER_TOKEN

    task_turns = _find_task_turns(opening or truncate_after_last_reply(trajectory.messages))
    summary.task_hash = identity.compute_task_hash("\n".join(task_turns)) if task_turns else summary.text_hash
    if len(task_turns) > 1:
        summary.turn_hashes = list(map(identity.compute_task_hash, task_turns))
    if summary.image_ids:
        _add_task_images(task_turns, summary)
    if opening is None and task_turns != [first_turn := get_first_user_text(trajectory.messages)]:
        summary.first_turn_hash = identity.compute_task_hash(first_turn)


def compute_content_hash(text: bytes, encoded_tools: bytes, reasoning: str) -> tuple[int, int, int]:
    """Return the values of CONTENT_HASHES. Duplicates, reviews and judgements are matched by them, in every format."""
    return *identity.compute_text_hashes(text + encoded_tools), identity.compute_reasoning_hash(reasoning)


def get_first_user_text(messages: list[Message]) -> str:
    return next((message.text for message in messages if message.role == "user"), "")


def _summarize_media(trajectory: Trajectory, published_text: str, summary: TrajectorySummary) -> None:
    """Set `image_ids` and `has_media`. Trainers take images only in the turns of the user and of tools."""
    summary.image_ids = references.find_image_ids(published_text)
    messages = (message for conversation in trajectory.conversations for message in conversation.messages)
    other_turns = (message.text for message in messages if message.role in ("system", "assistant"))
    summary.has_media |= MEDIA_PLACEHOLDER in published_text or (
        bool(summary.image_ids) and any(map(references.find_image_ids, other_turns))
    )


def _add_task_images(task_turns: list[str], summary: TrajectorySummary) -> None:
    """Make the images of `task_turns` a part of the task. A test task without images still matches by its text."""
    if image_ids := references.find_image_ids("".join(task_turns)):
        texts = [references.remove_references(turn).strip() for turn in task_turns]
        summary.task_hash = identity.compute_task_hash(references.format_task_text("\n".join(texts), image_ids))
        summary.turn_hashes = list(map(identity.compute_task_hash, texts))


def _summarize_messages(
    messages: list[Message], texts: list[str], thoughts: list[str], summary: TrajectorySummary
) -> int | None:
    """Append what the content hash covers to `texts` and `thoughts`. The token counts are in characters here.

    Return the length of `texts` at the first ContextGap, or None.
    """
    pending_calls, has_some_result, turns, gap_index = 0, False, 0, None
    targets: dict[int, str] = {}  # the text of each reply that is not masked, by its index
    for index, message in enumerate(messages):
        role, chars, call_count = message.role, 0, 0
        is_target = role == "assistant" and message.is_target
        texts.append(_TARGET_HEADING if is_target else _HEADINGS.get(role, _CONTEXT_HEADING))
        text_start, thought_start = len(texts), len(thoughts)
        for part in message.parts:
            if type(part) is Text or type(part) is ToolResult:
                texts.append(part.text)
                chars += len(part.text)
            elif type(part) is ToolCall:  # without its id, which is random
                texts += part.name, _encode_sorted(part.arguments).decode()
                chars += len(part.name) + len(texts[-1])
                call_count += 1
                summary.tools_called.append(part.name)
                summary.is_unparsable |= type(part.arguments) is str and gap_index is None
                if summary.first_call_key is None and len(part.id) >= _RANDOM_ID_CHARS and not message.is_masked:
                    summary.first_call_key = hash64(f"{part.id} {texts[-1]}".encode())
            elif type(part) is Reasoning:
                thoughts.append(part.text)
                chars += len(part.text)
            elif gap_index is None and type(part) is ContextGap:
                summary.context_gap, gap_index = summary.context_gap or part.cause, len(texts)
            elif gap_index is None and type(part) is Image:
                texts.append(part.text)
            elif gap_index is None:
                summary.has_media = True
        if role == "tool":
            pending_calls, has_some_result = pending_calls - 1, True
            continue
        # If only some calls of a turn have a result, the text form would not say which result belongs to which.
        if pending_calls and has_some_result and gap_index is None:
            summary.has_unanswered_call = True
        pending_calls, has_some_result = call_count, False
        if role == "assistant":
            turns += 1
            summary.output_tokens += chars
            summary.target_tokens += chars * is_target
            summary.errors += message.has_failed
            summary.target_count += is_target
            if not message.is_masked:
                targets[index] = "\n".join(thoughts[thought_start:] + texts[text_start:])
                summary.failed_step_count += message.has_failed
                summary.is_cut_off |= message.is_cut_off
                summary.is_empty |= not call_count and not message.text.strip()
    summary.turns = (summary.turns or 0) + turns
    # This spares curation a scan of every run. No setting adds a rule that could match in a target first.
    if matches := _DEFAULT_REDACTOR.create_batch().find_texts_to_redact(list(targets.values())):
        summary.sensitive_prefix_length = max(summary.sensitive_prefix_length, list(targets)[matches[-1]] + 1)
    return gap_index


@cache_last_call
def _describe_tools(tools: list[ToolSchema]) -> tuple[bytes, list[str]]:
    functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
    return _encode_sorted(tools), sorted({str(function["name"]) for function in functions if "name" in function})


def _find_task_turns(messages: list[Message]) -> list[str]:
    """Return the user's turns until the model starts to work, so that a greeting alone does not identify a task."""
    turns: list[str] = []
    for message in messages:
        if message.role == "user" and (text := message.text):
            if len(turns) == _MAX_TASK_TURNS or (turns and text.lstrip().lower().startswith("observation")):
                break
            turns.append(text)
        elif message.role == "assistant" and turns and _is_working_reply(message):
            break
    return turns


def _is_working_reply(reply: Message) -> bool:
    text = reply.text
    is_long = len(text) > _WORKING_REPLY_CHARS
    return is_long or reply.has_failed or bool(reply.tool_calls) or any(marker in text for marker in _ACTION_MARKERS)
