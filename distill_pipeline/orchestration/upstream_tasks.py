"""The `tasks` asset of a pipeline with `tasks_asset`. It stores the upstream value, for every later step to read."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dagster as dg

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory, write_atomically
from distill_pipeline.core.text import compute_digest, to_json
from distill_pipeline.errors import InputError, PipelineError
from distill_pipeline.orchestration.metadata import describe_tasks
from distill_pipeline.orchestration.pipeline import CorpusPipeline
from distill_pipeline.tasks import Task, load_tasks


def build_tasks_asset(pipeline: CorpusPipeline, upstream_input: dg.AssetIn) -> dg.AssetsDefinition:
    upstream_name = upstream_input.key.to_user_string() if upstream_input.key else "tasks_asset"

    @dg.asset(
        key=pipeline.get_asset_key("tasks"),
        ins={"upstream_value": upstream_input},
        description=f"What the agent is asked to do: a stored copy of the value of `{upstream_name}`.",
        kinds={"json"},
        **pipeline.asset_options,
        **pipeline.op_options,
    )
    def tasks(context: dg.AssetExecutionContext, upstream_value: Any) -> dg.MaterializeResult:
        with pipeline.open_step(context) as settings:
            parsed_tasks = parse_upstream_value(upstream_value, upstream_name, settings)
            state = StateDirectory(settings.state_dir)
            with state.lock(context.log.info), write_atomically(state.upstream_tasks) as temporary_path:
                temporary_path.touch(0o600)  # the prompts are not redacted
                temporary_path.write_bytes(to_json(parsed_tasks))
        metadata = describe_tasks(parsed_tasks, Redactor.from_settings(settings))
        return dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(compute_digest(parsed_tasks)))

    return tasks


def parse_upstream_value(value: Any, asset_name: str, settings: Settings) -> list[Task]:
    """Read a table, a list of dicts, a path, or a dict from partition keys to these, as `tasks` would be read."""
    partitions = [value[key] for key in sorted(value)] if isinstance(value, Mapping) else [value]
    paths = [str(partition) for partition in partitions if isinstance(partition, str | Path)]
    tables = [partition for partition in partitions if not isinstance(partition, str | Path)]
    rows = [row for table in tables for row in _to_rows(table, asset_name)]
    if not rows and not paths:
        raise InputError(f"The asset {asset_name} has no rows.")
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        file.writelines(to_json(row) + b"\n" for row in rows)
        file.flush()
        entries = [file.name, *paths] if rows else paths
        try:
            return load_tasks(settings.model_copy(update={"tasks": entries, "task_ids": []}))
        except PipelineError as error:
            raise InputError(str(error).replace(file.name, f"the asset {asset_name}")) from None


def _to_rows(table: Any, asset_name: str) -> list[dict[str, Any]]:
    # Imported here, since both are slow to import.
    import polars as pl
    import pyarrow as pa

    if isinstance(table, list) and all(isinstance(row, dict) for row in table):
        return table
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    if not hasattr(table, "__arrow_c_stream__"):
        raise InputError(
            f"The value of the asset {asset_name} is a {type(table).__name__}. "
            "tasks_asset takes a polars, pandas or Arrow table, a list of dicts or a path."
        )
    try:
        arrow_table = pa.table(table)
    except pa.ArrowException as error:
        raise InputError(f"The asset {asset_name} cannot be converted to an Arrow table: {error}") from None
    # pandas exports an unnamed index as a column.
    return arrow_table.select([name for name in arrow_table.column_names if name != "__index_level_0__"]).to_pylist()
