"""Link calls into conversations. A log repeats the history in every call, yet each reply is a target only once.

`fingerprints` reduces a call to hashes, `linker` joins those into threads without their text, and `assembly` builds
the conversation of a thread. Recorded runs and other tools' logs take the same three steps.
"""

from collections import Counter
from collections.abc import Iterator

from distill_pipeline.core.messages.trajectory import Message
from distill_pipeline.ingest.linking.assembly import assemble_conversation
from distill_pipeline.ingest.linking.fingerprints import compute_fingerprint
from distill_pipeline.ingest.linking.linker import CallThread, ThreadStep, link_calls
from distill_pipeline.ingest.parse_results import Conversation, LoggedCall, SkippedItems


def build_conversations(calls: list[LoggedCall]) -> Iterator[Conversation | SkippedItems]:
    """Link and assemble `calls` that are in memory together."""
    threads, skipped = find_threads(calls)
    for thread in threads:
        yield assemble_conversation(thread.steps, calls)
    yield from (SkippedItems(reason, count) for reason, count in skipped.items())


def find_threads(calls: list[LoggedCall]) -> tuple[list[CallThread], Counter[str] | dict[str, int]]:
    """Return the threads of `calls`, and the number of calls that are in none, by reason."""
    if steps := _find_single_chain(calls):
        return [CallThread(steps, 0, [])], {}
    message_keys: dict[int, int] = {}
    return link_calls([compute_fingerprint(call, number, message_keys) for number, call in enumerate(calls)])


def _find_single_chain(calls: list[LoggedCall]) -> list[ThreadStep] | None:
    """Return what `link_calls` would for the commonest run, without hashing: each step follows the one before."""
    steps: list[ThreadStep] = []
    previous: list[Message] = []
    for number, call in enumerate(calls):
        prompt, length = call.prompt or [], len(previous)
        if not call.is_sequential:
            return None
        if number and not (
            len(prompt) > length + 1 and prompt[length].role == "assistant" and prompt[:2] == previous[:2]
        ):
            return None
        steps.append(ThreadStep([number], number and length + 1, False))
        previous = prompt
    return steps
