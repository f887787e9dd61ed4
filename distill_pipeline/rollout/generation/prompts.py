"""The task writer's prompt, and the parser of its reply.

The examples are an earlier turn of the assistant, whose format and style even a small model continues. All that
precedes them is constant, so that a provider can cache it.
"""

import re
from typing import NamedTuple

from distill_pipeline.core.messages.trajectory import ToolSchema
from distill_pipeline.models.judge import truncate_middle
from distill_pipeline.rollout.workers.protocol import AgentDescription

TASKS_PER_CALL = 8
MAX_SYSTEM_PROMPT_CHARS, MAX_TOOL_CHARS, MAX_TOOLS_CHARS = 3000, 200, 6000

_SYSTEM_PROMPT = "You write example tasks that users give to an AI agent. You never solve them."
_REQUEST = "Write tasks that a user could give this agent."
_USER_INSTRUCTIONS_NOTE = " <user_instructions> tells the person who plays that user what they know and want."
VARY_INSTRUCTION = "Keep the wording and style of these, but make each one about other names or values."
MIX_INSTRUCTION = "Keep the style of these. Make each one by combining parts of two of them."

_LIST_ITEM = re.compile(r"(\s*)(?:\*\*)?(?:(?:task\s*)?\d+[.):]|[-*\N{BULLET}])(?:\*\*)?\s+(.*)", re.IGNORECASE)
_ENCLOSED = re.compile(r'"([^"]*)"|`([^`]*)`|\*\*([^*]*)\*\*|\u201c([^\u201d]*)\u201d')
_TASK_BLOCK = re.compile(r"<task>(.*?)(</task>|(?=<task>)|\Z)", re.DOTALL | re.IGNORECASE)
_USER_INSTRUCTIONS = re.compile(r"<user_instructions>(.*?)(?:</user_instructions>|\Z)", re.DOTALL | re.IGNORECASE)


class TaskText(NamedTuple):
    """The parts of a task that the teacher reads and writes."""

    prompt: str
    user_instructions: str = ""


def build_messages(agent: AgentDescription, examples: list[TaskText], instruction: str) -> list[dict[str, str]]:
    sections = []
    if agent.system_prompt:
        text = truncate_middle(agent.system_prompt, MAX_SYSTEM_PROMPT_CHARS)
        sections.append(f"The agent has these instructions:\n<instructions>\n{text}\n</instructions>")
    if agent.tools:
        tools = truncate_middle("\n".join(map(_format_tool, agent.tools)), MAX_TOOLS_CHARS)
        sections.append(f"The agent has these tools:\n{tools}")
    sections.append(_REQUEST + _USER_INSTRUCTIONS_NOTE * any(example.user_instructions for example in examples))
    return [
        {"role": "system", "content": _SYSTEM_PROMPT},
        {"role": "user", "content": "\n\n".join(sections)},
        {"role": "assistant", "content": format_tasks(examples)},
        {"role": "user", "content": f"Write {TASKS_PER_CALL} new tasks in the same format. {instruction}"},
    ]


def format_tasks(tasks: list[TaskText]) -> str:
    """Return a numbered list, or <task> blocks if a task needs several lines."""
    if not _needs_blocks(tasks):
        return "\n".join(f"{number}. {task.prompt.strip()}" for number, task in enumerate(tasks, 1))
    return "\n".join(
        f"<task>\n{prompt.strip()}\n"
        + (f"<user_instructions>{instructions}</user_instructions>\n" if instructions else "")
        + "</task>"
        for prompt, instructions in tasks
    )


def parse_tasks(reply: str, examples: list[TaskText], is_cut_off: bool) -> list[TaskText]:
    """Return the complete tasks in `reply`, which has the format of `examples`."""
    tasks = _parse_blocks(reply, is_cut_off) if _needs_blocks(examples) else _parse_list(reply, is_cut_off)
    needs_instructions = all(example.user_instructions for example in examples)
    return [
        task for task in tasks if re.search(r"\w", task.prompt) and (task.user_instructions or not needs_instructions)
    ]


def _needs_blocks(tasks: list[TaskText]) -> bool:
    return any(task.user_instructions or "\n" in task.prompt.strip() for task in tasks)


def _parse_blocks(reply: str, is_cut_off: bool) -> list[TaskText]:
    blocks = _TASK_BLOCK.findall(reply)
    if is_cut_off and blocks and not blocks[-1][1]:
        blocks.pop()
    return [
        TaskText(_USER_INSTRUCTIONS.sub("", text).strip(), "\n".join(_USER_INSTRUCTIONS.findall(text)).strip())
        for text, _ in blocks
    ]


def _parse_list(reply: str, is_cut_off: bool) -> list[TaskText]:
    lines = reply.split("\n")[: -1 if is_cut_off else None]
    if items := list(filter(None, map(_LIST_ITEM.fullmatch, lines))):
        indent = min(len(item[1]) for item in items)
        texts = [item[2].strip() for item in items if len(item[1]) <= indent + 1]  # a nested item is a comment
    else:
        # Without markers, only consecutive lines are a list. A line on its own is a preamble or a refusal.
        paragraphs = re.split(r"\n\s*\n|```\w*", "\n".join(lines))
        texts = max(([line.strip() for line in text.strip().split("\n")] for text in paragraphs), key=len)
        texts = texts if len(texts) > 1 else []
    return [TaskText(_remove_quotes(text)) for text in texts if not text.endswith(":")]


def _remove_quotes(text: str) -> str:
    return "".join(match.groups("")).strip() if (match := _ENCLOSED.fullmatch(text)) else text


def _format_tool(tool: ToolSchema) -> str:
    function = tool.get("function") or {}
    parameters = ", ".join((function.get("parameters") or {}).get("properties") or {})
    description = " ".join(str(function.get("description") or "").split())[:MAX_TOOL_CHARS]
    return f"{function.get('name')}({parameters}): {description}"
