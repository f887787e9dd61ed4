"""Read and write the objects under `state_url`."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import xxhash
from obstore import exceptions, store

from distill_pipeline.core.remote.manifest import LAYOUT_VERSION, Chunk, StateManifest
from distill_pipeline.errors import StateError

MANIFEST_KEY, OBJECT_PREFIX = "manifest.json.zst", "objects/"
CHUNK_BYTES = 1 << 24
_THREAD_COUNT, _COMMIT_ID_COUNT = 6, 64
_ORPHAN_AGE = timedelta(days=1)
_CONFLICT_ERRORS = (exceptions.PreconditionError, exceptions.AlreadyExistsError)
# The window spans a chunk, since each recorded call repeats the messages of the one before it.
_ZSTD_OPTIONS: dict[int, int] = {zstd.CompressionParameter.window_log: 24, zstd.CompressionParameter.checksum_flag: 1}


class DamagedStateError(StateError):
    def __init__(self, url: str, cause: str) -> None:
        super().__init__(
            f"The state at {url} is damaged: {cause}. Restore it from the bucket's versions or a backup, "
            "or run with a new state_url on a machine whose state_dir is complete."
        )


class StateBucket:
    """Credentials and endpoints come from the environment. No request sets an ACL."""

    def __init__(self, url: str, retry_seconds: float) -> None:
        self.url = url
        retry_timeout = timedelta(seconds=retry_seconds)
        with self._translate_errors():  # `client_options` would override AWS_ALLOW_HTTP and its like
            self._store = store.from_url(
                url,
                retry_config={"retry_timeout": retry_timeout, "backoff": {"max_backoff": retry_timeout / 4}},
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            cause = str(error).partition("\n\nDebug source")[0]
            raise StateError(f"state_url {self.url} cannot be reached or refuses the request: {cause}") from None

    def read_manifest(self) -> StateManifest | None:
        """Return None only if the bucket is reachable and the prefix holds no state."""
        if (result := self._get_manifest()) is None:
            with self._translate_errors():
                if not next(iter(self._store.list(OBJECT_PREFIX, chunk_size=1)), None):
                    return None
            result = self._require_manifest()  # another process may just have created it
        return result[0]

    def create_manifest(self) -> StateManifest:
        """Start an empty state, unless another process has just done so."""
        manifest = StateManifest(LAYOUT_VERSION, uuid.uuid4().hex)
        probe_key = f"probe-{manifest.state_id}"
        with self._translate_errors():
            self._store.put(probe_key, b"probe")
            is_accepted = [
                self._put_if(probe_key, b"", mode) for mode in ("create", {"e_tag": '"stale"', "version": "1"})
            ]
            self._store.delete(probe_key)
        if any(is_accepted):
            raise StateError(f"state_url {self.url} ignores conditional writes, which keep two writers apart.")
        self._put_if(MANIFEST_KEY, _compress(msgspec.json.encode(manifest)), "create")
        return self._require_manifest()[0]

    def update_manifest(self, change: Callable[[StateManifest], None]) -> StateManifest:
        """Apply `change` exactly once by compare-and-swap, and return the manifest that holds its effect."""
        commit_id = uuid.uuid4().hex[:16]
        while True:
            manifest, version = self._require_manifest()
            if commit_id in manifest.commit_ids:
                return manifest
            change(manifest)
            manifest.commit_ids = [*manifest.commit_ids, commit_id][-_COMMIT_ID_COUNT:]
            if self._put_if(MANIFEST_KEY, _compress(msgspec.json.encode(manifest)), version):
                return manifest

    def run_with_manifest[T](self, action: Callable[[StateManifest], T]) -> T:
        """Call `action`, and again whenever a writer has meanwhile replaced an object that it reads."""
        manifest, _ = self._require_manifest()
        while True:
            try:
                return action(manifest)
            except DamagedStateError:
                previous, (manifest, _) = manifest, self._require_manifest()
                if (manifest.logs, manifest.file_index) == (previous.logs, previous.file_index):
                    raise

    def _get_manifest(self) -> tuple[StateManifest, Any] | None:
        with self._translate_errors():
            try:
                response = self._store.get(MANIFEST_KEY)
            except FileNotFoundError:
                return None
            version = {key: value for key, value in response.meta.items() if key in ("e_tag", "version") and value}
            data = response.bytes()
        try:
            fields = msgspec.json.decode(zstd.decompress(data), type=dict)
            if fields.get("layout_version", 0) > LAYOUT_VERSION:
                raise StateError(f"{self.url} has layout {fields['layout_version']}. Upgrade distill-pipeline.")
            return msgspec.convert(fields, StateManifest), version
        except (zstd.ZstdError, msgspec.DecodeError) as error:
            raise DamagedStateError(self.url, f"{MANIFEST_KEY} cannot be decoded ({error})") from None

    def _require_manifest(self) -> tuple[StateManifest, Any]:
        if (result := self._get_manifest()) is None:
            raise DamagedStateError(self.url, f"{MANIFEST_KEY} is missing")
        return result

    def _put_if(self, key: str, data: bytes, mode: Any) -> bool:
        with self._translate_errors(), suppress(*_CONFLICT_ERRORS):
            self._store.put(key, data, mode=mode, use_multipart=False)
            return True
        return False

    def upload_chunk(self, data: bytes, merge_level: int = 0) -> Chunk:
        chunk = Chunk(os.urandom(12).hex(), len(data), compute_chunk_digest(data), data.count(b"\n"), merge_level)
        with self._translate_errors():
            self._store.put(OBJECT_PREFIX + chunk.name, _compress(data), use_multipart=False)
        return chunk

    def download_chunk(self, chunk: Chunk) -> bytes:
        key = OBJECT_PREFIX + chunk.name
        with self._translate_errors():
            try:
                data = zstd.decompress(self._store.get(key).bytes())
            except FileNotFoundError:
                raise DamagedStateError(self.url, f"{key} is missing") from None
            except zstd.ZstdError as error:
                raise DamagedStateError(self.url, f"{key} cannot be decompressed ({error})") from None
        if compute_chunk_digest(data) != chunk.digest:
            raise DamagedStateError(self.url, f"{key} does not match its digest")
        return data

    def delete_chunks(self, chunks: Iterable[Chunk]) -> None:
        self._delete_keys({OBJECT_PREFIX + chunk.name for chunk in chunks})

    def audit_objects(self, referenced_chunks: Iterable[Chunk]) -> None:
        """Raise `DamagedStateError` if a chunk is missing, and delete what killed writers uploaded in vain."""
        referenced_keys = {OBJECT_PREFIX + chunk.name for chunk in referenced_chunks}
        with self._translate_errors():
            times = {item["path"]: item["last_modified"] for page in self._store.list(OBJECT_PREFIX) for item in page}
        if missing_keys := referenced_keys - times.keys():
            raise DamagedStateError(self.url, f"{min(missing_keys)} is missing")
        cutoff = datetime.now(UTC) - _ORPHAN_AGE
        self._delete_keys({key for key in times.keys() - referenced_keys if times[key] < cutoff})

    def _delete_keys(self, keys: set[str]) -> None:
        if keys:
            with self._translate_errors(), suppress(FileNotFoundError):
                self._store.delete(sorted(keys))


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order, with few enough pending that memory is bounded."""
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        yield from executor.map(function, items, buffersize=_THREAD_COUNT)


def compute_chunk_digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _compress(data: bytes) -> bytes:
    return zstd.compress(data, options=_ZSTD_OPTIONS)
