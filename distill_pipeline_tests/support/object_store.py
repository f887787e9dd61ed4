"""A SeaweedFS S3 server on loopback. `weed` must be on PATH: .ci/run installs it."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack

import obstore
import requests

BUCKET = "state"
_CREDENTIALS = {"accessKey": "test-access-key", "secretKey": "test-secret-key"}
_PORT_OPTIONS = [f"{name}.port{suffix}" for name in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]


class S3Server:
    def __init__(self, directory):
        self._directory = directory
        with ExitStack() as stack:
            self._ports = {
                option: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for option in _PORT_OPTIONS
            }
        self.port = self._ports["s3.port"]
        endpoint = f"http://127.0.0.1:{self.port}"
        # With explicit keys, the client asks no metadata service. Its address is on loopback nonetheless.
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_METADATA_ENDPOINT": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": _CREDENTIALS["accessKey"],
            "AWS_SECRET_ACCESS_KEY": _CREDENTIALS["secretKey"],
        }
        options = {name.lower(): value for name, value in self.environment.items() if "EC2" not in name}
        self.client = obstore.store.S3Store(
            BUCKET,
            client_options={"allow_http": options.pop("aws_allow_http")},
            retry_config={"max_retries": 0},
            **options,
        )

    def start(self):
        self._directory.mkdir(parents=True, exist_ok=True)
        identity = {"name": "test", "credentials": [_CREDENTIALS], "actions": ["Admin", "Read", "Write", "List"]}
        (self._directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            **self._ports,
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1000,
            "volume.max": 30,
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while True:
            try:
                requests.post(f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{BUCKET}/", timeout=10)
                self.client.put("ready", b"ready" * 1000)
                return
            except requests.RequestException, obstore.exceptions.BaseError, FileNotFoundError:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    self.kill()
                    raise
                time.sleep(0.2)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
