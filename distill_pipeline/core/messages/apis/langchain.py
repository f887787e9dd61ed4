"""Convert the messages that LangChain's serializers and callback handlers write."""

from typing import Any

_ROLES = {"human": "user", "ai": "assistant", "function": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


def to_chat_message(message: dict[str, Any]) -> dict[str, Any]:
    """Convert a LangChain `message` to a chat message. Return any other message unchanged."""
    if "lc" in message:
        message = message | {"type": message["id"][-1], "kwargs": None} | message["kwargs"]
    elif isinstance(message.get("data"), dict) and "type" in message:
        message = message | {"data": None} | message["data"]
    elif "content" not in message and isinstance(inner := message.get("message"), dict) and "role" in inner:
        message = inner  # an event of an agent's stream
    if "role" not in message and "type" in message:
        kind = str(message["type"]).lower().removesuffix("chunk").removesuffix("message")
        if kind in _ROLES:
            message = message | {"role": _ROLES[kind]}
    if extra := message.get("additional_kwargs"):
        message = extra | {key: value for key, value in message.items() if value or key not in extra}
    if invalid := message.get("invalid_tool_calls"):
        known = {call.get("id") for call in message.get("tool_calls") or []}
        calls = [call for call in invalid if call.get("id") not in known]
        message = message | {"tool_calls": [*(message.get("tool_calls") or []), *calls]}
    return message
