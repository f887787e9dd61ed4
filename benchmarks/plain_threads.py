"""The peer: plain smolagents on a thread pool, with no recording."""

import sys
from concurrent.futures import ThreadPoolExecutor

from smolagents import CodeAgent, LogLevel, OpenAIModel

address, tasks, concurrency = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
model = OpenAIModel("teacher", api_base=address, api_key="none")


def solve(number: int) -> object:
    return CodeAgent(tools=[], model=model, verbosity_level=LogLevel.OFF).run(f"Question {number}")


with ThreadPoolExecutor(concurrency) as pool:
    assert set(pool.map(solve, range(tasks))) == {42}
