"""Find which call continues which. The order of the calls and of their files does not change the result."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable

import msgspec

from distill_pipeline.ingest.linking.fingerprints import CallFingerprint
from distill_pipeline.ingest.linking.pairing import pair_requests
from distill_pipeline.ingest.parse_results import WITHOUT_HISTORY

DUPLICATED = "calls that were logged twice"
RETRIED = "replies that no later call continues, to a prompt that was sent again"
MAX_CLOCK_GAP_SECONDS = 120  # between two logs of one call, which may give its start and its end


class ThreadStep(msgspec.Struct, array_like=True, gc=False):
    numbers: list[int]  # of its call, or of its request and its response
    start: int  # the index of the prompt's first message that no earlier step holds
    is_masked: bool  # the conversation forked after it, and another branch has it as a target
    follows_error: bool = False  # the message before `start` is the previous prompt's last, with an error appended


class CallThread(msgspec.Struct, gc=False):
    steps: list[ThreadStep]
    key: int  # of its first unmasked call, so it stays the same while the thread grows
    family: list[int]  # threads that share one of these are branches or trimmed copies of one conversation


class _CallNode(msgspec.Struct, eq=False):
    call: CallFingerprint
    key: int
    parent: _CallNode | None = None
    start: int = 0
    follows_error: bool = False
    is_continued: bool = False
    children: list[_CallNode] = []


def link_calls(calls: list[CallFingerprint]) -> tuple[list[CallThread], Counter[str]]:
    """Return the threads, and the number of calls that are in none, by reason."""
    skipped: Counter[str] = Counter()
    nodes = [_CallNode(call, call.compute_end_key()) for call in pair_requests(calls, skipped)]
    nodes.sort(key=lambda node: (node.call.time, node.key, node.call.response_id, node.call.trace_id))
    distinct = _remove_other_instruments(_remove_duplicates(nodes))
    _assign_parents(distinct)
    rooted = _keep_complete_histories(distinct)
    retries = _find_retries(rooted)
    skipped.update(
        {DUPLICATED: len(nodes) - len(distinct), WITHOUT_HISTORY: len(distinct) - len(rooted), RETRIED: len(retries)}
    )
    for node in rooted:
        node.children = [child for child in node.children if child not in retries]
    quoted = {node.call.prompt.quoted_reply_key for node in rooted if not node.parent} - {0}
    return [_build_thread(node, quoted) for node in rooted if not node.children and node not in retries], +skipped


def _remove_duplicates(nodes: list[_CallNode]) -> list[_CallNode]:
    """Of nested spans keep the inner one, which is nearer to the wire. Of copies keep the most complete."""
    wrappers = {(node.call.trace_id, node.call.parent_span_id) for node in nodes if node.call.parent_span_id}
    seen: set[Hashable] = set()
    kept: set[_CallNode] = set()
    for node in sorted(nodes, key=lambda node: (not node.call.response_id, not node.call.prompt.tools_key)):
        call = node.call
        in_trace = (node.key, call.trace_id, call.tool_call_ids)
        identity = (node.key, call.response_id) if call.response_id else in_trace
        if identity not in seen and (call.trace_id, call.span_id) not in wrappers:
            seen |= {identity, in_trace}
            kept.add(node)
    return [node for node in nodes if node in kept]


def _remove_other_instruments(nodes: list[_CallNode]) -> list[_CallNode]:
    """Keep the most complete log of a call that several instruments logged, each with its own ids and omissions."""
    if len({node.call.instrument for node in nodes}) < 2:
        return nodes
    # For each identity, the kept calls, each with the instruments whose log of it was seen.
    candidates: dict[Hashable, list[tuple[CallFingerprint, set[int]]]] = defaultdict(list)
    kept: set[_CallNode] = set()
    for node in sorted(nodes, key=lambda node: (_get_omissions(node.call), node.call.instrument)):
        call, reply = node.call, tuple(node.call.reply_keys)
        identities: list[Hashable] = [(key, reply) for key in (call.response_id, call.trace_id) if key]
        matches = [entry for identity in identities for entry in candidates[identity]]
        # Without a shared id, the same text at the same time identifies a call. Curation removes exact duplicates.
        if call.time:
            window = int(call.time // MAX_CLOCK_GAP_SECONDS)
            matches += [
                (other, seen)
                for offset in (0, -1, 1)
                for other, seen in candidates.get((node.key, window + offset), ())
                if not (call.response_id and other.response_id) and _get_omissions(other) != _get_omissions(call)
            ]
            identities.append((node.key, window))
        if instruments := next((seen for _, seen in matches if call.instrument not in seen), None):
            instruments.add(call.instrument)
            continue
        kept.add(node)
        entry = call, {call.instrument}
        for identity in identities:
            candidates[identity].append(entry)
    return [node for node in nodes if node in kept]


def _get_omissions(call: CallFingerprint) -> tuple[bool, bool, int]:
    """Return a sort key that puts the most complete log of a call first."""
    return not call.prompt.tools_key, not call.has_reasoning, -call.prompt.length


def _assign_parents(nodes: list[_CallNode]) -> None:
    by_response = {node.call.response_id: node for node in nodes}
    by_reply: dict[Hashable, deque[_CallNode]] = defaultdict(deque)
    for node in nodes:
        for match_key in _build_match_keys(node.key, node.call.trace_id, node.call.tool_call_ids):
            by_reply[match_key].append(node)
    # The latest call so far with each prompt, and with each opening.
    by_prompt: dict[tuple[int, int], _CallNode] = {}
    by_opening: dict[tuple[int, int], _CallNode] = {}
    deferred = []
    for node in nodes:
        call, prompt = node.call, node.call.prompt
        if prompt.previous_response_id:
            node.parent, node.start = by_response.get(prompt.previous_response_id), int(prompt.system_key > 0)
        elif _continue_failed_step(node, by_prompt):
            node.follows_error = True
        elif not (call.is_sequential and _continue_sequence(node, by_opening.get((call.trace_id, prompt.opening_key)))):
            deferred.append(node)
        if node.parent:
            node.parent.is_continued = True
        by_prompt[call.trace_id, prompt.key] = by_opening[call.trace_id, prompt.opening_key] = node
    # Calls that continue their own trace choose first, so that a call of another trace does not take their parent.
    traced = {(node.key, node.call.trace_id) for node in nodes}
    deferred = [node for node in deferred if node.call.prompt.references]
    for node in sorted(
        deferred, key=lambda node: (node.call.prompt.references[-1].key, node.call.trace_id) not in traced
    ):
        _continue_repeated_reply(node, by_reply)
    for node in nodes:
        if node.parent:
            node.parent.children.append(node)


def _continue_failed_step(node: _CallNode, by_prompt: dict[tuple[int, int], _CallNode]) -> bool:
    """Link `node` to the call whose error its prompt shows in place of that call's reply."""
    for key, end in reversed(node.call.prompt.failed_prompts):
        if (failed := by_prompt.get((node.call.trace_id, key))) and not failed.is_continued:
            node.parent, node.start = failed, end
            return True
    return False


def _continue_sequence(node: _CallNode, previous: _CallNode | None) -> bool:
    """Link a step of a recorded agent to its previous step, also if the agent has trimmed its history since."""
    prompt = node.call.prompt
    if previous is None or not prompt.references:
        return False
    next_end = previous.call.prompt.length + 1
    if prompt.length > next_end and any(reference.end == next_end for reference in prompt.references):
        node.parent, node.start = previous, next_end
    elif prompt.last_reply_key == previous.call.reply_keys[-1]:
        node.parent, node.start = previous, prompt.references[-1].end
    return node.parent is not None


def _continue_repeated_reply(node: _CallNode, by_reply: dict[Hashable, deque[_CallNode]]) -> None:
    """Link `node` to the last reply that its prompt repeats with the same history."""
    for reference in reversed(node.call.prompt.references):
        match_keys = _build_match_keys(reference.key, node.call.trace_id, reference.tool_call_ids)
        if candidates := next(filter(None, map(by_reply.get, match_keys)), None):
            while len(candidates) > 1 and candidates[0].is_continued:
                candidates.popleft()
            # One conversation has one list of tools, which some tracers log only for some calls.
            if len({node.call.prompt.tools_key, candidates[0].call.prompt.tools_key} - {0}) < 2:
                node.parent, node.start = candidates[0], reference.end
                node.parent.is_continued = True
            return


def _build_match_keys(key: int, trace_id: int, tool_call_ids: int) -> list[Hashable]:
    """Separate runs can begin alike. A reply of the same trace, or with the same tool call ids, then matches first."""
    return [(key, trace_id, tool_call_ids), (key, trace_id, None), (key, None, tool_call_ids), key]


def _keep_complete_histories(nodes: list[_CallNode]) -> list[_CallNode]:
    """A call with a `previous_response_id` needs that response, and the same system prompt."""
    reached = [node for node in nodes if not node.parent and not node.call.prompt.previous_response_id]
    system_keys = {node: node.call.prompt.system_key for node in reached}
    for node in reached:  # the list grows
        node.children = [child for child in node.children if child.call.prompt.system_key in (0, system_keys[node])]
        system_keys |= dict.fromkeys(node.children, system_keys[node])
        reached += node.children
    return [node for node in nodes if node in system_keys]


def _find_retries(nodes: list[_CallNode]) -> set[_CallNode]:
    """Find replies that no call continues and that the same agent requested again. Similar runs are kept."""
    continued_keys = {node.key for node in nodes if node.children}
    continued_requests = {node.call.prompt.retry_key for node in nodes if node.children}
    requests: dict[Hashable, list[_CallNode]] = defaultdict(list)
    retries: set[_CallNode] = set()
    for node in nodes:
        if requester := node.parent or node.call.trace_id:
            requests[requester, node.call.prompt.retry_key].append(node)
        if not (node.parent or node.children):
            was_abandoned = node.call.is_unfinished and node.call.prompt.retry_key in continued_requests
            if was_abandoned or node.key in continued_keys:
                retries.add(node)
    for same_request in requests.values():
        leaves = [node for node in same_request if not node.children]
        retries.update(leaves[:-1] if len(leaves) == len(same_request) else leaves)
    return retries


def _build_thread(leaf: _CallNode, quoted: set[int]) -> CallThread:
    """At a fork, the earliest branch has the replies before the fork as its targets."""
    steps: list[ThreadStep] = []
    family, is_masked, node, first = [], False, leaf, leaf
    while True:
        if not (is_masked or (steps and steps[-1].follows_error)):
            first = node
        steps.append(ThreadStep(node.call.numbers, node.start, is_masked, node.follows_error))
        if node.call.distinctive_key in quoted:
            family.append(node.call.distinctive_key)
        if len(node.children) > 1:
            family.append(node.key)
        if not node.parent:
            family += filter(None, [node.call.prompt.quoted_reply_key])
            return CallThread(steps[::-1], first.key ^ first.call.response_id ^ first.call.trace_id, family)
        is_masked |= node.parent.children[0] is not node
        node = node.parent
