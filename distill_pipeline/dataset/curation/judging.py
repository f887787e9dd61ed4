"""Sources with `judge = true`: send their ungraded runs to the judge, and join its scores."""

from collections.abc import Iterator

import polars as pl

from distill_pipeline.core import identity
from distill_pipeline.core.images.references import detach_images
from distill_pipeline.core.messages.rendering import Turn, remove_reasoning, to_turns
from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.progress import format_count
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.core.summaries import SourceSummary
from distill_pipeline.dataset.curation.conversation_judge import judge_conversations, read_judgements
from distill_pipeline.ingest.store import TrajectoryStore
from distill_pipeline.ingest.summary import CONTENT_HASHES
from distill_pipeline.models.budget import CostTotals
from distill_pipeline.models.judge import compute_judge_version


def judge_pending_runs(settings: Settings, sources: list[SourceSummary], log: LogFunction) -> None:
    """Judge the ungraded runs of the curated table. A run that no grade would bring into the dataset costs nothing."""
    state = StateDirectory(settings.state_dir)
    known = read_judgements(state.judgements, compute_judge_version(settings))
    ungraded = scan_table(state.runs).filter(pl.col("reject_reason").is_in(["unjudged", "unknown_outcome"]))
    runs = scan_table(state.locations).filter(_is_judged_source(sources), pl.col("defect").is_null())
    runs = runs.join(ungraded, "run_id", "semi", maintain_order="left").select("pack", "record", *CONTENT_HASHES)
    records = {identity.format_content_id(*hashes): (pack, record) for pack, record, *hashes in runs.collect().rows()}
    if not (pending := [content_id for content_id in records if content_id not in known]):
        return

    def load_conversations(store: TrajectoryStore) -> Iterator[tuple[str, list[Turn]]]:
        for content_id in pending:
            trajectory = remove_reasoning(store.load_trajectory(*records[content_id], calls=False))
            yield content_id, to_turns(detach_images(trajectory.messages)[0], [])

    log(f"Asking {settings.judge_model} about {format_count(len(pending), 'run')}.")
    judgements = judge_conversations(settings, load_conversations(TrajectoryStore(state.trajectories)), log)
    cost = sum((judgement.spend for judgement in judgements), CostTotals())
    remaining = f" {count:,} wait for the next run." if (count := len(pending) - len(judgements)) else ""
    log(f"The judge graded {len(judgements):,}, for {cost.tokens:,} tokens and ${cost.usd:.4f}.{remaining}")


def add_judgement_columns(runs: pl.DataFrame, settings: Settings, sources: list[SourceSummary]) -> pl.DataFrame:
    """Add `given_score` and `given_note`, which are null outside the sources with `judge = true`."""
    judgements = read_judgements(StateDirectory(settings.state_dir).judgements, compute_judge_version(settings))
    rows = [(*identity.parse_content_id(key), judgement.score, judgement.note) for key, judgement in judgements.items()]
    schema = dict.fromkeys(CONTENT_HASHES, pl.UInt64) | {"given_score": pl.Float64, "given_note": pl.String}
    runs = runs.join(pl.DataFrame(rows, schema, orient="row"), CONTENT_HASHES, "left", maintain_order="left")
    return runs.with_columns(pl.when(_is_judged_source(sources)).then(pl.col("given_score", "given_note")))


def _is_judged_source(sources: list[SourceSummary]) -> pl.Expr:
    entries = {summary.source_json: summary for summary in sources}
    judged = {source_json for source_json, summary in entries.items() if summary.source.judge}
    return pl.col("source").is_in([number for number, summary in enumerate(sources) if summary.source_json in judged])
