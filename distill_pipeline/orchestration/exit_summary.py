"""Print the cause of a failed command-line run as its last lines, after Dagster's stack trace."""

import atexit
import sys

_messages: dict[str, None] = {}


def is_single_run_process() -> bool:
    return not {"materialize", "execute", "launch"}.isdisjoint(sys.argv[1:3])


def register_exit_message(message: str) -> None:
    """Print `message`, which must be redacted, when the process exits."""
    if not is_single_run_process():  # the UI shows it, and its process keeps running
        return
    if not _messages:
        atexit.register(lambda: print("\nThe run failed.", *_messages, sep="\n", file=sys.stderr))
    _messages[message] = None
