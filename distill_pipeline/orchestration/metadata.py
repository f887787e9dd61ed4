"""Build the metadata that each asset shows in the UI, which plots numeric entries over time."""

import shlex
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

import dagster as dg

from distill_pipeline.core.markdown import format_code_block, format_table
from distill_pipeline.core.outcomes import Outcome
from distill_pipeline.core.records import CallRecord
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.core.summaries import CurationSummary, OwnRunTotals
from distill_pipeline.dataset.curation.schema import CURATED_COLUMNS, REJECT_REASONS
from distill_pipeline.dataset.release.publish import ReleaseResult
from distill_pipeline.ingest.index import StoreIndex
from distill_pipeline.orchestration.charts import BROWN, GREEN, compute_length_histogram, render_bar_chart
from distill_pipeline.tasks import Task

Metadata = dict[str, Any]
MAX_TABLE_ROWS, PREVIEW_TASK_COUNT = 100, 10
_INLINE_WIDTH, _DIALOG_LENGTH = 48, 1000  # in characters


def build_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> dg.MetadataValue:
    """Build a table that the UI shows in place if its words can wrap into the value column, and else in a dialog."""
    cells: list[list[Any]] = [list(header), *map(list, islice(rows, MAX_TABLE_ROWS))]
    columns = (" ".join(map(str, column)).split() for column in zip(*cells, strict=True))
    width = sum(max(map(len, words)) + 2 for words in columns)
    return (dg.MetadataValue.md if width <= _INLINE_WIDTH else build_dialog)(format_table(cells[0], cells[1:]))


def build_dialog(markdown: str) -> dg.MetadataValue:
    """Pad `markdown` to the length from which the UI opens it in a dialog. In place, wide content is cut off."""
    return dg.MetadataValue.md(f"{markdown}\n".ljust(_DIALOG_LENGTH))


def _build_column_schema(columns: dict[str, tuple[str, str | None]], key: str = "columns") -> Metadata:
    """The UI shows the `key` "dagster/column_schema" above all other metadata, so only a short schema may have it."""
    described = [dg.TableColumn(name, column_type, description) for name, (column_type, description) in columns.items()]
    return {key: dg.TableSchema(described)}


def _build_struct_schema(struct: type) -> Metadata:
    return _build_column_schema(
        {
            name: (getattr(column_type, "__name__", str(column_type)), None)
            for name, column_type in struct.__annotations__.items()
        }
    )


OUTCOME_COLUMNS = _build_struct_schema(Outcome)
RECORD_COLUMNS = _build_struct_schema(CallRecord)
CURATED_TABLE_COLUMNS = _build_column_schema(dict(CURATED_COLUMNS))
DATASET_COLUMNS = _build_column_schema(
    {
        "messages": ("list", "The conversation, in the default config."),
        "is_target": ("list", "For each message, whether the loss falls on it."),
        **{name: CURATED_COLUMNS[name] for name in ("task_id", "run_id", "model_id", "source_path", "source_line")},
    },
    key="dagster/column_schema",
)


def describe_tasks(tasks: list[Task], redactor: Redactor) -> Metadata:
    metadata: Metadata = {"dagster/row_count": len(tasks)}
    if rows := redactor.redact(
        [redactor.redact_id(task.id), task.prompt, task.expected] for task in tasks[:PREVIEW_TASK_COUNT]
    ):
        metadata["first_tasks"] = build_table(
            ["Id", "Prompt", "Expected"], [[text[:120] for text in row] for row in rows]
        )
    return metadata


def describe_raw_records(index: StoreIndex, settings: Settings) -> Metadata:
    sources, redact = [source.summarize() for source in index.sources], Redactor.from_settings(settings).redact
    files = [(source.path, source.calls, source.bad_lines) for source in sources if source.lines]
    files.sort(key=lambda file: not file[2])
    metadata: Metadata = {
        "dagster/row_count": sum(source.calls for source in sources),
        "megabytes": round(sum(file.signature.size for file in index.files) / 1e6, 2),
        "bad_lines": sum(source.bad_lines for source in sources),
        "repaired_lines": sum(chunk.repaired_lines for chunk in index.chunks),
        "path": dg.MetadataValue.path(StateDirectory(settings.state_dir).records),
        "files": build_table(["File", "Calls", "Bad lines"], redact(files[:MAX_TABLE_ROWS])),
    }
    if metadata["bad_lines"]:
        examples = [line for file in index.files for line in islice(index.list_invalid_lines(file), 3)]
        metadata["first_bad_lines"] = build_table(["File", "Line", "Cause"], redact(examples[:MAX_TABLE_ROWS]))
        metadata["all_bad_lines"] = dg.MetadataValue.path(StateDirectory(settings.state_dir).bad_lines)
    return metadata


def describe_curated_table(summary: CurationSummary, settings: Settings) -> Metadata:
    funnel: dict[str, float] = {"all runs": summary.runs, **summary.rejected, "kept": summary.kept}
    colors = dict.fromkeys(summary.rejected, BROWN) | {"kept": GREEN}
    metadata: Metadata = {
        "dagster/row_count": summary.runs,
        "kept": summary.kept,
        **_describe_cost(summary.spent),
        "kept_from_deleted_files": summary.kept_from_deleted_files,
        "pass_rate": round(summary.passed / (summary.runs or 1), 4),
        "funnel": dg.MetadataValue.md(render_bar_chart("Runs by reject reason", funnel, colors)),
        "path": dg.MetadataValue.path(StateDirectory(settings.state_dir).runs),
    }
    metadata |= _build_review_link(settings, "/") | {"data_mix": _build_review_link(settings, "/mix")["review"]}
    notes = [*summary.unmatched, *(f"Not used: {count:,} {reason}." for reason, count in summary.unusable.items())]
    if text := "\n".join(filter(None, [*notes, summary.advice])):
        metadata["notes"] = build_dialog(format_code_block(Redactor.from_settings(settings).redact_text(text)))
    if summary.rejected:
        reasons = [
            (reason, count, REJECT_REASONS[reason].replace("`", "")) for reason, count in summary.rejected.items()
        ]
        metadata["why_runs_are_rejected"] = build_dialog(
            f"{format_table(['Reason', 'Runs', 'Meaning'], reasons)}\n\n### The latest of each\n\n"
            f"{format_table(['Reason', 'Task', 'Run', 'Note'], summary.examples)}"
        )
    return metadata


def _describe_cost(spent: OwnRunTotals) -> Metadata:
    """Describe the cost of all materializations, terminated ones included. Imported runs are not counted."""
    if not spent.tokens:
        return {}
    metadata: Metadata = {"tokens_spent_in_total": spent.tokens}
    if spent.unfinished_tokens:
        metadata["tokens_of_unfinished_runs"] = spent.unfinished_tokens
    if spent.kept:
        metadata["tokens_per_kept_run"] = spent.tokens // spent.kept
    if spent.usd is not None:
        metadata["usd_spent_in_total"] = round(spent.usd, 6)
        if spent.unpriced_runs:
            metadata["runs_without_a_price"] = spent.unpriced_runs
        elif spent.kept:
            metadata["usd_per_kept_run"] = round(spent.usd / spent.kept, 6)
    return metadata


def _build_review_link(settings: Settings, path: str) -> Metadata:
    is_default = settings.state_dir == Settings.model_fields["state_dir"].default
    option = "" if is_default else f" --state-dir {shlex.quote(str(settings.state_dir))}"
    return {
        "review": dg.MetadataValue.url(f"http://127.0.0.1:{settings.review_port}{path}"),
        "start_review_with": Redactor.from_settings(settings).redact_text(f"distill-pipeline review{option}"),
    }


def describe_dataset(release: ReleaseResult, settings: Settings) -> Metadata:
    manifest, latest = release.manifest, StateDirectory(settings.state_dir).latest
    config, changes = manifest.default_config, manifest.changes
    turns = [f"### {turn['role']}\n\n{format_code_block(turn['content'])}" for turn in release.sample]
    change_summary = f"{manifest.version} is the first version."
    if changes.since:
        counts = (changes.added, changes.removed, changes.changed)
        rows = [(name, *(count.get(name, 0) for count in counts)) for name in manifest.rows | changes.removed]
        table = format_table(["Config", "Added", "Removed", "Changed"], rows)
        change_summary = f"{manifest.version} against {changes.since}:\n\n{table}"
        if changes.removed_runs:
            change_summary += (
                f"\n\n{format_table(['Why runs were removed', 'Runs'], Counter(changes.removed_runs.values()).items())}"
            )
    return {
        "version": manifest.version,
        "is_new_version": release.is_new,
        "dagster/row_count": sum(manifest.rows[config].values()),  # the other configs hold the same runs again
        **_build_review_link(settings, f"/versions#{manifest.version}"),
        **{f"rows_{name}": sum(splits.values()) for name, splits in manifest.rows.items()},
        "load_with": f"load_dataset({str(latest)!r}, {config!r})",
        "lengths": dg.MetadataValue.md(
            render_bar_chart(
                f"Rows of {config} by length in tokens", compute_length_histogram(manifest.lengths(config)), {}
            )
        ),
        "sample_conversation": build_dialog("\n\n".join(turns)),
        "changes": dg.MetadataValue.md(change_summary),
    }
