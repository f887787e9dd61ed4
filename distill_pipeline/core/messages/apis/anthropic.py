"""Convert the server tools and citations of Anthropic's Messages API."""

import json
from typing import Any

_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


def split_server_tool_turns(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a `message` in which the provider ran tools into the calls, their results and the rest of the reply."""
    content = message.get("content")
    if (
        type(content) is not list
        or message.get("role") != "assistant"
        or not any(map(_is_server_tool_or_citation, content))
    ):
        return [message]
    turns: list[dict[str, Any]] = []
    for block in content:
        kind = str(block.get("type"))
        if kind.endswith("_tool_result"):
            turns.append(_to_tool_message(block))
            continue
        if not turns or turns[-1]["role"] != "assistant":
            turns.append(message | {"content": []})
        blocks = turns[-1]["content"]
        if kind == "text" and blocks and blocks[-1].get("type") == "text":  # a citation splits a sentence into blocks
            blocks[-1] = blocks[-1] | {"text": blocks[-1]["text"] + block["text"]}
        else:
            blocks.append(block | {"type": "tool_use"} if kind in _SERVER_CALLS else block)
    return turns


def _is_server_tool_or_citation(block: Any) -> bool:
    if type(block) is not dict:
        return False
    kind = block.get("type")
    return bool(block.get("citations")) if kind == "text" else kind in _SERVER_CALLS or "tool_use_id" in block


def _to_tool_message(block: dict[str, Any]) -> dict[str, Any]:
    content = block.get("content")
    is_error = block.get("is_error") or (isinstance(content, dict) and str(content.get("type")).endswith("_error"))
    if block["type"] != "mcp_tool_result":
        content = json.dumps(_remove_ciphertext(content), ensure_ascii=False)
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content, "is_error": is_error}


def _remove_ciphertext(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_ciphertext(item) for key, item in value.items() if not key.startswith("encrypted_")}
    return list(map(_remove_ciphertext, value)) if isinstance(value, list) else value
