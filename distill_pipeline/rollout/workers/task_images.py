"""Load the images that a task's `images` column names."""

import PIL.Image
import PIL.ImageOps

from distill_pipeline.core.images.decoding import ImageError, check_byte_count, decode_image
from distill_pipeline.core.images.references import MISSING
from distill_pipeline.errors import InputError
from distill_pipeline.tasks import Task

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def load_task_images(task: Task) -> list[PIL.Image.Image]:
    """Return the images of `task`, upright as a viewer shows them. Raise InputError if one cannot be published."""
    images = []
    for path in task.images:
        try:
            check_byte_count(path.stat().st_size)
            image = PIL.ImageOps.exif_transpose(decode_image(path.read_bytes()))
        except OSError as error:
            raise InputError(f"{MISSING}: {path}: {error.strerror}") from None
        except ImageError as error:
            raise InputError(f"{error.reject_reason}: {path}: {error}") from None
        images.append(image if image.mode in _PNG_MODES else image.convert("RGB"))  # smolagents sends PNG
    return images
