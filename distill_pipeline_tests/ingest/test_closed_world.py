"""No reply is a target unless its row holds everything that the model may have seen."""

import json
import random
from itertools import pairwise

import pytest

from distill_pipeline.core.messages.targets import EMPTY_QUESTION, MISSING_IMAGE, ORPHAN_RESULT, find_first_gap
from distill_pipeline_tests.support import agent_logs, logs
from distill_pipeline_tests.support.logs import reply, result, user
from distill_pipeline_tests.support.parsing import get_skip_reasons, parse_texts, parse_trajectories

WRITERS = [*logs.ALL, *agent_logs.ALL]
MESSAGES = [
    {"role": "system", "content": "TEXT0"},
    *(user("TEXT1"), reply("TEXT2", a="ls"), result("a", "TEXT3"), reply("TEXT4")),
    *(user("TEXT5"), reply("TEXT6", b="pwd"), result("b", "TEXT7"), reply("TEXT8")),
]
REPLY_INDEXES, CONTEXT_INDEXES = [2, 4, 6, 8], [1, 3, 5, 7]
HIDDEN = "The port is 48213."
HIDDEN_VALUES = [HIDDEN, [HIDDEN], {"body": {"lines": [HIDDEN]}}]


class JsonText(list):
    """A string that holds JSON, decoded so that a test can edit it."""


def expand(value):
    if isinstance(value, str) and value.startswith(("[{", '{"', '"{')):
        return JsonText([expand(json.loads(value))])
    if isinstance(value, dict):
        return {key: expand(item) for key, item in value.items()}
    return list(map(expand, value)) if isinstance(value, list) else value


def collapse(value):
    if isinstance(value, JsonText):
        return json.dumps(collapse(value[0]))
    if isinstance(value, dict):
        return {key: collapse(item) for key, item in value.items()}
    return list(map(collapse, value)) if isinstance(value, list) else value


def find_paths(value, text, ancestors=()):
    """Yield the containers above each occurrence of `text`, except in the copies that a tool keeps for its display."""
    if value == text:
        yield ancestors
    elif isinstance(value, list) or (isinstance(value, dict) and value.get("type") != "event_msg"):
        items = value if isinstance(value, list) else [value[key] for key in value if key != "toolUseResult"]
        for item in items:
            yield from find_paths(item, text, (*ancestors, value))


def insert_unknown(records, text, rng, name, value, adds_item):
    """Add a field to, or an item before, a line, message or block that holds `text` and no other message."""
    depth = rng.randrange(12)
    for path in list(find_paths(records, text)):
        if "stringValue" in path[-1] and ".message." in path[-2]["key"]:  # a flattened message
            prefix = path[-2]["key"].partition(".message.")[0]
            path[-3].append({"key": f"{prefix}.message.{name}", "value": {"stringValue": json.dumps(value)}})
            continue
        nodes = [(parent, node) for parent, node in pairwise(path) if holds_only(node, text)]
        parent, node = nodes[depth % len(nodes)]
        if not (adds_item and type(parent) is list):
            node[name] = value
            continue
        item = {"type": "future_item", "source": "future", "part_kind": "future", name: value}
        if "parentId" in node:  # a tree, in which the new entry must be an ancestor
            item, node["parentId"] = item | {"id": name, "parentId": node["parentId"]}, name
        elif "parentUuid" in node and depth > 5:
            item, node["parentUuid"] = item | {"uuid": name, "parentUuid": node["parentUuid"]}, name
        parent.insert(next(index for index, one in enumerate(parent) if one is node), item)


def holds_only(node, text):
    is_object = isinstance(node, dict) and node.keys().isdisjoint({"key", "stringValue"})  # and no OTLP attribute
    return is_object and "TEXT" not in json.dumps(node).replace(text, "")


def get_target_indexes(records):
    """Return the index in MESSAGES of each target that does not follow HIDDEN in its own row."""
    indexes = []
    for trajectory in parse_trajectories(records):
        for message in trajectory.messages:
            if HIDDEN in message.text:
                break
            indexes += [int(message.text[4])] if message.is_target else []
    return sorted(indexes)


@pytest.mark.parametrize("write", WRITERS)
def test_unknown_context_stops_targets_and_unknown_metadata_does_not(write):
    rng, template = random.Random(write.__name__), json.dumps(write("s", MESSAGES))
    assert get_target_indexes(json.loads(template)) == REPLY_INDEXES
    for _ in range(16):
        index, name = rng.choice(CONTEXT_INDEXES), "".join(rng.choices("bcdfghjk", k=8))
        records = expand(json.loads(template))
        insert_unknown(records, f"TEXT{index}", rng, name, rng.choice(HIDDEN_VALUES), rng.random() < 0.5)
        targets = get_target_indexes(collapse(records))
        assert max(targets, default=0) < index, collapse(records)
        assert set(targets) >= {one for one in REPLY_INDEXES if one < index - 1}, collapse(records)
    for index in CONTEXT_INDEXES:
        records = expand(json.loads(template))
        insert_unknown(records, f"TEXT{index}", rng, "shard", rng.choice([7, True, "eu-west-1", None]), False)
        assert get_target_indexes(collapse(records)) == REPLY_INDEXES


def get_gap_cause(*records):
    (trajectory,) = parse_trajectories(records)
    index, cause = find_first_gap(trajectory.messages)
    assert not any(message.is_target for message in trajectory.messages[index:])
    return cause


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user(None), reply("A")], EMPTY_QUESTION),
        ([user(" \n"), reply("A")], EMPTY_QUESTION),
        ([reply("A"), user("Q"), reply("B")], EMPTY_QUESTION),
        ([user("Q"), reply("A"), user(""), reply("B")], EMPTY_QUESTION),
        ([user("Q"), reply("", a="ls"), result("a", "x"), user(""), reply("B")], ""),
        ([{"role": "user", "text": "Q"}, reply("A")], ""),
        ([result("a", "12 C"), reply("A")], ORPHAN_RESULT),
        ([user("Q"), reply("I look."), result("a", "x"), reply("B")], ORPHAN_RESULT),
        ([user("Q"), reply("", a="ls"), result("other", "x"), reply("B")], ORPHAN_RESULT),
        ([user("Q"), reply("", a="ls"), result("a", "x"), result("a", "more"), reply("B")], ""),
        ([user("Q"), reply("<tool_call>ls</tool_call>"), result(None, "x"), reply("B")], ""),
        ([user("<image>Who is it?"), reply("A")], MISSING_IMAGE),
        ([user("What is in [Image #1]?"), reply("A")], MISSING_IMAGE),
        ([user("Is <image> an SVG element?"), reply("A")], ""),
        ([user("Q"), {"role": "critic", "content": "No."}, reply("A")], "unknown role 'critic'"),
        ([user([{"type": "widget"}]), reply("A")], "unknown block type 'widget'"),
        ([user("Q") | {"is_truncated": True}, reply("A")], "unknown field 'is_truncated'"),
    ],
)
def test_gap_cause(messages, cause):
    assert get_gap_cause({"messages": messages}) == cause


@pytest.mark.parametrize(
    ("fields", "is_context"),
    [
        ({"documents": [{"text": HIDDEN}]}, True),
        ({"retrieved_context": HIDDEN}, True),
        ({"history": [["Which port?", HIDDEN]]}, True),
        ({"truncated": True}, True),
        ({"prompt": "Which one?"}, False),
        ({"judge_prompt": HIDDEN, "user_instructions": HIDDEN, "explanation": HIDDEN}, False),
    ],
)
def test_field_beside_messages(fields, is_context):
    cause = get_gap_cause({"messages": [user("Which one?"), reply("A")]} | fields)
    assert cause == (f"unknown field '{next(iter(fields))}'" if is_context else "")


def build_call(response=None, **request):
    response = response or {"choices": [{"message": reply("A"), "finish_reason": "stop"}]}
    return {"request": {"messages": [user("Q")]} | request, "response": response}


def test_stored_prompt_and_unknown_reply_shape_are_gaps():
    assert get_gap_cause(build_call(prompt={"id": "pmpt_1"})) == "unknown field 'prompt'"
    assert get_gap_cause(build_call(cachedContent="cachedContents/1")) == "unknown field 'cachedContent'"
    observation = {"id": "1", "traceId": "t", "type": "GENERATION", "input": [user("Q")]}
    for output in ('{"answer": "A", "usage_v2": {"n": 1}}', 'data: {"choices": []}', "ModelResponse(id='1')", {"a": 1}):
        assert get_gap_cause(observation | {"output": output}).startswith("an unknown reply shape")
    assert parse_texts([observation | {"output": '{"answer": "A"}'}]) == [["Q", '{"answer": "A"}*']]


@pytest.mark.parametrize("mark", ["... (litellm_truncated skipped 9 chars. x) ...", "...truncated by litellm, this"])
def test_truncation_mark_in_text_or_arguments_skips_call(mark):
    for message in (reply(f"A{mark}"), reply("", a=f"ls{mark}")):
        assert get_skip_reasons([build_call({"choices": [{"message": message}]})]) == [
            "calls whose text the logger truncated"
        ]


def build_span(attributes, **fields):
    return {"trace_id": "t", "span_id": "1", "attributes": attributes} | fields


def test_span_with_dropped_attributes_is_skipped():
    (envelope,) = logs.openinference("s", [user("Q"), reply("A")])
    envelope["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["droppedAttributesCount"] = 4
    assert get_skip_reasons([envelope]) == ["spans that lost messages to a limit on their attributes"]


def test_span_choices_are_not_joined_and_roles_are_not_guessed():
    def build_messages(*texts):
        return json.dumps([{"parts": [{"type": "text", "content": text}]} for text in texts])

    attributes = {"gen_ai.input.messages": build_messages("Q"), "gen_ai.output.messages": build_messages("A", "B")}
    assert parse_texts([build_span(attributes | {"gen_ai.request.choice.count": 2})]) == [["Q", "A*"]]
    assert get_gap_cause(build_span(attributes)) == "several output messages that may be separate choices"
    attributes = {"gen_ai.input.messages": build_messages("Q", "A", "R"), "gen_ai.output.messages": build_messages("B")}
    assert get_gap_cause(build_span(attributes)) == "a message without a role"
