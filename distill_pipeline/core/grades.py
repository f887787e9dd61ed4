"""A grade: one pass or fail of one run."""

from collections.abc import Iterable
from typing import Literal

import msgspec

GradeSource = Literal["grader", "judge", "import", "person"]
_SOURCE_RANKS = {"import": 0, "grader": 1, "judge": 2, "person": 3}


class Grade(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """`version` identifies the grader's code or the judge model."""

    passed: bool
    note: str = ""
    score: float | None = None
    source: GradeSource = "grader"
    version: str = ""
    run_id: str = ""


def resolve_grade(grades: Iterable[Grade]) -> Grade | None:
    """Return the grade of one run that counts: the one of the highest-ranking source, and of those the last.

    A person outranks the judge, which scores only what the grader passed or what came without a grade.
    """
    return max(reversed(list(grades)), key=lambda grade: _SOURCE_RANKS[grade.source], default=None)
