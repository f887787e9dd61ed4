"""Serve a stored image as it would be published."""

from starlette.responses import Response

from distill_pipeline.core.images.decoding import decode_image, strip_metadata
from distill_pipeline.core.images.references import IMAGE_ID
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.review.errors import NotFoundError


def build_image_response(state: StateDirectory, image_id: str) -> Response:
    """Return a PNG or a JPEG. Any other content raises ImageError, so a log cannot make the page serve a script."""
    store = ImageStore(state)
    if not (IMAGE_ID.fullmatch(image_id) and store.find_path(image_id)):
        raise NotFoundError("This image is not stored.")
    decode_image(data := store.read(image_id))
    image = strip_metadata(data)
    return Response(image.data, media_type=f"image/{image.format}", headers={"Cache-Control": "no-store"})
