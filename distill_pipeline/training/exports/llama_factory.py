"""Convert rows to LLaMA-Factory's ShareGPT format, and register the file in its dataset_info.json."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from distill_pipeline.core.messages.token_counts import count_tokens
from distill_pipeline.core.storage import write_json
from distill_pipeline.core.text import read_text
from distill_pipeline.dataset.configs.config import Row
from distill_pipeline.errors import InputError
from distill_pipeline.training.exports.unmasked import to_unmasked_rows

CONFIGS = ("sft", "vision", "dpo", "kto", "judge", "reflexion")
DEFAULT_CUTOFF_LENGTH = 2048
_CUTOFF_STEP = 256
_TOKENS_PER_IMAGE = 4096  # an allowance: the true count depends on the model and on `image_max_pixels`
_COLUMNS = {
    "dpo": {"chosen": "chosen", "rejected": "rejected"},
    "kto": {"kto_tag": "label"},
    "vision": {"images": "images"},
}
_TAGS = {"role_tag": "role", "content_tag": "content"} | {
    f"{role}_tag": role for role in ("user", "assistant", "system")
}


def to_llama_factory_rows(row: Row) -> Iterator[Row]:
    """Convert `row`. LLaMA-Factory has no per-message mask, and takes each side of a pair as one message."""
    if "chosen" in row:
        yield {"messages": row["prompt"], "chosen": row["chosen"][0], "rejected": row["rejected"][0]}
    elif "label" in row:
        yield {"messages": row["prompt"] + row["completion"], "label": row["label"]}
    else:
        yield from ({"messages": unmasked_row["messages"]} for unmasked_row in to_unmasked_rows(row))


def compute_cutoff_length(path: Path) -> int:
    """Return a `cutoff_len` that truncates no row of the export at `path`."""
    max_tokens = 0
    with path.open("rb") as lines:
        for row in map(json.loads, lines):
            image_tokens = _TOKENS_PER_IMAGE * len(row.get("images", ()))
            for replies in [[row[side]] for side in ("chosen", "rejected") if side in row] or [[]]:
                max_tokens = max(max_tokens, count_tokens(row["messages"] + replies, None)[1] + image_tokens)
    return math.ceil(max_tokens / _CUTOFF_STEP) * _CUTOFF_STEP


def register_dataset(output_path: Path, config: str) -> None:
    """Add `output_path` to the dataset_info.json in its directory, under its stem."""
    path = output_path.with_name("dataset_info.json")
    try:
        entries = dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}. It was not modified.") from None
    columns = _COLUMNS.get(config, {})
    entry = {"file_name": output_path.name, "formatting": "sharegpt", "ranking": config == "dpo", "tags": _TAGS}
    write_json(path, entries | {output_path.stem: entry | {"columns": {"messages": "messages"} | columns}})
