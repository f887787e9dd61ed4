"""The rules for a failed step and for a cut-off reply, which every format shares."""

import json

import pytest

from distill_pipeline.core.messages.failures import is_failed_result
from distill_pipeline_tests.support import agent_logs, logs
from distill_pipeline_tests.support.logs import reply, result, user
from distill_pipeline_tests.support.parsing import parse_texts, parse_trajectories

EXIT_CODE_TEMPLATES = [
    "Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code CODE\nOutput:\n",
    "Exit code: CODE\nWall time: 0 seconds",
    'Script completed\nWall time 0.1 seconds\nOutput:\n\n{"exit_code":0}\n{"chunk_id":"1","exit_code":CODE}',
    '{"output": "x", "metadata": {"exit_code": CODE, "duration_seconds": 0.1}}',
    '{"output": "x", "exit_code": CODE, "error": null}',
    '{"stdout": "x", "exitCode": "CODE"}',
    "Exit code CODE\nnot found",
    "<returncode>CODE</returncode>\n<output>\n</output>",
    '{\n  "returncode": CODE,\n  "output": ""\n}',
    "not found\n\nCommand exited with code CODE",
    "not found\n[The command completed with exit code CODE.]\n[Current working directory: /w]",
]


@pytest.mark.parametrize("template", EXIT_CODE_TEMPLATES)
def test_only_nonzero_exit_code_fails(template):
    codes = [code for code in ("0", "1", "127") if is_failed_result(template.replace("CODE", code), False)]
    assert codes == ["1", "127"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Script failed\nWall time 0.1 seconds", True),
        ("exec command rejected by user", True),
        ("Wall time: 3.0 seconds\naborted by user", True),
        ("unsupported call: made_up", True),
        ("Command blocked by PreToolUse hook: no", True),
        ("The user doesn't want to proceed with this tool use.", True),
        ("Your proposed edit has introduced new syntax error(s).", True),
        ('{"success": false, "reason": "no stock"}', True),
        ('{"items": [], "error": "denied"}', True),
        ('{"error": 0.03, "jobs": [{"exit_code": 1}]}', False),
        ("Process exited with code 0\nOutput:\nProcess exited with code 1\nand so on", False),
        ('{"returncode": -1, "output": "", "exception_info": "action was not executed"}', False),
        ('{"returncode": -1, "output": "", "exception_info": "timed out"}', True),
        ("main.py:3: print('rejected by user')", False),
    ],
)
def test_refusals_and_error_fields(text, expected):
    assert is_failed_result(text) == expected


@pytest.mark.parametrize("write", [*logs.ALL, *agent_logs.ALL])
def test_exit_code_fails_step_in_every_format(write):
    messages = [user("Q"), reply("A", a="lss"), result("a", "Exit code 127\nnot found"), reply("B")]
    assert parse_texts(write("s", messages)) == [["Q", "A", "Exit code 127\nnot found", "B*"]]


@pytest.mark.parametrize(
    ("feedback", "has_failed", "is_masked"),
    [
        ("<returncode>1</returncode>", True, False),
        ("[execute_command for 'a\nb'] Result:\nCommand failed with exit code 1.", True, False),
        ("<tool_response>\nError: no such part\n</tool_response>", True, False),
        ("Previous response had parsing errors:\nERROR", True, True),
        ("[Request interrupted by user]", True, True),
        ("Error: I get this when I start my laptop. Why?", False, False),
    ],
)
def test_feedback_in_user_turn(feedback, has_failed, is_masked):
    (trajectory,) = parse_trajectories([{"messages": [user("Q"), reply("A"), user(feedback), reply("B")]}])
    assert (trajectory.messages[1].has_failed, trajectory.messages[1].is_masked) == (has_failed, is_masked)


@pytest.mark.parametrize(
    ("fields", "is_cut_off"),
    [
        ({"metadata": {"finish_reason": "length"}}, True),
        ({"modelParameters": {"max_tokens": 5}, "usageDetails": {"output": 5}}, True),
        ({"modelParameters": {"max_tokens": 5}, "usageDetails": {"output": 4}}, False),
        ({"output": {"type": "message", "role": "assistant", "status": "incomplete", "content": "A"}}, True),
        ({"output": json.dumps({"content": {"parts": [{"text": "A"}]}, "finish_reason": "MAX_TOKENS"})}, True),
        ({"output": {"type": "function_call", "call_id": "c", "name": "f", "status": "incomplete"}}, True),
    ],
)
def test_cut_off_reply(fields, is_cut_off):
    observation = {"id": "1", "traceId": "t", "type": "GENERATION", "input": [user("Q")], "output": reply("A")}
    (trajectory,) = parse_trajectories([observation | fields])
    assert trajectory.messages[-1].is_cut_off == is_cut_off
