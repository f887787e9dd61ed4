"""Describe the agent to the task writer, inside a worker."""

from typing import NoReturn

from distill_pipeline.core.messages.apis.bodies import parse_request
from distill_pipeline.errors import SkipTask
from distill_pipeline.models.exchange import ModelRequest
from distill_pipeline.rollout.tool_records import ToolReplayPolicy
from distill_pipeline.rollout.workers.evidence import is_greedy
from distill_pipeline.rollout.workers.grading import ModelCallRequired
from distill_pipeline.rollout.workers.protocol import AgentDescription
from distill_pipeline.rollout.workers.replay import ReplayedRun
from distill_pipeline.rollout.workers.session import AttemptSession, describe_error


def describe_agent(session: AttemptSession) -> AgentDescription:
    """Execute the agent until it requests its first model call."""
    requests: list[ModelRequest] = []
    agent = AgentDescription(error="it made no model call")

    def capture_request(request: ModelRequest) -> NoReturn:
        requests.append(request)
        raise ModelCallRequired

    try:
        run = ReplayedRun(session.state_directory, session.request.outcome, [], "first_prompt")
        session.set_up(run, capture_request, ToolReplayPolicy())
        session.run_conversation()
    except ModelCallRequired, SkipTask:
        pass
    except BaseException as error:
        agent.error = describe_error(error)
    session.end_execution()
    if requests and session.runner and (parsed := parse_request(requests[0].body)):
        system_texts = [message.text for message in parsed.messages if message.role == "system"]
        agent = AgentDescription(
            system_prompt="\n".join(system_texts),
            tools=session.runner.list_tools() or [tool for tool in parsed.tools if not _is_final_answer(tool)],
            is_greedy=is_greedy(requests[0].body),
        )
    agent.columns_read = list(session.get_columns_read(None))
    return agent


def _is_final_answer(tool: dict[str, dict[str, str]]) -> bool:
    return tool.get("function", {}).get("name") == "final_answer"
