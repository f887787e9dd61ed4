"""Join a request and its response that a log stores separately, as Batch files and LangSmith's SDK do."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from distill_pipeline.ingest.linking.fingerprints import CallFingerprint

_WITHOUT_REPLY = "requests whose reply is not among the source's files"
_WITHOUT_REQUEST = "replies whose request is not among the source's files"
_AMBIGUOUS = "replies whose id several requests share (give each batch a directory of its own)"


def pair_requests(calls: list[CallFingerprint], skipped: Counter[str]) -> Iterator[CallFingerprint]:
    """Yield the complete calls, and count the others in `skipped`. A request in the response's directory wins."""
    requests: dict[object, dict[int, CallFingerprint]] = defaultdict(dict)
    for request in calls:
        if not request.reply_keys:
            requests[request.pair_id][request.prompt.key] = request
            requests[request.pair_id, request.directory_key][request.prompt.key] = request
    answered = set()
    for call in calls:
        if call.reply_keys and call.prompt.key:
            yield call
        elif call.reply_keys:
            candidates = requests.get((call.pair_id, call.directory_key)) or requests.get(call.pair_id) or {}
            answered |= {(call.pair_id, key) for key in candidates}
            if len(candidates) == 1:
                (request,) = candidates.values()
                numbers, time = request.numbers + call.numbers, request.time or call.time
                yield msgspec.structs.replace(call, numbers=numbers, time=time, prompt=request.prompt)
            else:
                skipped[_AMBIGUOUS if candidates else _WITHOUT_REQUEST] += 1
    requested = {(call.pair_id, call.prompt.key) for call in calls if not call.reply_keys}
    skipped[_WITHOUT_REPLY] += len(requested - answered)
