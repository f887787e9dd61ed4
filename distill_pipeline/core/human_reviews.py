"""People's reviews: an append-only file, in which each line is bound to the text of a conversation."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from distill_pipeline.core.records import get_timestamp
from distill_pipeline.core.storage import append_line, sync_to_disk
from distill_pipeline.core.text import to_json
from distill_pipeline.errors import StateError

ReviewDecision = Literal["approved", "rejected", "undone"]


class HumanReview(msgspec.Struct, kw_only=True):
    """The last line about a conversation counts. It is found by its `content_id`, under whatever name."""

    decision: ReviewDecision
    content_id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{48}\Z")]  # see identity.format_content_id
    run_id: str = ""
    task_id: str = ""
    turns: int = 0
    note: str = ""
    timestamp: str = msgspec.field(default_factory=get_timestamp)


_decode = msgspec.json.Decoder(HumanReview).decode


def append_reviews(path: Path, reviews: list[HumanReview]) -> None:
    """Append `reviews`, and flush them to disk."""
    append_line(path, b"\n".join(map(to_json, reviews)))
    sync_to_disk(path)
    sync_to_disk(path.parent)


def read_reviews(path: Path) -> list[HumanReview]:
    """A damaged line is an error, since skipping a rejection would publish its conversation."""
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n") if path.exists() else []
    reviews = []
    for number, line in enumerate(lines, 1):
        try:
            reviews += [_decode(line)] if line.strip() else []
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            # Its writer was killed before the line's end, so nobody was told that it was saved.
            is_torn = number == len(lines) and not isinstance(error, msgspec.ValidationError)
            if not is_torn:
                raise StateError(f"{path}, line {number}: not a verdict ({error}). Repair or delete it.") from None
    return reviews
