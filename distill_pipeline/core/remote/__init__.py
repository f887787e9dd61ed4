"""Keep `state_dir` in the object store `state_url`. Without that setting, each function here does nothing.

The stages work on local files alone. A front end restores them before a step, and uploads them during and after it.
"""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from distill_pipeline.core.settings.deployment import DeploymentSettings
from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.errors import ConfigurationError

if TYPE_CHECKING:
    from distill_pipeline.core.remote.session import StateSession


def lease_state(
    settings: DeploymentSettings, log: LogFunction, group: str | None = None, audits_objects: bool = True
) -> AbstractContextManager[None]:
    """Acquire the lease and restore the state. Upload new lines while the block runs, and all other changes after it.

    The holders of one `group`, such as the shards of a run, share the lease. `audits_objects` lists the store first,
    to find missing objects. If the store stays unreachable, the block is interrupted with `StateError`.
    """
    return _open_session(settings, log).open_for_writing(group, audits_objects) if settings.state_url else nullcontext()


def stream_records(settings: DeploymentSettings, log: LogFunction) -> AbstractContextManager[None]:
    """Restore the state, and upload new lines while the block runs. It takes no lease, so it blocks no run."""
    return _open_session(settings, log).open_for_appending() if settings.state_url else nullcontext()


def fetch_state(settings: DeploymentSettings, log: LogFunction) -> None:
    """Update `state_dir` for reading, and upload its new reviews. It takes no lease."""
    if settings.state_url:
        _open_session(settings, log).fetch()


def upload_reviews(settings: DeploymentSettings, log: LogFunction) -> None:
    """Upload the reviews that were appended since `fetch_state`. After an error, the next call uploads them."""
    if settings.state_url:
        _open_session(settings, log).upload_reviews()


@contextmanager
def fetch_task_state[T: DeploymentSettings](settings: T) -> Iterator[T]:
    """Yield settings whose `state_dir` has the current task statuses and reviews, without restoring the rest."""
    if not settings.state_url:
        yield settings
        return
    with tempfile.TemporaryDirectory() as directory:
        state_directory, settings = StateDirectory(Path()), settings.model_copy(update={"state_dir": Path(directory)})
        _open_session(settings, print).download_files(
            [state_directory.state.as_posix(), state_directory.verdicts.as_posix()]
        )
        yield settings


def _open_session(settings: DeploymentSettings, log: LogFunction) -> StateSession:
    try:
        from distill_pipeline.core.remote.session import StateSession
    except ModuleNotFoundError:
        raise ConfigurationError(
            "`state_url` needs obstore: install distill-pipeline with its [s3], [gcs] or [azure] extra."
        ) from None
    return StateSession(settings, log)
