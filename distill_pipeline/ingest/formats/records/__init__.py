"""A state directory's records.ndjson and outcomes.ndjson, ours or Tablassert's: one model call or outcome a line."""

from typing import Any

from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.parse_results import ParseResult

FORMAT_NAME = "records"
# Columns of the curated table that only Tablassert fills. name: (polars type, description)
SCORE_COLUMNS = {
    name: (dtype, "Tablassert's score.")
    for dtype, names in {
        "Float64": "coverage coverage_pct best_coverage biolink_valid_pct biolink_valid_pct_strict "
        "demoted_edge_pct qc_pass_rate",
        "Int64": "node_count edge_count unresolved_count failed_tool_calls wrong_tool_calls",
        "Boolean": "provenance_ok",
    }.items()
    for name in names.split()
}


def matches_record(record: dict[str, Any]) -> bool:
    return {"purpose", "call_index"} <= record.keys()


def read(record: ParseResult, _: Source) -> tuple[ParseResult]:
    """`RecordDecoder` has done all the work."""
    return (record,)
