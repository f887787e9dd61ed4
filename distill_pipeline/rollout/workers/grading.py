"""Call the grader under observation, and refuse a grade that was computed against missing state."""

from typing import Any

from msgspec.structs import replace

from distill_pipeline.core.dependencies import ANY_FILE, ENVIRONMENT, EXTERNAL, encode_dependencies
from distill_pipeline.core.grades import Grade
from distill_pipeline.core.identity import ROUND_STUDENT_VERSION
from distill_pipeline.core.outcomes import MAPPED, SKIPPED, Outcome
from distill_pipeline.rollout.agent_loader import GRADER_FUNCTIONS, call_with_context, get_agent_function
from distill_pipeline.rollout.grading.grader import grade_attempt, parse_grade, withhold_failure
from distill_pipeline.rollout.workers.context import TRANSCRIPT
from distill_pipeline.rollout.workers.evidence import grade_generated_attempt, lacks_tool_result
from distill_pipeline.rollout.workers.instrumentation import AccessLog
from distill_pipeline.rollout.workers.session import AttemptSession, describe_error
from distill_pipeline.rollout.workers.tool_calls import format_user_traceback
from distill_pipeline.rollout.workers.user_code import compute_version_label, has_hidden_state, has_process_state

LUCKY_PASS = "Lucky pass: the grader accepts the answer, but no tool call succeeded and found something."


class ReplayRequired(BaseException):
    def __init__(self, needs_state: bool) -> None:
        self.needs_state = needs_state  # the replay must execute the tools


class ModelCallRequired(BaseException):
    """A model was asked something that is not recorded, where no call may be made."""


def grade_answers(session: AttemptSession, outcome: Outcome, values: list[Any], is_regrade: bool = True) -> Outcome:
    """Return `outcome` with the current grader's grade. `values` holds each value that its answer may have.

    Raises ReplayRequired if the session lacks state that the grader reads, or may read.
    """
    request, user_code = session.request, session.user_code
    grader = _ObservedGrader(session, outcome, is_regrade)
    if outcome.fault == "grader":
        outcome = replace(outcome, traceback="")
    if request.task.is_generated:
        return _grade_by_evidence(session, outcome, values[0])
    try:
        if len(values) > 1 and len({grader.try_grade(value) for value in values}) > 1:
            raise ReplayRequired(needs_state=False)
        rules = session.setup.rules
        outcome = grade_attempt(outcome, request.task.prompt, values[0], grader.grade, rules, session.ask_model)
    except ReplayRequired, ModelCallRequired:
        raise
    except BaseException as error:  # also sys.exit(). If a model call was declined, the supervisor knows why.
        outcome = replace(outcome.to_failed("grader", describe_error(error)), traceback=format_user_traceback(error))

    state = {ENVIRONMENT, *outcome.get_attempt().state_written}
    shared_state = grader.read_labels & state
    log = user_code.add_cached_accesses(grader.log)
    if shared_state:  # what the state was built from, such as an answer key that the environment holds
        log.update(session.environment_log)
        tool_logs = session.tool_log.access_logs.values() if session.tool_log else ()
        for other in (session.agent_log, *tool_logs) if has_process_state(shared_state) else ():
            log.update(AccessLog(signatures=other.signatures, variables=other.variables))
    dependencies = user_code.get_dependencies(log, GRADER_FUNCTIONS, state)
    outcome = outcome.replace_grading(
        key=request.grading_key,
        dependencies=encode_dependencies(dependencies) if dependencies else "",
        reads_state=bool(shared_state),
    )
    return withhold_failure(add_grader_version(session, outcome))


def _grade_by_evidence(session: AttemptSession, outcome: Outcome, answer: Any) -> Outcome:
    if not session.runner:  # only an execution shows the agent's tools and its calls of them
        raise ReplayRequired(needs_state=False)
    try:
        outcome = grade_generated_attempt(session, outcome, answer)
    except ModelCallRequired:
        raise
    except BaseException as error:  # the call of the judge was declined
        outcome = outcome.to_failed("grader", describe_error(error))
    return withhold_failure(add_grader_version(session, outcome.replace_grading(key=session.request.grading_key)))


def add_grader_version(session: AttemptSession, outcome: Outcome) -> Outcome:
    version = compute_version_label(session.request.grader_settings_version, session.user_code.grader_digest)
    return replace(outcome, grader_version=version)


class _ObservedGrader:
    def __init__(self, session: AttemptSession, outcome: Outcome, is_regrade: bool) -> None:
        self.log = AccessLog()
        self.read_labels: set[str] = set()
        self._session = session
        self._state_written = set(outcome.get_attempt().state_written)
        if tool_log := session.tool_log:
            self._missing_state, is_complete = tool_log.skipped_state, not tool_log.skipped_count
        else:
            self._missing_state, is_complete = self._state_written | {ENVIRONMENT, TRANSCRIPT}, False
        self._must_confirm_change = is_regrade and not is_complete
        # A round's student guesses many times. A task that needs no tool is left to the teacher.
        is_round_student = outcome.get_attempt().teacher_version == ROUND_STUDENT_VERSION
        self._needs_tool_result = session.setup.answer_needs_tool or is_round_student
        self._previous_result = _get_grader_result(outcome)
        self._did_read_state = bool(outcome.grading and outcome.grading.reads_state)

    def try_grade(self, answer: Any) -> bool | None:
        try:
            return self.grade(answer).passed
        except Exception:
            return None

    def grade(self, answer: Any) -> Grade:
        session, task = self._session, self._session.request.task
        function = get_agent_function(session.setup.agent, task, "grade")
        session.context.on_access = self._on_context_access
        try:
            with session.user_code.instrumentation.observe(self.log):
                grade = parse_grade(call_with_context(function, task, answer, context=session.context))
        except Exception, SystemExit:
            self._check_state(None)
            raise
        finally:
            session.context.on_access = lambda label: None
        self._check_state(grade.passed)
        if grade.passed and self._needs_tool_result:
            if not session.runner:
                raise ReplayRequired(needs_state=False)
            if lacks_tool_result(session):
                return Grade(False, LUCKY_PASS, score=0.0)
        return grade

    def _on_context_access(self, label: str) -> None:
        self.log.labels.add(label)
        if label in self._missing_state:
            raise ReplayRequired(needs_state=label != TRANSCRIPT or self._did_read_state)

    def _check_state(self, passed: bool | None) -> None:
        labels = self.read_labels = self._session.user_code.get_read_labels(self.log)
        if labels & self._missing_state:
            raise ReplayRequired(needs_state=True)
        # Libraries and services can hold state where no hook sees it.
        may_read_files_of_library = ANY_FILE in labels and has_hidden_state(self._state_written)
        is_uncertain = has_hidden_state(labels) or EXTERNAL in labels or may_read_files_of_library
        if self._must_confirm_change and is_uncertain and (passed is None or passed != self._previous_result):
            raise ReplayRequired(needs_state=True)
        self._must_confirm_change = False  # a second call grades the revision


def _get_grader_result(outcome: Outcome) -> bool | None:
    """Return whether the previous grader passed the agent's own answer, or None if that is not known."""
    if outcome.run_status not in (MAPPED, SKIPPED) and outcome.fault not in ("tool", "doubt"):
        return None
    return (outcome.run_status == MAPPED or outcome.judge_score is not None) and not outcome.is_rescued
