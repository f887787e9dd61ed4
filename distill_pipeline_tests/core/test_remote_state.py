"""The synchronization protocol, on obstore's in-memory store. end_to_end/test_object_store.py uses a real server."""

import json
import shutil
import stat
import time
from pathlib import Path
from tempfile import mkdtemp

import obstore
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from distill_pipeline.core import remote
from distill_pipeline.core.images.store import ImageStore
from distill_pipeline.core.remote import bucket, logs
from distill_pipeline.core.settings import load_settings
from distill_pipeline.core.storage import StateDirectory, append_line, write_atomically
from distill_pipeline.errors import ConfigurationError, StateError
from distill_pipeline_tests.support.pipeline import discard_log, read_lines


class FaultyStore:
    """Counts uploads, and fails on request."""

    def __init__(self):
        self.store, self.is_down, self.loses_responses, self.uploaded_bytes = (
            obstore.store.MemoryStore(),
            False,
            False,
            0,
        )

    def __getattr__(self, name):
        if self.is_down:
            raise obstore.exceptions.GenericError("connection refused")
        return getattr(self.store, name)

    def put(self, key, data, **options):
        self.__getattr__("put")(key, data, **options)
        self.uploaded_bytes += len(data)
        if self.loses_responses and key == bucket.MANIFEST_KEY:  # the client's retry then fails its precondition
            raise obstore.exceptions.PreconditionError("changed")

    def list_keys(self):
        return [item["path"] for item in self.store.list(bucket.OBJECT_PREFIX).collect()]


@pytest.fixture(autouse=True)
def object_store(monkeypatch):
    store = FaultyStore()
    monkeypatch.setattr(bucket.store, "from_url", lambda url, **options: store)
    return store


class Disk(StateDirectory):
    def __init__(self, name, **settings):
        super().__init__(Path(name))
        self.settings = load_settings({"state_dir": name, "state_url": "s3://bucket/prefix"} | settings)

    def lease(self, group=None):
        return remote.lease_state(self.settings, discard_log, group)

    def fetch(self):
        remote.fetch_state(self.settings, discard_log)
        return self

    def append(self, run_id, text="", path=None):
        append_line(path or self.records, json.dumps({"run_id": run_id, "text": text}).encode())

    def write(self, name, text):
        with write_atomically(self.root / name) as path:
            path.write_text(text)

    def list_run_ids(self, path=None):
        return [line["run_id"] for line in read_lines(path or self.records)]


def test_empty_disk_gets_files_links_and_modes(object_store):
    first = Disk("first")
    with first.lease():
        first.append("a")
        first.write("datasets/v0001/data", "rows")
        (first.datasets / "v0002").mkdir()
        (first.datasets / "v0002/data").hardlink_to(first.datasets / "v0001/data")
        first.latest.symlink_to("v0002")
        first.write("new directory/é.txt", "private")
        (first.root / "new directory/é.txt").chmod(0o600)
        first.write("empty", "")
        first.write("datasets/.staging/data", "unfinished")
    second = Disk("second").fetch()
    assert (second.list_run_ids(), (second.latest / "data").read_text()) == (["a"], "rows")
    assert (second.latest / "data").samefile(second.datasets / "v0001/data")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (second.records, second.root / "new directory/é.txt")} == {
        0o600
    }
    assert ((second.root / "empty").read_text(), (second.datasets / ".staging").exists()) == ("", False)

    with second.lease():
        shutil.rmtree(second.datasets / "v0001")
        shutil.rmtree(second.root / "new directory")
    assert [path.name for path in first.fetch().versions()] == ["v0002"]
    assert len(object_store.list_keys()) == 3  # the records, the rows and the file index


def test_only_new_content_is_uploaded(object_store):
    disk, text = Disk("first"), "".join(map(str, map(hash, map(str, range(20_000)))))
    with disk.lease():
        disk.append("a", text)
        disk.write("datasets/v0001/data", text)
    shutil.copytree("first", "copy")
    object_store.uploaded_bytes, disk = 0, Disk("copy")
    with disk.lease():
        disk.append("b")
        disk.write("datasets/v0002/data", text)
    assert object_store.uploaded_bytes < 5000


ACTIONS = st.sampled_from(["run", "outage", "lost response", "shards", "review", "fetch", "wipe", "truncate"])


@hypothesis_settings(max_examples=15)
@given(st.lists(st.tuples(ACTIONS, st.permutations("xyz")), max_size=12))
def test_every_line_is_stored_exactly_once(object_store, monkeypatch, actions):
    monkeypatch.setattr(logs, "MERGE_COUNT", 2)
    object_store.__init__()
    root = mkdtemp(dir=".")
    disks, record_ids, review_ids = {name: Disk(f"{root}/{name}") for name in "xyz"}, [], []

    def record(disk):
        record_ids.append(str(len(record_ids)))
        disk.append(record_ids[-1])

    for action, (disk, other, _) in [(action, map(disks.get, names)) for action, names in [("run", "xyz"), *actions]]:
        object_store.is_down, object_store.loses_responses = False, action == "lost response"
        if action == "review":
            review_ids.append(str(len(review_ids)))
            disk.fetch().append(review_ids[-1], path=disk.verdicts)
            remote.upload_reviews(disk.settings, discard_log)
        elif action == "fetch":
            disk.fetch()
        elif action == "shards":
            with disk.lease("run"), other.lease("run"):
                record(disk), record(other), record(disk)
        elif action == "outage":
            with pytest.raises(StateError), remote.stream_records(disk.settings, discard_log):
                record(disk)
                object_store.is_down = True
        else:
            with disk.lease():
                record(disk)
            if action == "wipe":
                shutil.rmtree(disk.root)
            elif action == "truncate":
                disk.records.write_bytes(disk.records.read_bytes()[:-3])
    object_store.is_down = False
    for disk in disks.values():
        with disk.lease():
            pass
    assert len({disk.fetch().records.read_bytes() for disk in disks.values()}) == 1
    assert sorted(disk.list_run_ids(), key=int) == record_ids
    assert not review_ids or disk.list_run_ids(disk.verdicts) == review_ids


def test_attempt_repeated_elsewhere_is_not_merged():
    stale, other = Disk("stale"), Disk("other")
    with stale.lease():
        stale.append("a")
    for path in (stale.records, stale.outcomes):  # as after a kill
        stale.append("b", "first try", path)
        stale.append("c", "only try", path)
    with other.lease():
        other.append("b", "second try")
    with stale.lease():
        pass
    assert [line["text"] for line in read_lines(other.fetch().records)] == ["", "second try", "only try"]
    assert other.list_run_ids(other.outcomes) == ["c"]
    assert "first try" in stale.records.with_suffix(".conflict").read_text()


def test_migrated_log_replaces_stored_one_and_shortened_log_does_not(object_store):
    first, second = Disk("first"), Disk("second")
    with first.lease():
        first.append("old a"), first.append("old b")
    second.fetch()
    with first.lease():
        first.write("distill/records.ndjson", '{"run_id": "a"}\n{"run_id": "b"}\n')
    assert (second.fetch().list_run_ids(), len(object_store.list_keys())) == (["a", "b"], 1)

    with pytest.raises(StateError, match="no longer extends"), first.lease():
        first.write("distill/records.ndjson", '{"run_id": "z"}\n')
    with first.lease():
        assert first.list_run_ids() == ["a", "b"]


def test_files_deleted_between_runs_are_restored():
    disk = Disk("first")
    with disk.lease():
        disk.append("a")
        disk.write("datasets/v0001/data", "rows")
    shutil.rmtree(disk.datasets), shutil.rmtree(disk.records.parent)
    with disk.lease():
        assert (disk.list_run_ids(), len(disk.versions())) == (["a"], 1)


@pytest.mark.parametrize("damage", ["delete", "overwrite"])
@pytest.mark.parametrize("key_index", range(4))
def test_damaged_state_is_never_a_fresh_start(object_store, damage, key_index):
    disk = Disk("first")
    with disk.lease():
        disk.append("a")
        disk.write("state.json", "{}")
    key = [bucket.MANIFEST_KEY, *object_store.list_keys()][key_index]
    object_store.delete(key) if damage == "delete" else object_store.put(key, b"garbage")
    with pytest.raises(bucket.DamagedStateError, match=key), Disk("second").lease():
        pytest.fail("The step started.")


def test_unrelated_or_vanished_state_is_rejected(object_store):
    first, second = Disk("first"), Disk("second")
    with first.lease():
        first.append("a")
    second.write("state.json", "{}")
    with pytest.raises(StateError, match="unrelated states"):
        second.fetch()
    object_store.__init__()
    with pytest.raises(bucket.DamagedStateError), first.lease():
        pytest.fail("The step started.")
    with Disk("first", state_url="s3://bucket/new").lease():
        pass
    assert Disk("third").fetch().list_run_ids() == ["a"]
    with pytest.raises(ConfigurationError, match="must not contain the project"):
        Disk(".").fetch()


def test_store_without_conditional_writes_is_rejected(object_store):
    object_store.put = lambda key, data, **options: object_store.store.put(key, data)
    with pytest.raises(StateError, match="ignores conditional writes"), Disk("first").lease():
        pytest.fail("The step started.")


def test_lines_are_uploaded_during_step_and_outage_interrupts_it(object_store):
    disk, reader = Disk("first", lease_seconds=2), Disk("reader")
    with pytest.raises(StateError, match="connection refused"), disk.lease():
        disk.append("a")
        while not reader.fetch().records.exists():
            time.sleep(0.05)
        object_store.is_down = True
        disk.append("b")
        time.sleep(30)
        pytest.fail("The step was not interrupted.")
    object_store.is_down, messages = False, []
    with remote.lease_state(disk.settings, messages.append):
        pass
    assert (reader.fetch().list_run_ids(), "Waiting for it" in messages[0]) == (["a", "b"], True)


def test_gateway_uploads_the_images_of_its_records_without_a_lease():
    first, gateway, reader = Disk("first"), Disk("gateway"), Disk("reader")
    with first.lease():
        with remote.stream_records(gateway.settings, discard_log):
            ImageStore(gateway).add_recorded("a" * 64, b"pixels")
            append_line(gateway.records, b"{}")
        first.state.write_text("{}")
    for disk in (reader, first):
        disk.fetch()
        image = disk.recorded_images / ("a" * 64)
        assert (image.read_bytes(), image.stat().st_mode & 0o077, disk.state.exists()) == (b"pixels", 0, True)
