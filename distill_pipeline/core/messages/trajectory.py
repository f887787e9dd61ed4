"""The types of a conversation. Every format is parsed into them, and no later stage depends on the format."""

from collections.abc import Callable
from typing import Any, Final, Literal

import msgspec

# Stands for an image or other part that is not text, wherever only text can be held.
MEDIA_PLACEHOLDER = "<|media|>"
MEDIA_PREFIX = "<|media"  # of the placeholder, and of the text of an Image

Role = Literal["system", "user", "assistant", "tool"]
ToolSchema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}


class Text(msgspec.Struct, tag=True, gc=False):
    text: str


class Reasoning(msgspec.Struct, tag=True, gc=False):
    """What a model thought before it answered. The text is empty if the provider encrypted it."""

    text: str


class Media(msgspec.Struct, tag=True, gc=False):
    """A sound, a video, a file or an image that is not stored. Only its presence is kept."""


class Image(Media, tag=True, gc=False):
    """An image in the image store. `id` is the hash of its bytes, or its defect if it has none."""

    id: str

    @property
    def text(self) -> str:
        """The reference that stands for it within a text."""
        return f"{MEDIA_PREFIX}:{self.id}|>"


class ContextGap(Media, tag=True, gc=False):
    """Something that the model saw or wrote, and that the log omits or its parser does not know.

    No reply from this part on is a target. `cause` names the type or field, such as "content block 'widget'".
    """

    cause: str


class ToolCall(msgspec.Struct, tag=True, gc=False):
    id: str
    name: str
    arguments: dict[str, Any] | str  # text only if the model wrote no valid object


class ToolResult(msgspec.Struct, tag=True, gc=False):
    call_id: str
    text: str
    is_error: bool = False


Part = Text | Reasoning | Media | Image | ContextGap | ToolCall | ToolResult
# Written in place, a union is built again at each check.
_TEXT_PARTS: Final = (Text, ToolResult, Image)
_OTHER_PARTS: Final = (Reasoning, ToolCall, ContextGap)


class Message(msgspec.Struct, gc=False):
    """One turn. A `tool` turn holds one ToolResult, and follows its call's turn in the order of the calls."""

    role: Role
    parts: list[Part]
    is_masked: bool = False  # its source says to learn nothing from it, or the model did not write it
    has_failed: bool = False  # what it did ended in an error
    is_cut_off: bool = False  # the provider did not finish it

    @property
    def is_target(self) -> bool:
        """Whether a student should learn to write it."""
        return self.role == "assistant" and not (self.is_masked or self.has_failed)

    @property
    def text(self) -> str:
        """Without reasoning and calls."""
        parts = self.parts
        if len(parts) == 1 and isinstance(parts[0], _TEXT_PARTS):
            return parts[0].text
        texts = [
            part.text if isinstance(part, _TEXT_PARTS) else MEDIA_PLACEHOLDER
            for part in parts
            if not isinstance(part, _OTHER_PARTS)
        ]
        return "\n".join(texts)

    @property
    def reasoning(self) -> str:
        return "\n\n".join([part.text for part in self.parts if type(part) is Reasoning and part.text])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if type(part) is ToolCall]

    @property
    def is_empty(self) -> bool:
        return not ((self.parts and type(self.parts[-1]) is ToolCall) or self.text.strip() or self.tool_calls)


class ModelCall(msgspec.Struct, gc=False):
    """One request to a model, and its reply. Consecutive calls share one `history`, so their size stays linear."""

    history: list[Message]
    prompt_length: int
    reply: Message
    tools: list[ToolSchema]
    line: int

    @property
    def prompt(self) -> list[Message]:
        return self.history[: self.prompt_length]


class Origin(msgspec.Struct, gc=False):
    path: str
    line: int  # of the last reply, counted from 1


class Trajectory(msgspec.Struct, kw_only=True):
    """The messages of one attempt or one imported conversation."""

    messages: list[Message]
    tools: list[ToolSchema] = []
    answer: str = ""  # the graded answer and the expected one, if the source holds them
    expected: str = ""
    request: str = ""  # the user's request without a coding agent's boilerplate, if `messages` begin with that
    origin: Origin = msgspec.field(default_factory=lambda: Origin("", 0))
    children: list[Trajectory] = []  # the attempt's other conversations: plans, sub-agents and a forced answer
    # Set if the prompts that were sent differ from the prefixes of `messages`, as those of smolagents do.
    explicit_calls: list[ModelCall] | None = None

    @property
    def conversations(self) -> list[Trajectory]:
        return [self, *self.children]

    @property
    def calls(self) -> list[ModelCall]:
        """The calls of this conversation, without those of `children`."""
        if self.explicit_calls is not None:
            return self.explicit_calls
        return [
            ModelCall(self.messages, index, message, self.tools, self.origin.line)
            for index, message in enumerate(self.messages)
            if message.role == "assistant"
        ]

    def map_calls(
        self, convert_message: Callable[[Message], Message], convert_tools: Callable[[Any], Any]
    ) -> list[ModelCall] | None:
        """Return a converted copy of `explicit_calls`. Each shared history is converted once."""
        if self.explicit_calls is None:
            return None
        histories = {id(call.history): call.history for call in self.explicit_calls}
        converted = {key: list(map(convert_message, history)) for key, history in histories.items()}
        return [
            ModelCall(
                converted[id(call.history)],
                call.prompt_length,
                convert_message(call.reply),
                convert_tools(call.tools),
                call.line,
            )
            for call in self.explicit_calls
        ]
