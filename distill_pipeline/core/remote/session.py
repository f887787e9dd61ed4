"""Connect one `state_dir` to one `state_url`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from distill_pipeline.core.remote.bucket import DamagedStateError, StateBucket
from distill_pipeline.core.remote.files import FileSynchronizer, list_chunks
from distill_pipeline.core.remote.lease import StateLease
from distill_pipeline.core.remote.logs import LogSynchronizer
from distill_pipeline.core.remote.manifest import StateManifest
from distill_pipeline.core.remote.watchdog import PeriodicTask, interrupt_on_failure
from distill_pipeline.core.settings.deployment import DeploymentSettings
from distill_pipeline.core.storage import (
    LogFunction,
    StateDirectory,
    open_locked,
    read_cache,
    translate_disk_full_error,
    write_json,
)
from distill_pipeline.errors import ConfigurationError, StateError

UPLOAD_INTERVAL_SECONDS = 2.0


class _StateOrigin(msgspec.Struct):
    """The stored state that the checkpoints of a `state_dir` refer to."""

    url: str
    state_id: str
    lease_id: str = ""  # under which `state_dir` was last restored


class StateSession:
    def __init__(self, settings: DeploymentSettings, log: LogFunction) -> None:
        assert settings.state_url
        if Path.cwd().is_relative_to(settings.state_dir.resolve()):
            raise ConfigurationError("state_url uploads all of state_dir, so state_dir must not contain the project.")
        self._state_directory, self._log = StateDirectory(settings.state_dir), log
        self._lease_seconds = settings.lease_seconds
        self._bucket = StateBucket(settings.state_url, retry_seconds=settings.lease_seconds / 4)
        self._logs = LogSynchronizer(self._bucket, self._state_directory, log)
        self._files = FileSynchronizer(self._bucket, self._state_directory)
        self._origin_path = self._state_directory.checkpoints / "origin.json"
        self._review_log_name = self._state_directory.verdicts.relative_to(self._state_directory.root).as_posix()

    @contextmanager
    def open_for_writing(self, group: str | None, audits_objects: bool) -> Iterator[None]:
        self._connect(may_create=True)
        lease = StateLease(self._bucket, self._lease_seconds, group)
        lease_id = lease.acquire(self._log)
        renewal = PeriodicTask(lease.renew, self._lease_seconds / 8)
        uploader = self._build_uploader(lease)
        try:
            with renewal, interrupt_on_failure(lambda: self._get_failure(renewal, uploader), self._lease_seconds / 32):
                if audits_objects:
                    self._bucket.run_with_manifest(self._audit_objects)
                self._restore(lease_id, uploads_records=True)
                try:
                    with uploader:
                        yield
                except BaseException as error:
                    if not self._get_failure(renewal, uploader):
                        # Paid calls are uploaded after any error. A file that was found corrupt must not be.
                        self._upload(lease, includes_files=not isinstance(error, StateError))
                    raise
                self._upload(lease, includes_files=True)
        finally:
            if not renewal.error:  # otherwise it expires
                lease.release()

    def _get_failure(self, renewal: PeriodicTask, uploader: PeriodicTask) -> str | None:
        """Return why the step must stop: well before its lease can expire, or once paid calls pile up on the disk."""
        timeout = self._lease_seconds / 2
        for task in (renewal, uploader):
            # A first upload may take any time, so for the uploader only errors count.
            if (task is renewal or task.is_failing) and time.monotonic() - task.last_success_time > timeout:
                cause = task.error or f"state_url {self._bucket.url} does not respond."
                return f"{cause}\nThe step was stopped. The next run with this state_dir uploads the remaining calls."
        return None

    @contextmanager
    def open_for_appending(self) -> Iterator[None]:
        self._connect(may_create=True)
        self._restore(None, uploads_records=True)
        try:
            with self._build_uploader(None):
                yield
        finally:
            self._upload(None, includes_files=False)

    def fetch(self) -> None:
        if self._connect(may_create=False):
            self._restore(None, uploads_records=False)
            self.upload_reviews()

    def upload_reviews(self) -> None:
        with self._lock():
            origin = read_cache(self._origin_path, _StateOrigin)
            if origin and origin.url == self._bucket.url and self._state_directory.verdicts.exists():
                self._logs.upload([self._review_log_name])

    def download_files(self, names: list[str]) -> None:
        def download(manifest: StateManifest) -> None:
            index = self._files.read_index(manifest)
            self._files.download(index, [name for name in names if name in index])
            logs = {name: entry for name, entry in manifest.logs.items() if name in names}
            self._logs.restore(msgspec.structs.replace(manifest, logs=logs), lambda name: False)

        if self._bucket.read_manifest():
            self._bucket.run_with_manifest(download)

    def _connect(self, may_create: bool) -> bool:
        """Check that `state_dir` may be merged with the stored state. Return whether there is one."""
        url = self._bucket.url
        with self._lock():
            manifest, origin = self._bucket.read_manifest(), read_cache(self._origin_path, _StateOrigin)
            if origin and origin.url == url:
                if manifest is None or manifest.state_id != origin.state_id:
                    raise DamagedStateError(
                        url, f"it is not the state that {self._state_directory.root} was synchronized with"
                    )
                return True
            if manifest is None:
                if not may_create:
                    return False
                self._log(f"{url} is empty. It now holds this project's state.")
                manifest = self._bucket.create_manifest()
            if not origin or origin.state_id != manifest.state_id:  # a copied prefix keeps its id
                if (manifest.logs or manifest.file_index) and (
                    self._state_directory.state.exists() or self._state_directory.versions()
                ):
                    raise StateError(
                        f"{self._state_directory.root} and {url} hold unrelated states. To use the stored one, move "
                        f"{self._state_directory.root} away. To upload the local one, set state_url to an empty prefix."
                    )
                for path in self._state_directory.checkpoints.glob("*.json"):
                    path.unlink()
            write_json(self._origin_path, _StateOrigin(url, manifest.state_id))
        return True

    def _restore(self, lease_id: str | None, uploads_records: bool) -> None:
        def restore(manifest: StateManifest) -> None:
            origin = read_cache(self._origin_path, _StateOrigin)
            if manifest.lease.is_held and manifest.lease.id == origin.lease_id:
                return  # a step is running on this disk, and has restored it
            self._logs.restore(manifest, lambda name: uploads_records or name == self._review_log_name)
            self._files.restore(manifest)
            if lease_id:
                write_json(self._origin_path, msgspec.structs.replace(origin, lease_id=lease_id))

        with self._lock():
            self._bucket.run_with_manifest(restore)

    def _build_uploader(self, lease: StateLease | None) -> PeriodicTask:
        uploaded_sizes: dict[str, int] = {}

        def upload_new_lines() -> None:
            sizes = {name: (self._state_directory.root / name).stat().st_size for name in self._logs.list_names()}
            if sizes != uploaded_sizes:
                self._upload(lease, includes_files=False)
                uploaded_sizes.clear()
                uploaded_sizes.update(sizes)

        return PeriodicTask(upload_new_lines, min(UPLOAD_INTERVAL_SECONDS, self._lease_seconds / 8))

    def _upload(self, lease: StateLease | None, includes_files: bool) -> None:
        with self._lock():
            self._files.upload_recorded_images(lease.extend if lease else lambda manifest: None)  # before their records
            self._logs.upload(self._logs.list_names(), lease.extend if lease else None)
            if lease and includes_files:
                self._files.upload(lease.extend)

    def _audit_objects(self, manifest: StateManifest) -> None:
        log_chunks = [chunk for entry in manifest.logs.values() for chunk in entry.chunks]
        file_chunks = [*list_chunks(self._files.read_index(manifest)), *filter(None, [manifest.file_index])]
        self._bucket.audit_objects([*log_chunks, *file_chunks])

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with (
            translate_disk_full_error(self._state_directory.root),
            open_locked(self._state_directory.checkpoints / "lock"),
        ):
            yield
