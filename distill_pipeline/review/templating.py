"""The Jinja environment of the review page."""

from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2

from distill_pipeline.core.progress import format_count
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.dataset.curation.groups import NO_VALUE
from distill_pipeline.review import labels, markup
from distill_pipeline.review.filters import format_filter_name
from distill_pipeline.review.reviews import MAX_NOTE_CHARS
from distill_pipeline.review.run_details import limit_turns
from distill_pipeline.review.run_store import format_source_lines, get_content_id, get_task_values

_FILTERS: list[Any] = [
    format_count,
    format_filter_name,
    format_source_lines,
    get_content_id,
    get_task_values,
    limit_turns,
    labels.describe_reason,
    labels.describe_review_effect,
    labels.format_cost,
    labels.format_number,
    labels.format_reason,
    labels.format_share,
    labels.format_short_path,
    labels.format_status,
    labels.format_timestamp,
    labels.format_usd,
    labels.format_value,
    labels.get_blocking_reject_reason,
    markup.contains_phrase,
    markup.render_code,
    markup.render_text,
    markup.split_code_blocks,
]


def create_template_environment(redactor: Redactor) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {function.__name__: function for function in _FILTERS} | {"redact": redactor.redact_text}
    environment.globals |= {"build_url": _build_url, "max_note_chars": MAX_NOTE_CHARS, "no_value": NO_VALUE}
    return environment


def _build_url(path: str, **parameters: Any) -> str:
    return f"{path}?{urlencode({name: value for name, value in parameters.items() if value})}".removesuffix("?")
