"""The images of `vision` rows, from the image store to the cells of a Parquet file."""

from msgspec.structs import replace

from distill_pipeline.core.identity import compute_image_hash
from distill_pipeline.core.images.references import detach_images
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.messages.trajectory import Trajectory

ImageCell = dict[str, bytes | str]  # `bytes` and `path`, as the Image feature of `datasets` stores an image


def detach_run_images(run: Trajectory) -> tuple[Trajectory, list[list[str]]]:
    """Return `run` with placeholders, and the image ids of each conversation. Redaction could alter an id in a text."""
    detached = [detach_images(conversation.messages) for conversation in run.conversations]
    main, *children = (
        replace(conversation, messages=messages, explicit_calls=None)
        for conversation, (messages, _) in zip(run.conversations, detached, strict=True)
    )
    return replace(main, children=children), [image_ids for _, image_ids in detached]


def load_image_cells(store: ImageStore, image_ids: list[str]) -> list[ImageCell]:
    """Return the images without their metadata. Each `path` is a file name made of the hash of the published bytes."""
    from distill_pipeline.core.images.decoding import strip_metadata  # only runs with images need Pillow

    cells: dict[str, ImageCell] = {}
    for image_id in dict.fromkeys(image_ids):
        image = strip_metadata(store.read(image_id))
        cells[image_id] = {"bytes": image.data, "path": f"{compute_image_hash(image.data)[:32]}.{image.format}"}
    return [cells[image_id] for image_id in image_ids]
