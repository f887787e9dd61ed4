"""Convert the outcome lines of formats 1 and 2, so that none of their calls is billed again.

Format 1 kept one hash of the task, the agent file, the grader and the teacher together: its fingerprint. If the current
files give another one, the prompt is read from the records, and a replay determines the rest.
"""

import ast
import importlib.util
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from distill_pipeline.core import identity
from distill_pipeline.core.dependencies import ANY_FILE, ANY_VARIABLE, SETTINGS_KEY, encode_dependencies
from distill_pipeline.core.messages.parsing import is_complete_finish_reason
from distill_pipeline.core.outcomes import FAILED, Answer, Attempt, Outcome, StoredTask
from distill_pipeline.core.records import FORMAT_VERSION, CallRecord
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.core.text import compute_digest, compute_file_digest
from distill_pipeline.tasks import Task

_UNKNOWN_AGENT = "format-1"  # the agent_version of a run whose agent cannot be identified
_TASK_PREFIX = "New task:\n"
_SLOTS_SEARCHED = 1000


@dataclass
class CurrentTask:
    """A task with its current hashes."""

    task: Task
    task_key: str
    column_hashes: dict[str, str]
    agent_version: str
    grader_version: str
    grading_key: str


class RecordedCalls(Protocol):
    @property
    def offsets(self) -> Mapping[str, Any]: ...

    def read(self, run_id: str) -> list[CallRecord]: ...


class _OldAttempt(msgspec.Struct):
    has_written_files: bool = False


class _OldLine(msgspec.Struct):
    run_id: str
    fingerprint: str = ""  # of format 1
    attempt: _OldAttempt | None = None  # of format 2


def upgrade_attempts(
    outcomes: dict[str, Outcome],
    calls: RecordedCalls,
    settings: Settings,
    vocabulary: Path | None,
    teachers: dict[str, str],
    get_task: Callable[[str], CurrentTask | None],
) -> list[Outcome]:
    """Return a current line for each run of format 1 or 2, also for one that was interrupted before its outcome."""
    converter = _Format1Converter(settings, vocabulary, teachers)
    runs = [run for run in outcomes.values() if run.attempt and not run.attempt.dependencies]
    # A line that a script's Recorder wrote has no model_id.
    unconverted = [run for run in outcomes.values() if run.attempt is None and run.format_version == 1 and run.model_id]
    old_lines = _read_old_lines(StateDirectory(settings.state_dir).outcomes) if runs or unconverted else {}
    for run in unconverted:
        if fingerprint := old_lines[run.run_id].fingerprint:
            runs.append(converter.convert(run, fingerprint, calls.read(run.run_id), get_task(run.task_id)))
    for run_id in calls.offsets.keys() - outcomes.keys():
        if (records := calls.read(run_id)) and (current := get_task(records[0].task_id)):
            runs += converter.convert_interrupted(records, current)
    return [_convert_format_2(run, old_lines.get(run.run_id), get_task(run.task_id), settings.agent) for run in runs]


def _convert_format_2(run: Outcome, line: _OldLine | None, current: CurrentTask | None, agent: str | None) -> Outcome:
    """Format 2 had versions in place of dependencies. Those of a built-in agent equal the settings versions."""
    attempt = run.get_attempt()
    may_have_written_files = line.attempt.has_written_files if line and line.attempt else True
    run = run.replace_attempt(
        dependencies=encode_dependencies({SETTINGS_KEY: run.agent_version}),
        differs_from=attempt.differs_from and encode_dependencies({SETTINGS_KEY: attempt.differs_from}),
        state_written=[ANY_VARIABLE, *([ANY_FILE] if may_have_written_files else [])],
    )
    if current and current.task_key == attempt.task_key:
        task = current.task
        run = replace(run, task=StoredTask(task.id, task.prompt, task.expected, task.fields, task.folder, agent))
    return replace(run, format_version=FORMAT_VERSION)


def _read_old_lines(path: Path) -> dict[str, _OldLine]:
    old_lines = {}
    with path.open("rb") as lines:
        for line in lines:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                old_line = msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=_OldLine)
                old_lines[old_line.run_id] = old_line
    return old_lines


class _Format1Converter:
    def __init__(self, settings: Settings, vocabulary: Path | None, teachers: dict[str, str]) -> None:
        self._settings = settings
        self._vocabulary = vocabulary
        self._teachers = teachers

    def convert_interrupted(self, records: list[CallRecord], current: CurrentTask) -> list[Outcome]:
        first, fingerprint = records[0], self._compute_fingerprint(current.task)
        for slot in range(_SLOTS_SEARCHED):
            if compute_digest([fingerprint, slot, True])[:20] == first.run_id:
                run = Outcome(run_id=first.run_id, task_id=first.task_id, model_id=first.model_id, run_status=FAILED)
                run = replace(run, slot=slot, reason="Interrupted.", pmc_id=first.pmc_id, is_sample=first.is_sample)
                return [self.convert(run, fingerprint, records, current)]
        return []

    def convert(
        self, run: Outcome, fingerprint: str, records: list[CallRecord], current: CurrentTask | None
    ) -> Outcome:
        records = [record for record in records if not run.call_indexes or record.call_index in run.call_indexes]
        agent_calls, revisions, judge_calls = (
            [record for record in records if record.purpose == purpose] for purpose in ("agent", "reflexion", "judge")
        )
        teacher = next((version for version, name in self._teachers.items() if name == run.model_id), None)
        attempt = Attempt(
            task_key=_find_task_key(agent_calls, current) or fingerprint,
            teacher_version=teacher or identity.compute_version(model=run.model_id),
            calls=[record.call_index for record in agent_calls],
            defect="" if all(map(_is_complete, agent_calls)) else "cut_off_reply",
            is_declined=run.run_status != FAILED and not records and run.is_recorded,
            tokens=(
                sum(record.token_usage.input_tokens for record in records),
                sum(record.token_usage.output_tokens for record in records),
            ),
        )
        run = replace(run, agent_version=_UNKNOWN_AGENT, attempt=attempt).replace_grading(is_revision_settled=True)
        if run.score is not None and run.run_status != FAILED:
            # Of a revised answer, only the revision was stored.
            run = run.replace_attempt(answer=Answer(None if revisions else run.answer, may_be_text=True))
            for call in revisions[-1:]:
                run = run.replace_grading(revision=call.messages[-1].content, revision_calls=[call.call_index])
            for call in judge_calls[-1:]:
                key = identity.compute_short_hash(identity.compute_version(model=call.model_id), run.answer)
                run = run.replace_grading(judge_key=key, judge_score=run.judge_score, judge_calls=[call.call_index])
        if current and fingerprint == self._compute_fingerprint(current.task):
            # Any column may have been read. `id` and `expected` rarely are, and a change to them must only regrade.
            columns_read = {name: current.column_hashes[name] for name in current.task.fields}
            run = run.replace_attempt(task_key=current.task_key, columns_read=columns_read)
            if not self._settings.agent:  # what an agent file depends on has yet to be observed
                run = replace(run, agent_version=current.agent_version, grader_version=current.grader_version)
                run = run.replace_grading(key=current.grading_key)
        return run

    def _compute_fingerprint(self, task: Task) -> str:
        filled = sorted((name, value) for name, value in task.fields.items() if value)
        content = compute_digest([task.id, task.prompt, task.expected, filled, task.file_hashes()])
        return compute_digest([content, self._setup_digests[bool(task.folder)]])

    @cached_property
    def _setup_digests(self) -> dict[bool, str]:
        settings, code = self._settings, None
        keys = ["model_id", "temperature", "max_tokens", "max_steps", "reflexion", "judge_model"]
        shared = sorted(settings.pick(*keys, *(["judge_threshold"] if settings.judge_model else [])).items())
        if settings.agent:
            spec = None if settings.agent.endswith(".py") else importlib.util.find_spec(settings.agent)
            path = Path(spec.origin if spec and spec.origin else settings.agent).expanduser()
            code = ast.unparse(ast.parse(path.read_bytes()))
        mapping = [compute_file_digest(self._vocabulary), settings.map_threshold] if self._vocabulary else None
        return {
            False: compute_digest([shared, code or "plain agent"]),
            True: compute_digest([shared, code or "table mapper", mapping]),
        }


def _find_task_key(calls: list[CallRecord], current: CurrentTask | None) -> str | None:
    texts = (message.content for call in calls for message in call.messages[:-1] if message.role == "user")
    prompt = next((text.removeprefix(_TASK_PREFIX) for text in texts if text.startswith(_TASK_PREFIX)), None)
    if current and prompt == current.task.prompt:
        return current.task_key
    return None if prompt is None else identity.compute_task_key(prompt)


def _is_complete(call: CallRecord) -> bool:
    return is_complete_finish_reason(call.finish_reason) and bool(
        call.messages[-1].content.strip() or call.tool_calls != "[]"
    )
