"""A conversation that is cut into calls, in any format and any disorder, comes back whole."""

import copy
import gzip
import json
import random
import shutil
from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.core.settings.sources import Source
from distill_pipeline.dataset.curation.curate import curate
from distill_pipeline.ingest.formats import call_logs
from distill_pipeline.ingest.linking import build_conversations
from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.logs import reply, result, user
from distill_pipeline_tests.support.pipeline import (
    discard_log,
    read_dataset_rows,
    release_dataset,
    run_agents,
    write_lines,
    write_tasks,
)
from distill_pipeline_tests.support.tablassert import TablassertDirectory

SOURCES = [{"path": "logs", "all_good": True}]
ADDING = [user("Add 1 and 2."), reply("I add.", "Easy.", a="expr 1 + 2"), result("a", "3"), reply("3")]


def generate_conversation(rng, name):
    messages = [{"role": "system", "content": "Be exact."}, user(f'Task {name}: é\u2028"{rng.random()}"')]
    for step in range(rng.randrange(7)):
        calls = {f"{name}-{step}-{at}": f"ls {rng.randrange(3)}" for at in range(rng.randrange(1, 4))}
        messages.append(reply(rng.choice(["", "Looking."]), rng.choice(["", f"Thought {step}."]), **calls))
        messages += [result(call_id, rng.choice(["a", "[1, 2]", "Error: no such file"])) for call_id in calls]
        if rng.random() < 0.3:
            messages += [reply("So far so good."), user("Go on.")]
    return [*messages, reply(f"Done with {name}.", "At last.", **{f"{name}-end": "exit"})]


def build_expected_row(messages):
    turns = copy.deepcopy(messages)
    for turn in turns:
        for call in turn.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        turn |= {"name": "shell"} if turn["role"] == "tool" else {}
    failed = {turn["tool_call_id"] for turn in turns if turn["content"].startswith("Error")}
    is_target = [
        turn["role"] == "assistant" and not failed & {call["id"] for call in turn.get("tool_calls", [])}
        for turn in turns
    ]
    return turns, is_target


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_repeated_and_interleaved_calls_in_every_format_and_several_files(seed):
    rng, expected = random.Random(seed), {}
    Path("logs").mkdir()
    for write in logs.ALL:
        conversations = {f"{write.__name__}{n}": generate_conversation(rng, f"{write.__name__}{n}") for n in range(4)}
        if write in logs.SESSIONS:
            for name, messages in conversations.items():
                write_lines(f"logs/{name}.jsonl", write(name, messages))
        else:
            records = [record for name, messages in conversations.items() for record in write(name, messages)]
            records += rng.sample(records, len(records) // 3)
            rng.shuffle(records)
            write_lines(f"logs/{write.__name__}.jsonl", records[::3])
            Path(f"logs/{write.__name__}.json").write_text(json.dumps(records[1::3], indent=1))
            lines = "\n".join(map(json.dumps, records[2::3]))
            Path(f"logs/{write.__name__}.jsonl.1.gz").write_bytes(gzip.compress(lines.encode()))
        for name, messages in conversations.items():
            expected[f"Done with {name}."] = build_expected_row(messages[write is logs.claude_code :])
    assert not release_dataset(sources=SOURCES, formats=["tools"]).problems
    published = read_dataset_rows("tools")
    assert len(published) == len(expected)
    for row in published:
        last = row["messages"][-1]["content"]
        assert (row["messages"], row["is_target"]) == expected[last], last
        assert row["model_id"] == logs.MODEL
        assert row["tools"] == ([] if "claude_code" in last or "codex" in last else logs.TOOLS)


def link_records(*records):
    """Each conversation's texts, with a star on its targets, and what was left out."""
    found = [one for record in records for one in call_logs.read(record, Source(path="x"))]
    found = [one for one in found if hasattr(one, "reason")] + list(
        build_conversations([one for one in found if hasattr(one, "prompt")])
    )
    runs = [
        [turn.text + "*" * turn.is_target for turn in one.trajectory.messages]
        for one in found
        if hasattr(one, "trajectory")
    ]
    return sorted(runs), {one.reason: one.count for one in found if hasattr(one, "reason")}


def test_retries_failures_and_embeddings_add_nothing():
    first, last = logs.litellm("a", ADDING)
    abandoned = logs.litellm("b", [ADDING[0], reply("Hm.", x="rm -r")])[0]
    earlier_answer = logs.litellm("c", [*ADDING[:3], reply("4")])[1] | {"startTime": last["startTime"] - 0.5}
    others = [first | {"status": "failure", "response": {}}, first | {"call_type": "aembedding"}]
    assert link_records(first, abandoned, earlier_answer, last, last, *others) == (
        [["Add 1 and 2.", "I add.*", "3", "3*"]],
        {
            "failed calls": 1,
            "calls that are no chat, such as embeddings": 1,
            "calls that were logged twice": 1,
            "replies that no later call continues, to a prompt that was sent again": 2,
        },
    )


def test_two_runs_that_open_alike_each_keep_their_own_reply():
    one, other = ([user("Hi"), reply("Hello"), user(question), reply("Yes")] for question in "AB")
    runs, _ = link_records(*logs.openai_pairs("a", one), *logs.openai_pairs("b", other))
    assert runs == [["Hi", "Hello*", "A", "Yes*"], ["Hi", "Hello*", "B", "Yes*"]]


def test_at_a_fork_the_shared_reply_is_a_target_once():
    opening, early = logs.litellm("a", [user("Hi"), reply("Hello"), user("A"), reply("Yes")])
    late = logs.litellm("b", [user("Hi"), reply("Hello"), user("B"), reply("No")])[1] | {"startTime": 2e9}
    assert link_records(late, early, opening)[0] == [["Hi", "Hello", "B", "No*"], ["Hi", "Hello*", "A", "Yes*"]]


@pytest.mark.parametrize(
    "rewritten",
    [
        [user("Add."), *ADDING[1:]],
        [ADDING[0], reply("I was edited.", a="expr 1 + 2"), *ADDING[2:]],
        [ADDING[0], reply("I add.", a="expr 2 + 1"), *ADDING[2:]],
    ],
)
def test_a_rewritten_history_is_context_and_is_not_stitched(rewritten):
    runs, _ = link_records(logs.litellm("a", ADDING)[0], logs.litellm("b", rewritten)[1])
    assert runs == sorted([["Add 1 and 2.", "I add.*"], [rewritten[0]["content"], rewritten[1]["content"], "3", "3*"]])


def test_results_follow_calls_that_the_client_renamed():
    messages = [user("Go"), reply("", a="one", b="two"), result("b", "2"), result("a", "1"), reply("Done")]
    renamed = [user("Go"), reply("", x="one", y="two"), result("y", "2"), result("x", "1"), reply("Done")]
    assert link_records(logs.litellm("a", messages)[0], logs.litellm("a", renamed)[1])[0] == [
        ["Go", "*", "1", "2", "Done*"]
    ]


def test_a_reply_whose_earlier_response_is_missing_is_counted_and_not_published():
    linked = link_records(logs.responses_pairs("a", ADDING)[1])
    assert linked == (
        [],
        {"replies whose earlier turns are not in the log": 1},
    )


def test_batches_that_number_their_requests_alike_are_never_mixed():
    for name in "ab":
        request, answer = (one | {"custom_id": "1"} for one in logs.batch(name, [user(f"{name}?"), reply(f"{name}!")]))
        Path("logs", name).mkdir(parents=True)
        write_lines(f"logs/{name}/in.jsonl", [request])
        write_lines(f"logs/{name}/out.jsonl", [answer])
    release_dataset(sources=SOURCES)
    assert [[turn["content"] for turn in row["messages"][1:]] for row in read_dataset_rows()] == [
        ["a?", "a!"],
        ["b?", "b!"],
    ]
    shutil.move("logs/b/in.jsonl", "logs/a/in2.jsonl")
    with pytest.raises(Exception, match="2 replies whose id several requests share"):
        release_dataset(sources=SOURCES)


@pytest.mark.parametrize("write", [logs.litellm, logs.claude_code, logs.codex, logs.atif])
def test_a_growing_log_updates_its_row_and_an_old_copy_adds_none(write):
    longer = [*ADDING, user("And 4?"), reply("7")]
    Path("logs").mkdir()
    write_lines("logs/run.jsonl", write("a", ADDING))
    release_dataset(sources=SOURCES, formats=["sft"])
    (before,) = read_dataset_rows()
    shutil.copy("logs/run.jsonl", "logs/backup.jsonl")
    write_lines("logs/run.jsonl", write("a", longer))
    with Path("logs/run.jsonl").open("a") as file:
        file.write('{"half of a li')
    grown = release_dataset(sources=SOURCES, formats=["sft"])
    (after,) = read_dataset_rows()
    assert (grown.problems, grown.manifest.changes.changed) == ({}, {"sft": 1})
    assert (after["run_id"], sum(after["is_target"])) == (before["run_id"], 3)
    assert sum(curate(load_settings({"sources": SOURCES}), discard_log).unusable.values()) > 0


def test_every_kind_of_source_beside_our_own_runs(provider):
    write_tasks(1)
    run_agents(provider)
    TablassertDirectory().invoke([("PMC1", "passes", 1)])
    Path("logs").mkdir()
    for write in logs.ALL:
        name = write.__name__
        write_lines(f"logs/{name}.jsonl", write(name, [logs.user(f"Do {name}"), logs.reply("Done")]))
    release_dataset(sources=[{"path": "logs", "all_good": True}, "source"])
    assert len(read_dataset_rows()) == len(logs.ALL) + 2
