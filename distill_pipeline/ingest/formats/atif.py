"""Harbor's Agent Trajectory Interchange Format: a document of steps, each a reply with its calls and results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distill_pipeline.core.messages.apis.chat import read_message
from distill_pipeline.core.messages.apis.json_fields import get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.core.messages.apis.usage import sum_token_counts
from distill_pipeline.core.messages.failures import has_failed_status
from distill_pipeline.core.messages.gaps import build_gap, build_gap_message, find_unknown_field
from distill_pipeline.core.messages.parsing import read_content, read_tool_result
from distill_pipeline.core.messages.steps import normalize_messages
from distill_pipeline.core.messages.trajectory import ContextGap, Message, Trajectory
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.lines import InvalidLineError, decode_line
from distill_pipeline.ingest.parse_results import (
    Conversation,
    LogMetadata,
    ParseResult,
    normalize_ids,
    parse_timestamp,
)

Step = dict[str, Any]

_RECORD_FIELDS = frozenset({"agent", "steps", "notes", "extra", "subagent_trajectories", "final_metrics"})
_STEP_FIELDS = frozenset({"message", "reasoning_content", "tool_calls", "observation", "metrics", "extra"})
_RESULT_FIELDS = frozenset({"content", "extra", "subagent_trajectory_ref"})
_REWRITTEN_REPLY = ContextGap("a reply that Terminus-2 rewrote (run it with raw_content)")


def matches_record(record: dict[str, Any]) -> bool:
    return str(record.get("schema_version")).startswith("ATIF") and "steps" in record


def get_referenced_files(path: Path) -> list[Path]:
    """Return the continuations and sub-agents that Harbor writes beside `trajectory.json`."""
    return list(path.parent.glob("trajectory.*.json")) if path.name == "trajectory.json" else []


def get_result_files(path: Path) -> list[Path]:
    """Return the `result.json` of the trial with `agent/trajectory.json` or `steps/NAME/agent/trajectory.json`."""
    if not path.name.startswith("trajectory") or (directory := path.absolute().parent).name != "agent":
        return []
    return [(directory.parents[2] if _get_step_name(path) else directory.parent) / "result.json"]


def read(record: dict[str, Any], source: Source) -> Iterator[ParseResult]:
    result = next((_read_result(path) for path in get_result_files(source.path) if path.is_file()), {})
    if result.get("task_name") and (step_name := _get_step_name(source.path)):
        result["task_name"] = f"{result['task_name']}/{step_name}"
    is_sub_agent = ".summarization-" in source.path.name
    family = normalize_ids(result.get("id") or result.get("trial_uri"))
    return _read_conversations(record, result, family, is_sub_agent)


def _get_step_name(path: Path) -> str:
    parts = path.absolute().parts
    return parts[-3] if len(parts) > 4 and parts[-4] == "steps" else ""


def _read_result(path: Path) -> dict[str, Any]:
    try:
        return dict(decode_line(path.read_bytes())[0])
    except InvalidLineError as cause:
        raise InvalidLineError(f"wrong shape: {path} is {cause}") from None


def _read_conversations(
    record: dict[str, Any], result: dict[str, Any], family: list[str], is_sub_agent: bool
) -> Iterator[ParseResult]:
    agent, steps = record.get("agent") or {}, record["steps"]
    results = [result for step in steps for result in _get_results(step)]
    references = [reference for item in results for reference in item.get("subagent_trajectory_ref") or []]
    family = family + normalize_ids(
        *(item.get(key) for item in (record, *references) for key in ("session_id", "trajectory_id"))
    )
    rewards = get_first_nonempty(result.get("verifier_result"), "rewards") or {}
    gap = find_unknown_field(record, _RECORD_FIELDS)
    contexts = [context for thread in _split_sidechains(steps) for context in _split_at_handoffs(thread)]
    for index, context in enumerate(contexts):
        replies = [step for step in context if step["source"] == "agent" and not step.get("is_copied_context")]
        metrics = [step.get("metrics") or {} for step in replies]
        metadata = LogMetadata(
            model_id=str((replies and replies[-1].get("model_name")) or agent.get("model_name") or ""),
            time=parse_timestamp(context[0].get("timestamp")),
            input_tokens=sum_token_counts(*(counts.get("prompt_tokens") for counts in metrics)),
            output_tokens=sum_token_counts(*(counts.get("completion_tokens") for counts in metrics)),
            family=family,
            ids=normalize_ids(result.get("trial_name")),
            fields=record | result | rewards,
            outcome=rewards.get("reward", next(iter(rewards.values())) if len(rewards) == 1 else None),
        )
        is_main = not (index or is_sub_agent or any(step.get("is_copied_context") for step in context))
        metadata.task_id = str(result.get("task_name") or "") if is_main else ""
        messages = [build_gap_message(gap)] if gap else []
        messages += [message for step in context for message in _read_step(step, str(agent.get("name")))]
        trajectory = Trajectory(
            messages=normalize_messages(messages), tools=read_schemas(agent.get("tool_definitions"))
        )
        yield Conversation(trajectory, metadata, is_sub_agent=not is_main, lineage=" ".join(family))
    for child in record.get("subagent_trajectories") or []:
        yield from _read_conversations(child, result, family, True)


def _split_sidechains(steps: list[Step]) -> list[list[Step]]:
    """Return the steps of the main agent, then those of each sub-agent that Claude Code interleaved with them."""
    threads: dict[Any, list[Step]] = {None: []}
    for step in steps:
        extra = step.get("extra") or {}
        threads.setdefault(str(extra.get("agent_id")) if extra.get("is_sidechain") else None, []).append(step)
    return list(threads.values())


def _split_at_handoffs(steps: list[Step]) -> list[list[Step]]:
    """Group the steps that the model saw together. After a handoff it sees the system prompt and what follows."""
    contexts: list[list[Step]] = [[]]
    for step in steps:
        if step["source"] != "system" or not any(earlier["source"] != "system" for earlier in contexts[0]):
            contexts[-1].append(step)
        elif _is_handoff(step):
            contexts.append([earlier for earlier in contexts[0] if earlier["source"] == "system"])
            if summary := [result for result in _get_results(step) if result.get("content")]:
                contexts[-1].append({"source": "user", "observation": {"results": summary}})
    return list(filter(None, contexts))


def _is_handoff(step: Step) -> bool:
    if management := get_first_nonempty(step.get("extra"), "context_management"):
        return management.get("boundary") != "append"
    return any(result.get("subagent_trajectory_ref") for result in _get_results(step))


def _read_step(step: Step, agent_name: str) -> Iterator[Message]:
    calls, results, source = step.get("tool_calls") or [], _get_results(step), step["source"]
    if source == "agent":
        message = _read_reply(step, calls)
        # It parses a reply into "Analysis: ... Plan: ..." and calls, and logs those instead of the reply.
        if agent_name.startswith("terminus") and (calls or message.text.startswith(("Analysis:", "Plan:"))):
            message.parts.append(_REWRITTEN_REPLY)
    elif source in ("system", "user"):
        message = Message(source, read_content(step.get("message")))
    else:
        message = build_gap_message(build_gap("step source", source))
    message.parts += filter(None, [find_unknown_field(step, _STEP_FIELDS)])
    yield message
    # One terminal screen after several commands is not the result of any single one.
    is_shared = len(results) < len(calls) and not any(result.get("source_call_id") for result in results)
    for fields in results:
        is_error = has_failed_status(fields.get("extra"))
        result = read_tool_result(fields.get("source_call_id"), fields.get("content"), is_error or None)
        if is_shared or not (calls or result.call_id):
            message.has_failed |= source == "agent" and result.is_error
            yield Message("user", read_content(result.text))
        else:
            yield Message("tool", [result])
        if gap := find_unknown_field(fields, _RESULT_FIELDS):
            yield build_gap_message(gap)
    if gap := find_unknown_field(step.get("observation") or {}, {"results"}):
        yield build_gap_message(gap)


def _read_reply(step: Step, calls: list[dict[str, Any]]) -> Message:
    functions = [
        {"id": call["tool_call_id"], "name": call["function_name"], "arguments": call.get("arguments")}
        for call in calls
    ]
    extra = step.get("extra")
    reply = read_message(
        {"role": "assistant", "content": step.get("message"), "reasoning_content": step.get("reasoning_content")}
        | {"tool_calls": functions, "finish_reason": get_first_nonempty(extra, "finish_reason", "stop_reason")}
    )
    reply.is_masked = bool(step.get("is_copied_context")) or step.get("llm_call_count") == 0
    reply.has_failed = has_failed_status(extra)
    return reply


def _get_results(step: Step) -> list[dict[str, Any]]:
    return get_first_nonempty(step.get("observation"), "results") or []
