import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill_pipeline.core.outcomes import MAPPED, SKIPPED, Attempt, GradeBasis, Outcome
from distill_pipeline.rollout.generation.agreement import apply_agreement, count_required_attempts
from distill_pipeline.rollout.generation.prompts import TaskText, format_tasks, parse_tasks
from distill_pipeline.rollout.workers.evidence import is_empty, normalize_answer
from distill_pipeline.tasks.generated import normalize_prompt

LINES = st.from_regex(r"[a-z][a-z0-9 ,.?*-]{0,20}[a-z?]", fullmatch=True)
TEXTS = st.lists(LINES, min_size=1, max_size=3).map("\n".join)
TASK_LISTS = st.one_of(
    st.lists(st.builds(TaskText, prompts, instructions), min_size=1, max_size=4)
    for prompts, instructions in [(LINES, st.just("")), (TEXTS, st.just("")), (TEXTS, TEXTS)]
)


@given(TASK_LISTS, st.data())
def test_parser_inverts_format_and_keeps_no_partial_task(tasks, data):
    reply = format_tasks(tasks)
    assert parse_tasks(reply, tasks, is_cut_off=False) == tasks
    parsed = parse_tasks(reply[: data.draw(st.integers(0, len(reply)))], tasks, is_cut_off=True)
    assert parsed == tasks[: len(parsed)]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Here you go:\r\n\r\n5) a b\r\n6) c\r\n\r\nEnjoy!", ["a b", "c"]),
        ('- "a b"\n* **c**\n- "d" or "e"', ["a b", "c", '"d" or "e"']),
        ("**Task 1:** a b\n   - Answer: 3\n**Task 2:** c", ["a b", "c"]),
        ("1. a b\n<code>\nrun()\n</code>\n2. c\n3. ...", ["a b", "c"]),
        ("Sure.\n\nTasks:\na b\nc\n\nMore?", ["a b", "c"]),
        ("```text\na b\nc\n```", ["a b", "c"]),
        ("I cannot help with that.", []),
        ("", []),
    ],
)
def test_parser_accepts_list_styles(reply, expected):
    assert parse_tasks(reply, [TaskText("example")], is_cut_off=False) == list(map(TaskText, expected))


@pytest.mark.parametrize(
    ("left", "right", "is_same"),
    [
        ("What's  the St. Louis e-mail?", "whats the st louis e mail", True),
        ("Is it 2+3?", "is it 2 + 3", True),
        ("2 - 3", "2 * 3", False),
        ("Add -3", "Add 3", False),
        ("a < b", "a > b", False),
        ("Round 1.5", "Round 15", False),
        ("\u0915\u093e\u092e", "\u0915\u092e", False),  # a vowel sign is no punctuation
    ],
)
def test_prompt_normalization(left, right, is_same):
    assert (normalize_prompt(left) == normalize_prompt(right)) == is_same


def test_answer_normalization():
    assert normalize_answer({"b": (8.0, " New  York"), "a": {2, 1}}) == normalize_answer(
        {"a": {1, 2}, "b": [8, "new york"]}
    )
    assert normalize_answer([1, 2]) != normalize_answer([2, 1])
    assert all(map(is_empty, [None, " ", [], [None], {"rows": []}, "[]", "[None]"]))
    assert not any(map(is_empty, [0, False, [0], "no"]))


def make_runs(votes, slots=None, teachers=None):
    """Each character of `votes` is a run's vote, and "-" is none."""
    return [
        Outcome(
            run_id=str(index),
            task_id="task",
            run_status=SKIPPED,
            slot=int(slots[index]) if slots else index,
            attempt=Attempt(task_key="key", teacher_version=teachers[index] if teachers else "x"),
            grading=GradeBasis(vote=vote.strip("-")),
        )
        for index, vote in enumerate(votes)
    ]


@pytest.mark.parametrize(("votes", "expected"), [("", 2), ("a", 2), ("aa", 2), ("--", 2), ("a-", 3), ("abc", 3)])
def test_sampling_stops_once_settled(votes, expected):
    assert count_required_attempts(make_runs(votes)) == expected


@pytest.mark.parametrize(
    ("votes", "slots", "teachers", "expected"),
    [
        ("a-a", None, None, "02"),
        ("aabb", None, None, ""),
        ("aba", "010", None, ""),  # the third replays the calls of the first
        ("abcdd", "01201", "xxxyy", "34"),
        ("aa", "00", "xy", ""),
    ],
)
def test_only_majority_of_independent_attempts_passes(votes, slots, teachers, expected):
    changed = apply_agreement(make_runs(votes, slots, teachers))
    assert "".join(run.run_id for run in changed if run.run_status == MAPPED) == expected
