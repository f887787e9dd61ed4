"""Parse the tool calls that a student or a local model writes as text, in the tags of Qwen and Hermes models."""

import json
import re
import uuid
from contextlib import suppress
from typing import Any

from distill_pipeline.core.messages.parsing import read_tool_call
from distill_pipeline.core.records import to_chat_tool_calls

_TOOL_CALL = re.compile(r"\s*<tool_call>\s*(\{.*?\})\s*</tool_call>", re.DOTALL)


def extract_tool_calls(text: str) -> tuple[str, list[dict[str, Any]]]:
    """Return `text` without its tool calls, and those calls in Chat Completions form. An invalid one stays text."""
    calls = []
    for match in _TOOL_CALL.finditer(text):
        with suppress(ValueError, KeyError, AttributeError):
            calls.append(read_tool_call(json.loads(match[1]) | {"id": str(uuid.uuid4())}))
            text = text.replace(match[0], "", 1)
    return text, to_chat_tool_calls(calls)
