"""Task columns, `group_limits` and the mix in the card."""

import csv
from collections import Counter
from pathlib import Path

import pytest

from distill_pipeline.errors import ConfigurationError
from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    make_chat,
    read_dataset_rows,
    release_dataset,
    write_traces,
)
from distill_pipeline_tests.support.review import get_run_id, make_tool_trace
from distill_pipeline_tests.test_cli import cli


def write_project(columns):
    """Write one task and one imported run of it for each row of `columns`. Return the settings that read them."""
    rows = list(zip(*columns.values(), strict=True))
    with Path("tasks.csv").open("w", newline="") as file:
        tasks = ([f"t{n}", f"Question {n}", *row] for n, row in enumerate(rows))
        csv.writer(file).writerows([["id", "prompt", *columns], *tasks])
    traces = [make_tool_trace(f"Question {n}", f"tool{n % 2}", {}, task_id=f"t{n}") for n in range(len(rows))]
    return {"tasks": "tasks.csv", "sources": write_traces(traces), "formats": "sft"}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("topic = 'x'", ["t0", "t2"]),
        ("level > 3", ["t1"]),
        ("zip = '007'", ["t0"]),
        ("task_status = 'open' and status = 'MAPPED'", ["t1"]),
        ("source = 'web' and content = 'a'", ["t0"]),
        ("\"Sub topic\" <> 'p'", ["t1", "t2"]),
        ("'tool1' = any(tools_called)", ["t1"]),
    ],
)
def test_filter_reads_task_columns_and_tools(condition, expected):
    columns = {
        "topic": "xyx",
        "level": ["2", "10", ""],
        "zip": ["007", "7", "70"],
        "status": ["done", "open", "done"],
        "source": ["web", "web", "mail"],
        "content": "abc",
        "Sub topic": ["p", "q", ""],
    }
    settings = write_project(columns)
    table = build_curated_table(**settings, filter=condition)
    assert sorted(table["task_id"].filter(table["reject_reason"].is_null())) == expected


def test_task_columns_are_redacted_renamed_and_updated():
    columns = {"password": ["Tr0ub4dor-x9"], "Turns": ["a"], "task_turns": ["b"], "*": ["c"], "release": ["1.10"]}
    settings = write_project(columns)
    row = build_curated_table(**settings).row(0, named=True)
    assert "ub4dor" not in str(row)
    assert [row[name] for name in ("turns", "task_task_Turns", "task_turns", "task_*", "release")] == [
        2,
        *"abc",
        "1.10",
    ]
    write_project({"release": ["1.5"]})
    assert build_curated_table(**settings)["release"].to_list() == [1.5]


def test_imported_run_with_same_id_and_other_prompt_gets_no_task_columns():
    settings = write_project({"topic": "x"})
    write_traces([make_chat("Another question", "Answer", task_id="t0")])
    assert build_curated_table(**settings)["topic"].to_list() == [None]


def test_group_limits_never_displace_released_runs():
    limits = {"group_limits": {"topic": 3}}

    def release_task_ids(task_count):
        release_dataset(**write_project({"topic": (["x", "y", ""] * 20)[:task_count]}), **limits)
        return {row["task_id"] for row in read_dataset_rows()}

    first, second = release_task_ids(12), release_task_ids(60)
    assert first < second
    assert Counter(int(task_id[1:]) % 3 for task_id in second) == {0: 3, 1: 3, 2: 20}
    assert cli("runs", "--reason", "group_limit", "--column", "topic=x").stderr == "17 runs.\n"

    rejected_id = min(task_id for task_id in first if int(task_id[1:]) % 3 == 0)
    cli("reject", get_run_id(rejected_id))
    third = release_task_ids(60)
    assert (second - third, len(third)) == ({rejected_id}, len(second))


@pytest.mark.parametrize(
    ("limits", "kept_count"),
    [({"tool": 2}, 4), ({"source": 5}, 5), ({"teacher": 1}, 12), ({"tool": 5, "topic": 1}, 3), ('{"topic": 0}', 0)],
)
def test_group_limits_apply_to_tools_sources_and_several_columns(limits, kept_count):
    table = build_curated_table(**write_project({"topic": "xyz" * 4}), group_limits=limits)
    assert Counter(table["reject_reason"]) == Counter({None: kept_count, "group_limit": 12 - kept_count})


def test_unknown_group_column_lists_the_columns():
    with pytest.raises(ConfigurationError, match=r"group_limits: there is no column 'topci'.* topic\."):
        build_curated_table(**write_project({"topic": "x"}), group_limits={"topci": 1})


def test_card_lists_categories_and_omits_free_text():
    release_dataset(**write_project({"topic": ["a|b", "a|b", "c"], "customer": ["Ann", "Bo", "Cy"]}))
    card = Path(".distill/datasets/latest/README.md").read_text()
    assert all(text in card for text in (r"| `a\|b` | 2 |", "| `tool0` | 2 |", "| `traces.jsonl` | 3 |"))
    assert "Ann" not in card


def test_filter_on_task_columns_also_removes_wrong_answers():
    settings = write_project({"topic": "xxyy"}) | {"formats": "kto", "filter": "topic = 'x'"}
    traces = [make_chat(f"Question {n}", "Answer", task_id=f"t{n}", ok=n % 2 == 0) for n in range(4)]
    release_dataset(**settings | {"sources": write_traces(traces, outcome="ok")})
    assert [row["task_id"] for row in read_dataset_rows("kto")] == ["t0", "t1"]


@pytest.mark.parametrize(
    "system_prompt",
    [
        "def example() -> str:\nyou only have access to these tools:\ndef find(q: string) -> any:\ndef send() -> any:",
        "Tools:\nfind(q) finds it.\nsend() sends it.\n\nexample()",
    ],
)
@pytest.mark.parametrize(
    "reply",
    [
        "I could send(it).\n<code>\nmail.send(refind(find('a')))\n</code>",
        '{"thought": "send()", "code": "1\\nfind(1)"}',
    ],
)
def test_tools_of_code_agent_come_from_its_prompt_and_code(system_prompt, reply):
    messages = [{"role": "system", "content": system_prompt}, *make_chat("Question", reply)["messages"]]
    table = build_curated_table(sources=write_traces([{"messages": messages}]))
    assert table.select("tools_declared", "tools_called").row(0) == (["find", "send"], ["find"])
