"""Decide which runs with images can be published. Each image is decoded once, and the result is cached."""

from functools import partial

import polars as pl

from distill_pipeline.core.identity import compute_code_version
from distill_pipeline.core.images.limits import MAX_RUN_IMAGE_BYTES
from distill_pipeline.core.images.references import DAMAGED, IMAGE_DEFECTS, MISSING, OVERSIZED
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.parallel import map_in_processes, split_into_batches
from distill_pipeline.core.parquet import scan_table, write_table
from distill_pipeline.core.settings.dataset import RowSettings
from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.dataset.curation.schema import VISION_IS_OFF
from distill_pipeline.errors import StateError

_BATCH_BYTES = 16 << 20
_DECODING_COST_FACTOR = 10  # the time that a byte of an image takes, relative to a byte of records
_SCHEMA = {"image_id": pl.String, "byte_count": pl.Int64, "defect": pl.String}


def add_image_columns(
    runs: pl.DataFrame, settings: RowSettings, state: StateDirectory, log: LogFunction
) -> pl.DataFrame:
    """Add `image_count`, and `image_defect`: the reject reason that the images of a run give it, or null."""
    runs = runs.with_columns(image_count=pl.col("image_ids").list.len().fill_null(0).cast(pl.Int64))
    if "vision" not in settings.formats or not runs["image_count"].sum():  # then no image is decoded
        known_defect = pl.col("image_ids").list.filter(pl.element().is_in(IMAGE_DEFECTS)).list.first()
        return runs.with_columns(
            image_defect=pl.when(pl.col("image_count") > 0).then(known_defect.fill_null(VISION_IS_OFF))
        )
    uses = runs.select(image_id="image_ids").with_row_index().explode("image_id", empty_as_null=True)
    checks = _check_images(uses["image_id"].drop_nulls().unique().sort().to_list(), state, log)
    is_too_large = pl.col("byte_count").sum() > MAX_RUN_IMAGE_BYTES
    defect = pl.coalesce(pl.col("defect").first(ignore_nulls=True), pl.when(is_too_large).then(pl.lit(OVERSIZED)))
    defects = uses.join(checks, "image_id", "left", maintain_order="left").group_by("index").agg(defect)
    return runs.with_columns(image_defect=defects.sort("index")["defect"])


def _check_images(image_ids: list[str], state: StateDirectory, log: LogFunction) -> pl.DataFrame:
    """Return a row of _SCHEMA for each of `image_ids`."""
    store, cache_path = ImageStore(state), state.cache / f"images-{compute_code_version()}.parquet"
    paths = {image_id: store.find_path(image_id) for image_id in image_ids}
    stored = [(image_id, path.stat().st_size) for image_id, path in paths.items() if path]
    cached = scan_table(cache_path).collect().rows() if cache_path.exists() else []
    defects = {(image_id, byte_count): defect for image_id, byte_count, defect in cached}
    if pending := [image for image in stored if image not in defects]:
        batches = split_into_batches(pending, lambda image: image[1], _BATCH_BYTES)
        work_bytes = _DECODING_COST_FACTOR * sum(byte_count for _, byte_count in pending)
        results = map_in_processes(partial(_find_defects, store), batches, "Checking images", log, work_bytes)
        defects |= zip(pending, (defect for result in results for defect in result), strict=True)
    checks = pl.DataFrame([(*image, defects[image]) for image in stored], _SCHEMA, orient="row")
    if pending:
        for stale_path in state.cache.glob("images-*.parquet"):
            stale_path.unlink()
        write_table(cache_path, checks)
    absent = [(key, 0, key if key in IMAGE_DEFECTS else MISSING) for key, path in paths.items() if not path]
    return pl.concat([checks, pl.DataFrame(absent, _SCHEMA, orient="row")])


def _find_defects(store: ImageStore, images: list[tuple[str, int]]) -> list[str | None]:
    from distill_pipeline.core.images.decoding import ImageError, decode_image  # only runs with images need Pillow

    defects: list[str | None] = []
    for image_id, _ in images:
        try:
            decode_image(store.read(image_id))
            defects.append(None)
        except ImageError as error:
            defects.append(error.reject_reason)
        except StateError:  # its bytes do not have its hash
            defects.append(DAMAGED)
    return defects
