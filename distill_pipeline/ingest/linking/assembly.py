"""Build one conversation from a thread's calls: each reply as the model wrote it, and what it received in between."""

from collections.abc import Sequence

from msgspec.structs import replace

from distill_pipeline.core.messages.rendering import merge_adjacent_messages
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.trajectory import (
    Message,
    ModelCall,
    Origin,
    Part,
    Text,
    ToolCall,
    ToolResult,
    Trajectory,
)
from distill_pipeline.ingest import smolagents
from distill_pipeline.ingest.linking.linker import ThreadStep
from distill_pipeline.ingest.parse_results import Conversation, LoggedCall, LogMetadata

_CODE_END = "</code>"


def assemble_conversation(steps: list[ThreadStep], calls: Sequence[LoggedCall]) -> Conversation:
    """A reply in the history that no call of the thread gave is context only. `calls` are not modified."""
    messages: list[Message] = []
    model_calls: list[ModelCall] = []
    prompt: list[Message] = []
    tools, metadata = calls[steps[0].numbers[0]].tools, LogMetadata()
    previous: LoggedCall | None = None
    for step in steps:
        request, response = calls[step.numbers[0]], calls[step.numbers[-1]]
        previous_prompt, prompt = prompt, request.prompt or []
        if not request.is_sequential:  # a recorded prompt is merged already
            prompt = merge_adjacent_messages(prompt)
        added = [replace(turn, is_masked=True) if turn.role == "assistant" else turn for turn in prompt[step.start :]]
        if step.follows_error:
            error = smolagents.get_appended_error(prompt[step.start - 1].text, previous_prompt[-1].text)
            added.insert(0, Message("user", [Text(error)]))
        if previous and not request.previous_response_id and (tool_calls := messages[-1].tool_calls):
            repeated_calls = [] if step.follows_error else prompt[step.start - 1].tool_calls
            if repeated_calls:
                added = _rename_results(added, tool_calls, repeated_calls)
            elif added and added[0].role == "user":  # smolagents sends all results as one text
                added[:1] = _split_feedback(messages[-1], added[0].text, previous, request.user_message)
        reply = _copy_reply(response.reply or [], step.is_masked)
        messages += added
        messages += reply
        model_calls.append(ModelCall(prompt, len(prompt), reply[0], request.tools or tools, response.line))
        tools, previous = request.tools or tools, response
        if not step.is_masked:
            _add_metadata(metadata, request.metadata)
            if response is not request:
                _add_metadata(metadata, response.metadata)
    if not request.is_sequential and prompt[0].role == "system" and _CODE_END in prompt[0].text:
        for call in model_calls:  # the tag is smolagents' stop sequence
            smolagents.close_reply(call.reply, _CODE_END)
    trajectory = Trajectory(messages=normalize_messages(messages), tools=tools, origin=Origin("", response.line))
    if request.is_sequential or any(
        message.role == "assistant" and smolagents.has_framework_text(message.text) for message in prompt
    ):
        trajectory.explicit_calls = _share_histories(model_calls)
    return Conversation(trajectory, metadata)


def _split_feedback(reply: Message, text: str, call: LoggedCall, user_message: str) -> list[Message]:
    """Split `text` into the results of `reply`, which `call` gave, and `user_message` if that ends it."""
    observation = text.removesuffix(f"\n{user_message}") if user_message else text
    turns = smolagents.split_observation(reply, observation, call.tool_results or {})
    return turns if observation == text else [*turns, Message("user", [Text(user_message)])]


def _copy_reply(reply: list[Message], is_masked: bool) -> list[Message]:
    """Copy, since `normalize_messages` sets flags and branches share calls."""
    if len(reply) == 1 and not is_masked:
        return [replace(reply[0])]
    merged = merge_adjacent_messages(reply)
    return [replace(turn, is_masked=turn.is_masked or (is_masked and turn.role == "assistant")) for turn in merged]


def _add_metadata(total: LogMetadata, metadata: LogMetadata) -> None:
    total.model_id, total.time = metadata.model_id or total.model_id, total.time or metadata.time
    total.input_tokens += metadata.input_tokens
    total.output_tokens += metadata.output_tokens


def _rename_results(messages: list[Message], calls: list[ToolCall], repeated_calls: list[ToolCall]) -> list[Message]:
    """Give each result the id of the reply's own call, where the client renamed the call in its next prompt."""
    own_ids = {call.id for call in calls}
    new_ids = {old.id: new.id for old, new in zip(repeated_calls, calls, strict=False) if old.id not in own_ids}
    if not new_ids:
        return messages

    def rename(part: Part) -> Part:
        return replace(part, call_id=new_ids.get(part.call_id, part.call_id)) if type(part) is ToolResult else part

    return [replace(message, parts=list(map(rename, message.parts))) for message in messages]


def _share_histories(calls: list[ModelCall]) -> list[ModelCall]:
    """Point each call at the longest later prompt that begins with its own."""
    history = calls[-1].history
    for call in reversed(calls):
        if history[: call.prompt_length] == call.history:
            call.history = history
        history = call.history
    return calls
