"""Move the images that a dataset row lists beside its messages to the positions that the messages mark for them."""

from typing import Any

IMAGE_COLUMNS = ("images", "image")
_TAG = "<image>"  # LLaVA and LLaMA-Factory


def insert_images(messages: list[Any], images: Any) -> list[Any] | None:
    """Return `messages` with `images` in place of their `<image>` tags and of TRL's image parts without content.

    Return None if the two counts differ, since the row then does not say where the model saw which.
    """
    images = images if isinstance(images, list) else [images]
    image_blocks: list[dict[str, Any]] = []

    def create_image_block() -> dict[str, Any]:
        image_blocks.append({"type": "image"})
        return image_blocks[-1]

    def convert_content(content: Any) -> Any:
        if isinstance(content, list):
            return [create_image_block() if _is_empty_image_part(part) else part for part in content]
        if not (isinstance(content, str) and _TAG in content):
            return content
        texts = [text.strip("\n") for text in content.split(_TAG)]
        blocks = [block for text in texts[1:] for block in (create_image_block(), {"type": "text", "text": text})]
        return [block for block in [{"type": "text", "text": texts[0]}, *blocks] if block.get("text") != ""]

    converted = [
        {key: convert_content(value) if key in ("content", "value") else value for key, value in message.items()}
        if isinstance(message, dict)
        else message
        for message in messages
    ]
    if len(image_blocks) != len(images):
        return None
    for block, image in zip(image_blocks, images, strict=True):
        block["image"] = image
    return converted


def _is_empty_image_part(part: Any) -> bool:
    if not isinstance(part, dict) or part.get("type") != "image":
        return False
    return not any(value for key, value in part.items() if key not in ("type", "index"))
