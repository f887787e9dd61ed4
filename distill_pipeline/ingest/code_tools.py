"""Find the tools of an agent that acts by writing Python. Its requests carry no tool schemas and no tool calls."""

import re
from functools import lru_cache

from distill_pipeline.core.messages.trajectory import Message

# smolagents' CodeAgent lists its tools and managed agents as function stubs, after this sentence.
_STUBS_HEADING = "you only have access to these tools"
_STUB = re.compile(r"^[ \t]*def (\w+)\(.*\)(?: -> .*)?:$", re.MULTILINE)
# A shorter prompt, such as the table mapper's, has one signature on each line under "Tools:".
_SIGNATURE_LIST = re.compile(r"^Tools:\n((?:\w+\(.*\n?)+)", re.MULTILINE)
_CODE_START = re.compile(r'<code>|```py|"code":')


def find_code_tools(messages: list[Message]) -> tuple[tuple[str, ...], set[str]]:
    """Return the tools that the system prompt declares as functions, and those that the replies' code calls."""
    declared, call_pattern = _parse_system_prompt(messages[0].text if messages and messages[0].role == "system" else "")
    called: set[str] = set()
    if call_pattern:
        for message in messages:
            if message.role == "assistant" and (start := _CODE_START.search(text := message.text)):
                called.update(call_pattern.findall(text, start.end()))
    return declared, called


@lru_cache(maxsize=16)
def _parse_system_prompt(text: str) -> tuple[tuple[str, ...], re.Pattern[str] | None]:
    names = _STUB.findall(text.partition(_STUBS_HEADING)[2])
    if "Tools:\n" in text and (signatures := _SIGNATURE_LIST.search(text)):  # the pattern alone is slow
        names += [line.partition("(")[0] for line in signatures[1].splitlines()]
    # In structured output the code is a JSON string, where a name can follow the two characters "\n".
    pattern = re.compile(rf"(?:(?<![\w.])|(?<=\\n))({'|'.join(names)})\(") if names else None
    return tuple(sorted(set(names))), pattern
