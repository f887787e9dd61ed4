"""Run one attempt in the foreground, for `distill-pipeline try` and for notebooks."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.progress import STATUS_LABELS
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import apply_upstream_tasks, load_settings
from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.errors import RunError
from distill_pipeline.rollout.batch import plan_batch
from distill_pipeline.rollout.planning.planner import AttemptPlanner
from distill_pipeline.rollout.planning.task_status import write_state
from distill_pipeline.rollout.supervisor import Supervisor


def try_task(task_id: str, log: LogFunction = print, **overrides: Any) -> Outcome:
    """Run one attempt at the task `task_id`, pass its steps, prints and traceback to `log`, and return its outcome.

    `overrides` are settings. The calls are recorded, so neither another try nor a materialization repeats them.
    """
    fixed = {"task_ids": [str(task_id)], "distill": True, "concurrency": 1, "shards": 1, "max_tries": sys.maxsize}
    settings = apply_upstream_tasks(load_settings(overrides | fixed))
    plan_batch(settings, lambda message: None)  # migrates, and matches the stored runs to edited tasks
    with StateDirectory(settings.state_dir).lock(log):
        planner = AttemptPlanner(settings)
        (state,) = planner.selected_states
        planner.keep_only(lambda task: task is state.task)
        supervisor = Supervisor(settings, planner, 1, log)
        try:
            outcome = _run_coroutine(supervisor.run_in_foreground(state))
        finally:
            write_state(settings, AttemptPlanner(settings))
    if outcome is None or supervisor.report.is_fatal:
        raise RunError(supervisor.report.problem or "The budget was spent before the attempt had an answer.")
    redactor = Redactor.from_settings(settings)
    if outcome.traceback:
        log(outcome.traceback.rstrip())
    if outcome.answer:
        log(f"Answer: {redactor.redact_text(outcome.answer)}")
    log(f"Run {outcome.run_id}: {STATUS_LABELS[outcome.run_status]}. {redactor.redact_text(outcome.reason)}")
    log(f"Cost: {supervisor.report.cost}.")
    return outcome


def _run_coroutine(coroutine: Any) -> Outcome | None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as executor:  # a notebook's thread runs an event loop already
            return executor.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)
