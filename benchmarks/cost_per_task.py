"""Cost per solved task: fixed best-of-4 beside stopping early, on a real model, and a cascade on loopback."""

import argparse
import csv
import json
import os
import random
import re
import sqlite3
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.dataset_speed import recreate_directory
from benchmarks.measure import REPO, WORK, print_row
from benchmarks.stored_replies import StoredReplies
from distill_pipeline.core.outcomes import MAPPED, read_outcomes
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.models.providers import open_provider
from distill_pipeline.rollout.batch import run_batch
from distill_pipeline_tests.support.provider import Provider, code, step_of

STATE_DIRECTORY = WORK / "cost"
CHEAP_PRICES, EXPENSIVE_PRICES = {"price_input": 0.25, "price_output": 2}, {"price_input": 1.25, "price_output": 10}
BEST_OF_4 = {"samples": 4, "end_on_repeat": False}
STOP_ON_PASS = BEST_OF_4 | {"enough_passes": 1}
STOP_ON_PASS_OR_REPEAT = STOP_ON_PASS | {"end_on_repeat": True}
# One row of one table answers each.
LOOKUP_QUERIES = {
    "what is the capital of {}": "SELECT state_name, capital FROM state",
    "what is the population of the state of {}": "SELECT state_name, population FROM state",
    "what is the area of the state of {}": "SELECT state_name, area FROM state",
    "what is the population of the city of {}": "SELECT city_name, population FROM city GROUP BY 1 HAVING COUNT(*) = 1",
}


def write_lookup_tasks(database: Path, path: Path, tasks_per_query: int = 3) -> Path:
    connection, rng = sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True), random.Random(0)
    rows = [
        (question.format(name), json.dumps([value]))
        for question, query in LOOKUP_QUERIES.items()
        for name, value in rng.sample(sorted(connection.execute(query)), tasks_per_query)
    ]
    with path.open("w", newline="") as table:
        csv.writer(table).writerows([("id", "prompt", "expected"), *((index, *row) for index, row in enumerate(rows))])
    return path


def compare_policies(name: str, provider: Provider, policies: dict[str, dict], **shared: object) -> None:
    """Report the cost per solved task of each of `policies`, relative to the first."""
    baseline = 0.0
    for policy, policy_settings in policies.items():
        values = (
            provider.settings
            | CHEAP_PRICES
            | shared
            | policy_settings
            | {"state_dir": recreate_directory(STATE_DIRECTORY), "allow_low_pass_rate": True}
        )
        standing = run_batch(Settings(**values), lambda line: None).tasks
        solved, attempts, usd = (
            sum(getattr(teacher, field) for teacher in standing.teachers) for field in ("solved", "attempts", "usd")
        )
        tokens = sum(teacher.input_tokens + teacher.output_tokens for teacher in standing.teachers)
        usd_per_task = usd / max(solved, 1)
        print_row(
            name,
            policy,
            f"{solved} of {standing.teachers[0].tasks} solved",
            f"{attempts} attempts",
            f"{tokens:,} tokens",
            f"${1000 * usd_per_task:.2f} per 1,000 solved",
            f"{usd_per_task / (baseline := baseline or usd_per_task):.2f}x",
        )
        if isinstance(provider, StoredReplies):
            print_row(name, policy, *summarize_spend())


def summarize_spend() -> list[str]:
    by_task, usd = defaultdict(list), Counter()
    for outcome in read_outcomes(StateDirectory(STATE_DIRECTORY).outcomes)[0].values():
        by_task[outcome.task_id].append(outcome)
    for outcomes in by_task.values():
        first_pass = min((outcome.slot for outcome in outcomes if outcome.run_status == MAPPED), default=None)
        for outcome in outcomes:
            if first_pass is None:
                kind = "tasks never solved"
            else:
                kind = ["before the first pass", "the first pass", "after it"][
                    (outcome.slot >= first_pass) + (outcome.slot > first_pass)
                ]
            usd[kind] += outcome.attempt.usd
    return [f"{kind} {amount / usd.total():.0%}" for kind, amount in usd.most_common()]


def benchmark_real_model(geoquery: Path, model: dict, geoquery_task_count: int | None) -> None:
    database = (geoquery / "geography.sqlite").absolute()
    os.environ["GEOQUERY_DATABASE"] = str(database)
    with (geoquery / "dev.csv").open(newline="") as table:
        geoquery_task_ids = [row["id"] for row in csv.DictReader(table)][:geoquery_task_count]
    task_sets = {
        "Look-ups": {"tasks": str(write_lookup_tasks(database, WORK / "look-ups.csv"))},
        "GeoQuery": {"tasks": str(geoquery / "dev.csv"), "task_ids": geoquery_task_ids},
    }
    policies = {"best of 4": BEST_OF_4, "stop at a pass": STOP_ON_PASS, "and at a repeat": STOP_ON_PASS_OR_REPEAT}
    policies |= {f"and max_errors = {count}": STOP_ON_PASS_OR_REPEAT | {"max_errors": count} for count in (2, 1)}
    agent = {"agent": str(REPO / "examples/geoquery/agent.py"), "temperature": 0.7, "max_tokens": 80}
    endpoint = Settings(**model).teachers[0]
    replies = WORK / f"replies-{Path(endpoint.model_id).name}.jsonl"
    with StoredReplies(lambda: open_provider(endpoint), replies) as provider:
        for name, tasks in task_sets.items():
            compare_policies(name, provider, policies, task_timeout=86_400, **agent, **tasks)


def benchmark_cascade(tasks: int = 200) -> None:
    """Compare scripted three-step teachers. The cheap one solves 70% of the tasks, and the expensive one 95%."""

    def script(request: dict) -> dict:
        number = int(re.search(r"Question (\d+)", request["messages"][1]["content"])[1])
        is_correct = number % 20 < {"cheap": 14, "expensive": 19}[request["model"]]
        action = f"final_answer({int(is_correct)})" if step_of(request) == 2 else f"print({step_of(request)})"
        return {"content": code(action), "usage": {"prompt_tokens": 2000, "completion_tokens": 200}}

    path = WORK / "cascade.csv"
    path.write_text("id,prompt,expected\n" + "".join(f"{n},Question {n},1\n" for n in range(tasks)))
    expensive = {"model_id": "expensive", **EXPENSIVE_PRICES}
    policies = {
        "expensive teacher, best of 4": expensive | BEST_OF_4,
        "expensive teacher, stop at a pass": expensive | STOP_ON_PASS_OR_REPEAT,
        "cheap then expensive, stop at a pass": {"model_id": "cheap", "stronger_teachers": [expensive]}
        | STOP_ON_PASS_OR_REPEAT,
    }
    with Provider() as provider:
        provider.script = script
        compare_policies("Cascade", provider, policies, tasks=str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("geoquery", nargs="?", type=Path, help="a directory with geography.sqlite and dev.csv")
    parser.add_argument("--tasks", type=int, help="only the first of dev.csv")
    parser.add_argument("--model-id", help="the default local model if unset")
    parser.add_argument("--api-base")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    benchmark_cascade()
    if options.geoquery:
        model = {name: value for name in ("model_id", "api_base") if (value := getattr(options, name))}
        benchmark_real_model(options.geoquery, model, options.tasks)


if __name__ == "__main__":
    main()
