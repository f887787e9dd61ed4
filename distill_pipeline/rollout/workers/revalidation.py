"""Check a stored attempt against the current agent and grader, inside a worker."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from msgspec.structs import replace

from distill_pipeline.core.dependencies import SETTINGS_KEY, decode_dependencies, encode_dependencies
from distill_pipeline.core.outcomes import Answer, GradeBasis, Outcome
from distill_pipeline.errors import SkipTask
from distill_pipeline.rollout.grading.answers import is_same_answer, list_possible_values, store_answer
from distill_pipeline.rollout.tool_records import ToolReplayPolicy
from distill_pipeline.rollout.workers.grading import (
    ModelCallRequired,
    ReplayRequired,
    add_grader_version,
    grade_answers,
)
from distill_pipeline.rollout.workers.protocol import RevalidationSteps
from distill_pipeline.rollout.workers.replay import ReplayedRun, ReplayExtent
from distill_pipeline.rollout.workers.runner import AttemptEnded
from distill_pipeline.rollout.workers.session import AttemptSession, describe_error
from distill_pipeline.rollout.workers.tool_calls import format_user_traceback
from distill_pipeline.rollout.workers.user_code import UserCode

Progress = tuple[Outcome, RevalidationSteps]
_NO_STEPS = RevalidationSteps()


def refuse_model_call(*_: object) -> NoReturn:
    raise ModelCallRequired


@dataclass
class _ReplayResult:
    has_answer: bool = False
    answer: Any = None
    is_exact: bool = False  # the model received all the recorded prompts, and no other
    has_same_first_prompt: bool = False
    problem: str = "the agent gives another answer now"
    traceback: str = ""

    def has_stored_answer(self, stored: Answer | None) -> bool:
        if not (self.has_answer and stored):
            return False
        return self.is_exact if stored.text is None else is_same_answer(self.answer, stored)


def revalidate_without_replay(session: AttemptSession) -> Progress:
    """Do the steps that need no model call and no tool. Return the outcome and the remaining steps."""
    outcome, steps = session.request.outcome, session.request.steps
    assert steps
    if steps.must_compare:
        outcome, steps = _compare_dependencies(session, outcome, steps)
    if steps.must_grade:
        outcome, steps = _grade_stored_answer(session, outcome, steps)
    if steps.must_compare and session.request.compares_first_prompt:
        replay = _replay(session, "first_prompt", ToolReplayPolicy())
        if not replay.has_same_first_prompt or _has_only_first_prompt(outcome, steps):
            return _conclude_comparison(session, outcome, steps, replay)
    return outcome, steps


def revalidate(session: AttemptSession) -> Progress:
    """Do the next steps, with at most one replay. Return the outcome and the remaining steps."""
    outcome, steps = session.request.outcome, session.request.steps
    assert steps
    if session.request.is_verbose:
        return _show_replay(session, outcome), _NO_STEPS
    if steps.must_compare:
        outcome, steps = _compare_dependencies(session, outcome, steps)
    if steps.must_compare:
        extent: ReplayExtent = "all_calls" if steps.changed_columns else "matching_calls"
        extent = "first_prompt" if _has_only_first_prompt(outcome, steps) else extent
        replay = _replay(session, extent, steps.get_compare_policy())
        if failure := _find_tool_failure(session, outcome, replay):
            return failure, _NO_STEPS
        return _conclude_comparison(session, outcome, steps, replay)
    if steps.grade_needs_replay:
        return _grade_by_replay(session, outcome, steps)
    return _grade_stored_answer(session, outcome, steps) if steps.must_grade else (outcome, steps)


def _has_only_first_prompt(outcome: Outcome, steps: RevalidationSteps) -> bool:
    """Without recorded tool results, a longer replay would execute every tool. Only an edited column justifies that."""
    attempt = outcome.get_attempt()
    return attempt.tool_call_count is None and not (steps.changed_columns and attempt.calls)


# Most attempts have the same dependencies.
@lru_cache(maxsize=256)
def _is_unchanged(user_code: UserCode, encoded: str, settings_version: str | None = None) -> bool:
    stored = decode_dependencies(encoded)
    return stored.get(SETTINGS_KEY) == settings_version and not user_code.find_changed_keys(stored)


def _is_same_agent(session: AttemptSession, encoded: str) -> bool:
    return _is_unchanged(session.user_code, encoded, session.request.agent_settings_version)


@lru_cache(maxsize=256)
def _refresh(user_code: UserCode, encoded: str) -> str:
    dependencies = user_code.refresh_dependencies(decode_dependencies(encoded))
    return encode_dependencies(dependencies) if dependencies else ""


def _compare_dependencies(session: AttemptSession, outcome: Outcome, steps: RevalidationSteps) -> Progress:
    """Conclude the comparison without a replay if no edit touches what the attempt used."""
    attempt, user_code = outcome.get_attempt(), session.user_code
    steps = replace(steps, edited_tools=user_code.find_edited_tools(attempt))
    if steps.changed_columns:
        return outcome, steps
    if not steps.edited_tools and _is_same_agent(session, attempt.dependencies):
        tools = {
            name: encode_dependencies(user_code.compute_digests(decode_dependencies(encoded)))
            for name, encoded in attempt.tool_dependencies.items()
        }
        outcome = outcome.replace_attempt(
            dependencies=_refresh(session.user_code, attempt.dependencies), tool_dependencies=tools
        )
        return session.add_agent_version(outcome), replace(steps, must_compare=False)
    if attempt.differs_from and _is_same_agent(session, attempt.differs_from):
        outcome = outcome.replace_attempt(differs_from=_refresh(session.user_code, attempt.differs_from))
        return outcome, replace(steps, must_compare=False)
    return outcome, steps


def _conclude_comparison(
    session: AttemptSession, outcome: Outcome, steps: RevalidationSteps, replay: _ReplayResult
) -> Progress:
    attempt, changed_columns = outcome.get_attempt(), set(steps.changed_columns)
    columns_read, tool_dependencies = session.get_columns_read(attempt), session.get_tool_dependencies(attempt)
    is_same_agent = not steps.edited_tools and _is_same_agent(session, attempt.dependencies)
    is_partial = _has_only_first_prompt(outcome, steps)
    steps = replace(steps, must_compare=False, changed_columns=[])
    if is_partial and (replay.is_exact or replay.has_same_first_prompt):
        columns_read = session.get_columns_read(attempt, is_partial=True)
        return outcome.replace_attempt(dependencies=session.get_agent_dependencies(), columns_read=columns_read), steps
    if replay.is_exact or (is_same_agent and changed_columns.isdisjoint(columns_read)):
        outcome = session.add_agent_version(outcome).replace_attempt(
            dependencies=session.get_agent_dependencies(),
            tool_dependencies=tool_dependencies,
            columns_read=columns_read,
        )
        if replay.is_exact and attempt.answer and not replay.has_stored_answer(attempt.answer):
            return _replace_answer(session, outcome, replay.answer)
        return outcome, replace(steps, edited_tools=[])
    if is_same_agent or changed_columns - {"id"}:
        return outcome.to_superseded(", ".join(sorted(changed_columns - {"*"})) or "columns"), _NO_STEPS
    differs_from = decode_dependencies(session.get_agent_dependencies())
    for encoded in tool_dependencies.values():
        differs_from |= decode_dependencies(encoded)
    columns_read = session.get_columns_read(attempt, is_partial=True)
    return outcome.replace_attempt(differs_from=encode_dependencies(differs_from), columns_read=columns_read), steps


def _replace_answer(session: AttemptSession, outcome: Outcome, answer: Any) -> Progress:
    """The model would write the same replies, but the last step now evaluates to `answer`."""
    assert session.tool_log
    for record in session.tool_log.records:
        session.write_tool_record(record)
    outcome = replace(outcome, grading=GradeBasis(is_revision_settled=True)).replace_attempt(
        answer=store_answer(answer),
        tool_call_count=len(session.tool_log.records),
        state_written=sorted(session.state_written),
    )
    return _grade(session, outcome, RevalidationSteps(must_grade=True), [answer])


def _grade_stored_answer(session: AttemptSession, outcome: Outcome, steps: RevalidationSteps) -> Progress:
    basis, stored = outcome.grading or GradeBasis(), outcome.get_attempt().answer
    assert stored
    if steps.may_keep_grade and _is_unchanged(session.user_code, basis.dependencies):
        outcome = outcome.replace_grading(dependencies=_refresh(session.user_code, basis.dependencies))
        return add_grader_version(session, outcome), replace(steps, must_grade=False)
    if values := list_possible_values(stored):
        return _grade(session, outcome, steps, values)
    return outcome, replace(steps, grade_needs_replay=True, grade_needs_state=basis.reads_state)


def _grade(session: AttemptSession, outcome: Outcome, steps: RevalidationSteps, values: list[Any]) -> Progress:
    try:
        graded = grade_answers(
            session, outcome if steps.has_teacher else outcome.replace_grading(is_revision_settled=True), values
        )
    except ReplayRequired as required:
        if steps.grade_needs_state:  # the replay has executed every tool that it could
            return _to_ungraded(session, outcome, "its state could not be rebuilt"), _NO_STEPS
        needs_state = required.needs_state or steps.grade_needs_replay
        return outcome, replace(steps, grade_needs_replay=True, grade_needs_state=needs_state)
    except ModelCallRequired:
        return outcome, steps
    return graded, replace(steps, must_grade=False, grade_needs_replay=False, grade_needs_state=False)


def _grade_by_replay(session: AttemptSession, outcome: Outcome, steps: RevalidationSteps) -> Progress:
    attempt = outcome.get_attempt()
    replay = _replay(session, "all_calls", ToolReplayPolicy(retries_all=steps.grade_needs_state))
    tool_log = session.tool_log
    assert tool_log
    if failure := _find_tool_failure(session, outcome, replay):
        return failure, _NO_STEPS
    if not replay.has_stored_answer(attempt.answer):
        return _to_ungraded(session, replace(outcome, traceback=replay.traceback), replay.problem), _NO_STEPS
    if attempt.tool_call_count is not None and not tool_log.has_same_calls(
        session.user_code.find_edited_tools(attempt)
    ):
        return _to_ungraded(session, outcome, "its tool calls have other results now"), _NO_STEPS
    state_written = sorted(session.state_written.union(attempt.state_written))
    replayed = outcome.replace_attempt(answer=store_answer(replay.answer), state_written=state_written)
    graded, steps = _grade(session, replayed, steps, [replay.answer])
    if graded.score != outcome.score and not replay.is_exact:
        replies = "".join(record.messages[-1].content + record.tool_calls for record in session.request.recorded_calls)
        if tool_log.has_lost_token(replies):
            return _to_ungraded(session, outcome, "the model used a tool result that is different now"), _NO_STEPS
    return graded, steps


def _to_ungraded(session: AttemptSession, outcome: Outcome, problem: str) -> Outcome:
    outcome = outcome.to_ungraded(f"Grading it again needs a replay, and {problem}.", session.request.grading_key)
    dependencies = _refresh(session.user_code, outcome.grading.dependencies if outcome.grading else "")
    return add_grader_version(session, outcome.replace_grading(dependencies=dependencies))


def _find_tool_failure(session: AttemptSession, outcome: Outcome, replay: _ReplayResult) -> Outcome | None:
    """Return a FAILED outcome, which is retried, if the replay diverged after a tool error that is not recorded."""
    tool_log = session.tool_log
    if not tool_log or not tool_log.has_new_error():
        return None
    attempt = outcome.get_attempt()
    if (replay.is_exact and attempt.tool_call_count is None) or tool_log.has_error_in(
        session.user_code.find_edited_tools(attempt)
    ):
        return None
    return replace(outcome.to_failed("replay", f"In the replay, {tool_log.error}"), traceback=tool_log.traceback)


def _show_replay(session: AttemptSession, outcome: Outcome) -> Outcome:
    """Execute the agent and its tools on the recorded replies, for `try`. The result is not stored."""
    replay = _replay(session, "all_calls", ToolReplayPolicy(retries_all=True))
    if not replay.has_answer:
        return replace(outcome, traceback=replay.traceback or outcome.traceback)
    return grade_answers(session, outcome, [replay.answer])


def _replay(session: AttemptSession, extent: ReplayExtent, policy: ToolReplayPolicy) -> _ReplayResult:
    """Execute the current agent on the recorded replies."""
    request, result = session.request, _ReplayResult()
    attempt, run = (
        request.outcome.get_attempt(),
        ReplayedRun(session.state_directory, request.outcome, request.recorded_calls, extent),
    )
    try:
        session.set_up(run, refuse_model_call, policy)
        result.answer, result.has_answer = session.run_conversation(), True
        has_same_ending = attempt.answer is not None
    except SkipTask as skip:
        has_same_ending, result.problem = attempt.is_declined, f"the agent skips the task now: {skip}"
    except AttemptEnded:
        has_same_ending, result.problem = attempt.is_ended_early, "the attempt is ended early now"
    except ModelCallRequired:
        # A refusal or task_timeout ended the attempt here.
        has_same_ending = bool(run.matches) and not (attempt.answer or attempt.is_ended_early or attempt.is_declined)
        result.problem = "the agent asks for a reply that was not recorded"
    except BaseException as error:
        has_same_ending, result.problem = False, f"the agent raises {describe_error(error)}"
        result.traceback = format_user_traceback(error)
    session.end_execution()
    has_same_options = (session.runner.model_options if session.runner else "") == attempt.model_options
    result.is_exact = has_same_ending and has_same_options and all(run.matches) and not run.earlier
    result.has_same_first_prompt = has_same_options and run.matches[:1] == [True]
    return result
