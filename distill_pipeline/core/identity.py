"""Every hash that is stored. Each is defined on content, and test_identity.py pins its value."""

import ast
import hashlib
import re
import string
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from xxhash import xxh3_64_intdigest as hash64

from distill_pipeline.core.text import compute_digest

# Stands for the content hash in a key of memory/outcomes.parquet, if that hash is not known.
ANY_CONTENT = "*"
# The `teacher_version` of the students of all rounds, whose attempts at a task are thus counted together.
ROUND_STUDENT_VERSION = "round-student"
# A pattern that begins with the @ is thirty times faster than one that begins with the mailbox. The text may be
# JSON, where the n of an escaped line break before a decorator is no mailbox. The last label of a domain has
# letters only, so pkg@1.2.3 is no address.
_AT_DOMAIN = re.compile(rb"@(?<=[\w.+-]@)(?<!\\[ntr]@)(?:[\w-]+\.)+[A-Za-z]{2,}\b(?!\()[\w.-]*")
_MAILBOX_CHARS = f"{string.ascii_letters}{string.digits}_.+-".encode()


def compute_task_hash(text: str) -> int:
    """Hash a task's `text` alike however it was recorded, so that it stays in its split."""
    return compute_text_hashes(text.encode().removeprefix(b"New task:\n").strip().lower())[0]


def compute_text_hashes(text: bytes) -> tuple[int, int]:
    """Return the hash of `text` without its e-mail addresses, and its hash with them, or 0 if it has none."""
    if text.find(b"@") < 0 or len(pieces := _AT_DOMAIN.split(text)) == 1:
        return hash64(text), 0
    without_addresses = b"@".join([*(piece.rstrip(_MAILBOX_CHARS) for piece in pieces[:-1]), pieces[-1]])
    return hash64(without_addresses), hash64(text)


def compute_reasoning_hash(reasoning: str) -> int:
    return hash64(reasoning.encode()) if reasoning else 0


def compute_image_hash(data: bytes) -> str:
    """Return the id of an image. The hash is cryptographic, so that no image can be made to replace another."""
    return hashlib.sha256(data).hexdigest()


def compute_conversation_id(task_id: str, *hashes: int) -> str:
    """Return the run_id of a conversation whose file gives it none. It depends on neither the path nor the line."""
    return compute_digest([task_id, *hashes])[:16]


def format_content_id(text_hash: int, address_hash: int, reasoning_hash: int) -> str:
    """Return the id that a review is bound to. The hashes stay separate, since settings decide which of them count."""
    return f"{text_hash:016x}{address_hash:016x}{reasoning_hash:016x}"


def parse_content_id(content_id: str) -> tuple[int, ...]:
    return tuple(int(content_id[start : start + 16], 16) for start in (0, 16, 32))


def is_in_validation_split(text_key: str, share: float) -> bool:
    return hash64(text_key.encode()) < share * 2**64


def compute_short_hash(*values: Any) -> str:
    return compute_digest(values)[:16]


def compute_task_key(prompt: str, files: Iterable[tuple[str, str]] = ()) -> str:
    """What every agent gets of a task: the prompt, and an article's files by name and hash. Not the id."""
    return compute_digest([prompt, sorted(files)])[:24]


def compute_run_id(task_key: str, twin: int, teacher_version: str, is_recorded: bool, number: int) -> str:
    """Known before the attempt starts, so that a killed one is found again. `twin` tells equal prompts apart."""
    return compute_digest([task_key, twin, teacher_version, is_recorded, number])[:20]


def compute_grading_key(grader_version: str, task_id: str, expected: str, fields: Mapping[str, str]) -> str:
    return compute_short_hash(grader_version, task_id, expected, sorted(fields.items()))


def compute_version(**parts: Any) -> str:
    """Of an agent, a grader or a teacher. An unset part does not count, so a new setting changes no version."""
    return compute_digest(_sort_keys({name: part for name, part in parts.items() if part not in (None, {}, [])}))[:12]


def compute_syntax_hash(node: ast.AST) -> str:
    """Of Python code, whatever its comments, layout and quotes, and whichever Python parsed it."""
    return compute_short_hash(_serialize_syntax(node))


@cache
def compute_code_version() -> str:
    """Hash every file of the package. Caches are keyed on it, so that no code change leaves one stale."""
    hasher = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[1].rglob("*.*")):
        if "__pycache__" not in path.parts and path.is_file():
            hasher.update(path.read_bytes())
    return hasher.hexdigest()


def _serialize_syntax(node: Any) -> Any:
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        # Newer Pythons add fields, which are empty in code that older ones can parse.
        fields = sorted((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
        return [type(node).__name__, *([name, _serialize_syntax(value)] for name, value in fields)]
    return [_serialize_syntax(item) for item in node] if isinstance(node, list) else node


def _sort_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _sort_keys(value[key]) for key in sorted(value, key=str)}
    return [_sort_keys(item) for item in value] if isinstance(value, list | tuple) else value
