"""What an attempt or a grade was observed to depend on, and which state it wrote or read.

A dependency maps "kind:name" to a digest. Any process can evaluate the kinds in `compute_input_digest`. The other
kinds name functions and variables, so only a worker that has imported the agent file can evaluate them.
"""

import ast
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import msgspec

from distill_pipeline.core import identity
from distill_pipeline.core.text import compute_file_digest

Dependencies = dict[str, str]
FileSignature = tuple[int, int, int] | None

SETTINGS_KEY = "settings"
MAX_HASHED_BYTES = 64 << 20  # a larger file is identified by its signature

# State labels, besides "file:PATH", "global:MODULE:NAME" and "library:PACKAGE". A grade needs the state of its attempt
# if a label that the grader reads is among those that the attempt wrote.
ENVIRONMENT = "environment"  # context.environment and context.work_directory
OPAQUE = "opaque"  # an object whose changes cannot be observed, such as a connection or a cached function
EXTERNAL = "external"  # a service or another process
ANY_VARIABLE = "any-variable"  # read with each global variable; written by an attempt that was not observed
ANY_FILE = "any-file"  # read with each file; written by a subprocess
SOME_FILE = "some-file"  # read by a subprocess; written with each file


def encode_dependencies(dependencies: Dependencies) -> str:
    """Return one string, which is faster to load and to look up than a dict for each of many attempts."""
    return msgspec.json.encode(dependencies, order="sorted").decode()


def decode_dependencies(encoded: str) -> Dependencies:
    return msgspec.json.decode(encoded or "{}", type=Dependencies)


def compute_input_digest(key: str, variables: Mapping[str, str]) -> str | None:
    """Return the current digest of `key` under the environment `variables`, or None if only a worker knows it."""
    kind, _, name = key.partition(":")
    if kind == "env":
        return identity.compute_short_hash(variables.get(name))
    if kind not in ("module", "file", "import-file", "listing"):
        return None
    path = Path(name)
    try:
        if kind == "listing":
            return identity.compute_short_hash(sorted({child.name for child in path.iterdir()} - {"__pycache__"}))
        if kind == "module":
            return identity.compute_syntax_hash(ast.parse(path.read_bytes()))
        if not path.is_file():
            return "directory" if path.is_dir() else "missing"
        return _compute_content_digest(path.absolute(), get_file_signature(name))
    except OSError, SyntaxError, ValueError:
        return "unreadable"


def get_file_signature(path: str) -> FileSignature:
    """Return the inode, size and modification time of `path`, or None if it does not exist."""
    try:
        status = Path(path).stat()
    except OSError, ValueError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(maxsize=4096)
def _compute_content_digest(path: Path, signature: FileSignature) -> str:
    if signature and signature[1] > MAX_HASHED_BYTES:
        return identity.compute_short_hash(signature[1:])
    return compute_file_digest(path)[:16]
