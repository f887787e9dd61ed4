"""Apply `student_final_reply_limit`, so that training is not spent on one reply that ends most rows."""

from collections import Counter
from collections.abc import Iterable

from distill_pipeline.core.messages.rendering import to_turn
from distill_pipeline.core.text import compute_digest
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.dataset.configs.tools import to_native_message
from distill_pipeline.training.exports.jsonl import RowConverter


def limit_final_replies(converter: RowConverter, limit: int) -> RowConverter:
    """Return `converter` for rows of which at most `limit` end in the same reply.

    Any further row ends at its previous target. A row with a single target is unchanged, and is not counted.
    """
    row_counts: Counter[str] = Counter()

    def convert_row(row: Row) -> Iterable[Row]:
        target_indexes = [index for index, is_target in enumerate(row.get("is_target", [])) if is_target]
        if len(target_indexes) > 1:
            # The text of a turn has no tool call ids, which differ in every row.
            key = compute_digest(to_turn(to_native_message(row["messages"][target_indexes[-1]])))
            row_counts[key] += 1
            if row_counts[key] > limit:
                row = row | {name: row[name][: target_indexes[-2] + 1] for name in ("messages", "is_target")}
        return converter(row)

    return convert_row
