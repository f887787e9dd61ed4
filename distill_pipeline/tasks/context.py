"""The last parameter of each function in an agent file."""

from pathlib import Path
from typing import Any, Protocol

import msgspec


class ToolCall(msgspec.Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    result: Any  # the message, if the tool raised
    is_error: bool  # False for an ExpectedToolError


class AttemptContext(Protocol):
    """One attempt's own state. No other attempt, not even another sample of the same task, shares it."""

    attempt_id: str
    model_id: str  # the teacher of this attempt
    additional_args: dict[str, Any]  # passed to smolagents' `run`; fill it before the agent starts

    @property
    def base_url(self) -> str:
        """The gateway, for an OpenAI client. Every call goes to the attempt's teacher, and is recorded."""

    @property
    def anthropic_base_url(self) -> str:
        """The gateway, for an Anthropic client."""

    @property
    def api_key(self) -> str:
        """The gateway's key. It works for this attempt alone."""

    @property
    def work_directory(self) -> Path:
        """An empty directory, which is removed after grading."""

    @property
    def environment(self) -> Any:
        """The value that `create_environment` yielded."""

    @property
    def user_message(self) -> str:
        """The user's last message: `task.prompt`, then each result of `get_user_reply`."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation so far, in the shape of the `tools` config."""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tool calls so far, except those of `final_answer`."""

    def ask_user_model(self, messages: list[dict[str, Any]]) -> str:
        """Return the reply of `user_model`. The call is recorded, replayed and budgeted, and is never a target."""
