"""Which runs may be shown as examples."""

from typing import Any, NamedTuple

from distill_pipeline.core import identity
from distill_pipeline.core.human_reviews import read_reviews
from distill_pipeline.core.messages.trajectory import MEDIA_PREFIX, Trajectory
from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.records import SMOLAGENTS_API, CallRecord
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.core.text import to_json
from distill_pipeline.ingest.formats.records.decoder import RecordDecoder
from distill_pipeline.ingest.fragments import build_run_trajectory
from distill_pipeline.ingest.summary import TrajectorySummary, summarize_trajectory
from distill_pipeline.rollout.planning.jobs import TaskState, gives_row
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.tasks import load_test_tasks
from distill_pipeline.tasks.generated import normalize_prompt
from distill_pipeline.tasks.splits import read_splits


class RecordedRun(NamedTuple):
    """A run as the dataset would hold it."""

    outcome: Outcome
    trajectory: Trajectory
    summary: TrajectorySummary
    last_call: CallRecord  # of `trajectory`, without its children
    ends_in_child: bool


def load_run(planner: AttemptPlanner, outcome: Outcome) -> RecordedRun | None:
    """Return the run of `outcome`, or None if it has no agent call or one of its calls is not recorded."""
    if not planner.calls.has_all(outcome.run_id, outcome.call_indexes):
        planner.calls.scan_new_lines()
    listed = [record for record in planner.calls.read(outcome.run_id) if record.call_index in outcome.call_indexes]
    records = [record for record in listed if record.purpose == "agent"]
    if not records or len(listed) < len(set(outcome.call_indexes)):
        return None
    calls: list[Any] = list(map(RecordDecoder(), map(to_json, records)))
    for index, call in enumerate(calls):
        call.line = index
    trajectory, summary = build_run_trajectory(calls), TrajectorySummary()
    messages, last_index = trajectory.messages, trajectory.origin.line
    summarize_trajectory(trajectory, messages[: 1 + (messages[0].role == "system")], summary)
    return RecordedRun(outcome, trajectory, summary, records[last_index], last_index < len(records) - 1)


class ExampleEligibility:
    def __init__(self, settings: Settings, planner: AttemptPlanner) -> None:
        """Read the test tasks, the reviews and the stored splits."""
        state_directory, test_tasks = StateDirectory(settings.state_dir), load_test_tasks(settings)
        self._planner = planner
        self._redactor = Redactor.from_settings(settings)
        self._validation_share = settings.validation_share
        self._excluded_ids = {*settings.withdraw, *(task.id for task in test_tasks)}
        self._test_prompts = {normalize_prompt(task.prompt) for task in test_tasks}
        self._test_hashes = {identity.compute_task_hash(task.prompt) for task in test_tasks}
        latest_reviews = {review.content_id: review for review in read_reviews(state_directory.verdicts)}.values()
        rejections = [review for review in latest_reviews if review.decision == "rejected"]
        self._rejected_run_ids = {review.run_id for review in rejections}
        self._rejected_hashes = {identity.parse_content_id(review.content_id)[0] for review in rejections}
        self._splits = read_splits(state_directory)

    def is_eligible(self, state: TaskState, run: RecordedRun) -> bool:
        """Return whether `run` may be an example for other tasks than its own, which is that of `state`."""
        outcome, scheduler = run.outcome, self._planner.scheduler
        # Another shard may not have revalidated its runs yet.
        is_current = outcome.run_id in scheduler.finished_run_ids or (
            scheduler.has_current_grade(state, outcome) and not state.find_changed_columns(outcome)
        )
        return (
            gives_row(outcome)
            and is_current
            and not _has_defect(run)
            and outcome.run_id not in self._rejected_run_ids
            and run.summary.text_hash not in self._rejected_hashes
            and state.task.id not in self._excluded_ids
            and normalize_prompt(state.task.prompt) not in self._test_prompts
            and run.summary.task_hash not in self._test_hashes
            and not self._may_be_in_validation(state, run)
        )

    def _may_be_in_validation(self, state: TaskState, run: RecordedRun) -> bool:
        """Predict the split that curation gives `run`. In doubt, return True."""
        text_key = f"text {run.summary.task_hash}"
        id_split = self._splits.get(f"id {self._redactor.redact_id(state.task.id)}")
        if id_split or state.task.is_generated or not self._validation_share:
            return "validation" in (id_split, self._splits.get(text_key))
        # A new id takes the split of its first run, whose first turn may differ, as by the time in it.
        first_run = run if state.runs[0] is run.outcome else load_run(self._planner, state.runs[0])
        return any(
            self._splits[key] == "validation"
            if key in self._splits
            else identity.is_in_validation_split(key, self._validation_share)
            for key in (text_key, f"text {(first_run or run).summary.task_hash}")
        )


def _has_defect(run: RecordedRun) -> bool:
    summary = run.summary
    has_forced_answer = run.ends_in_child and run.last_call.api == SMOLAGENTS_API
    has_media = any(MEDIA_PREFIX in message.text for message in run.trajectory.messages)
    is_malformed = summary.has_unanswered_call or summary.is_cut_off or summary.is_empty or summary.is_unparsable
    return has_forced_answer or is_malformed or has_media or summary.context_gap is not None
