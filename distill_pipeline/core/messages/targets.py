"""The checks that no format can skip: a reply is a target only if the conversation holds all that the model saw."""

import re

from stringzilla import contains

from distill_pipeline.core.images.references import find_image_ids
from distill_pipeline.core.messages.trajectory import ContextGap, Image, Media, Message, Text

EMPTY_QUESTION = "an empty or missing question"
ORPHAN_RESULT = "a tool result without its call"
LOST_LINE = "an invalid or missing line"
MISSING_IMAGE = "a reference to an image that is not in the log"

# The placeholders of LLaVA and LlamaFactory at the start or end of a line, and those of coding agents.
_IMAGE_REFERENCE = re.compile(r"^<(?:image|video|audio)>|<(?:image|video|audio)>$|\[Image #\d+\]", re.MULTILINE)
_NON_TEXT_TYPES = frozenset({Media, Image, ContextGap})


def mask_unproven_replies(messages: list[Message]) -> None:
    """Add a ContextGap for an empty question or a missing image, and mask every reply from the first gap on.

    `messages` must have alternating roles.
    """
    has_gap = has_media = False
    for index, message in enumerate(messages):
        if message.role == "tool":
            continue
        for part in message.parts:
            if type(part) in _NON_TEXT_TYPES:
                has_gap, has_media = has_gap or type(part) is ContextGap, True
        if message.role == "assistant":
            message.is_masked |= has_gap
        elif message.role == "user" and not has_gap and (cause := _check_question(messages, index, has_media)):
            if cause == EMPTY_QUESTION and _is_greeting_prompt(messages, index):
                messages[index + 1].is_masked = True
            else:
                message.parts, has_gap = [*message.parts, ContextGap(cause)], True


def find_first_gap(messages: list[Message]) -> tuple[int, str]:
    """Return the index of the first message with a ContextGap and its cause, or the message count and ""."""
    for index, message in enumerate(messages):
        for part in message.parts:
            if type(part) is ContextGap:
                return index, part.cause
    return len(messages), ""


def _check_question(messages: list[Message], index: int, has_media: bool) -> str:
    """Return why the user turn at `index` cannot precede a target, or ""."""
    is_blank = True
    for part in messages[index].parts:
        text = part.text if type(part) is Text else "?"
        if (
            not has_media
            and _has_image_mark(text)
            and _IMAGE_REFERENCE.search(text)
            and not _has_image(messages, index)
        ):
            return MISSING_IMAGE
        is_blank = is_blank and (not text or text.isspace())
    follows_result = index > 0 and messages[index - 1].role == "tool"
    return EMPTY_QUESTION if is_blank and not follows_result and index + 1 < len(messages) else ""


def _has_image(messages: list[Message], last_index: int) -> bool:
    """Return whether a text or a tool result up to `last_index` holds the reference of a stored image."""
    return any(find_image_ids(message.text) for message in messages[: last_index + 1])


def _has_image_mark(text: str) -> bool:
    """This is many times faster than _IMAGE_REFERENCE, and runs on every user turn."""
    return contains(text, "<image>") or contains(text, "o>") or contains(text, "[Image #")


def _is_greeting_prompt(messages: list[Message], index: int) -> bool:
    """Return whether the assistant spoke first under a system prompt. The replies to the user then lack nothing."""
    roles = [message.role for message in messages[:5]]
    return index == 1 and roles == ["system", "user", "assistant", "user", "assistant"]
