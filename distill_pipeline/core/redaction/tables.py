"""Redact the text columns of the pipeline's own tables: ids, names of models, and reasons."""

import polars as pl

from distill_pipeline.core.redaction.redactor import Redactor


def redact_columns(table: pl.DataFrame, redactor: Redactor) -> pl.DataFrame:
    """Redact each string column of `table`. An id gets the same placeholder in every table, so joins still work."""
    for name in [name for name, dtype in table.schema.items() if dtype == pl.String]:
        values = table[name].drop_nulls().unique()
        if redactor.may_contain_secret(values.str.join("\n").item()):
            redact = redactor.redact_id if name.endswith("_id") else redactor.redact_text
            table = table.with_columns(pl.col(name).replace(values, pl.Series(map(redact, values), dtype=pl.String)))
    return table
