"""Verify the answer to a generated task by a majority of one teacher's attempts at it."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from distill_pipeline.core.outcomes import MAPPED, SKIPPED, Outcome

MIN_VOTES, MAX_ATTEMPTS = 2, 3
NO_AGREEMENT = "Unverified: no majority of the attempts gives this answer."


def get_vote(run: Outcome) -> str:
    return run.grading.vote if run.grading and run.run_status in (MAPPED, SKIPPED) else ""


def count_required_attempts(runs: list[Outcome]) -> int:
    """Return how many attempts one teacher needs in all, given its finished `runs`."""
    votes = Counter(filter(None, map(get_vote, runs)))
    lacking_count = max(0, MIN_VOTES - max(votes.values(), default=0))
    return len(runs) + (lacking_count if len(runs) + lacking_count <= MAX_ATTEMPTS else 0)


def apply_agreement(runs: list[Outcome]) -> list[Outcome]:
    """Return those of one task's `runs` whose status or reason changes: a run passes if it has the majority's vote."""
    majority_vote, reason = _find_majority(runs)
    changed = []
    for run in filter(get_vote, runs):
        status, note = (MAPPED, reason) if get_vote(run) == majority_vote else (SKIPPED, NO_AGREEMENT)
        if (run.run_status, run.reason) != (status, note):
            changed.append(replace(run, run_status=status, reason=note))
    return changed


def _find_majority(runs: list[Outcome]) -> tuple[str, str]:
    """Return the vote of the last teacher's majority and its description, or empty strings."""
    # A run that replaces another has its slot and replays its calls, so a slot has one vote.
    slots_by_teacher: dict[str, dict[int, str]] = defaultdict(dict)
    for run in runs:
        slots_by_teacher[run.get_attempt().teacher_version][run.slot] = get_vote(run)
    for slots in reversed(slots_by_teacher.values()):
        for vote, count in Counter(filter(None, slots.values())).most_common(1):
            if count >= MIN_VOTES and 2 * count > len(slots):
                return vote, f"Verified by agreement: {count} of {len(slots)} attempts give this answer."
    return "", ""
