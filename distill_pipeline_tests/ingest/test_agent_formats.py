"""What is particular to the logs of coding agents and agent frameworks."""

import json
from pathlib import Path

import pytest

from distill_pipeline.core.messages.targets import find_first_gap
from distill_pipeline_tests.support import agent_logs, logs
from distill_pipeline_tests.support.logs import reply, result, user
from distill_pipeline_tests.support.parsing import get_skip_reasons, parse_records, parse_texts, parse_trajectories

SYSTEM = {"role": "system", "content": "Be brief."}
LISTING = [user("List."), reply("I look.", a="ls"), result("a", "x.py"), reply("One file.")]
LISTING_TEXTS = ["List.", "I look.*", "x.py", "One file.*"]


def get_tool_names(trajectory):
    return [tool["function"]["name"] for tool in trajectory.tools]


@pytest.mark.parametrize("write", [write for write in agent_logs.ALL if write is not agent_logs.opencode])
def test_system_prompt_calls_and_results_are_read(write):
    (trajectory,) = parse_trajectories(write("s", [SYSTEM, *LISTING]))
    assert parse_texts(write("s", [SYSTEM, *LISTING])) == [["Be brief.", *LISTING_TEXTS]]
    (call,), (answer,) = trajectory.messages[2].tool_calls, trajectory.messages[3].parts
    assert (call.name, call.arguments, call.id) == ("shell", {"command": "ls"}, answer.call_id)


def insert_claude_line(lines, index, **fields):
    """Insert a line into the tree, before `lines[index]`."""
    line = {"uuid": f"new{len(lines)}", "parentUuid": lines[index]["parentUuid"], "sessionId": "s"} | fields
    lines[index]["parentUuid"] = line["uuid"]
    lines.insert(index, line)


def test_claude_code_attachments_are_context_and_snapshot_gives_prompt():
    lines = logs.claude_code("s", LISTING)
    hook = {"type": "hook_blocking_error", "blockingError": {"blockingError": "E501"}}
    insert_claude_line(lines, 4, type="attachment", attachment=hook, rendered=[{"content": "Fix E501"}])
    snapshot = {"type": "prompt_snapshot", "systemPrompt": ["A", "B"], "tools": [{"name": "shell"}]}
    insert_claude_line(lines, 1, type="attachment", attachment=snapshot)
    insert_claude_line(lines, 1, type="attachment", attachment={"type": "skill_listing", "content": "- pdf"})
    insert_claude_line(lines, 1, type="attachment", attachment={"type": "hook_cancelled", "command": "make lint"})
    first_turn = "List.\n<system-reminder>\n- pdf\n</system-reminder>"
    assert parse_texts(lines) == [["A\n\nB", first_turn, "I look.", "x.py", "Fix E501", "One file.*"]]
    assert get_tool_names(parse_trajectories(lines)[0]) == ["shell"]


QUEUED = {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "In German."}}
REMOVED = {"type": "queue-operation", "operation": "remove"}
ABSORBED = REMOVED | {"content": "In German.", "reason": "absorbed_mid_turn"}


@pytest.mark.parametrize(
    ("inserted", "ending"),
    [
        ([QUEUED], ["In German.", "One file.*"]),
        ([ABSORBED], ["In German.", "One file.*"]),
        ([ABSORBED, QUEUED], ["In German.", "One file.*"]),
        ([REMOVED], ["", "One file."]),
        ([{"type": "latch", "state": "open"}, {"type": "ai-title", "aiTitle": "List the files"}], ["One file.*"]),
        ([{"type": "content-replacement", "replacements": [{"id": "a", "text": "See the file"}]}], ["", "One file."]),
    ],
)
def test_claude_code_lines_outside_tree(inserted, ending):
    lines = logs.claude_code("s", LISTING)
    assert parse_texts([*lines[:-1], *inserted, lines[-1]]) == [[*LISTING_TEXTS[:3], *ending]]


def test_claude_code_aborted_reply_is_context():
    lines = logs.claude_code("s", [user("A"), reply("Half"), user("Stop"), reply("B")])
    lines[1]["isAbortedMidStream"] = True
    assert parse_texts(lines) == [["A", "Half", "Stop", "B*"]]


def build_codex_item(**payload):
    return {"type": "response_item", "payload": payload}


def test_codex_namespaces_agent_messages_and_repeated_instructions():
    namespace = {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "find", "parameters": {}}]}
    default = {"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}
    lines = [
        *logs.codex("s", [SYSTEM], dynamic_tools=[namespace]),
        build_codex_item(type="additional_tools", role="developer", tools=[default]),
        build_codex_item(type="message", role="developer", content="Be brief."),
        build_codex_item(type="agent_message", author="/lead", content=[{"type": "input_text", "text": "Find Ann."}]),
        build_codex_item(type="function_call", call_id="a", namespace="crm", name="find", arguments="{}"),
    ]
    (trajectory,) = parse_trajectories(lines)
    assert parse_texts(lines) == [["Be brief.", "Find Ann.", "*"]]
    assert get_tool_names(trajectory) == [trajectory.messages[-1].tool_calls[0].name, "exec"] == ["crm__find", "exec"]


@pytest.mark.parametrize(
    ("items", "texts", "cause"),
    [
        (
            [
                {"type": "program", "call_id": "p", "code": "text(await tools.stock())"},
                {"type": "function_call", "call_id": "f", "name": "stock", "caller": {"type": "program"}},
                {"type": "function_call_output", "call_id": "f", "output": "[3, 4]"},
                {"type": "program_output", "call_id": "p", "result": "7"},
            ],
            ["*", "7", "A*"],
            "",
        ),
        (
            [
                {"type": "apply_patch_call", "call_id": "p", "operation": {"type": "delete_file", "path": "x"}},
                {"type": "apply_patch_call_output", "call_id": "p", "status": "failed", "output": "No x"},
            ],
            ["", "No x", "A*"],
            "",
        ),
        (
            [
                {"type": "shell_call", "call_id": "p", "action": {"commands": ["lss"]}},
                {"type": "shell_call_output", "call_id": "p", "output": [{"outcome": {"exit_code": 127}}]},
            ],
            ["", '[{"outcome": {"exit_code": 127}}]', "A*"],
            "",
        ),
        ([{"type": "file_search_call", "id": "p", "queries": ["x"], "results": ["y"]}], ["*", '["y"]', "A*"], ""),
        (
            [{"type": "web_search_call", "id": "p", "action": {"query": "x"}}],
            ["A"],
            "a 'web_search_call' item without its result",
        ),
    ],
)
def test_responses_built_in_calls(items, texts, cause):
    output = [*items, {"type": "message", "role": "assistant", "content": "A"}]
    records = [{"responses_create_params": {"input": "Q"}, "response": {"output": output}}]
    (trajectory,) = parse_trajectories(records)
    assert (parse_texts(records), find_first_gap(trajectory.messages)[1]) == ([["Q", *texts]], cause)
    assert trajectory.messages[1].tool_calls[0].arguments


def test_billing_header_does_not_split_conversation():
    records = logs.anthropic_pairs("s", [SYSTEM, *LISTING])
    for index, record in enumerate(records):
        record["request"]["body"]["system"].insert(0, {"type": "text", "text": f"x-anthropic-billing-header: {index}"})
    assert parse_texts(records) == [["Be brief.", *LISTING_TEXTS]]


def test_atif_sidechains_step_rewards_and_rewritten_replies():
    (trajectory,), (sidechain,) = logs.atif("s", LISTING), logs.atif("s", [user("Help."), reply("Ok.")])
    trajectory["steps"][2:2] = [
        step | {"extra": {"is_sidechain": True, "agent_id": "x"}} for step in sidechain["steps"]
    ]
    assert parse_texts([trajectory]) == [LISTING_TEXTS, ["Help.", "Ok.*"]]
    Path("trial").mkdir()
    Path("trial/result.json").write_text(json.dumps({"task_name": "t", "verifier_result": {"rewards": {"reward": 1}}}))
    metadata = parse_records([trajectory], "trial/steps/one/agent/trajectory.json")[0].metadata
    assert (metadata.task_id, metadata.outcome) == ("t/one", 1)
    trajectory["agent"]["name"] = "terminus-2"
    assert parse_texts([trajectory])[0] == ["List.", "I look.", "x.py", "One file."]


def test_inspect_reads_only_calls_of_agent():
    (log,) = logs.inspect_log("1", [user("Q"), reply("A")])
    log["samples"][0]["events"][0]["origin"] = "approval"
    assert parse_texts([log]) == [] and "not the agent" in get_skip_reasons([log])[0]


def test_pi_follows_current_branch_and_compaction():
    entries = agent_logs.pi("s", [SYSTEM, *LISTING, user("Oops"), reply("Reverted"), user("More"), reply("Next")])
    compaction = {"type": "compaction", "id": "c", "parentId": "s4", "summary": "S", "firstKeptEntryId": "s4"}
    entries[-2]["parentId"] = "c"
    entries.insert(-2, compaction | {"systemMessage": entries[1]["message"]})
    before, (system, summary, *after) = parse_texts(entries)
    assert (before, system, after) == (["Be brief.", *LISTING_TEXTS], "Be brief.", ["One file.", "More", "Next*"])
    assert summary.endswith("<summary>\nS\n</summary>")
    assert get_skip_reasons(entries) == ["replies that the user took back"]


def test_opencode_exit_code_and_revert():
    (export,) = agent_logs.opencode("s", [*LISTING, user("Oops"), reply("Reverted")])
    export["messages"][1]["parts"][-1]["state"]["metadata"]["exit"] = 2
    export["info"]["revert"] = {"messageID": "m3"}
    assert parse_texts([export]) == [["List.", "I look.", "x.py", "One file.*"]]


def test_swe_agent_shapes():
    demonstration = [user("Demo") | {"is_demo": True}, reply("Shown") | {"is_demo": True}]
    (record,) = agent_logs.swe_agent("s", [*demonstration, *LISTING, user("Go on"), reply("Exit due to cost limit")])
    expected = [["Demo", "Shown", *LISTING_TEXTS, "Go on", "Exit due to cost limit"]]
    assert parse_texts([record]) == parse_texts([{"attempts": [record]}]) == expected
    step = {"action": "ls", "observation": "x.py", "response": "ls"}
    assert parse_texts([{"trajectory": [step | {"query": [user("List.")]}]}]) == [["List.", "ls*"]]
    with pytest.raises(ValueError, match="without its prompts"):
        parse_records([{"trajectory": [step]}])
    turns = [{"role": "system", "system_prompt": "S", "text": None}, {"role": "user", "text": "Q"}]
    assert parse_texts([{"trajectory": [*turns, {"role": "ai", "text": "A", "mask": True}]}]) == [["S", "Q", "A*"]]


def test_mini_swe_agent_compaction_and_finish_reason():
    (record,) = agent_logs.mini_swe_agent("s", [SYSTEM, *LISTING[:3], user("Summary"), reply("Next")])
    record["messages"][4]["extra"] = {"compaction": {"replaced_messages": [2, 4]}}
    record["messages"][5]["extra"] = {"response": {"choices": [{"message": reply("Next"), "finish_reason": "length"}]}}
    assert parse_texts([record]) == [["Be brief.", *LISTING_TEXTS[:3]], ["Be brief.", "List.\nSummary", "Next*"]]
    assert parse_trajectories([record])[1].messages[-1].is_cut_off


def test_hermes_omits_rewound_messages():
    (session,) = agent_logs.hermes("s", [user("Oops"), reply("Reverted"), *LISTING])
    session["messages"][0]["active"] = session["messages"][1]["active"] = 0
    assert parse_texts([session]) == [LISTING_TEXTS]


def test_verifiers_reward_tools_and_examples():
    (record,) = agent_logs.verifiers("s", LISTING)
    record["prompt"][:0] = [user("Example"), reply("Given")]
    record["info"]["oai_tools"] = [{"function": {"name": "shell", "parameters": {"properties": {"other": None}}}}]
    (conversation,) = parse_records([record | {"reward": 1.0}])
    assert parse_texts([record]) == [["Example", "Given", *LISTING_TEXTS]]
    assert (conversation.metadata.outcome, conversation.trajectory.tools[0]["function"]["parameters"]) == (
        1,
        {"properties": {}},
    )


def test_llamafactory_array_of_results_is_split():
    messages = [user("Q"), reply("", a="one", b="two"), result(None, '["1", {"n": 2}]'), reply("A")]
    assert parse_texts(agent_logs.llamafactory("s", messages)) == [["Q", "*", "1", '{"n": 2}', "A*"]]


def test_pydantic_ai_instructions_and_retries():
    (record,) = agent_logs.pydantic_ai("s", LISTING)
    record["messages"][0]["instructions"] = record["messages"][2]["instructions"] = "Be brief."
    record["messages"][2]["parts"][0] |= {"part_kind": "retry-prompt", "tool_name": "shell"}
    (texts,) = parse_texts([record["messages"]])
    assert texts == ["Be brief.", "List.", "I look.", "x.py\n\nFix the errors and try again.", "One file.*"]


def test_claude_agent_sdk_blocks_are_joined():
    def build(name, time, **fields):
        return {"id": f"o{time}", "traceId": "t", "type": "SPAN", "name": name, "startTime": time} | fields

    call = {"type": "tool_use", "id": "a", "name": "shell", "input": {"command": "ls"}}
    blocks = [(2, "I look."), (3, [call]), (5, "One file.")]
    children = [build("claude.assistant.turn", time, output=reply(content)) for time, content in blocks]
    children.append(build("shell", 4, input={"input": call["input"]}, output={"content": "x.py"}))
    query = build("claude.conversation", 1, input={"prompt": "List.", "system": "Be brief."})
    observations = [query, *(child | {"parentObservationId": "o1"} for child in children)]
    assert parse_texts([{"observations": observations}]) == [["Be brief.", *LISTING_TEXTS]]
    assert "*" not in str(parse_texts([{"observations": observations[:-1]}]))  # the result is missing
