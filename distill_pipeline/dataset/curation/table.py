"""Build the curated table: every run, kept or with the reason why not."""

from typing import Any

import polars as pl

from distill_pipeline.core.human_reviews import read_reviews
from distill_pipeline.core.parquet import write_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.dataset import CurationSettings
from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.core.summaries import SourceSummary
from distill_pipeline.dataset.curation import costs, manual_overrides, rules
from distill_pipeline.dataset.curation.grades import resolve_grades
from distill_pipeline.dataset.curation.group_limits import is_over_group_limit, read_released_run_ids
from distill_pipeline.dataset.curation.images import add_image_columns
from distill_pipeline.dataset.curation.judging import add_judgement_columns
from distill_pipeline.dataset.curation.measures import RunMeasurer, find_near_duplicates
from distill_pipeline.dataset.curation.mix import summarize_mix
from distill_pipeline.dataset.curation.rules import IS_KEPT, apply_rules
from distill_pipeline.dataset.curation.selection import select_runs
from distill_pipeline.dataset.curation.splits import add_split_column
from distill_pipeline.dataset.curation.task_columns import add_task_columns, load_tasks_of_runs, to_curated_table
from distill_pipeline.ingest.advice import format_grading_advice
from distill_pipeline.ingest.index import StoreIndex
from distill_pipeline.ingest.runs.grouping import RUN_KEY
from distill_pipeline.ingest.runs.store_tables import StoreTables
from distill_pipeline.ingest.runs.table import load_runs
from distill_pipeline.ingest.summary import CONTENT_HASHES
from distill_pipeline.migration.identities import apply_former_identities
from distill_pipeline.tasks import load_tasks, load_test_tasks
from distill_pipeline.tasks.generated import find_overlapping_tasks, read_writer_calls
from distill_pipeline.tasks.task import GENERATED_ID_PREFIX

EXAMPLES_PER_REASON = 5


# The rows are small and few. On them the streaming engine takes twice the time, and more memory.
@pl.Config(engine_affinity="in-memory", apply_on_context_enter=True)
def build_table(settings: Settings, index: StoreIndex, log: LogFunction) -> dict[str, Any]:
    """Write the curated table and the selection, and return the fields of CurationSummary that count them."""
    state_directory, redactor = StateDirectory(settings.state_dir), Redactor.from_settings(settings)
    loaded = load_runs(StoreTables(index, state_directory, log), redactor)
    loaded.runs = apply_former_identities(state_directory, loaded.runs)
    sources, reviews = [source.summarize() for source in index.sources], read_reviews(state_directory.verdicts)
    content_columns = rules.get_content_columns(settings.keep_reasoning, keeps_addresses=not redactor.emails)
    runs = loaded.runs.with_columns(
        content=pl.struct(content_columns).hash(),  # not stored, so polars' own hash will do
        format=pl.lit(pl.Series([source.format for source in sources], dtype=pl.String)).gather("source"),
        is_generated=pl.coalesce("family_task_id", "task_id").str.starts_with(GENERATED_ID_PREFIX).fill_null(False),
        reject_reason=pl.lit(None, pl.String),
        duplicate_of=pl.lit(None, pl.String),
        source_root=pl.lit(pl.Series([source.root for source in sources], dtype=pl.String)).gather(pl.col("source")),
    )
    runs = manual_overrides.add_review_columns(add_judgement_columns(runs, settings, sources), reviews, content_columns)
    runs = runs.with_columns(is_review_cleared=manual_overrides.is_review_cleared(runs, reviews, content_columns))
    runs = add_task_columns(runs, load_tasks_of_runs(settings, runs, redactor), redactor)
    runs = resolve_grades(runs, settings.passed_statuses, settings.judge_threshold)
    runs = costs.add_cost_columns(runs, settings.teachers)
    runs = add_image_columns(runs, settings, state_directory, log)

    withdrawn, test_tasks = list(map(redactor.redact_id, settings.withdraw)), load_test_tasks(settings)
    writer_calls = read_writer_calls(state_directory)
    test_tasks += find_overlapping_tasks(writer_calls, test_tasks, includes_variants=True)
    repeated_tasks = find_overlapping_tasks(writer_calls, load_tasks(settings)) if writer_calls else []
    example_ids = list(map(redactor.redact_id, {task_id for call in writer_calls for task_id in call.examples}))
    runs = runs.with_columns(is_writer_example=costs.IS_OWN & pl.col("task_id").is_in(example_ids))
    is_test = rules.is_test_task(
        [redactor.redact_id(task.id) for task in test_tasks], [task.format_content() for task in test_tasks]
    )
    has_own_work = bool(settings.tasks or settings.sources)
    runs = apply_rules(
        runs, rules.build_exclusion_rules(withdrawn, is_test, [task.id for task in repeated_tasks], has_own_work)
    )
    measurer = RunMeasurer(state_directory, settings.keep_reasoning, redactor if settings.redact else None, log)
    runs = _apply_optional_rules(runs, settings, state_directory, measurer, redactor)
    selection = select_runs(runs, loaded.side_calls, content_columns, settings.keep_duplicates)

    runs = runs.sort(RUN_KEY, nulls_last=True, maintain_order=True)
    unmatched = manual_overrides.describe_unmatched_overrides(
        runs, reviews, content_columns, withdrawn, settings.filter
    )
    state_directory.curation.unlink(missing_ok=True)  # it must never describe another table
    write_table(state_directory.runs, to_curated_table(runs))
    cache_options: dict[str, Any] = {"compression": "lz4", "statistics": False}
    write_table(state_directory.locations, _select_locations(runs, loaded.side_calls, settings), **cache_options)
    write_table(state_directory.selection, selection, **cache_options)
    return _count_runs(runs, sources) | {
        "unused_calls": loaded.unused_calls,
        "unusable": dict(loaded.skipped.most_common()),
        "advice": _build_advice(runs, index),
        "content_columns": content_columns,
        "unmatched": redactor.redact(unmatched),
        "mix": summarize_mix(runs, redactor),
    }


def _select_locations(runs: pl.DataFrame, side_calls: pl.DataFrame, settings: CurationSettings) -> pl.DataFrame:
    """Select where each run is stored, and its `defect`: the reject reason that an approval would not lift."""
    defect = rules.select_first_reason(rules.build_defect_rules(settings))
    calls = side_calls.group_by(RUN_KEY).agg(side_calls=pl.struct("purpose", "pack", "record"))
    locations = runs.select(
        "run_id", *RUN_KEY, "pack", "record", "first_line", "is_review_cleared", *CONTENT_HASHES, defect=defect
    )
    return locations.join(calls, RUN_KEY, "left", maintain_order="left").drop("run_number")


def _apply_optional_rules(
    runs: pl.DataFrame, settings: CurationSettings, state: StateDirectory, measurer: RunMeasurer, redactor: Redactor
) -> pl.DataFrame:
    # Failed and rescued runs still give rows to dpo, kto, judge and reflexion, unless a later rule excludes them.
    redacted_turns = measurer.count_redacted_turns(runs, settings.train_on_failed_steps)
    runs = runs.with_columns(is_usable=IS_KEPT, redacted_turns=redacted_turns)
    runs = apply_rules(runs, rules.build_target_rules(settings))
    runs = add_split_column(runs, state, settings.validation_share, redactor)
    runs = runs.with_columns(is_named_in_filter=manual_overrides.is_filtered_by_id(runs, settings.filter))
    is_filtered = rules.fails_filter(runs, settings.filter) | pl.col("is_named_in_filter")
    is_contaminated = pl.lit(False)
    if settings.decontaminate:
        is_contaminated = measurer.find_contaminated(runs.filter("is_usable"), settings.decontaminate).fill_null(False)
    # A filter such as `score > 0.8` chooses among passed runs; it would otherwise remove every negative.
    is_subject_to_filter = pl.col("has_passed") | rules.is_task_filter(runs, settings.filter)
    is_excluded = (is_filtered & is_subject_to_filter) | is_contaminated | pl.col("split").is_null()
    runs = runs.with_columns(is_usable=pl.col("is_usable") & ~is_excluded & ~pl.col("is_named_in_filter"))
    runs = apply_rules(runs, {"filtered": is_filtered, "contaminated": is_contaminated})
    if settings.token_limit:
        tokens = measurer.count_tokens(runs.filter(IS_KEPT), settings.tokenizer)
        runs = apply_rules(runs, {"too_long": tokens > settings.token_limit})
    runs = apply_rules(runs, {"split_conflict": pl.col("split").is_null()})
    if not settings.keep_duplicates:
        runs = rules.reject_duplicates(runs, "duplicate", rules.select_first_duplicate())
        if runs["format"].n_unique() > 1:
            runs = rules.reject_duplicates(runs, "duplicate", rules.select_original_log())
    if settings.near_duplicates:
        runs = _reject_near_duplicates(runs, measurer, settings.near_duplicates)
    if settings.best_n:
        runs = apply_rules(runs, {"not_best": rules.is_not_best(runs, settings.best_n)})
    if settings.group_limits:
        is_over_limit = is_over_group_limit(runs, settings.group_limits, read_released_run_ids(state))
        runs = apply_rules(runs, {"group_limit": is_over_limit})
    return runs


def _reject_near_duplicates(runs: pl.DataFrame, measurer: RunMeasurer, threshold: float) -> pl.DataFrame:
    # A run that a person removed still excludes its near duplicates.
    is_removed_manually = pl.col("reject_reason").is_in(["withdrawn", "rejected_in_review"]) | pl.col(
        "is_named_in_filter"
    )
    competes = IS_KEPT | (is_removed_manually & pl.col("has_passed"))
    signatures = runs.select(pl.when(competes).then(measurer.compute_signatures(runs.filter(competes)))).to_series()
    positions = pl.Series(find_near_duplicates(signatures, threshold), dtype=pl.UInt32)
    return rules.reject_duplicates(runs, "near_duplicate", pl.lit(runs["run_id"].gather(positions)))


def _count_runs(runs: pl.DataFrame, sources: list[SourceSummary]) -> dict[str, Any]:
    kept = runs.select("source", "model_id", "license", "task_id", "is_sample", "reject_reason").filter(IS_KEPT)
    examples = runs.select("reject_reason", "task_id", "run_id", pl.col("reason").fill_null("")).filter(~IS_KEPT)
    examples = examples.group_by("reject_reason").tail(EXAMPLES_PER_REASON).sort("reject_reason", "run_id")
    return {
        "calls_in_runs": int(runs["calls"].sum()),
        "runs": runs.height,
        "kept": kept.height,
        "kept_from_deleted_files": sum(
            count for source, count in kept["source"].value_counts().rows() if sources[source].is_deleted
        ),
        "kept_with_undeclared_tools": runs.filter(IS_KEPT, pl.col("undeclared_tools").list.len() > 0).height,
        "spent": costs.compute_own_totals(runs),
        "passed": int(runs["has_passed"].sum()),
        "rejected": _count_values(runs["reject_reason"]),
        "examples": [[text[:200] for text in row] for row in examples.rows()],
        "teachers": _count_values(kept["model_id"]),
        "article_licenses": _count_values(kept.filter(pl.col("license") != "").unique("task_id")["license"]),
        "code_versions": {name: sorted(filter(None, runs[f"{name}_version"].unique())) for name in ("agent", "grader")},
        "is_sample": bool(kept["is_sample"].any()),
    }


def _build_advice(runs: pl.DataFrame, index: StoreIndex) -> str:
    unjudged = runs.filter(reject_reason="unjudged")
    return format_grading_advice(unjudged.height, index.sources[unjudged["source"][0]]) if unjudged.height else ""


def _count_values(values: pl.Series) -> dict[str, int]:
    counts = values.drop_nulls().alias("value").value_counts().sort("count", "value", descending=[True, False])
    return dict(counts.iter_rows())
