"""Have the teacher write tasks until `generated_task_count` are stored. Each call is stored as it returns."""

import asyncio
import itertools
import math
import random
from collections import defaultdict

import msgspec

from distill_pipeline.core.messages.parsing import is_complete_finish_reason
from distill_pipeline.core.progress import ProgressReporter, format_count
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory, append_line
from distill_pipeline.core.text import compute_digest, to_json
from distill_pipeline.errors import ConfigurationError, RunError
from distill_pipeline.migration import migrate
from distill_pipeline.models.errors import GatewayStoppedError, ProviderError
from distill_pipeline.models.exchange import ModelRequest
from distill_pipeline.models.gateway import Gateway
from distill_pipeline.models.limits import AttemptTimeout
from distill_pipeline.rollout.generation import prompts
from distill_pipeline.rollout.generation.inspection import inspect_agent
from distill_pipeline.rollout.generation.selection import find_input_columns, require_evidence, select_usable_tasks
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.report import BatchReport
from distill_pipeline.rollout.workers.protocol import AgentDescription
from distill_pipeline.tasks import USER_INSTRUCTIONS_COLUMN, Task, load_test_tasks
from distill_pipeline.tasks.generated import (
    WriterCall,
    create_generated_task,
    list_generated_tasks,
    normalize_prompt,
    read_writer_calls,
)
from distill_pipeline.tasks.splits import select_training_tasks

PURPOSE = "task_writer"
EXAMPLES_PER_CALL, MAX_EXAMPLE_CHARS = 4, 4000
MIX_PERIOD = 3  # every third call combines its examples, and the others vary them
MAX_CALLS_WITHOUT_NEW_TASK = 10
MAX_CONSECUTIVE_ERRORS = 3  # a provider may reject one call for its examples


class GenerationSummary(msgspec.Struct):
    tasks: list[Task] = []  # those that count towards `generated_task_count`
    new_count: int = 0
    report: BatchReport = msgspec.field(default_factory=BatchReport)  # the cost, and why there are too few tasks


def generate_tasks(settings: Settings, log: LogFunction = print) -> GenerationSummary:
    """Write the tasks that `generated_task_count` lacks. The next batch attempts them."""
    if not settings.generated_task_count:
        return GenerationSummary()
    state = StateDirectory(settings.state_dir)
    with state.lock(log):
        migrate(state, log)
        summary = _TaskWriter(settings, log).write_missing_tasks()
    counts = f"{len(summary.tasks):,} of {settings.generated_task_count:,} generated tasks, {summary.new_count:,} new"
    log(f"{counts}: {summary.report.cost}. {summary.report.stop_reason}".strip())
    return summary


class _TaskWriter:
    def __init__(self, settings: Settings, log: LogFunction) -> None:
        self._settings, self._log, self._state = settings, log, StateDirectory(settings.state_dir)
        planner = AttemptPlanner(settings)
        self._given = [state for state in planner.states if not state.task.is_generated]
        self._teacher = int(settings.is_student)
        self._teacher_versions = list(planner.teachers)
        self._calls = read_writer_calls(self._state)
        self._tasks = select_usable_tasks(settings, self._calls, self._given)
        self._version = ""  # of the teacher and its examples
        self._groups: list[tuple[dict[str, str], list[Task]]] = []  # the examples, by the columns that the agent reads
        self._known_prompts: set[str] = set()  # normalized
        self._report = BatchReport()
        self._errors: list[ProviderError] = []

    def write_missing_tasks(self) -> GenerationSummary:
        count = self._settings.generated_task_count
        stored_count = min(count, len(self._tasks))
        if stored_count < count and not self._settings.task_ids:
            require_evidence(self._settings)
            examples = self._select_examples()
            texts = sorted(map(_to_text, examples))
            self._version = compute_digest([self._teacher_versions[self._teacher], texts])[:12]
            if not self._is_exhausted():
                asyncio.run(self._write(examples))
            if len(self._tasks) < count:
                self._report.stop_reason = self._explain_stop()
        return GenerationSummary(self._tasks[:count], len(self._tasks[stored_count:count]), self._report)

    def _select_examples(self) -> list[Task]:
        given = [state.task for state in self._given]
        if not given or any(task.folder for task in given):
            raise ConfigurationError(
                "generated_task_count needs `tasks` to be tables of prompts. The teacher cannot write an article."
            )
        if not (examples := select_training_tasks(self._settings, given)):
            raise ConfigurationError(
                "generated_task_count: each of `tasks` is a test, validation or withdrawn task, so the teacher can be "
                "shown none. Add tasks, or lower validation_share."
            )
        if not (examples := [task for task in examples if not task.images]):
            raise ConfigurationError(
                "generated_task_count: each training task has images, and the teacher can write only tasks of text."
            )
        return examples

    def _is_exhausted(self) -> bool:
        latest = self._calls[-MAX_CALLS_WITHOUT_NEW_TASK:]
        unproductive_count = sum(call.writer_version == self._version and not call.tasks for call in latest)
        return unproductive_count == MAX_CALLS_WITHOUT_NEW_TASK

    def _explain_stop(self) -> str:
        if not self._is_exhausted():
            return "The budget is spent. The next run continues."
        is_cut_off = not is_complete_finish_reason(self._calls[-1].finish_reason)
        return (
            f"The teacher wrote no new task in its last {MAX_CALLS_WITHOUT_NEW_TASK} calls. It is asked again when "
            f"the given tasks or the teacher change.{' Its last reply was cut off: raise max_tokens.' * is_cut_off}"
        )

    async def _write(self, examples: list[Task]) -> None:
        settings = self._settings
        agent = await inspect_agent(settings, examples)
        require_evidence(settings, agent.is_greedy)
        # A call's examples agree in the columns that the agent reads, and its new tasks get those values.
        columns = sorted(find_input_columns(self._given, agent.columns_read))
        groups: dict[tuple[str, ...], list[Task]] = defaultdict(list)
        for task in examples:
            groups[tuple(task.fields.get(name, "") for name in columns)].append(task)
        self._groups = [(dict(zip(columns, values, strict=True)), tasks) for values, tasks in groups.items()]
        known_tasks = [state.task for state in self._given] + load_test_tasks(settings)
        self._known_prompts = {
            normalize_prompt(task.prompt) for task in known_tasks + list_generated_tasks(self._calls)
        }
        indexes = itertools.count(max((call.call_index + 1 for call in self._calls), default=0))
        gateway, call_count = Gateway(settings, settings.concurrency, self._log), 0
        try:
            with ProgressReporter("Generated tasks", self._log) as progress:
                while batch_size := self._compute_batch_size(gateway, call_count):
                    stored_count = len(self._calls)
                    await asyncio.gather(*(self._call(gateway, agent, next(indexes)) for _ in range(batch_size)))
                    call_count += batch_size
                    self._report.spend = gateway.budget.by_purpose
                    progress.update(len(self._tasks), settings.generated_task_count, self._report.cost)
                    if len(self._calls) > stored_count:
                        self._errors.clear()
                    if len(self._errors) >= MAX_CONSECUTIVE_ERRORS or any(error.is_fatal for error in self._errors):
                        error = self._errors[-1]
                        raise RunError(
                            f"{error.model_id} failed to write tasks: {gateway.remove_keys(str(error))} The next run "
                            f"continues from the {format_count(len(self._tasks), 'stored task')}."
                        )
        finally:
            await gateway.close()

    def _compute_batch_size(self, gateway: Gateway, call_count: int) -> int:
        """Return how many calls to send at once. The first are few, until their cost and their yield are known."""
        missing_count = self._settings.generated_task_count - len(self._tasks)
        used_fraction = gateway.budget.get_used_fraction()
        if missing_count <= 0 or used_fraction >= 1 or self._is_exhausted():
            return 0
        limits = [self._settings.concurrency, math.ceil(missing_count / prompts.TASKS_PER_CALL), 3 * call_count]
        if used_fraction:
            limits.append(int(call_count * (1 - used_fraction) / used_fraction))
        return max(1, min(limits))

    async def _call(self, gateway: Gateway, agent: AgentDescription, call_index: int) -> None:
        fields, examples = self._sample_examples(random.Random(call_index))
        texts = list(map(_to_text, examples))
        is_mix = len(examples) > 1 and call_index % MIX_PERIOD == MIX_PERIOD - 1
        instruction = prompts.MIX_INSTRUCTION if is_mix else prompts.VARY_INSTRUCTION
        messages = prompts.build_messages(agent, texts, instruction)
        request = ModelRequest(PURPOSE, {"messages": messages}, self._teacher)
        try:  # `sample` is above 0, so that a local model is not greedy
            reply = await gateway.call(request, AttemptTimeout(self._settings.task_timeout), sample=call_index + 1)
        except GatewayStoppedError:
            return
        except ProviderError as error:
            self._errors.append(error)
            return
        tasks, has_instructions = [], USER_INSTRUCTIONS_COLUMN in examples[0].fields
        for text in prompts.parse_tasks(reply.content, texts, not is_complete_finish_reason(reply.finish_reason)):
            if (prompt := normalize_prompt(text.prompt)) not in self._known_prompts:
                self._known_prompts.add(prompt)
                written = (
                    {USER_INSTRUCTIONS_COLUMN: text.user_instructions}
                    if text.user_instructions or has_instructions
                    else {}
                )
                tasks.append(create_generated_task(text.prompt, fields | written))
        call = WriterCall(
            call_index=call_index,
            model_id=reply.model_id,
            writer_version=self._version,
            token_usage=reply.token_usage,
            cost_usd=float(reply.usd or 0),
            finish_reason=reply.finish_reason,
            examples={task.id: task.prompt for task in examples},
            tasks=tasks,
            messages=[*messages, {"role": "assistant", "content": reply.content}],
        )
        append_line(self._state.generated_tasks, to_json(call))
        self._calls.append(call)
        self._tasks += tasks
        self._report.is_priced &= reply.usd is not None

    def _sample_examples(self, generator: random.Random) -> tuple[dict[str, str], list[Task]]:
        """Return a few tasks of one group, and the group's columns."""
        ((fields, tasks),) = generator.choices(self._groups, [len(tasks) for _, tasks in self._groups])
        examples = generator.sample(tasks, min(EXAMPLES_PER_CALL, len(tasks)))
        while len(examples) > 1 and sum(len(task.prompt) for task in examples) > MAX_EXAMPLE_CHARS:
            examples.pop()
        return fields, examples


def _to_text(task: Task) -> prompts.TaskText:
    return prompts.TaskText(task.prompt, task.fields.get(USER_INSTRUCTIONS_COLUMN, ""))
