"""Find each stored run's task in the current files, although ids, order, prompts and columns may have changed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.records import get_pmc_id
from distill_pipeline.rollout.planning.jobs import TaskState
from distill_pipeline.rollout.task_columns import compute_column_hashes


def match_runs(
    states: list[TaskState], runs: Iterable[Outcome], superseded: set[str]
) -> tuple[list[Outcome], list[Outcome]]:
    """Fill each state's `runs`. Return the lines that outcomes.ndjson lacks, and the runs of removed tasks."""
    by_id = {state.task.id: state for state in states}
    lines, unmatched = [], []
    for run in runs:
        state = by_id.get(run.task_id)
        if state and state.key == run.get_attempt().task_key and not state.find_changed_columns(run):
            state.runs.append(run)
            if run.run_id in superseded:  # the edit was undone
                lines.append(run)
        else:
            unmatched.append(run)
    if not unmatched:
        return lines, []
    resolver = _UnmatchedRunResolver(by_id, superseded)
    return lines + list(resolver.resolve(unmatched)), resolver.runs_of_removed_tasks


class _UnmatchedRunResolver:
    """Assigns the runs whose task_id does not lead to the task that their agent received."""

    def __init__(self, by_id: dict[str, TaskState], superseded: set[str]) -> None:
        self.runs_of_removed_tasks: list[Outcome] = []
        self._by_id = by_id
        self._superseded = superseded
        # A task takes the runs of one former id only, so that tasks with the same prompt keep their own.
        self._former_ids = {state: state.task.id for state in by_id.values() if state.runs}
        self._by_key: dict[str, list[TaskState]] = defaultdict(list)
        for state in by_id.values():
            self._by_key[state.key].append(state)
        self._by_content: dict[tuple[str, ...], dict[tuple[str, ...], list[TaskState]]] = {}
        self._moves: dict[tuple[str, str], TaskState] = {}

    def resolve(self, runs: list[Outcome]) -> Iterator[Outcome]:
        superseded = [run for run in runs if run.run_id in self._superseded]
        runs = [run for run in runs if run.run_id not in self._superseded]
        # The last two match despite a changed column. A replay shows whether the model received it.
        for find_state in (self._find_by_columns, self._find_by_id, self._find_by_prompt):
            remaining = []
            for run in runs:
                if state := find_state(run):
                    self._former_ids[state] = run.task_id
                    self._moves[run.task_id, state.key] = state
                    if (moved := _assign_run(state, run)) != run:
                        yield moved
                else:
                    remaining.append(run)
            runs = remaining
        for run in runs:
            yield from self._resolve_without_task(run)

        # These keep the id that they had when they were superseded, so it is weak evidence.
        restored = [(run, self._find_restored_task(run)) for run in superseded]
        for run, state in restored:
            if state:
                yield _assign_run(state, run)
            elif state := self._by_id.get(run.task_id):
                state.superseded_runs += (run,)

    def _find_by_columns(self, run: Outcome) -> TaskState | None:
        key = run.get_attempt().task_key
        for state in (self._moves.get((run.task_id, key)), self._by_id.get(run.task_id)):
            is_same = state and state.key == key and set(state.find_changed_columns(run)) <= {"id"}
            if state and is_same and self._is_available(state, run):
                return state
        return next((state for state in self._find_same_inputs(run) if self._is_available(state, run)), None)

    def _find_by_id(self, run: Outcome) -> TaskState | None:
        key = run.get_attempt().task_key
        state = self._moves.get((run.task_id, key)) or self._by_id.get(run.task_id)
        return state if state and state.key == key and self._is_available(state, run) else None

    def _find_by_prompt(self, run: Outcome) -> TaskState | None:
        states = self._by_key.get(run.get_attempt().task_key, [])
        return next((state for state in states if self._is_available(state, run)), None)

    def _find_restored_task(self, run: Outcome) -> TaskState | None:
        """Return the task whose edit was undone, unless it has runs of its own."""
        for state in self._find_same_inputs(run):
            if not state.find_changed_columns(run) and all(map(state.find_changed_columns, state.runs)):
                return state
        return None

    def _find_same_inputs(self, run: Outcome) -> list[TaskState]:
        """Return the tasks with the prompt of `run` and the columns that its agent read, except the id."""
        key, columns_read = run.get_attempt().task_key, run.get_attempt().columns_read
        names = sorted(columns_read.keys() - {"id"})
        if (key, *names) not in self._by_content:
            groups = self._by_content[key, *names] = defaultdict(list)
            for state in self._by_key.get(key, []):
                groups[tuple(compute_column_hashes(state.task, names).values())].append(state)
        return self._by_content[key, *names][tuple(columns_read[name] for name in names)]

    def _is_available(self, state: TaskState, run: Outcome) -> bool:
        return self._former_ids.get(state, run.task_id) == run.task_id

    def _resolve_without_task(self, run: Outcome) -> Iterator[Outcome]:
        state = self._by_id.get(run.task_id)
        if state and self._is_available(state, run):
            state.superseded_runs += (run,)
            yield run.to_superseded(
                "files" if state.task.folder else "prompt or images" if state.task.images else "prompt"
            )
            return
        if state:  # another task has its id now
            run = replace(run, task_id=f"{run.task_id}~{run.get_attempt().task_key[:8]}")
            yield run
        self.runs_of_removed_tasks.append(run)


def _assign_run(state: TaskState, run: Outcome) -> Outcome:
    state.runs.append(moved := replace(run, task_id=state.task.id, pmc_id=get_pmc_id(state.task.id)))
    return moved
