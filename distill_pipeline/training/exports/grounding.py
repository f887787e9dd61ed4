"""Keep an export from teaching a placeholder that its context lacks.

A published row has no such target. But an export redacts the row again, and may replace its system prompt.
"""

from distill_pipeline.core.redaction.grounding import find_placeholders, find_ungrounded_replies
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.configs.tools import to_native_message


def mask_ungrounded_targets(row: Row) -> Row | None:
    """Return `row` with those targets turned into context, or None if no target is left."""
    if not (placeholders := find_placeholders(str(row))):
        return row

    def find_replies(turns: list[Row]) -> list[int]:
        return find_ungrounded_replies(list(map(to_native_message, turns)), row.get("tools", []), placeholders)

    if "messages" not in row:
        conversations = [row["prompt"] + row[name] for name in ("completion", "chosen", "rejected") if name in row]
        return None if any(len(turns) - 1 in find_replies(turns) for turns in conversations) else row
    ungrounded = set(find_replies(row["messages"]))
    is_target = [flag and index not in ungrounded for index, flag in enumerate(row["is_target"])]
    if is_target == row["is_target"]:
        return row
    while is_target and not is_target[-1]:
        is_target.pop()
    return row | {"messages": row["messages"][: len(is_target)], "is_target": is_target} if is_target else None
