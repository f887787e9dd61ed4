import msgspec
import pytest

from distill_pipeline.core.messages.trajectory import Message, Reasoning, Text, ToolCall, ToolResult
from distill_pipeline.core.records import to_message, to_recorded_message


@pytest.mark.parametrize(
    "message",
    [
        Message("system", [Text("Be brief.")]),
        Message("assistant", [Reasoning("Hm."), Text("One moment."), ToolCall("a", "f", {"x": 0.7, "y": [None, "é"]})]),
        Message("assistant", [ToolCall("a", "f", '{"unclosed')]),
        Message("assistant", [Text("From a hidden search.")], is_masked=True),
        Message("tool", [ToolResult("a", "Error: this is the file's first line", is_error=False)]),
        Message("tool", [ToolResult("a", "", is_error=True)]),
    ],
)
def test_stored_message_round_trips(message):
    assert to_message(*msgspec.structs.astuple(to_recorded_message(message))) == message
