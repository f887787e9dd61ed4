"""Cap the number of kept runs for each value of a column."""

from collections import Counter, defaultdict

import polars as pl
import xxhash

from distill_pipeline.core.parquet import scan_table
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.dataset.configs import KEPT_RUN_CONFIGS
from distill_pipeline.dataset.curation.groups import GROUP_ALIASES, NO_VALUE, explode_groups
from distill_pipeline.dataset.curation.rules import IS_KEPT, include_duplicates
from distill_pipeline.dataset.curation.schema import CURATED_COLUMNS
from distill_pipeline.dataset.curation.task_columns import TASK_COLUMN_PREFIX, get_task_columns
from distill_pipeline.errors import ConfigurationError


def is_over_group_limit(runs: pl.DataFrame, limits: dict[str, int], released_ids: pl.Series) -> pl.Expr:
    """Match the kept `runs` that do not fit in `limits`. A run needs room in each group that it is in.

    The runs in `released_ids` are admitted first, so a new run never displaces one. The others follow in the
    order of a hash of `run_id`, which favors no source or date. A run with no value in a column is not limited by it.
    """
    is_released = include_duplicates(pl.col("run_id").is_in(released_ids.implode()))
    candidates = runs.with_columns(is_released=is_released).filter(IS_KEPT)
    groups_by_run: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name in limits:
        for run_id, value in explode_groups(candidates, _resolve_column(runs, name), "run_id").iter_rows():
            if value != NO_VALUE:
                groups_by_run[run_id].append((name, value))

    incumbent_ids = set(candidates.filter("is_released")["run_id"])
    counts: Counter[tuple[str, str]] = Counter()
    excess_ids = []
    for run_id in sorted(
        groups_by_run, key=lambda key: (key not in incumbent_ids, xxhash.xxh3_64_intdigest(key.encode()))
    ):
        groups = groups_by_run[run_id]
        if all(counts[name, value] < limits[name] for name, value in groups):
            counts.update(groups)
        else:
            excess_ids.append(run_id)
    return pl.col("run_id").is_in(pl.Series(excess_ids, dtype=pl.String).implode())


def read_released_run_ids(state: StateDirectory) -> pl.Series:
    """Return the ids of the kept runs in the latest version."""
    patterns = [f"data/{config}/*.parquet" for config in KEPT_RUN_CONFIGS]
    paths = [path for directory in state.versions()[-1:] for pattern in patterns for path in directory.glob(pattern)]
    frames = [pl.LazyFrame(schema={"run_id": pl.String}), *(scan_table(path).select("run_id") for path in paths)]
    return pl.concat(frames).unique().collect().to_series()


def _resolve_column(runs: pl.DataFrame, name: str) -> str:
    columns = GROUP_ALIASES | {column: column for column in CURATED_COLUMNS}
    columns |= {column: TASK_COLUMN_PREFIX + column for column in get_task_columns(runs)}
    if name not in columns:
        raise ConfigurationError(f"group_limits: there is no column '{name}'. The columns are: {', '.join(columns)}.")
    return columns[name]
