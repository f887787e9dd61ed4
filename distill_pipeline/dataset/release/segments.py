"""Decide which runs share a shard. New runs should change few shards, and many small files should not make many."""

from collections.abc import Iterator

import polars as pl
from xxhash import xxh3_64_intdigest as hash64

from distill_pipeline.core.summaries import SourceSummary
from distill_pipeline.ingest.sources import get_cost_factor

# A run belongs to the segment of its file where it begins, so appending touches only the last segment.
SEGMENT_BYTES = 128 << 20
# A directory's smaller files share segments of about this size, which is less so that all cores get work.
SHARED_BYTES = 48 << 20
# A segment's runs with images are divided again, since its raw lines need not hold their bytes.
SEGMENT_IMAGES = 1000


def split_into_segments(selection: pl.DataFrame, sources: list[SourceSummary]) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield each segment's name and its rows of the selection."""
    in_directory = [number for number in selection["source"].unique() if sources[number].root != sources[number].path]
    files = selection.filter(pl.col("source").is_in(in_directory)).group_by("source")
    small = files.agg(pl.col("started").min(), size=pl.col("size").sum()).filter(pl.col("size") < SHARED_BYTES)
    names = _name_shared_segments(small.sort("started", "source"), sources)
    roots = {root: number for number, root in enumerate(dict.fromkeys(source.root for source in sources))}

    own = {
        number: f"{roots[source.root]:03}" + (f"-{_hash_path(source.path)}" if source.root != source.path else "")
        for number in selection["source"].unique()
        if (source := sources[number])
    }
    shared = {number: f"{roots[sources[number].root]:03}-{name}" for number, name in names.items()}
    # A format that is slower to read gets smaller segments, so that one file of it keeps all cores at work.
    cost_factors = {number: get_cost_factor(sources[number].format) for number in own}
    work = pl.col("offset") * pl.col("source").replace_strict(cost_factors, return_dtype=pl.Int64)
    segment = (work // SEGMENT_BYTES).cast(pl.String).str.zfill(5)
    name = pl.coalesce(
        pl.col("source").replace_strict(shared, default=None, return_dtype=pl.String),
        pl.format("{}-{}", pl.col("source").replace_strict(own, return_dtype=pl.String), segment),
    )
    selection = selection.with_columns(segment=name)
    if selection["image_count"].sum():
        image_count = pl.col("image_count")
        part = ((image_count.cum_sum().over("segment") - image_count) // SEGMENT_IMAGES).cast(pl.String).str.zfill(5)
        name = pl.when(image_count > 0).then(pl.format("{}-{}", "segment", part)).otherwise("segment")
        selection = selection.with_columns(segment=name)
    for (key,), runs in selection.partition_by("segment", as_dict=True).items():
        yield str(key), runs


def _name_shared_segments(files: pl.DataFrame, sources: list[SourceSummary]) -> dict[int, str]:
    """Oldest first, so that new files come last. A file's own name and size decide whether it ends a segment."""
    names: dict[int, str] = {}
    current: dict[str, str] = {}
    for number, size in files.select("source", "size").rows():
        source = sources[number]
        names[number] = current.setdefault(source.root, _hash_path(source.path))
        if hash64(source.path.encode(errors="replace")) % SHARED_BYTES < size:
            del current[source.root]
    return names


def _hash_path(path: str) -> str:
    return f"{hash64(path.encode(errors='replace')):016x}"[:10]
