"""Shorten what a step hands back to the model. It is done in the agent's memory, so the record shows what was sent."""

from smolagents import ActionStep
from smolagents.utils import truncate_content

MAX_ERROR_CHARS = 20_000
# A result can be long on purpose, so only one that would fill a context window is cut.
MAX_RESULT_CHARS = 400_000


def truncate_tool_results(step: ActionStep) -> None:
    """A step callback. The start and the end are kept."""
    if step.error and len(text := str(step.error)) > MAX_ERROR_CHARS:
        step.error.message = truncate_content(text, MAX_ERROR_CHARS)
        step.error.args = (step.error.message,)
    if step.observations:
        step.observations = truncate_content(step.observations, MAX_RESULT_CHARS)
