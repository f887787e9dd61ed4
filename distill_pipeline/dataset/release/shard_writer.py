"""Write the data files for one segment of one raw file. An unchanged segment is never written again."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import msgspec
import polars as pl
import polars.selectors as cs
import pyarrow as pa
import pyarrow.parquet as pq

from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.messages.rendering import Turn, clear_failures, has_alternating_roles, remove_reasoning
from distill_pipeline.core.messages.token_counts import count_tokens
from distill_pipeline.core.messages.trajectory import Origin, Trajectory
from distill_pipeline.core.parallel import split_into_batches
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.redaction.batch import RedactionBatch
from distill_pipeline.core.redaction.runs import redact_runs
from distill_pipeline.core.settings.dataset import RowSettings
from distill_pipeline.core.text import compute_digest, compute_file_digest
from distill_pipeline.dataset.configs import CONFIGS
from distill_pipeline.dataset.configs.config import Row, SelectedRun, SelectionKind
from distill_pipeline.dataset.release.arrow_tables import SCHEMAS, to_arrow_table
from distill_pipeline.dataset.release.images import detach_run_images, load_image_cells
from distill_pipeline.dataset.release.manifest import DataFile, DatasetShard
from distill_pipeline.ingest.store import TrajectoryStore

# These bound memory: the raw bytes of the runs that are redacted together, and the tokens of a row group.
BATCH_BYTES = 16 << 20
GROUP_TOKENS = 1 << 20
IMAGE_BYTES_PER_TOKEN = 8  # so a row group has at most 8 MiB of images, besides those of its last row


class _SelectionRow(msgspec.Struct, gc=False):
    kind: SelectionKind
    split: str
    task_id: str
    run_id: str
    model_id: str
    source_path: str
    pack: str
    record: int
    line: int
    size: int
    partner_pack: str | None
    partner_record: int | None
    is_generated: bool = False


_decode_selection = msgspec.json.Decoder(list[_SelectionRow]).decode


@dataclass
class ShardJob:
    name: str
    selection: pl.DataFrame
    settings: RowSettings
    redactor: Redactor | None
    store_directory: Path
    image_store: ImageStore
    directory: Path  # of the version


def write_shard(job: ShardJob) -> DatasetShard:
    return _ShardWriter(job).write()


class _ShardWriter:
    def __init__(self, job: ShardJob) -> None:
        self._job = job
        self._settings = job.settings
        self._shard = DatasetShard()
        self._redacted: Counter[str] = Counter()
        self._configs = [CONFIGS[name] for name in dict.fromkeys(job.settings.formats)]
        self._schemas = SCHEMAS
        if "is_generated" in job.selection.columns:
            self._schemas = {name: SCHEMAS[name].append(pa.field("is_generated", pa.bool_())) for name in SCHEMAS}
        self._store = TrajectoryStore(job.store_directory)
        self._needs_calls = any(config.needs_calls for config in self._configs)
        self._lengths: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
        self._most_tokens: Counter[tuple[str, str]] = Counter()
        self._pairs: set[str] = set()
        self._last_measured = ("", "", 0)  # config, run_id and source_line

    def write(self) -> DatasetShard:
        writers: dict[tuple[str, str], pq.ParquetWriter] = {}
        with ExitStack() as stack:
            for key, rows in self._build_row_groups():
                if key not in writers:
                    writers[key] = stack.enter_context(self._open_writer(*key))
                writers[key].write_table(to_arrow_table(rows, self._schemas[key[0]]))
        for config, split in sorted(writers):
            temporary, lengths = self._get_temporary_path(config, split), self._lengths[config, split]
            content = compute_file_digest(temporary)
            # The hash is in the name so that no cache of `latest` can serve an older version's rows.
            path = f"data/{config}/{split}-{self._job.name}-{content[:12]}.parquet"
            temporary.rename(self._job.directory / path)
            lengths_in_order, most_tokens = dict(sorted(lengths.items())), self._most_tokens[config, split]
            self._shard.files.append(
                DataFile(path, config, split, content, lengths.total(), lengths_in_order, most_tokens)
            )
        self._shard.redacted = dict(self._redacted)
        return self._shard

    def _build_row_groups(self) -> Iterator[tuple[tuple[str, str], list[Row]]]:
        groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
        tokens: Counter[tuple[str, str]] = Counter()
        columns = cs.by_name(_SelectionRow.__struct_fields__, require_all=False)
        selection = _decode_selection(self._job.selection.select(columns).write_json())
        for entries in split_into_batches(selection, lambda entry: entry.size, BATCH_BYTES):
            batch = self._job.redactor.create_batch() if self._job.redactor else None
            for entry in entries:
                for config, row in self._build_rows(entry, batch):
                    if length := self._validate_row(*(key := (config, entry.split)), row):
                        if "images" in row:
                            row["images"] = load_image_cells(self._job.image_store, row["images"])
                            length += sum(len(cell["bytes"]) for cell in row["images"]) // IMAGE_BYTES_PER_TOKEN
                        groups[key].append(row)
                        tokens[key] += length
                        self._shard.generated_count += entry.is_generated
                        if tokens[key] >= GROUP_TOKENS:
                            del tokens[key]
                            yield key, groups.pop(key)
                if batch and batch.has_unredacted_secret:
                    self._shard.problems["no_secrets"] = (
                        f"A row of task {entry.task_id} still holds a secret after redaction. List it in `withdraw`."
                    )
            self._redacted += batch.replacement_counts if batch else Counter()
        yield from groups.items()

    def _build_rows(self, entry: _SelectionRow, batch: RedactionBatch | None) -> Iterator[tuple[str, Row]]:
        origin = Origin(entry.source_path, entry.line)
        runs = [self._load_run(entry.pack, entry.record, origin)]
        if entry.partner_pack and entry.partner_record:
            runs.append(self._load_run(entry.partner_pack, entry.partner_record, origin))
        image_ids: list[list[str]] = []
        if entry.kind == "vision":
            runs[0], image_ids = detach_run_images(runs[0])
        run, *partner = redact_runs(batch, runs) if batch else runs
        selected = SelectedRun(run, entry.kind, partner[0] if partner else None, image_ids)
        columns = {
            "task_id": entry.task_id,
            "run_id": entry.run_id,
            "model_id": entry.model_id,
            "source_path": run.origin.path,
            "is_generated": entry.is_generated,
        }
        for config in self._configs:
            if entry.kind in config.kinds:
                for row in config.rows(selected):
                    row.update(columns)
                    yield config.name, row

    def _load_run(self, pack: str, record: int, origin: Origin) -> Trajectory:
        run = self._store.load_trajectory(pack, record, origin, calls=self._needs_calls)
        if self._settings.train_on_failed_steps:
            run = clear_failures(run)
        return run if self._settings.keep_reasoning else remove_reasoning(run)

    def _validate_row(self, config: str, split: str, row: Row) -> int | None:
        """Check `row` as it will be published, and return its length in tokens, or None to leave it out."""
        if "chosen" in row:  # redaction can make its sides equal, or two pairs
            pair = compute_digest([row["prompt"], row["chosen"], row["rejected"]])
            if row["chosen"][0]["content"].strip() == row["rejected"][0]["content"].strip() or pair in self._pairs:
                return None
            self._pairs.add(pair)
        conversations, length, most_tokens = self._measure_row(config, row)
        if length > (self._settings.token_limit or length):
            self._shard.too_long += 1
            return None
        if not all(has_alternating_roles([turn["role"] for turn in turns]) for turns in conversations):
            self._shard.problems["roles_alternate"] = f"A {config} row of run {row['run_id']} has bad roles."
        if not all(turn["content"].strip() or "tool_calls" in turn for turn in _get_targets(row, conversations)):
            self._shard.problems["no_empty_targets"] = f"A {config} row of run {row['run_id']} has an empty target."
        self._lengths[config, split][_round_up_length(length)] += 1
        self._most_tokens[config, split] = max(self._most_tokens[config, split], most_tokens)
        return length

    def _measure_row(self, config: str, row: Row) -> tuple[list[list[Turn]], int, int]:
        """Return the conversations of `row` as text, their greatest length, and their greatest upper bound."""
        if (CONFIGS[config].same_text_as, row["run_id"], row["source_line"]) != self._last_measured:
            conversations = CONFIGS[config].conversations(row)
            lengths, bounds = zip(
                *(count_tokens(turns, self._settings.tokenizer) for turns in conversations), strict=True
            )
            self._last_measured, self._measures = (
                (config, row["run_id"], row["source_line"]),
                (conversations, max(lengths), max(bounds)),
            )
        return self._measures

    def _get_temporary_path(self, config: str, split: str) -> Path:
        return self._job.directory / "data" / config / f"{split}-{self._job.name}.tmp"

    def _open_writer(self, config: str, split: str) -> pq.ParquetWriter:
        path = self._get_temporary_path(config, split)
        path.parent.mkdir(parents=True, exist_ok=True)
        return pq.ParquetWriter(
            path, self._schemas[config], compression="zstd", compression_level=1, write_statistics=False
        )


def _get_targets(row: Row, conversations: list[list[Turn]]) -> Iterable[Turn]:
    return compress(row["messages"], row["is_target"]) if "is_target" in row else [turns[-1] for turns in conversations]


def _round_up_length(length: int) -> int:
    """Round up to one of 16 steps per doubling, so that a histogram stays small."""
    step = 1 << max(0, length.bit_length() - 5)
    return -(-length // step) * step
