"""A loopback HTTP server whose behaviour is one method."""

import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, method, path, headers, body):
        """Returns (status, body, headers), or None to drop the connection."""
        raise NotImplementedError


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (answer := self.server.answer(self.command, self.path, self.headers, body)) is None:
            return
        status, content, headers = answer
        if not isinstance(content, Iterator):  # else it is streamed, and ends with the connection
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            content, headers = [data], {"Content-Length": len(data)} | headers
        with suppress(ConnectionError):  # tests kill clients
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            for data in content:
                self.wfile.write(data)

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
