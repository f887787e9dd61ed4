"""The solved tasks that examples are taken from."""

from cachetools import LRUCache

from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.progress import format_count
from distill_pipeline.core.records import SMOLAGENTS_API
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.redaction.runs import redact_runs
from distill_pipeline.core.settings import Settings
from distill_pipeline.models.examples import CallKind, RetrievedExample
from distill_pipeline.rollout.planning.jobs import TaskState, gives_row
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.retrieval.eligibility import ExampleEligibility, load_run
from distill_pipeline.rollout.retrieval.rendering import render_example, serialize_replies
from distill_pipeline.rollout.retrieval.similarity import SimilarityIndex
from distill_pipeline.tasks.generated import normalize_prompt

MAX_CACHED_EXAMPLES = 10_000
CANDIDATES_PER_EXAMPLE = 8


class ExamplePool:
    """Only the prompts are indexed. A run's calls are read when its task is first among the most similar."""

    def __init__(self, settings: Settings, planner: AttemptPlanner) -> None:
        self._count = settings.retrieved_example_count
        self._planner = planner
        self._redactor = Redactor.from_settings(settings)
        self._eligibility = ExampleEligibility(settings, planner)
        self._index = SimilarityIndex()
        self._numbers: dict[str, int] = {}  # in the index, by normalized prompt
        self._states: list[dict[str, TaskState]] = []  # the tasks with one prompt, by its number and their id
        self._examples: LRUCache[str, RetrievedExample] = LRUCache(MAX_CACHED_EXAMPLES)  # by run_id
        self._unusable_run_ids: set[str] = set()
        self._example_counts: list[int] = []  # of each attempt
        for state in planner.all_states:
            self.update_task(state)

    def update_task(self, state: TaskState) -> None:
        """Index the task of `state` if it is solved. Call it after each new result."""
        # A wrong answer to a generated task would make later attempts agree on the same mistake.
        if state.task.is_generated or not any(map(gives_row, state.runs)):
            return
        if (number := self._numbers.get(prompt := normalize_prompt(state.task.prompt))) is None:
            number = self._numbers[prompt] = self._index.add_text(state.task.prompt)
            self._states.append({})
        self._states[number][state.task.id] = state
        self._index.set_enabled(number, True)

    def retrieve_examples(self, state: TaskState) -> list[RetrievedExample]:
        """Return at most `retrieved_example_count` distinct examples for the task of `state`, the most similar last."""
        own_number = self._numbers.get(normalize_prompt(state.task.prompt))  # the same id or key implies it
        while True:
            examples: dict[bytes, RetrievedExample] = {}
            has_disabled_text = False
            for number in self._index.find_similar(state.task.prompt, self._count * CANDIDATES_PER_EXAMPLE):
                if number == own_number or len(examples) == self._count:
                    continue
                if example := self._find_example(number):
                    examples.setdefault(serialize_replies(example.messages), example)
                else:
                    self._index.set_enabled(number, False)
                    has_disabled_text = True
            if len(examples) == self._count or not has_disabled_text:
                self._example_counts.append(len(examples))
                return list(reversed(examples.values()))

    def describe_usage(self) -> str:
        counts, unusable = self._example_counts, format_count(len(self._unusable_run_ids), "similar passed run")
        summary = f"Retrieved {format_count(sum(counts), 'example')} for {format_count(len(counts), 'attempt')}."
        return summary + (f" Not eligible or too long: {unusable}." if self._unusable_run_ids else "")

    def _find_example(self, number: int) -> RetrievedExample | None:
        """Return the example of the eligible run with the fewest calls among those of the prompt `number`."""
        for state in self._states[number].values():
            for run in sorted(filter(gives_row, state.runs), key=lambda run: len(run.get_attempt().calls)):
                if run.run_id in self._unusable_run_ids:
                    continue
                if example := self._examples.get(run.run_id) or self._build_example(state, run):
                    self._examples[run.run_id] = example
                    return example
                self._unusable_run_ids.add(run.run_id)
        return None

    def _build_example(self, state: TaskState, outcome: Outcome) -> RetrievedExample | None:
        if not ((run := load_run(self._planner, outcome)) and self._eligibility.is_eligible(state, run)):
            return None
        # The teacher may copy a value into its reply, where no rule would recognize it without its context.
        (trajectory,) = redact_runs(self._redactor.create_batch(), [run.trajectory])
        call = run.last_call
        if not (messages := render_example(trajectory, state.task.prompt, call.api == SMOLAGENTS_API)):
            return None
        tool_names = sorted({call.name for message in trajectory.messages for call in message.tool_calls})
        return RetrievedExample(messages, CallKind.from_fields(call.api, call.stop, call.tools), tool_names)
