"""The runs of other tools' logs: whole conversations, sessions that forked, and threads of linked calls."""

from collections import Counter
from typing import Any

import msgspec
import polars as pl

from distill_pipeline.core.outcomes import MAPPED
from distill_pipeline.core.text import compute_digest
from distill_pipeline.ingest.linking.assembly import assemble_conversation
from distill_pipeline.ingest.linking.fingerprints import CallFingerprint
from distill_pipeline.ingest.linking.forks import count_shared_replies
from distill_pipeline.ingest.linking.linker import CallThread, ThreadStep, link_calls
from distill_pipeline.ingest.parse_results import Conversation, LogMetadata
from distill_pipeline.ingest.rows import ConversationRow, get_unmasked_replies, store_conversation
from distill_pipeline.ingest.runs.families import add_family_columns
from distill_pipeline.ingest.runs.outcome_tables import apply_outcome_tables
from distill_pipeline.ingest.runs.store_tables import StoreTables
from distill_pipeline.ingest.store import PackWriter, TrajectoryStore
from distill_pipeline.ingest.summary import CONTENT_HASHES

COPIED_SESSIONS = "conversations that another file holds as well, or goes on with"
REVERTED_SESSIONS = "conversations that a revert replaced"
_HASH_LIST = pl.List(pl.UInt64)
# The columns of a thread's row that its calls' rows decide.
_THREAD_SCHEMA: dict[str, Any] = {
    "source": pl.Int32,
    **dict.fromkeys(["line", "offset", "size", "calls"], pl.Int64),
    **dict.fromkeys(["run_id", "given_task_id", "status"], pl.String),
    "score": pl.Float64,
    "ids": _HASH_LIST,
    "family": _HASH_LIST,
}
_decode_fingerprint = msgspec.json.Decoder(CallFingerprint).decode


def find_logged_runs(tables: StoreTables, skipped: Counter[str]) -> pl.DataFrame:
    """Return one row per run, and count what gives none in `skipped`."""
    conversations, calls = (
        tables.read_table(name).with_columns(pl.col("line") + pl.col("line_base")).drop("line_base")
        for name in ("conversations", "calls")
    )
    is_reverted = pl.col("revision") < pl.col("revision").max().over("thread_key")
    skipped[REVERTED_SESSIONS] += conversations.filter(is_reverted).height
    conversations = conversations.filter(~is_reverted)
    parts = [*_resolve_forks(conversations, tables, skipped), _link_threads(calls, tables, skipped)]
    runs = pl.concat(part.select(conversations.columns) for part in parts)
    if runs.is_empty():
        return runs
    names_no_field = tables.select_sources(lambda source: not source.outcome or source.outcomes)
    is_all_good = names_no_field & tables.select_sources(lambda source: source.all_good)
    model_ids = pl.Series([source.model_id or None for source in tables.settings], dtype=pl.String)
    runs = runs.with_columns(
        status=pl.when(is_all_good).then(pl.lit(MAPPED)).otherwise("status"),
        score=pl.when(~is_all_good).then("score"),
        model_id=pl.coalesce(pl.lit(model_ids).gather("source"), "model_id"),
        is_unjudged=names_no_field,
    )
    runs = apply_outcome_tables(add_family_columns(runs), tables)
    return runs.sort("source", "line", "offset", "record", "run_id").with_columns(
        run_number=pl.int_range(pl.len()).over("source"),
        started=pl.when(pl.col("time") > 0).then((pl.col("time") * 1e6).cast(pl.Int64)),
        outcome_from=pl.when(pl.col("status").is_not_null()).then(pl.lit("outcome line")),
    )


def _resolve_forks(conversations: pl.DataFrame, tables: StoreTables, skipped: Counter[str]) -> list[pl.DataFrame]:
    """Mask the replies that a session shares with another, and drop a session that has none of its own."""
    is_session = pl.col("reply_ids").list.len() > 0
    # The order must not depend on the files' names.
    sessions = conversations.filter(is_session).sort("is_sub_agent", "time", "text_hash", "source")
    shared = pl.Series(count_shared_replies(sessions["reply_ids"].to_list()), dtype=pl.Int64)
    sessions = sessions.with_columns(shared=shared, family=pl.concat_list("family", pl.col("reply_ids").list.first()))
    is_copy = pl.col("shared") == pl.col("reply_ids").list.len()
    skipped[COPIED_SESSIONS] += sessions.filter(is_copy).height
    forks = sessions.filter(~is_copy, pl.col("shared") > 0)
    keys = forks.select(pl.format("{} {} {}", "pack", "record", "shared")).to_series()
    jobs = forks.select("pack", "record", "shared", "size").rows()
    masked = tables.derive_rows("forks", ConversationRow, keys, lambda index: (jobs[index], jobs[index][3]), _mask_fork)
    changed = ["pack", "record", *CONTENT_HASHES, "target_count", "target_tokens", "is_cut_off", "is_empty"]
    changed += ["failed_step_count", "first_call_key"]
    first_own_ids = forks.select(pl.col("reply_ids").list.get("shared")).to_series()
    run_ids = pl.Series([f"{reply_id:016x}" for reply_id in first_own_ids], dtype=pl.String)
    forks = forks.with_columns(*masked.select(changed), run_id=run_ids)
    return [conversations.filter(~is_session), sessions.filter(shared=0), forks]


def _mask_fork(job: tuple[str, int, int, int], store: TrajectoryStore, writer: PackWriter) -> ConversationRow:
    pack, record, shared_count, _ = job
    trajectory = store.load_trajectory(pack, record)
    for reply in get_unmasked_replies(trajectory.messages)[:shared_count]:
        reply.is_masked = True
    return store_conversation(Conversation(trajectory, LogMetadata()), writer)


def _link_threads(calls: pl.DataFrame, tables: StoreTables, skipped: Counter[str]) -> pl.DataFrame:
    columns = calls.to_dict(as_series=False)
    fingerprints = list(map(_decode_fingerprint, columns["fingerprint"]))
    directory_keys = [hash(source.file.path.rpartition("/")[0]) for source in tables.index.sources]
    for number, (fingerprint, source) in enumerate(zip(fingerprints, columns["source"], strict=True)):
        fingerprint.numbers, fingerprint.directory_key = [number], directory_keys[source]
    threads, unlinked = link_calls(fingerprints)
    skipped.update(unlinked)
    threads.sort(key=lambda thread: thread.steps[-1].numbers)  # in the order of the packs
    counted: set[int] = set()
    rows = pl.DataFrame(
        [_describe_thread(thread, columns, counted) for thread in threads], _THREAD_SCHEMA, orient="row"
    )
    jobs = [_build_thread_job(thread, columns) for thread in threads]
    keys, sizes = pl.Series(map(compute_digest, jobs), dtype=pl.String), rows["size"].to_list()
    runs = tables.derive_rows(
        "threads", ConversationRow, keys, lambda index: (jobs[index], sizes[index]), _store_thread
    )
    return runs.with_columns(*rows).with_columns(
        task_id=pl.coalesce("given_task_id", "task_id"),
    )


def _describe_thread(thread: CallThread, columns: dict[str, list[Any]], counted: set[int]) -> tuple[Any, ...]:
    """Return the values of _THREAD_SCHEMA. A call counts for the first thread that has it as a target."""
    numbers = [number for step in thread.steps for number in step.numbers]
    own = [number for step in thread.steps if not step.is_masked for number in step.numbers]
    last, call_count = numbers[-1], len(set(own) - counted)
    counted.update(own)
    graded = next((number for number in reversed(own) if columns["status"][number]), last)
    return (
        columns["source"][last],
        columns["line"][last],
        columns["offset"][last],
        sum(columns["size"][number] for number in numbers),
        call_count,
        f"{thread.key:016x}",
        next(filter(None, (columns["task_id"][number] for number in numbers)), None),
        columns["status"][graded],
        columns["score"][graded],
        [key for number in reversed(own) for key in columns["ids"][number]],
        [*dict.fromkeys(key for number in reversed(numbers) for key in columns["family"][number]), *thread.family],
    )


ThreadJob = tuple[list[tuple[str, int]], list[ThreadStep]]  # the calls' records, and steps that index into them


def _build_thread_job(thread: CallThread, columns: dict[str, list[Any]]) -> ThreadJob:
    records: list[tuple[str, int]] = []
    steps = []
    for step in thread.steps:
        steps.append(msgspec.structs.replace(step, numbers=list(range(len(records), len(records) + len(step.numbers)))))
        records += [(columns["pack"][number], columns["record"][number]) for number in step.numbers]
    return records, steps


def _store_thread(job: ThreadJob, store: TrajectoryStore, writer: PackWriter) -> ConversationRow:
    records, steps = job
    return store_conversation(assemble_conversation(steps, [call for (call,) in store.load_calls(records)]), writer)
