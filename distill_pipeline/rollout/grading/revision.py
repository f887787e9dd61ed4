"""The call that `reflexion` makes for a wrong answer."""

import json
import re
from typing import Any

from distill_pipeline.rollout.grading.answers import format_answer

_PROMPT = """\
An answer to this task was rejected. Reply with the corrected answer alone, in the same form.

Task:
{task}

Rejected answer:
{answer}

Feedback:
{feedback}"""

_CODE_FENCE = re.compile(r"```\w*\n(.*?)\n?```", re.DOTALL)


def build_revision_prompt(task: str, answer: Any, feedback: str) -> str:
    return _PROMPT.format(task=task, answer=format_answer(answer), feedback=feedback or "The answer is wrong.")


def parse_revised_answer(reply: str, first_answer: Any) -> Any:
    """Return the answer in `reply`, as a dict or list if `first_answer` is one."""
    text = (fenced[1] if (fenced := _CODE_FENCE.search(reply)) else reply).strip()
    try:
        return json.loads(text) if isinstance(first_answer, dict | list) else text
    except ValueError:
        return text
