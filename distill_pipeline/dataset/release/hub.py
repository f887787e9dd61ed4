"""Push the newest version to the Hugging Face Hub, so that a reader sees either all of it or the previous one."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.dataset import ReleaseSettings
from distill_pipeline.core.storage import LogFunction, StateDirectory, read_cache, write_json
from distill_pipeline.dataset.release.manifest import MANIFEST_NAME, Manifest
from distill_pipeline.errors import ConfigurationError, PipelineError, RunError

MAX_FILES_PER_COMMIT = 100  # the Hub recommends 50 to 100
_CARD = "README.md"
# Without a card that lists its data files, `load_dataset` would load whichever files have arrived.
_PLACEHOLDER_CARD = b"""---
viewer: false
configs:
- config_name: default
  data_files: upload-in-progress.parquet
---

The first version of this dataset is being uploaded.
"""


def push_latest_version(settings: Settings, manifest: Manifest, log: LogFunction = print) -> None:
    """Push and tag the version of `manifest`. Older versions are not pushed: they may hold withdrawn rows."""
    repo_id, state_directory = settings.hub_repo, StateDirectory(settings.state_dir)
    if repo_id is None or manifest.is_sample:
        return
    with state_directory.lock(log):
        pushed_versions = read_cache(state_directory.pushed, dict[str, str]) or {}
        if pushed_versions.get(repo_id) == manifest.version:
            return
        try:
            tag = _push_version(settings, repo_id, state_directory.datasets / manifest.version, manifest)
        except PipelineError:
            raise
        except Exception as error:  # the client raises its own errors, its HTTP library's and OSError
            raise RunError(
                f"{manifest.version} is complete in {state_directory.datasets}, but could not be pushed to "
                f"{repo_id}: {error}\nThe next run retries."
            ) from None
        write_json(state_directory.pushed, pushed_versions | {repo_id: manifest.version})
    log(f"Pushed {manifest.version} to {repo_id} with the tag {tag}.")


def _push_version(settings: ReleaseSettings, repo_id: str, directory: Path, manifest: Manifest) -> str:
    """Return the tag. The card lists its data files by name, so the commit that replaces it switches the version."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi  # slow to import

    from distill_pipeline.dataset.release.card import render_card

    api = HfApi()
    repo_id = api.create_repo(repo_id, repo_type="dataset", private=settings.hub_private, exist_ok=True).repo_id
    if settings.hub_private and not api.dataset_info(repo_id).private:
        raise ConfigurationError(f"{repo_id} is public. Make it private, or set hub_private = false to push to it.")
    remote_paths = set(api.list_repo_files(repo_id, repo_type="dataset"))
    paths = {file.path for file in manifest.files}
    # A data file's name contains its hash, so an existing one needs no upload.
    additions = [CommitOperationAdd(path, directory / path) for path in sorted(paths - remote_paths)]
    deletions = [CommitOperationDelete(path) for path in sorted(remote_paths - paths) if path.startswith("data/")]
    switch = [
        CommitOperationAdd(MANIFEST_NAME, directory / MANIFEST_NAME),
        CommitOperationAdd(_CARD, render_card(manifest, repo_id).encode()),
    ]
    operations: list[Any] = [*additions, *switch, *deletions]
    batches: list[Sequence[Any]] = [operations]
    if len(operations) > MAX_FILES_PER_COMMIT:
        if MANIFEST_NAME not in remote_paths:
            additions.insert(0, CommitOperationAdd(_CARD, _PLACEHOLDER_CARD))
        batches = [
            *batched(additions, MAX_FILES_PER_COMMIT, strict=False),
            *batched([*switch, *deletions], MAX_FILES_PER_COMMIT, strict=False),
        ]
    for number, batch in enumerate(batches, 1):
        message = f"Release {manifest.version}" + (f" ({number} of {len(batches)})" if len(batches) > 1 else "")
        commit_id = api.create_commit(repo_id, batch, commit_message=message, repo_type="dataset").oid

    tags = {tag.name: tag.target_commit for tag in api.list_repo_refs(repo_id, repo_type="dataset").tags}
    # The name exists already if another state directory pushed to this repository.
    is_name_free = tags.get(manifest.version, commit_id) == commit_id
    tag = manifest.version if is_name_free else f"{manifest.version}-{commit_id[:8]}"
    api.create_tag(repo_id, tag=tag, revision=commit_id, repo_type="dataset", exist_ok=True)
    return tag
