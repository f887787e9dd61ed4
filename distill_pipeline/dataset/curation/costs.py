"""What this project's own runs cost. An imported run cost nothing here."""

import polars as pl

from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.core.summaries import OwnRunTotals
from distill_pipeline.models.prices import get_prices_per_million

IS_OWN = pl.col("source") == 0


def add_cost_columns(runs: pl.DataFrame, teachers: list[Endpoint]) -> pl.DataFrame:
    """Add what each run was billed: by its outcome line, or by its records if a terminated run has added to them."""
    read, written = pl.col("input_tokens"), pl.col("output_tokens")
    tokens, billed_usd = (
        pl.coalesce("paid_tokens", "recorded_tokens", read + written),
        pl.max_horizontal("usd", "recorded_usd"),
    )
    usd = pl.when(IS_OWN & (billed_usd > 0)).then(billed_usd)
    unpriced = set(runs.filter(IS_OWN & usd.is_null())["model_id"].unique())
    paid_share = tokens / (read + written).clip(1)
    estimates = [
        pl.when(IS_OWN & (pl.col("model_id") == teacher.model_id)).then(
            paid_share * (read * prices[0] + written * prices[1]) / 1e6
        )
        for teacher in teachers
        if teacher.model_id in unpriced and (prices := get_prices_per_million(teacher))
    ]
    return runs.with_columns(paid_tokens=pl.when(IS_OWN).then(tokens), usd=pl.coalesce(usd, *estimates))


def compute_own_totals(runs: pl.DataFrame) -> OwnRunTotals:
    own = runs.select("source", "reject_reason", "status", "usd", tokens="paid_tokens").filter(IS_OWN)
    return OwnRunTotals(
        kept=own["reject_reason"].null_count(),
        tokens=int(own["tokens"].sum()),
        unfinished_tokens=int(own.filter(pl.col("status").is_null())["tokens"].sum()),
        usd=float(own["usd"].sum()) if own["usd"].count() else None,
        unpriced_runs=own.filter(pl.col("tokens") > 0)["usd"].null_count(),
    )
