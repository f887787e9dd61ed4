"""The rejection rules: one named expression each. `schema.REJECT_REASONS` says what they mean."""

import polars as pl

from distill_pipeline.core import identity
from distill_pipeline.core.images.references import IMAGE_DEFECTS
from distill_pipeline.core.outcomes import FAILED, SUPERSEDED, UNGRADED
from distill_pipeline.core.settings.dataset import CurationSettings
from distill_pipeline.dataset.curation.schema import VISION_IS_OFF
from distill_pipeline.dataset.curation.task_columns import get_task_columns, to_curated_table
from distill_pipeline.errors import ConfigurationError

IS_KEPT = pl.col("reject_reason").is_null()
IS_APPROVED = pl.col("review").eq_missing("approved")
REASONS_LIFTED_BY_APPROVAL = (
    "rejected_in_review",
    "unjudged",
    "unknown_outcome",
    "not_graded",
    "unverified",
    "not_passed",
    "rescued",
)
TASK_ID_COLUMNS = ("task_id", "former_task_id", "family_task_id")  # by which `withdraw` can name a run
# Runs that are no example of anything, good or bad.
DEFECT_RULES = {
    "incomplete": pl.col("is_incomplete"),
    "several_conversations": pl.col("has_several_conversations"),
    "has_media": pl.col("has_media") | pl.col("image_defect").eq_missing("has_media"),
    "unanswered_call": pl.col("has_unanswered_call"),
    "cut_off_reply": pl.col("is_cut_off"),
    "empty_reply": pl.col("is_empty"),
}


def apply_rules(runs: pl.DataFrame, rules: dict[str, pl.Expr]) -> pl.DataFrame:
    """Give each run that is still kept the first of these reasons that applies."""
    return runs.with_columns(reject_reason=pl.coalesce("reject_reason", select_first_reason(rules)))


def select_first_reason(rules: dict[str, pl.Expr]) -> pl.Expr:
    return pl.coalesce(pl.when(rule).then(pl.lit(name)) for name, rule in rules.items())


def get_content_columns(keeps_reasoning: bool, keeps_addresses: bool) -> list[str]:
    """Return the hashes in which two runs agree if they would be published with the same text."""
    return ["text_hash", *["reasoning_hash"] * keeps_reasoning, *["address_hash"] * keeps_addresses]


def include_duplicates(is_selected: pl.Expr) -> pl.Expr:
    """Select the runs of `is_selected`, and all their duplicates."""
    is_selected = is_selected.fill_null(False)
    return is_selected | pl.col("content").is_in(pl.when(is_selected & (pl.col("turns") > 0)).then("content").implode())


def is_test_task(task_ids: list[str], prompts: list[str]) -> pl.Expr:
    """Select the runs with one of `task_ids` or `prompts`, and their sub-agents."""
    if not task_ids:
        return pl.lit(False)
    hashes = pl.Series(map(identity.compute_task_hash, prompts), dtype=pl.UInt64).implode()
    has_prompt = (
        pl.col("task_hash").is_in(hashes) | pl.col("turn_hashes").list.eval(pl.element().is_in(hashes)).list.any()
    )
    is_named = pl.any_horizontal(pl.col(TASK_ID_COLUMNS).is_in(task_ids))
    is_in_family = pl.col("family_task_hash").is_in(pl.when(has_prompt).then("task_hash").implode())
    return include_duplicates(is_named | has_prompt | is_in_family)


def build_exclusion_rules(
    withdrawn_tasks: list[str], is_held_out: pl.Expr, repeated_tasks: list[str], has_own_work: bool
) -> dict[str, pl.Expr]:
    """Return the rules for runs that give no row of any kind."""
    return {
        "sample": pl.col("is_sample") & (~pl.col("is_sample").all() | has_own_work),
        "withdrawn": include_duplicates(pl.any_horizontal(pl.col(TASK_ID_COLUMNS).is_in(withdrawn_tasks))),
        "test_task": is_held_out,
        "repeats_given_task": pl.any_horizontal(pl.col(TASK_ID_COLUMNS).is_in(repeated_tasks)),
        "rejected_in_review": pl.col("review") == "rejected",
        "unjudged": pl.col("status").is_null() & pl.col("is_unjudged") & ~IS_APPROVED,
        "unknown_outcome": pl.col("status").is_null() & ~IS_APPROVED,
        "superseded": pl.col("status") == SUPERSEDED,
        "not_graded": (pl.col("status") == UNGRADED) & ~IS_APPROVED,
        "failed": pl.col("status") == FAILED,
        "unverified": pl.col("is_generated") & ~pl.col("has_passed"),
    }


def build_target_rules(settings: CurationSettings) -> dict[str, pl.Expr]:
    """Return the rules for runs whose agent turns are no targets."""
    target_count = pl.col("target_count") + pl.col("failed_step_count") * int(settings.train_on_failed_steps)
    return {
        "not_passed": ~pl.col("has_passed"),
        "no_calls": pl.col("turns") == 0,
        "rescued": pl.col("is_rescued"),
        **DEFECT_RULES,
        "unparsable_reply": pl.col("is_unparsable") & (not settings.keep_unparsable),
        "context_gap": (target_count == 0) & pl.col("context_gap").is_not_null(),
        "no_target": target_count == 0,
        "no_target_after_redaction": pl.col("redacted_turns") == target_count,
        **{reason: pl.col("image_defect") == reason for reason in (*IMAGE_DEFECTS, VISION_IS_OFF)},
    }


def build_defect_rules(settings: CurationSettings) -> dict[str, pl.Expr]:
    """Return those of `build_target_rules` that an approval does not lift."""
    return {name: rule for name, rule in build_target_rules(settings).items() if name not in REASONS_LIFTED_BY_APPROVAL}


def fails_filter(runs: pl.DataFrame, condition: str | None) -> pl.Expr:
    if condition is None:
        return pl.lit(False)
    table = to_curated_table(runs)
    try:
        meets = table.with_columns(pl.sql_expr(condition).alias("meets"))["meets"]
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0][:200]
        raise ConfigurationError(
            f"filter: {condition!r}: {cause}. The columns are: {', '.join(table.columns)}."
        ) from None
    if meets.dtype != pl.Boolean:
        raise ConfigurationError(f"filter: {condition!r} is not a condition. An example: coverage >= 0.8")
    return pl.lit(~meets.fill_null(False))


def is_task_filter(runs: pl.DataFrame, condition: str | None) -> bool:
    """Return whether `condition` reads task columns only, so that it selects tasks and not attempts."""
    return condition is not None and set(pl.sql_expr(condition).meta.root_names()) <= set(get_task_columns(runs))


def reject_duplicates(runs: pl.DataFrame, reason: str, original: pl.Expr) -> pl.DataFrame:
    """Reject each kept run whose `original` is the id of another run."""
    is_duplicate = IS_KEPT & (original != pl.col("run_id"))
    runs = runs.with_columns(duplicate_of=pl.when(is_duplicate).then(original).otherwise("duplicate_of"))
    return apply_rules(runs, {reason: pl.col("duplicate_of").is_not_null()})


def select_first_duplicate() -> pl.Expr:
    return pl.when(IS_KEPT).then("run_id").first(ignore_nulls=True).over("content")


def select_original_log() -> pl.Expr:
    """Select the id of the longest kept run that holds the same model call in a log of another `format`."""

    def select_longest(column: str) -> pl.Expr:
        values = pl.when(IS_KEPT).then(column).first(ignore_nulls=True)
        return values.over("first_call_key", order_by=[-pl.col("turns"), "precedence"])

    is_other_log = pl.col("first_call_key").is_not_null() & (select_longest("format") != pl.col("format"))
    return pl.when(is_other_log).then(select_longest("run_id"))


def get_ranking_keys() -> list[pl.Expr]:
    tokens = pl.col("input_tokens") + pl.col("output_tokens")
    scores = [-pl.col(name).fill_null(float("-inf")) for name in ("score", "judge_score")]
    return [
        *scores,
        pl.col("errors"),
        tokens,
        pl.col("precedence"),
    ]


def is_not_best(runs: pl.DataFrame, best_n: int) -> pl.Expr:
    # Files number their tasks alike, so an id names one task across files only where the text agrees too.
    tasks = runs.with_columns(task=pl.col("task_hash").min().over("source", "task_id"))
    return pl.lit(
        tasks.select(IS_KEPT.cum_sum().over("task_id", "task", order_by=get_ranking_keys()) > best_n).to_series()
    )
