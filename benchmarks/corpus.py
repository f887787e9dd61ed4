"""A seeded corpus of any size with a known truth. Running it again on the same directory appends a night.

Schemas 1 and 2 are Tablassert's; `ours` is this project's own format.
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import numpy as np

from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.records import CallRecord, TokenUsage, to_provider_messages
from distill_pipeline.core.records import RecordedMessage as Message

# shape: characters of system prompt, and the range of calls in a run
SHAPES = {"typical": (9_000, (2, 9)), "long-prompt": (80_000, (1, 4)), "long-runs": (9_000, (15, 40))}


class ProseGenerator:
    """Endless text with a natural spread of word frequencies, and the characters that need escaping."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (20_000, 10))
        words = ["".join(row[: 2 + index % 9]) for index, row in enumerate(letters)]
        words[15:21] = ["\n", "don't", '"said"', "TNF-α", "C:\\data", "遺伝子"]
        self._words = np.array(words, dtype=object)
        self._probabilities = (weights := 1 / np.arange(1, len(words) + 1)) / weights.sum()
        self._text, self._offset = "", 0

    def take(self, length: int) -> str:
        if self._offset + length > len(self._text):
            self._text, self._offset = " ".join(self._rng.choice(self._words, 300_000, p=self._probabilities)), 0
        self._offset += length
        return self._text[self._offset - length : self._offset]


def generate_calls(
    task: str, steps: int, system: str, prose: ProseGenerator, rng: random.Random
) -> Iterator[list[Message]]:
    history = [Message("system", system), Message("user", f"New task:\n{task}: {prose.take(rng.randint(700, 3400))}")]
    for remaining_steps in reversed(range(steps)):
        action = f"print(page({remaining_steps}))" if remaining_steps else f"final_answer('ANSWER-{task}')"
        reply = f"Thought: {prose.take(rng.randint(140, 820))}\n<code>\n{action}\n"
        yield [*history, Message("assistant", reply)]
        echo = [
            {
                "id": f"call_{remaining_steps}",
                "type": "function",
                "function": {"name": "python_interpreter", "arguments": action},
            }
        ]
        observation = f"Observation:\n{prose.take(rng.randint(140, 3100))}"
        history += map(
            Message,
            ("assistant", "tool-call", "tool-response"),
            (f"{reply}</code>", f"Calling tools:\n{echo}", observation),
            strict=True,
        )


def append_runs(output_directory: Path, runs: int, shape: str, schema: str, seed: int) -> None:
    rng, prose, (prompt_length, steps_range) = random.Random(seed), ProseGenerator(seed + 1), SHAPES[shape]
    system = ProseGenerator(0).take(prompt_length)
    (output_directory / "distill").mkdir(parents=True, exist_ok=True)
    state = (
        json.loads((output_directory / "state.json").read_bytes())
        if (output_directory / "state.json").exists()
        else {"records": {}}
    )
    start = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=len(state["records"]))
    indexes, encode = itertools.count(), msgspec.json.encode
    with (
        (output_directory / "distill/records.ndjson").open("ab") as records,
        (output_directory / "distill/outcomes.ndjson").open("ab") as outcomes,
        (output_directory / "truth.ndjson").open("ab") as truth,
    ):
        for number in range(len(state["records"]), len(state["records"]) + runs):
            task, steps = f"PMC{2_000_000 + number}", rng.randint(*steps_range)
            status, coverage = ("MAPPED", 0.9) if rng.random() < 0.7 else ("SKIPPED", 0.1)
            calls = [("agent", messages) for messages in generate_calls(task, steps, system, prose, rng)]
            if status == "MAPPED":
                calls.append(("judge", [Message("user", prose.take(1400)), Message("assistant", "Score: 1")]))
            tags, reprs = {"run_id": f"{seed}:{task}", "pmc_id": task, "model_id": "teacher"}, {}
            for own_index, (purpose, messages) in enumerate(calls):
                index, usage = next(indexes), TokenUsage(2000 * len(messages), 100)
                shared = {
                    "purpose": purpose,
                    "timestamp": (start + timedelta(seconds=index)).isoformat(),
                    "token_usage": usage,
                }
                if schema == "ours":
                    fixed = {
                        "finish_reason": "stop",
                        "is_sample": False,
                        "stop": '["</code>"]',
                        "tools": "[]",
                        "tool_calls": "[]",
                    }
                    line = CallRecord(
                        **tags,
                        **shared,
                        **fixed,
                        task_id=task,
                        call_index=own_index,
                        messages=[
                            Message(sent.role, sent.text)
                            for sent in to_provider_messages((message.role, message.content) for message in messages)
                        ],
                    )
                else:
                    if purpose == "agent":
                        for message in (message for message in messages[:-1] if message not in reprs):
                            reprs[message] = Message(message.role, repr([{"type": "text", "text": message.content}]))
                        messages = [*map(reprs.get, messages[:-1]), messages[-1]]
                    line = {"messages": messages, **tags, **shared, "call_index": index}
                    line |= {"record_type": "record", "schema_version": 2} if schema == "2" else {"run_id": None}
                    line |= {"pmc_id": None} if purpose == "judge" else {}
                records.write(encode(line) + b"\n")
            ending = {**tags, "timestamp": shared["timestamp"], "run_status": status}
            if schema == "ours":
                outcomes.write(encode(Outcome(**ending, task_id=task, call_indexes=list(range(len(calls))))) + b"\n")
            elif schema == "2":
                scores = {
                    "ok": True,
                    "measured": True,
                    "head": False,
                    "coverage_pct": coverage,
                    "coverage_history_len": 1,
                }
                scores |= {"biolink_valid_pct": 1.0, "demoted_edge_pct": 0.0, "edge_count": 60, "steps": steps}
                scores["tool_calls"] = {"total": steps, "failed": 0, "wrong": 0, "redundant": 0}
                outcomes.write(encode({"record_type": "outcome", "schema_version": 2, **ending, **scores}) + b"\n")
            state["records"][task] = {"status": status, "attempts": 1, "coverage_history": [coverage]}
            truth.write(encode({"pmc_id": task, "status": status, "agent_calls": steps}) + b"\n")
    (output_directory / "state.json").write_text(json.dumps(state, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--runs", type=int, required=True)
    parser.add_argument("--shape", choices=SHAPES, default="typical")
    parser.add_argument("--schema", choices=["1", "2", "ours"], default="2")
    parser.add_argument("--seed", type=int, default=0)
    append_runs(**vars(parser.parse_args()))
