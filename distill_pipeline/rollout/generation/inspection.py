"""Observe the agent up to its first model call, and refuse one that cannot run a generated task."""

import asyncio

from distill_pipeline.core.outcomes import FAILED, Attempt, Outcome
from distill_pipeline.core.settings import Settings
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.rollout.workers.pool import WORKER_EXIT_ERRORS, WorkerPool, open_worker_pool
from distill_pipeline.rollout.workers.protocol import AgentDescription, WorkerRequest, WorkerResponse
from distill_pipeline.tasks import Task
from distill_pipeline.tasks.generated import create_generated_task

MAX_INSPECTED_TASKS = 5  # the agent may skip a task, or fail on one


async def inspect_agent(settings: Settings, examples: list[Task]) -> AgentDescription:
    """Describe the agent from the first of `examples` that it starts on. No model is called."""
    with open_worker_pool(settings) as pool:
        for example in examples[:MAX_INSPECTED_TASKS]:
            agent = await _start_agent(settings, pool, example)
            if "expected" in agent.columns_read:
                raise ConfigurationError(
                    "generated_task_count: the agent or its environment reads task.expected, which a generated task "
                    "lacks. Read it only in grade."
                )
            if not agent.error:
                return agent
    raise ConfigurationError(
        f"generated_task_count: the agent does not start on the task '{example.id}' once that has a new id and no "
        f"`expected`, as a generated task does: {agent.error}"
    )


async def _start_agent(settings: Settings, pool: WorkerPool, example: Task) -> AgentDescription:
    task = create_generated_task(example.prompt, example.fields)
    outcome = Outcome(
        run_id="inspection",
        task_id=task.id,
        model_id=settings.teachers[settings.is_student].model_id,
        run_status=FAILED,
        attempt=Attempt(task_key="", teacher_version=""),
    )
    worker = await pool.acquire()
    worker.send(WorkerRequest(task, outcome, "", "", "", describes_agent=True))
    try:
        response = await asyncio.wait_for(worker.receive(), settings.task_timeout)
    except (TimeoutError, *WORKER_EXIT_ERRORS):
        response = None
    await pool.kill(worker)
    agent = response.results[0].agent if isinstance(response, WorkerResponse) else None
    return agent or AgentDescription(error="it reached task_timeout, or its process died")
