"""A loopback provider that requests each reply from a real model once, and then serves it from a file.

A reply is stored by its conversation and its `seed`, to which the pipeline adds the index of the sample. So policies
that are compared draw the same samples, and an interrupted benchmark resumes.
"""

import asyncio
import json
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from distill_pipeline.core.text import compute_digest
from distill_pipeline.models.providers import Provider as UpstreamProvider
from distill_pipeline_tests.support.provider import Provider


class StoredReplies(Provider):
    def __init__(self, open_upstream: Callable[[], UpstreamProvider], path: Path) -> None:
        super().__init__()
        self.script = self._get_reply
        self.settings["request"] = json.dumps({"seed": 0})
        self._open_upstream, self._path = open_upstream, path
        self._replies = dict(map(json.loads, path.read_bytes().splitlines())) if path.exists() else {}
        self._lock = threading.Lock()
        self._upstream = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        """Also release the model's memory."""
        super().__exit__(*exception)
        if self._upstream:
            asyncio.run_coroutine_threadsafe(self._upstream.close(), self._loop).result()
            self._upstream = None

    def _get_reply(self, request: dict) -> dict:
        key = f"{compute_digest([request['messages'], request.get('temperature')])}-{request['seed']}"
        if key not in self._replies:
            with self._lock:
                self._upstream = self._upstream or self._open_upstream()
            body = {name: value for name, value in request.items() if name not in ("model", "seed")}
            reply = asyncio.run_coroutine_threadsafe(self._upstream.complete(body), self._loop).result()
            usage = {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens}
            self._replies[key] = {"content": reply.content, "finish_reason": reply.finish_reason, "usage": usage}
            with self._lock, self._path.open("ab") as file:
                file.write(msgspec.json.encode([key, self._replies[key]]) + b"\n")
        return self._replies[key]
