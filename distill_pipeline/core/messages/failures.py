"""The one rule for a failed step. It applies to every log format and to recorded calls."""

import re
from typing import Any

import msgspec
from stringzilla import contains

from distill_pipeline.core.images.references import split_leading_references
from distill_pipeline.core.messages.trajectory import MEDIA_PREFIX, Message, Text, ToolResult

# Part of the message that smolagents sends to the model after a failed step.
STEP_ERROR = "take care not to repeat previous errors"

_NONZERO = r"-?[1-9]\d*"
# "Error rate: 3%" does not match. Python's repr of a dict is no JSON, so it is matched here.
_ERROR_WORDS = (
    r"\s*+(?:(?i:error)(?:\s*[:\n]|$| (?:executing|calling|in|while|invoking|occurred)\b)"
    r"|[\w.]++(?:(?<=\wError)|(?<=\wException))[:(]"
    r"|Traceback \(most recent|\{\s*[\"']error[\"']\s*:\s*(?:true|True|\{\s*[\"']|[\"'][^\"']))"
)
# What agents write at the start of an observation. These count even if the log has an error flag that is false.
# Each alternative begins with a literal, which lets `re` reject it by its first character.
_CODEX_STATUS = rf"Process exited with code {_NONZERO}|Exit code: {_NONZERO}|aborted by user"
_HOOK_ERROR = r"(?::\S+)? hook (?:blocking error|stopped continuation)"
_FAILURE_PREFIXES = {
    "Codex": [
        rf"{_CODEX_STATUS}|Chunk ID: .*\nWall time: .*\n(?:{_CODEX_STATUS})|Wall time: .*\n(?:{_CODEX_STATUS})",
        r"Script (?:failed|terminated)\n|command (?:timed out after|aborted by user)|patch rejected|rejected by user",
        r"apply_patch verification failed|exec_command failed|exec command rejected|write_stdin failed",
        r"failed to parse function|unsupported (?:custom tool )?call",
        r"Command blocked by \w+ hook|Tool call blocked by \w+ hook",
    ],
    "Claude Code": [
        rf"Exit code {_NONZERO}|<tool_use_error>|The user doesn't want to (?:proceed|take)",
        rf"<system-reminder>\n\w+{_HOOK_ERROR}|P(?:re|ost)ToolUse{_HOOK_ERROR}",
    ],
    "mini-swe-agent": [
        rf"<returncode>{_NONZERO}|<exception>|\{{\s*\"returncode\": {_NONZERO}",
        r"Commands? not executed\. The user rejected|The last command <command>",
    ],
    "SWE-agent and OpenHands": [
        r"Your proposed edit has introduced new syntax|Your edit was not applied|No replacement was performed",
        r"Your bash command contained syntax errors|The command '[^\n]*' was cancelled",
    ],
    "Cline": [rf"Command failed with exit code {_NONZERO}|The (?:user denied this operation|tool execution failed)"],
}
_FAILURE_PREFIX = re.compile("|".join(pattern for group in _FAILURE_PREFIXES.values() for pattern in group))
_FAILURE_PREFIX_OR_ERROR = re.compile(f"{_FAILURE_PREFIX.pattern}|{_ERROR_WORDS}")
# pi, OpenHands and Gemini CLI put the exit code after the output.
_FAILURE_SUFFIX = re.compile(
    rf"\n(?:Command exited with code {_NONZERO}\Z|Exit Code: {_NONZERO}\n"
    rf"|\[(?:Command finished|The command completed) with exit code [1-9])"
)
_SUFFIX_CHARS = 160
# Agents without native tool calls return a result in a user turn, under one of these headers.
_OBSERVATION_HEADER = re.compile(
    r"(?:(?i:observation):|<tool_response>|EXECUTION RESULT of \[\w+\]:|\[\w+(?: for .*?)?\] Result:)\s*", re.DOTALL
)
# The agent could not parse the reply, or the user interrupted it.
_INVALID_REPLY = re.compile(
    r"Previous response had parsing errors|Please always provide EXACTLY ONE action|(?:Format|Tool call) error:\n"
    r"|Your output (?:was not formatted correctly|could not be parsed)|\[ERROR\] You did not use a tool"
    r"|\[Request interrupted by user|<turn_aborted>|Validation feedback:\n"
)
# mini-swe-agent gives this placeholder, with exit code -1, to the command that submits. It also gives it to one that
# the user rejected, and then says so in a user turn.
_SUBMISSION_RESULT = re.compile(
    r'(?:<exception>|\{\s*"returncode": -1,\s*"output": "",[^:]*: ")action was not executed'
)
_SCRIPT_HEADER = "Script completed\n"  # Codex's code mode: each command of the script prints one JSON line


class _StatusFields(msgspec.Struct, gc=False):
    """The fields of a JSON result that report a failure."""

    exit_code: Any = None
    exitCode: Any = None
    returncode: Any = None
    return_code: Any = None
    is_error: Any = None
    isError: Any = None
    success: Any = None
    error: Any = None
    metadata: Any = None


_decode_status = msgspec.json.Decoder(_StatusFields).decode


def detect_step_failure(feedback: list[Message]) -> bool:
    """Return whether the `feedback` to a reply, its results and user turns, reports a failure."""
    for message in feedback:
        for part in message.parts:
            if part.is_error if type(part) is ToolResult else type(part) is Text and _is_failed_observation(part.text):
                return True
    return False


def detect_invalid_reply(feedback: list[Message]) -> bool:
    """Return whether `feedback` opens by saying that the reply was unparsable or interrupted."""
    parts = feedback[0].parts if feedback else None
    return bool(parts and isinstance(parts[0], (Text, ToolResult)) and _INVALID_REPLY.match(parts[0].text))


def is_failed_result(text: str, error_flag: Any = None) -> bool:
    """Return whether a tool result reports a failure. A false `error_flag` overrules only the word "error"."""
    if text.startswith(MEDIA_PREFIX):  # a screenshot may precede the text
        text = split_leading_references(text)[1]
    if error_flag or (_FAILURE_PREFIX_OR_ERROR if error_flag is None else _FAILURE_PREFIX).match(text):
        return not _SUBMISSION_RESULT.match(text)
    if "ode" in (tail := text[-_SUFFIX_CHARS:]) and _FAILURE_SUFFIX.search(tail):  # "code" or "Code"
        return True
    if not text.startswith(("{", _SCRIPT_HEADER)):
        return False
    if text[0] == "{":
        return _has_failed_json(text, error_flag is None)
    return any(_has_failed_json(line, False) for line in text.split("\n") if line.startswith("{"))


def has_failed_status(fields: Any) -> bool:
    """Return whether the metadata `fields` that a log keeps beside a result hold an exit code or an error flag."""
    if not isinstance(fields, dict):
        return False
    codes = map(fields.get, ("exit_code", "exitCode", "returncode", "return_code", "exit"))
    flags = map(fields.get, ("is_error", "isError", "tool_result_is_error"))
    return any(code and re.fullmatch(_NONZERO, str(code)) for code in codes) or any(flag is True for flag in flags)


def _has_failed_json(text: str, counts_error_field: bool) -> bool:
    try:
        status = _decode_status(text)
    except ValueError, RecursionError:
        return False
    if counts_error_field and (status.success is False or (status.error and type(status.error) in (str, dict, bool))):
        return True
    return has_failed_status(msgspec.structs.asdict(status)) or has_failed_status(status.metadata)


def _is_failed_observation(text: str) -> bool:
    if text.startswith(MEDIA_PREFIX):
        text = split_leading_references(text)[1]
    if header := _OBSERVATION_HEADER.match(text):
        return is_failed_result(text[header.end() :]) or contains(text, STEP_ERROR)
    return bool(_FAILURE_PREFIX.match(text) and not _SUBMISSION_RESULT.match(text)) or contains(text, STEP_ERROR)
