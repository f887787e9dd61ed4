"""Bring the curated table up to date with the index and the settings."""

import shutil
from pathlib import Path

from distill_pipeline.core.human_reviews import read_reviews
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.progress import format_count
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.dataset import CurationSettings
from distill_pipeline.core.storage import LogFunction, StateDirectory, read_cache, write_json
from distill_pipeline.core.summaries import CurationSummary
from distill_pipeline.core.text import compute_digest, compute_file_digest
from distill_pipeline.dataset.curation.schema import REJECT_REASONS, format_vision_advice
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.ingest.chunks import read_signature
from distill_pipeline.ingest.index import require_index
from distill_pipeline.tasks import compute_task_files_version


def judge_and_curate(settings: Settings, log: LogFunction = print) -> CurationSummary:
    """Run `curate` after the judge has graded the ungraded runs of sources with `judge = true`."""
    if any(source.judge for source in settings.sources):
        from distill_pipeline.dataset.curation.judging import judge_pending_runs  # polars is slow to import

        if not settings.judge_model:
            raise ConfigurationError("sources: `judge = true` needs `judge_model`, the model that grades their runs.")
        sources = curate(settings, lambda _: None).sources
        with StateDirectory(settings.state_dir).lock(log):
            judge_pending_runs(settings, sources, log)
    return curate(settings, log)


def curate(settings: Settings, log: LogFunction = print) -> CurationSummary:
    state = StateDirectory(settings.state_dir)
    with state.lock(log):
        index = require_index(state)
        _drop_stale_search(state, Redactor.from_settings(settings))
        curation_settings = settings.pick(*CurationSettings.model_fields.keys() - {"withdraw"}, "redact")
        curation_settings["withdrawn_tasks"] = len(settings.withdraw)
        evaluation, reviews = settings.decontaminate, read_reviews(state.verdicts)
        version = compute_digest(
            [
                index.data_version,
                Redactor.from_settings(settings).emails,
                sorted(curation_settings.items()),
                settings.withdraw,
                reviews,
                compute_task_files_version(settings),
                [(teacher.model_id, teacher.price_input, teacher.price_output) for teacher in settings.teachers],
                bool(settings.tasks or settings.sources),
                "vision" in settings.formats and sorted(ImageStore(state).list_ids()),
                compute_file_digest(evaluation) if evaluation and evaluation.is_file() else None,
                [
                    compute_file_digest(path)
                    for source in settings.sources
                    if (path := source.outcomes) and path.is_file()
                ],
                [read_signature(state.judgements), settings.pick("judge_model", "judge_request", "judge_threshold")],
            ]
        )
        summary = read_cache(state.curation, CurationSummary)
        storage_version = compute_digest(sorted(index.list_store_files()))
        has_files = all(map(Path.exists, (state.runs, state.locations, state.selection)))
        if not (
            summary and has_files and (summary.data_version, summary.storage_version) == (version, storage_version)
        ):
            from distill_pipeline.dataset.curation.table import build_table  # polars is slow to import

            sources = [source.summarize() for source in index.sources]
            calls = sum(source.calls for source in sources)
            (redacted_settings,) = Redactor.from_settings(settings).redact(
                [curation_settings]
            )  # a filter may name an address
            summary = CurationSummary(
                version, storage_version, sources, redacted_settings, calls, **build_table(settings, index, log)
            )
        # Kept with the table, so that the release obeys them when it is materialized alone, too.
        problems = {
            "few_bad_lines": Redactor.from_settings(settings).redact_text(
                index.describe_corrupt_files(settings.max_bad_line_share)
            ),
            "funnel_adds_up": _check_funnel(summary),
        }
        summary.problems = {name: problem for name, problem in problems.items() if problem}
        write_json(state.curation, summary)
    if summary.unusable:
        log(f"Not used: {'; '.join(f'{count} {reason}' for reason, count in summary.unusable.items())}.")
    if deleted_count := sum(source.is_deleted for source in summary.sources):
        runs, files = format_count(summary.kept_from_deleted_files, "kept run"), format_count(deleted_count, "file")
        log(f"The stored copies of {files} that no longer exist gave {runs}. `distill-pipeline forget` deletes a copy.")
    if count := summary.kept_with_undeclared_tools:
        log(f"A tool whose schema is not in the log is called in {format_count(count, 'kept run')} (undeclared_tools).")
    if summary.advice and summary.kept:  # otherwise the release ends with it
        log(summary.advice)
    if summary.kept and (advice := format_vision_advice(summary.rejected, settings.formats)):
        log(advice)
    for sentence in summary.unmatched:
        log(sentence)
    rejected = ", ".join(f"{count:,} {reason}" for reason, count in summary.rejected.items())
    log(
        f"Kept {summary.kept:,} of {format_count(summary.runs, 'run')}."
        + (f" Left out: {rejected}." if rejected else "")
    )
    return summary


def _drop_stale_search(state: StateDirectory, redactor: Redactor) -> None:
    """The review page's copy of the text may hold what other rules or keys did not know as a secret."""
    for directory in state.search.glob("*"):
        if directory.name != redactor.version:
            shutil.rmtree(directory, ignore_errors=True)


def _check_funnel(summary: CurationSummary) -> str | None:
    if summary.calls != summary.calls_in_runs + summary.unused_calls:
        return f"{summary.calls} calls were read, and {summary.calls_in_runs + summary.unused_calls} accounted for."
    rejected = sum(summary.rejected.get(reason, 0) for reason in REJECT_REASONS)
    if summary.runs != summary.kept + rejected:
        return f"Of {summary.runs} runs, {summary.kept} are kept and {rejected} have a named reject_reason."
    return None
