"""What curation leaves for the release, as JSON. Reading it needs no polars, so a run with nothing new is fast."""

import msgspec

from distill_pipeline.core.settings.sources import Source


class SourceSummary(msgspec.Struct):
    """One file of a source."""

    source_json: str  # the entry of `sources` that names it
    format: str
    calls: int
    bad_lines: int
    lines: int
    path: str
    root: str  # that entry's path, such as the file's directory
    is_deleted: bool = False  # its rows come from a stored copy

    @property
    def source(self) -> Source:
        return Source.model_validate_json(self.source_json)


class OwnRunTotals(msgspec.Struct):
    """Totals of the runs that this project made, over all its materializations."""

    kept: int
    tokens: int
    unfinished_tokens: int  # of runs that were stopped before their outcome
    usd: float | None
    unpriced_runs: int


class GroupSize(msgspec.Struct):
    """The kept runs that have `value` in `column`."""

    column: str
    value: str
    run_count: int
    target_tokens: int


class CurationSummary(msgspec.Struct):
    data_version: str
    storage_version: str  # a hash of the packs that the table refers to
    sources: list[SourceSummary]
    settings: dict[str, object]
    calls: int
    calls_in_runs: int
    unused_calls: int
    runs: int
    kept: int
    kept_from_deleted_files: int
    kept_with_undeclared_tools: int
    spent: OwnRunTotals
    passed: int
    rejected: dict[str, int]
    examples: list[list[str]]  # of rejected runs: reason, task_id, run_id and note
    teachers: dict[str, int]
    article_licenses: dict[str, int]
    is_sample: bool
    content_columns: list[str]  # in which two runs agree if they would be published with the same text
    unmatched: list[str]  # sentences about ids and reviews that match no run
    mix: list[GroupSize]
    code_versions: dict[str, list[str]]  # of the "agent" and the "grader" of the runs
    unusable: dict[str, int] = {}  # what the sources hold that gave no run, by reason
    advice: str = ""  # how to grade the runs that have no grade
    # Why this table must not be released, by the name of the check that fails.
    problems: dict[str, str] = {}
