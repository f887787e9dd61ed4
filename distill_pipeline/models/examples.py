"""Insert retrieved examples into the requests of one attempt, between the system prompt and the task."""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from distill_pipeline.core.messages.trajectory import Message, Part, ToolCall, ToolResult
from distill_pipeline.core.records import (
    SMOLAGENTS_API,
    CallRecord,
    RecordedMessage,
    is_example,
    to_example_message,
    to_message,
)
from distill_pipeline.models.apis import APIS
from distill_pipeline.models.apis.base import Body
from distill_pipeline.models.exchange import ModelRequest
from distill_pipeline.recording.prompt_matching import Prompt

_SYSTEM_ROLES = ("system", "developer")


class CallKind(NamedTuple):
    """What distinguishes the calls of an agent's conversation from those for a plan, a title or a forced answer."""

    is_smolagents: bool
    stop: str
    has_tools: bool

    @classmethod
    def from_fields(cls, api: str, stop: str, tools: str) -> Self:
        """The arguments are those keys of a record."""
        return cls(api == SMOLAGENTS_API, stop, tools != "[]")


class RetrievedExample(msgspec.Struct):
    messages: list[Message]
    call_kind: CallKind  # of the run that it comes from
    tool_names: list[str]  # that it calls


class ExampleSelector:
    """Gives the same examples to each call of one conversation, and none to the attempt's other conversations.

    That conversation is the first whose replayed call had examples, or whose kind one of `retrieved` has.
    """

    def __init__(self, retrieved: Sequence[RetrievedExample]) -> None:
        self._retrieved = retrieved
        self._turns: list[RecordedMessage] = []
        self._call_kind: CallKind | None = None
        self._task_text = ""

    def select_turns(self, prompt: Prompt, stop: str, replayed: CallRecord | None) -> list[RecordedMessage]:
        """Return the example turns for the call with `prompt` and `stop`. `replayed` is its record, if it has one."""
        call_kind = CallKind.from_fields(prompt.api, stop, prompt.tools)
        task_text = next((message.content for message in prompt.messages if message.role == "user"), None)
        if task_text is None:
            return []
        if self._call_kind is None:
            recorded_turns = list(filter(is_example, replayed.messages)) if replayed else []
            examples = [example for example in self._retrieved if _is_applicable(example, call_kind, prompt.tools)]
            if recorded_turns or examples:
                self._turns = recorded_turns if replayed else _to_recorded_turns(examples)
                self._call_kind, self._task_text = call_kind, task_text
        # smolagents appends the error of a failed first step to the task's turn.
        return self._turns if call_kind == self._call_kind and task_text.startswith(self._task_text) else []


def insert_into_prompt(messages: list[RecordedMessage], turns: list[RecordedMessage]) -> list[RecordedMessage]:
    index = next((index for index, message in enumerate(messages) if message.role != "system"), 0)
    return [*messages[:index], *turns, *messages[index:]]


def insert_into_request(request: ModelRequest, turns: list[RecordedMessage]) -> ModelRequest:
    """Return a copy of `request` whose prompt has the example `turns`."""
    api = APIS[request.api]
    items = api.encode_messages([to_message(turn.role, turn.content, turn.extra) for turn in turns], request.body)

    def insert_items(body: Body) -> Body:
        if body.get("previous_response_id"):  # the provider holds them in that response's history
            return body
        prompt: Any = body[api.prompt_key]
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        index = next(index for index, item in enumerate(prompt) if item.get("role") not in _SYSTEM_ROLES)
        return body | {api.prompt_key: [*prompt[:index], *items, *prompt[index:]]}

    expanded_body = request.expanded_body and insert_items(request.expanded_body)
    return replace(request, body=insert_items(request.body), expanded_body=expanded_body)


def _is_applicable(example: RetrievedExample, call_kind: CallKind, tools: str) -> bool:
    if example.call_kind != call_kind:
        return False
    return {tool["function"]["name"] for tool in msgspec.json.decode(tools)}.issuperset(example.tool_names)


def _to_recorded_turns(examples: list[RetrievedExample]) -> list[RecordedMessage]:
    """Give each tool call a new id. It must be unique in a request, and for Mistral nine letters and digits."""
    numbers, new_ids = count(), dict[str, str]()

    def rename_call(part: Part) -> Part:
        if isinstance(part, ToolCall):
            new_ids[part.id] = f"ex{next(numbers):07}"
            return replace(part, id=new_ids[part.id])
        return replace(part, call_id=new_ids[part.call_id]) if isinstance(part, ToolResult) else part

    return [
        to_example_message(Message(message.role, list(map(rename_call, message.parts))))
        for example in examples
        for message in example.messages
    ]
