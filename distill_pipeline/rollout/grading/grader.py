"""Grade an answer: the grader, then the revision, then the judge. No stored reply is requested again."""

import numbers
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from distill_pipeline.core import identity
from distill_pipeline.core.grades import Grade, resolve_grade
from distill_pipeline.core.outcomes import MAPPED, MAX_NOTE_CHARS, SKIPPED, GradeBasis, Outcome
from distill_pipeline.models.judge import build_answer_prompt, parse_score, to_judge_grade
from distill_pipeline.rollout.grading.answers import format_answer
from distill_pipeline.rollout.grading.revision import build_revision_prompt, parse_revised_answer

# Takes a purpose and a prompt. Returns the reply, and the indexes of the calls that it recorded.
AskModel = Callable[[str, str], tuple[str, list[int]]]


class GradingRules(msgspec.Struct):
    reflexion: bool
    judge_version: str  # empty without a judge
    judge_threshold: float


def parse_grade(value: Any) -> Grade:
    """Convert the return value of a `grade` function."""
    if hasattr(value, "item"):  # a NumPy scalar
        value = value.item()
    match value:
        case bool():
            return Grade(value, score=float(value))
        case numbers.Real():
            return Grade(float(value) >= 1, score=float(value))
        case (result, str(feedback)):
            return replace(parse_grade(result), note=feedback)
        case {"passed": result, **rest}:
            passed = parse_grade(result).passed
            score: Any = rest.get("score")
            return Grade(passed, str(rest.get("feedback") or ""), float(passed if score is None else score))
    raise TypeError(f"grade must return a bool, a number, (passed, feedback) or a dict with 'passed', not {value!r}")


def grade_attempt(
    outcome: Outcome, prompt: str, answer: Any, grader: Callable[[Any], Grade], rules: GradingRules, ask: AskModel
) -> Outcome:
    """Return `outcome` with the grade of `answer`, and with the calls that the grade is based on."""
    basis, calls = outcome.grading or GradeBasis(), list(outcome.get_attempt().calls)
    grade, is_rescued = grader(answer), False
    if rules.reflexion and not grade.passed:
        # An answer that only a later grader fails gets no revision, so that regrading makes no teacher call.
        if basis.revision is None and not basis.is_revision_settled:
            revision, revision_calls = ask("reflexion", build_revision_prompt(prompt, answer, grade.note))
            basis = replace(basis, revision=revision, revision_calls=revision_calls)
        if basis.revision is not None:
            answer = parse_revised_answer(basis.revision, answer)
            grade = grader(answer)
            calls, is_rescued = calls + basis.revision_calls, grade.passed

    text, grades, judge_score = format_answer(answer), [grade], None
    note = grade.note or f"The grader {'passed' if grade.passed else 'did not pass'} the answer."
    if needs_judge := grade.passed and rules.judge_version:
        key = identity.compute_short_hash(rules.judge_version, text[:MAX_NOTE_CHARS])
        if basis.judge_key != key or basis.judge_score is None:
            reply, judge_calls = ask("judge", build_answer_prompt(prompt, text, grade.note))
            basis = replace(basis, judge_key=key, judge_score=parse_score(reply), judge_calls=judge_calls)
        if (judge_score := basis.judge_score) is not None:
            calls += basis.judge_calls
            grades.append(to_judge_grade(judge_score, rules.judge_threshold, rules.judge_version))
            if not grades[-1].passed:
                note = f"The judge gave {judge_score:g}, below {rules.judge_threshold:g}."
    outcome = replace(
        outcome,
        run_status=MAPPED if (resolve_grade(grades) or grade).passed else SKIPPED,
        fault="",
        reason=note,
        answer=text[:MAX_NOTE_CHARS],
        score=grade.score,
        judge_score=judge_score,
        is_rescued=is_rescued,
        call_indexes=calls,
        grading=replace(basis, is_revision_settled=basis.is_revision_settled or rules.reflexion),
    )
    if needs_judge and judge_score is None:
        return outcome.to_failed("judge", "The judge's reply has no score between 0 and 1.")
    return outcome


def withhold_failure(outcome: Outcome) -> Outcome:
    """Turn a wrong answer that followed a tool error into FAILED, so that it is retried and is never a negative."""
    attempt = outcome.get_attempt()
    if outcome.run_status != SKIPPED or not attempt.tool_error or attempt.is_declined:
        return outcome
    return outcome.to_failed("tool", f"Wrong answer after a tool error: {attempt.tool_error}. {outcome.reason}")
