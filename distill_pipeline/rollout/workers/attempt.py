"""Execute and grade one attempt, inside a worker."""

from typing import Any

from msgspec.structs import replace

from distill_pipeline.core.messages.parsing import is_complete_finish_reason
from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.records import SMOLAGENTS_API
from distill_pipeline.errors import SkipTask
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.rollout.grading.answers import store_answer
from distill_pipeline.rollout.grading.grader import withhold_failure
from distill_pipeline.rollout.workers.grading import ReplayRequired, grade_answers
from distill_pipeline.rollout.workers.runner import AttemptEnded
from distill_pipeline.rollout.workers.session import AttemptSession, describe_error
from distill_pipeline.rollout.workers.tool_calls import format_user_traceback


class _EmptyReply(BaseException):
    """Nothing that follows it can become a row, so no further call is made."""


def execute_attempt(session: AttemptSession) -> Outcome:
    request, replies = session.request, list[ModelResponse]()
    previous, outcome, answer = request.previous_attempt, request.outcome, None
    is_cut_off = False

    def raise_after_empty_reply() -> None:
        # Not when it arrives, because it must be recorded first.
        if replies and replies[-1].is_empty:
            raise _EmptyReply

    def call_model(model_request: ModelRequest) -> ModelResponse:
        nonlocal is_cut_off
        raise_after_empty_reply()
        reply = session.call_model(model_request)
        if model_request.api == SMOLAGENTS_API:  # another agent decides for itself what such a reply means
            replies.append(reply)
            is_cut_off |= model_request.purpose == "agent" and not is_complete_finish_reason(reply.finish_reason)
        return reply

    try:
        edited_tools = session.user_code.find_edited_tools(previous) if previous else []
        runner = session.set_up(session.run, call_model, replace(request.tool_policy, edited_tools=edited_tools))
        if previous and runner.model_options != previous.model_options:
            session.run.discard_borrowed()
        answer = session.run_conversation()
        raise_after_empty_reply()
        outcome = outcome.replace_attempt(answer=store_answer(answer))
    except SkipTask as skip:
        outcome = outcome.to_skipped(str(skip)).replace_attempt(is_declined=True)
    except AttemptEnded as reason:
        outcome = outcome.to_skipped(str(reason)).replace_attempt(is_ended_early=True)
    except _EmptyReply:
        outcome = _describe_empty_reply(outcome, replies[-1])
    except BaseException as error:  # also sys.exit() in a tool
        outcome = replace(outcome.to_failed("agent", describe_error(error)), traceback=format_user_traceback(error))
    session.end_execution()
    outcome = _add_observations(session, outcome, is_cut_off or session.run.has_cut_off_reply)
    return _grade_new_answer(session, outcome, answer) if outcome.get_attempt().answer else withhold_failure(outcome)


def _describe_empty_reply(outcome: Outcome, reply: ModelResponse) -> Outcome:
    if reply.refusal:
        return outcome.to_skipped(f"The model refused: {reply.refusal}")
    if is_complete_finish_reason(reply.finish_reason):
        return outcome.to_failed("provider", "The model's reply was empty.")
    reason = f"The model's reply was empty, and ended with '{reply.finish_reason}'."
    return outcome.to_failed("request", f"{reason} If it spent all its tokens on thinking, raise max_tokens.")


def _add_observations(session: AttemptSession, outcome: Outcome, has_cut_off_reply: bool) -> Outcome:
    runner, tool_log, previous = session.runner, session.tool_log, session.request.previous_attempt
    assert tool_log
    call_indexes = list(session.run.call_indexes) if session.setup.distill else []
    has_tool_records = session.setup.distill and (runner is None or runner.observes_tool_calls)
    if records := session.agent_calls.records:
        has_cut_off_reply |= not is_complete_finish_reason(records[-1].finish_reason)
    is_unparsable = runner and runner.has_unparsable_reply() and not session.setup.keep_unparsable
    outcome = outcome.replace_attempt(
        calls=call_indexes,
        columns_read=session.get_columns_read(previous),
        model_options=runner.model_options if runner else "",
        dependencies=session.get_agent_dependencies(),
        tool_dependencies=session.get_tool_dependencies(previous),
        tool_call_count=len(tool_log.records) if has_tool_records else None,
        state_written=sorted(session.state_written),
        tool_error=tool_log.error,
        defect="cut_off_reply" if has_cut_off_reply else "unparsable_reply" if is_unparsable else "",
    )
    return replace(
        session.add_agent_version(outcome),
        call_indexes=call_indexes,
        steps=runner.step_count if runner else 0,
        traceback=outcome.traceback or tool_log.traceback,
    )


def _grade_new_answer(session: AttemptSession, outcome: Outcome, answer: Any) -> Outcome:
    try:
        return grade_answers(session, outcome, [answer], is_regrade=False)
    except ReplayRequired:
        return outcome.to_ungraded("The grader reads state that the resumed attempt did not rebuild.")
