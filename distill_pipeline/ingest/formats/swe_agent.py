"""SWE-agent's `.traj` files. `history` holds the messages; `trajectory` summarizes the same steps."""

from collections.abc import Iterator
from typing import Any

from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.formats.chat import build_conversation
from distill_pipeline.ingest.lines import InvalidLineError
from distill_pipeline.ingest.parse_results import ParseResult, normalize_ids

# SWE-agent writes these replies itself when it ends a run.
_FORCED_EXIT_PREFIXES = ("Exit due to ", "Exit to forfeit")


def matches_record(record: dict[str, Any]) -> bool:
    if isinstance(attempts := record.get("attempts"), list):  # its retry agent
        return matches_record(attempts[0])
    steps = record.get("trajectory")
    return isinstance(steps, list) and ("history" in record or {"action", "observation"} <= steps[0].keys())


def read(record: dict[str, Any], source: Source) -> Iterator[ParseResult]:
    for attempt in record.get("attempts") or [record]:
        messages_by_agent: dict[Any, list[dict[str, Any]]] = {}
        agent = None
        for message in attempt.get("history") or _get_last_query(attempt["trajectory"]):
            is_forced = str(message.get("content")).startswith(_FORCED_EXIT_PREFIXES)
            agent = message.get("agent", agent)
            messages_by_agent.setdefault(agent, []).append(message | {"weight": int(not is_forced)})
        config = decode_embedded_json(attempt.get("replay_config"))
        model = get_first_nonempty(get_first_nonempty(config, "agent"), "model")
        statistics = get_first_nonempty(attempt.get("info"), "model_stats") or {}
        for index, messages in enumerate(messages_by_agent.values()):
            conversation = build_conversation(record | attempt, messages, source, {"history"})
            conversation.is_sub_agent, metadata = index > 0, conversation.metadata
            metadata.model_id = str(get_first_nonempty(model, "name") or "")
            metadata.family = normalize_ids(source.path.name.partition(".")[0] if ".traj" in source.path.name else None)
            if not index:
                metadata.input_tokens = sum_token_counts(statistics.get("tokens_sent"))
                metadata.output_tokens = sum_token_counts(statistics.get("tokens_received"))
            yield conversation


def _get_last_query(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the messages of the last step that holds its prompt, for a file without `history`."""
    for step in reversed(steps):
        if any(prompt := step.get("query") or []):
            is_native = any(message.get("tool_calls") for message in prompt)  # `response` then lacks the call
            return prompt if is_native else [*prompt, prompt[0] | {"role": "assistant", "content": step["response"]}]
    raise InvalidLineError("wrong shape: a SWE-agent trajectory without `history` or `query`, so without its prompts")
