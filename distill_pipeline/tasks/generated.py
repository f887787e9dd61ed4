"""The tasks that the teacher wrote: the lines of generated_tasks.ndjson, and which of their tasks may be used."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from distill_pipeline.core import identity
from distill_pipeline.core.records import FORMAT_VERSION, TokenUsage, get_timestamp
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.tasks.task import GENERATED_ID_PREFIX, Task

# An operator or a sign that Unicode counts as punctuation is no match: "2 - 3" and "2 * 3" are different tasks.
_PUNCTUATION_OR_SYMBOL = re.compile(r"(?![-*/]\s*\d)[^\w\s]")


class WriterCall(msgspec.Struct, kw_only=True):
    """One model call and the new tasks in its reply. They share a line, so that neither is stored alone."""

    format_version: int = FORMAT_VERSION
    call_index: int
    timestamp: str = msgspec.field(default_factory=get_timestamp)
    model_id: str
    writer_version: str  # the hash of the teacher and of all tasks that could be shown to it
    token_usage: TokenUsage
    cost_usd: float
    finish_reason: str
    examples: dict[str, str]  # the prompt of each given task that was shown, by its id
    tasks: list[Task]
    messages: list[dict[str, str]]  # the prompt, then the reply


def normalize_prompt(prompt: str) -> str:
    """Return `prompt` without differences of case, spacing and punctuation."""

    def replace_character(match: re.Match[str]) -> str:
        category = unicodedata.category(character := match[0])
        if character in "'\N{RIGHT SINGLE QUOTATION MARK}":
            return ""
        return {"P": " ", "S": f" {character} "}.get(category[0], character)

    text = _PUNCTUATION_OR_SYMBOL.sub(replace_character, unicodedata.normalize("NFKC", prompt).casefold())
    return " ".join(re.sub(r"[-*/]", r" \g<0> ", text).split())


def create_generated_task(prompt: str, fields: dict[str, str]) -> Task:
    """Return a task whose id is the same for all prompts that normalize alike."""
    return Task(GENERATED_ID_PREFIX + identity.compute_short_hash(normalize_prompt(prompt))[:12], prompt, fields=fields)


def read_writer_calls(state: StateDirectory) -> list[WriterCall]:
    calls, decode = [], msgspec.json.Decoder(WriterCall).decode
    if state.generated_tasks.exists():
        with state.generated_tasks.open("rb") as lines:
            for line in lines:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):  # the partial line of a killed process
                    calls.append(decode(line))
    return calls


def list_generated_tasks(calls: Iterable[WriterCall]) -> list[Task]:
    """Return the tasks of `calls`, oldest first."""
    return list({task.id: task for call in calls for task in call.tasks}.values())


def find_overlapping_tasks(calls: list[WriterCall], tasks: list[Task], includes_variants: bool = False) -> list[Task]:
    """Return the generated tasks with the prompt of one of `tasks`.

    `includes_variants` adds those whose writer was shown one of `tasks`.
    """
    prompts = {normalize_prompt(task.prompt) for task in tasks} if calls else set()
    found: list[Task] = []
    for call in calls if prompts else []:
        is_variant = includes_variants and not prompts.isdisjoint(map(normalize_prompt, call.examples.values()))
        found += (task for task in call.tasks if is_variant or normalize_prompt(task.prompt) in prompts)
    return found
