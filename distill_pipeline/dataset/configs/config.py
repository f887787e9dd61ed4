"""What a config of the dataset consists of, and the two shapes of row that most of them share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from distill_pipeline.core.messages.rendering import Turn, to_text_messages, to_turn, to_turns
from distill_pipeline.core.messages.trajectory import Message, ModelCall, ToolSchema, Trajectory

Row = dict[str, Any]  # a config's own columns, and source_line
SelectionKind = Literal["kept", "vision", "negative", "judge", "reflexion"]
ColumnType = Literal["turns", "objects", "flags", "flag", "multimodal_turns", "images"]


class SelectedRun(NamedTuple):
    """A run as curation selected it."""

    run: Trajectory
    kind: SelectionKind
    partner: Trajectory | None = None  # for a negative: the best kept run of its task
    image_ids: Sequence[list[str]] = ()  # for the kind vision: those of each conversation


def get_text_conversations(row: Row) -> list[list[Turn]]:
    if "messages" in row:
        return [row["messages"]]
    return [row["prompt"] + row[name] for name in ("completion", "chosen", "rejected") if name in row]


@dataclass(frozen=True)
class DatasetConfig:
    name: str
    meaning: str  # what one row is
    columns: Mapping[str, ColumnType]
    kinds: tuple[SelectionKind, ...]  # of the runs that it is made from
    rows: Callable[[SelectedRun], Iterator[Row]]
    # Each whole conversation that a trainer makes of a row, as text.
    conversations: Callable[[Row], list[list[Turn]]] = get_text_conversations
    needs_partner: bool = False
    needs_calls: bool = False  # `rows` reads Trajectory.calls
    same_text_as: str = ""  # a config whose row of the same run is this conversation as text, and as long


CONVERSATION_COLUMNS: dict[str, ColumnType] = {"messages": "turns", "is_target": "flags"}
CALL_COLUMNS: dict[str, ColumnType] = {"prompt": "turns", "completion": "turns"}


def build_conversation_row(messages: list[Message], tools: list[ToolSchema], line: int) -> Row:
    messages = to_text_messages(messages, tools)
    is_target = [message.is_target for message in messages]
    return {"messages": list(map(to_turn, messages)), "is_target": is_target, "source_line": line}


def build_call_row(call: ModelCall) -> Row:
    # The empty turn keeps the roles alternating where a prompt has no user turn at its end.
    *prompt, _ = to_turns([*call.prompt, Message("user", []), call.reply], call.tools)
    return {"prompt": prompt, "completion": [to_turn(call.reply)], "source_line": call.line}
