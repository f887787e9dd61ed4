"""The user that `user_model` plays for a task with `user_instructions`."""

import itertools
from collections.abc import Callable
from typing import Any

END_MARKER = "###STOP###"

_SYSTEM_PROMPT = f"""\
You play a user who is talking to an assistant. These are your instructions:

{{instructions}}

Write only the user's next message. Give information when it is asked for, and invent none.
When your goal is reached or cannot be reached, write only {END_MARKER}"""
_GREETING = "Hello! How can I help?"


def simulate_user_reply(
    instructions: str, user_messages: list[str], answers: list[str], ask: Callable[[list[dict[str, Any]]], str]
) -> str | None:
    """Return the user's reply to the last of `answers`, or None if the user ends the conversation."""
    messages = [{"role": "system", "content": _SYSTEM_PROMPT.format(instructions=instructions)}]
    # The simulator writes the user's messages, so the roles are swapped.
    texts = [_GREETING, *itertools.chain.from_iterable(zip(user_messages, answers, strict=True))]
    messages += [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]
    reply = ask(messages).strip()
    return None if END_MARKER in reply else reply
