"""The peer that a user could write: join the outcomes, keep each passed run's last call. It repairs no text."""

import sys

import duckdb

corpus, out = sys.argv[1:]
duckdb.execute(
    """
    COPY (
        WITH calls AS NOT MATERIALIZED (
            SELECT * FROM read_ndjson($records, columns = {
                run_id: 'VARCHAR', purpose: 'VARCHAR', call_index: 'BIGINT',
                messages: 'STRUCT(role VARCHAR, content VARCHAR)[]'
            }) WHERE purpose = 'agent'
        ),
        passed AS (SELECT run_id FROM read_ndjson($outcomes) WHERE run_status = 'MAPPED')
        SELECT run_id, arg_max(messages, call_index) AS messages FROM calls
        SEMI JOIN passed USING (run_id) GROUP BY run_id
    ) TO $out (FORMAT parquet)
    """,
    {"records": f"{corpus}/distill/records.ndjson", "outcomes": f"{corpus}/distill/outcomes.ndjson", "out": out},
)
