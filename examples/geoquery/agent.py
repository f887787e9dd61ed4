"""An agent that answers questions on US geography by querying an SQLite database, and its grader."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from smolagents import EMPTY_PROMPT_TEMPLATES, CodeAgent, tool

from distill_pipeline.errors import InvalidToolCallError

DATABASE = Path(os.environ.get("GEOQUERY_DATABASE", "geography.sqlite")).absolute()
if not DATABASE.is_file():
    raise FileNotFoundError(f"{DATABASE} is missing. Set GEOQUERY_DATABASE to GeoQuery's SQLite file.")

# Far shorter than smolagents' own prompt, and the same for every task, so that a server can cache it.
SYSTEM_PROMPT = """\
You answer questions on US geography from an SQLite database. All names in it are in lower case.

state(state_name, population, area, capital, density)
city(city_name, population, state_name)
river(river_name, length, traverse) -- traverse is a state that the river runs through
lake(lake_name, area, state_name)
mountain(mountain_name, mountain_altitude, state_name)
border_info(state_name, border) -- border is a neighboring state
highlow(state_name, highest_point, highest_elevation, lowest_point, lowest_elevation)

Reply with one block of Python in <code> tags. First run a query with sql().
If it fails or finds nothing, try another query. When the result answers the question, call final_answer(rows).

New task:
what is the most populous city of ohio
<code>
rows = sql("SELECT city_name FROM city WHERE state_name = 'ohio' ORDER BY population DESC LIMIT 1")
</code>
Observation:
Execution logs:
Last output from code snippet:
['cleveland']
<code>
final_answer(rows)
</code>

New task:
list the rivers that cross nevada
<code>
rows = sql("SELECT river_name FROM river WHERE traverse = 'nevada'")
</code>
Observation:
Execution logs:
Last output from code snippet:
['colorado']
<code>
final_answer(rows)
</code>"""

PROMPTS = EMPTY_PROMPT_TEMPLATES | {
    "system_prompt": SYSTEM_PROMPT,
    "final_answer": {
        "pre_messages": "You answer questions on US geography.",
        "post_messages": "Give your best answer as a JSON list, and nothing else.",
    },
}


@tool
def sql(query: str) -> list:
    """Runs a query, and returns the distinct values that it selects.

    Args:
        query: One SQLite SELECT statement.
    """
    with closing(sqlite3.connect(f"{DATABASE.as_uri()}?mode=ro", uri=True)) as database:
        database.set_authorizer(_allow_only_reading)
        try:
            rows = database.execute(query.lower())  # models write 'Ohio', whatever they are told
        except sqlite3.Error as error:  # the file is local and read-only, so the query is at fault
            raise InvalidToolCallError(str(error)) from None
        return list(dict.fromkeys(value for row in rows for value in row))


def _allow_only_reading(action, *_):
    # A read-only connection still lets ATTACH and VACUUM INTO create files.
    is_reading = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    return sqlite3.SQLITE_OK if is_reading else sqlite3.SQLITE_DENY


def _forget_the_call(step):
    # smolagents would show the model each block of code twice, which costs tokens and confuses a small one.
    step.tool_calls = None


def build_agent(model, task):
    return CodeAgent(tools=[sql], model=model, prompt_templates=PROMPTS, max_steps=4, step_callbacks=[_forget_the_call])


def grade(task, answer):
    """`expected` is a JSON list. The order and repeats do not count."""
    if _as_set(answer) == _as_set(task.expected):
        return True, ""
    return False, "These are not the values that the question asks for."


def _as_set(answer):
    if isinstance(answer, str):
        try:
            answer = json.loads(answer)
        except ValueError:
            answer = [answer]
    return set(map(_plain, answer if isinstance(answer, list | tuple | set) else [answer]))


def _plain(value):
    """The database holds some numbers as text."""
    try:
        return float(value)
    except TypeError, ValueError:
        return str(value).strip().lower()
