"""Your agent and its grader. Editing `grade` is free: the stored answers are graded again.

`distill-pipeline try order-1` runs one task, and shows its steps, prints and tracebacks.
"""

from typing import Any

from smolagents import CodeAgent, Model, tool

from distill_pipeline.tasks import AttemptContext, Task

PRICES = {"apple": 4, "pear": 7, "melon": 15, "plum": 2}

# A short prompt suits a small model. With a strong teacher, smolagents' own prompt works too.
SYSTEM_PROMPT = """You answer questions about a shop. Write one short thought, then Python between <code> and </code>.
price_of(fruit) returns the price of one fruit. final_answer(number) gives the answer.

Example for "What do 4 limes cost?":
Thought: I multiply the price of one lime by 4.
<code>
final_answer(price_of("lime") * 4)
</code>"""


@tool
def price_of(fruit: str) -> int:
    """Returns the price of one fruit.

    Args:
        fruit: Its name, such as "apple".
    """
    return PRICES[fruit.lower().removesuffix("s")]


def build_agent(model: Model, task: Task, context: AttemptContext) -> CodeAgent:
    """Build the agent of one attempt. Every agent must use `model`, which records the calls.

    Keep files and databases that tools change in `context.work_directory`. It belongs to this attempt alone, whereas a
    file named after `task.id` is shared by all samples of the task.
    """
    agent = CodeAgent(tools=[price_of], model=model, max_steps=3)
    agent.prompt_templates["system_prompt"] = SYSTEM_PROMPT
    return agent


def grade(task: Task, answer: Any, context: AttemptContext) -> tuple[bool, str]:
    """Return whether `answer` passes, and feedback. `context` has the attempt's state, messages and tool calls."""
    if str(answer).strip() == task.expected:
        return True, "The total is right."
    return False, "The total is wrong. Answer with a bare number."
