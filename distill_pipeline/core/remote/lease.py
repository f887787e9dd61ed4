"""The lease that keeps two writers of one `state_url` apart."""

import socket
import time
import uuid

from distill_pipeline.core.remote.bucket import StateBucket
from distill_pipeline.core.remote.manifest import LeaseRecord, StateManifest
from distill_pipeline.core.storage import LogFunction
from distill_pipeline.errors import StateError

_POLL_SECONDS = 1.0


class _LeaseHeldError(Exception):
    pass


class StateLease:
    """It is stored in the manifest, so a writer that has lost it cannot commit. Holders of one `group` share it."""

    def __init__(self, bucket: StateBucket, duration: float, group: str | None) -> None:
        self._bucket, self.duration, self._group = bucket, duration, group
        self._holder_id = uuid.uuid4().hex

    def acquire(self, log: LogFunction) -> str:
        """Block until the lease is released or has expired, and return its id."""
        has_logged = False
        while True:
            try:
                return self._bucket.update_manifest(self._claim).lease.id
            except _LeaseHeldError as error:
                if not has_logged:
                    log(f"Another run, on {error}, is using {self._bucket.url}. Waiting for it.")
                has_logged = True
                time.sleep(min(_POLL_SECONDS, self.duration / 10))

    def _claim(self, manifest: StateManifest) -> None:
        if not manifest.lease.is_held:
            manifest.lease = LeaseRecord(uuid.uuid4().hex, self._group, socket.gethostname())
        elif self._group is None or manifest.lease.group != self._group:
            raise _LeaseHeldError(manifest.lease.hostname)
        manifest.lease.expiry_times[self._holder_id] = time.time() + self.duration

    def extend(self, manifest: StateManifest) -> None:
        """Postpone the expiry in `manifest`. Raise `StateError` if another writer has taken the lease."""
        if self._holder_id not in manifest.lease.expiry_times:
            raise StateError(
                f"The lease on {self._bucket.url} expired, and a run on {manifest.lease.hostname} took it."
            )
        manifest.lease.expiry_times[self._holder_id] = time.time() + self.duration

    def renew(self) -> None:
        self._bucket.update_manifest(self.extend)

    def release(self) -> None:
        def remove_holder(manifest: StateManifest) -> None:
            manifest.lease.expiry_times.pop(self._holder_id, None)

        self._bucket.update_manifest(remove_holder)
