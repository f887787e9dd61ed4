"""The real huggingface_hub client against a loopback server that follows the Hub's HTTP API."""

import base64
import hashlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from distill_pipeline_tests.support.pipeline import (
    build_environment,
    load_hf_dataset,
    make_chat,
    release_dataset,
    write_traces,
)
from distill_pipeline_tests.support.server import LoopbackServer

PUSH_SCRIPT = """
import sys
from distill_pipeline.dataset.release import hub
from distill_pipeline.dataset.release import publish
from distill_pipeline.core.settings import load_settings
settings = load_settings()
hub.MAX_FILES_PER_COMMIT = int(sys.argv[1])
hub.push_latest_version(settings, publish.read_manifest(settings.state_dir / "datasets/latest"))
"""


class HubServer(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.is_private, self.is_down = None, False
        self.files, self.blobs, self.tags, self.commits = {}, {}, {}, []
        self.trees, self.max_operation_count = [], 0

    def answer(self, method, path, headers, body):
        match urlsplit(path).path.removeprefix("/api").replace("/datasets/me/data", "").strip("/").split("/"):
            case ["repos", "create"]:
                status, request = 200 if self.is_private is None else 409, json.loads(body)
                if self.is_private is None:
                    self.is_private = request.get("visibility") == "private" or request.get("private", False)
                return status, {"url": f"{self.url}/datasets/me/data"}, {}
            case [""] | ["revision", _]:
                return 200, {"id": "me/data", "private": self.is_private, "sha": f"{len(self.commits):040}"}, {}
            case ["tree", *_]:
                return 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.files], {}
            case ["validate-yaml"]:
                return 200, {"errors": [], "warnings": []}, {}
            case ["preupload", _]:
                modes = {
                    file["path"]: "lfs" if file["path"].endswith(".parquet") else "regular"
                    for file in json.loads(body)["files"]
                }
                return (
                    200,
                    {
                        "files": [
                            {"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()
                        ]
                    },
                    {},
                )
            case [".git", "info", "lfs", "objects", "batch"]:
                upload = {"actions": {"upload": {"href": f"{self.url}/blob"}}}
                return (
                    200,
                    {"transfer": "basic", "objects": [item | upload for item in json.loads(body)["objects"]]},
                    {},
                )
            case ["blob"]:
                self.blobs[hashlib.sha256(body).hexdigest()] = body
                return 200, {}, {}
            case ["commit", _]:
                return (400, {"error": "not today"}, {}) if self.is_down else self._commit(body)
            case ["refs"]:
                tags = [
                    {"name": name, "ref": f"refs/tags/{name}", "targetCommit": oid} for name, oid in self.tags.items()
                ]
                return 200, {"branches": [], "converts": [], "tags": tags}, {}
            case ["tag", revision]:
                self.tags[json.loads(body)["tag"]] = revision
                return 200, {}, {}
        return 404, {"error": f"no route for {path}"}, {}

    def _commit(self, body):
        for operation in map(json.loads, body.splitlines()):
            value = operation["value"]
            match operation["key"]:
                case "file":
                    self.files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    self.files[value["path"]] = self.blobs[value["oid"]]
                case "deletedFile":
                    del self.files[value["path"]]
        self.trees.append(dict(self.files))
        self.max_operation_count = max(self.max_operation_count, len(body.splitlines()) - 1)  # one line is a header
        self.commits.append(oid := f"{len(self.commits) + 1:040}")
        return 200, {"commitUrl": f"{self.url}/datasets/me/data/commit/{oid}", "commitOid": oid}, {}


@pytest.fixture
def hub():
    with HubServer() as server:
        yield server


def push_version(hub, max_files_per_commit=100):
    # The client reads its address when it is imported.
    client = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "token", "HF_HUB_DISABLE_XET": "1", "HF_HOME": os.fspath(Path.cwd())}
    return subprocess.run(
        [sys.executable, "-c", PUSH_SCRIPT, str(max_files_per_commit)],
        env=build_environment(hub_repo="me/data") | client,
        capture_output=True,
        text=True,
    )


def load_commit(hub, commit_index):
    """Return the row count of each split, as a reader of that commit sees it."""
    directory = Path(f"clone{commit_index}")
    for name, data in hub.trees[commit_index].items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return load_hf_dataset(str(directory)).num_rows


def test_small_version_is_one_tagged_commit_and_failed_push_is_retried(hub):
    release_dataset(sources=write_traces([make_chat(str(n), "a") for n in range(9)]), validation_share=0.5)
    assert push_version(hub).returncode == 0
    assert hub.is_private

    release_dataset(sources=write_traces([make_chat("new", "a")]), validation_share=0, formats="sft", allow_shrink=True)
    hub.is_down = True
    assert "v0002 is complete in" in push_version(hub).stderr
    hub.is_down = False
    assert push_version(hub).returncode == push_version(hub).returncode == 0
    assert hub.tags == dict(zip(["v0001", "v0002"], hub.commits, strict=True))

    assert len(hub.files) == 3
    assert load_commit(hub, -1) == {"train": 1}
    assert b"load_dataset('me/data'" in hub.files["README.md"]


def test_public_repository_is_refused_by_default(hub):
    release_dataset(sources=write_traces([make_chat("q", "a")]))
    hub.is_private = False
    assert "me/data is public" in push_version(hub).stderr
    assert not hub.files


def test_large_push_is_batched_and_no_commit_shows_partial_version(hub):
    row_counts = []
    for prefix, count in [("first", 9), ("second", 12)]:
        chats = [make_chat(f"{prefix} {n}", "a") for n in range(count)]
        release_dataset(sources=write_traces(chats), formats="sft, steps", validation_share=0.5, allow_shrink=True)
        assert push_version(hub, max_files_per_commit=2).returncode == 0
    for commit_index in range(len(hub.commits)):
        try:
            row_counts.append(sum(load_commit(hub, commit_index).values()))
        except FileNotFoundError:
            row_counts.append(None)
    assert [count for count, _ in itertools.groupby(row_counts)] == [None, 9, 12]
    assert (hub.max_operation_count, len(hub.files), hub.tags["v0002"]) == (2, 6, hub.commits[-1])
