"""Move a symbolic link atomically."""

import shutil
from pathlib import Path

from distill_pipeline.core.storage import sync_to_disk


def replace_symlink(link: Path, target_name: str) -> None:
    """Point `link` at its sibling `target_name`. `state_url` stores a link to a sibling as a link."""
    if link.is_symlink() and link.readlink() == Path(target_name):
        return
    if link.is_dir() and not link.is_symlink():  # a copy of state_dir followed the link
        shutil.rmtree(link)
    temporary_link = link.with_name(f".{link.name}.tmp")
    temporary_link.unlink(missing_ok=True)
    temporary_link.symlink_to(target_name)
    temporary_link.replace(link)
    sync_to_disk(link.parent)
