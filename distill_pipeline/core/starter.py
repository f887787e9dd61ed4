"""Write the starter project, for `distill-pipeline init` and `dg scaffold defs`."""

import shutil
from collections.abc import Callable
from pathlib import Path

STARTER_DIRECTORY = Path(__file__).parents[1] / "cli" / "starter"
# The raw records hold secrets as they were written, and .env holds the keys.
PRIVATE_PATTERNS = [".distill/", ".env"]
# What Python writes, and Dagster when DAGSTER_HOME is this directory.
GENERATED_PATTERNS = [
    "__pycache__/",
    "/history/",
    "/storage/",
    "/schedules/",
    "/logs/",
    "/.nux/",
    "/.tmp_dagster_home*/",
]


def write_starter_files(directory: Path, log: Callable[[str], None], includes_dagster_files: bool = True) -> None:
    """Copy each starter file that `directory` lacks, and make git ignore the state."""
    directory.mkdir(parents=True, exist_ok=True)
    for file in sorted(STARTER_DIRECTORY.iterdir()):
        if not file.is_file() or (file.suffix == ".yaml" and not includes_dagster_files):
            continue
        if (directory / file.name).exists():
            log(f"Kept your {directory / file.name}")
        else:
            log(f"Wrote {shutil.copyfile(file, directory / file.name)}")
    _update_gitignore(directory / ".gitignore", log)


def _update_gitignore(path: Path, log: Callable[[str], None]) -> None:
    if not path.exists():
        path.write_text("\n".join([*PRIVATE_PATTERNS, *GENERATED_PATTERNS, ""]))
        log(f"Wrote {path}")
    elif missing := [line for line in PRIVATE_PATTERNS if line.encode() not in path.read_bytes().splitlines()]:
        with path.open("a") as file:
            file.write("\n".join(["", *missing, ""]))
        log(f"Added {' and '.join(missing)} to your {path}")
