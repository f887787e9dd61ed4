"""A session that is resumed or forked is copied into a new file. Each reply stays a target in one copy only."""


def count_shared_replies(conversations: list[list[int]]) -> list[int]:
    """For each list of reply ids, count the leading ids that belong to another list: all, if another extends it.

    An id identifies its reply and all turns before it. At a fork, the earlier conversation keeps the shared replies.
    """
    continued = {reply for replies in conversations for reply in replies[:-1]}
    assigned: set[int] = set()
    counts = []
    for replies in conversations:
        if replies[-1] in continued:
            counts.append(len(replies))
        else:
            counts.append(sum(reply in assigned for reply in replies))
            assigned.update(replies)
    return counts
