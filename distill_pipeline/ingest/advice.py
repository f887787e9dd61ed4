"""The advice for a source that gives its runs no grade."""

import json

from distill_pipeline.ingest.index import IndexedSource


def format_grading_advice(unjudged_runs: int, source: IndexedSource) -> str:
    return (
        f"Nothing says whether {unjudged_runs} of the runs are good, so they are unjudged. "
        "To read and approve them, run:\n\n    distill-pipeline review\n\n"
        "Or give their source one of these lines in distill.toml:\n\n"
        f"[[sources]]\npath = {json.dumps(source.root, ensure_ascii=False)}\n"
        'outcome = "reward"          # the field or score that holds the verdict\n'
        'outcomes = "verdicts.csv"   # a table with the columns id and outcome\n'
        "judge = true                # the judge model grades them\n"
        f"all_good = true             # every one is good{_describe_fields(source)}"
    )


def _describe_fields(source: IndexedSource) -> str:
    names = ", ".join(source.file.chunks[0].field_names)
    return f"\n\nThe first record of {source.file.path} has the fields: {names}." if names else ""
