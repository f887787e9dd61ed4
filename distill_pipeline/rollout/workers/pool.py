"""The supervisor's handle on its worker processes."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import msgspec

from distill_pipeline.core.dependencies import Dependencies
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction
from distill_pipeline.core.text import to_json
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.judge import compute_judge_version
from distill_pipeline.rollout.grading.grader import GradingRules
from distill_pipeline.rollout.workers.protocol import (
    TEARDOWN_SECONDS,
    BatchRequest,
    ModelCallReply,
    ModelCallRequest,
    StartupReport,
    TerminationNotice,
    WorkerRequest,
    WorkerResponse,
    WorkerSetup,
)

WORKER_EXIT_ERRORS = (asyncio.IncompleteReadError, ConnectionError, msgspec.DecodeError)
# Model providers' keys stay with the supervisor. The keys of the agent's own tools are passed on.
_PROVIDER_KEY = re.compile(
    r"(DISTILL|OPENAI|AZURE|ANTHROPIC|GEMINI|MISTRAL|COHERE|GROQ|DEEPSEEK|OPENROUTER|TOGETHER|FIREWORKS|XAI|LITELLM)"
    r"\w*_KEY"
)
_decode = msgspec.json.Decoder(ModelCallRequest | WorkerResponse | TerminationNotice).decode


@dataclass
class WorkerHandle:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    pid: int = 0

    def send(self, message: WorkerRequest | BatchRequest | ModelCallReply) -> None:
        data = to_json(message)
        self.writer.write(len(data).to_bytes(4, "big") + data)  # the framing of multiprocessing.Connection

    async def receive(self) -> ModelCallRequest | WorkerResponse | TerminationNotice:
        return _decode(await self.read_frame())

    async def read_frame(self) -> bytes:
        return await self.reader.readexactly(int.from_bytes(await self.reader.readexactly(4), "big"))


class WorkerPool:
    def __init__(self, control: socket.socket, import_dependencies: Dependencies) -> None:
        self.import_dependencies = import_dependencies
        self._control = control
        self._idle: list[WorkerHandle] = []

    async def acquire(self) -> WorkerHandle:
        while self._idle:
            worker = self._idle.pop()
            if not worker.reader.at_eof():
                return worker
            await self.kill(worker)
        own_end, worker_end = socket.socketpair()
        with worker_end:
            socket.send_fds(self._control, [b"fork    "], [worker_end.fileno()])
        worker = WorkerHandle(*await asyncio.open_connection(sock=own_end))
        worker.pid = int(await worker.read_frame())
        return worker

    def release(self, worker: WorkerHandle, must_retire: bool) -> None:
        if must_retire:
            self._discard(worker)
        else:
            self._idle.append(worker)

    async def kill(self, worker: WorkerHandle) -> str:
        """Give `worker` time to tear down its environment, then kill it. Return the tool error that it reports."""
        tool_error = ""
        with suppress(TimeoutError, ProcessLookupError, *WORKER_EXIT_ERRORS):
            os.kill(worker.pid, signal.SIGTERM)
            async with asyncio.timeout(TEARDOWN_SECONDS):
                while True:  # until the worker exits
                    if isinstance(message := await worker.receive(), TerminationNotice):
                        tool_error = message.tool_error
        self._discard(worker)
        return tool_error

    def close(self) -> None:
        for worker in self._idle:
            worker.writer.close()

    def _discard(self, worker: WorkerHandle) -> None:
        self._control.sendall(b"%8d" % worker.pid)
        worker.writer.close()


@contextmanager
def open_worker_pool(settings: Settings, log_output: LogFunction | None = None) -> Iterator[WorkerPool]:
    """Start the process that forks the workers. With `log_output`, all that they print is passed to it."""
    setup = WorkerSetup(
        **settings.pick(*set(WorkerSetup.__struct_fields__) - {"state_dir", "student_id"}),
        student_id=settings.student_id,
        state_dir=str(settings.state_dir.resolve()),
        rules=GradingRules(settings.reflexion, compute_judge_version(settings), settings.judge_threshold),
    )
    own_end, parent_end = socket.socketpair()
    with parent_end:
        flags = "-Pu" if log_output else "-P"
        parent = subprocess.Popen(
            [sys.executable, flags, "-m", f"{__package__}.process", str(parent_end.fileno()), to_json(setup)],
            pass_fds=[parent_end.fileno()],
            env=build_worker_environment(settings),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if log_output else subprocess.DEVNULL,
            stderr=subprocess.STDOUT if log_output else subprocess.PIPE,
            start_new_session=True,  # it must outlive a kill of this process group, to end the workers
        )
    redactor, pool = Redactor.from_settings(settings), WorkerPool(own_end, {})
    relay_arguments = (parent.stdout or parent.stderr, redactor, log_output or _print_to_stderr)
    relay = threading.Thread(target=_relay_output, args=relay_arguments, daemon=True)
    relay.start()
    try:
        with own_end.makefile("rb") as lines:
            line = lines.readline() or to_json(StartupReport(traceback="Its import ended the process."))
        report = msgspec.json.decode(line, type=StartupReport)
        if report.traceback:
            raise ConfigurationError(f"The agent could not be loaded:\n{redactor.redact_text(report.traceback)}")
        pool.import_dependencies = report.import_dependencies
        yield pool
    finally:
        pool.close()
        own_end.close()
        parent.wait()
        relay.join(timeout=1)  # a process that a tool detached may keep the pipe open


def build_worker_environment(settings: Settings) -> dict[str, str]:
    """Return the environment variables of a worker, which contain no model provider's key."""
    # LiteLLM reads <PROVIDER>_API_KEY and similar variables by itself.
    providers = tuple(
        model.api.upper() for model in (*settings.teachers, *settings.auxiliary_models.values()) if model.is_litellm
    )
    secrets = [secret for secret in settings.secrets if len(secret) >= 8]  # local servers take a key such as "x"
    variables = {
        name: value
        for name, value in os.environ.items()
        if not (_PROVIDER_KEY.fullmatch(name) or name.startswith(providers) or any(key in value for key in secrets))
    }
    if any(name.lower().endswith("_proxy") for name in variables):  # the gateway is on loopback
        hosts = ",".join(filter(None, [variables.get("no_proxy") or variables.get("NO_PROXY"), "127.0.0.1"]))
        variables |= dict.fromkeys(["no_proxy", "NO_PROXY"], hosts)
    return variables | {"PYTHONHASHSEED": "0"}  # a set has the same order in a replay, and the same snapshot


def _print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


def _relay_output(stream: IO[bytes], redactor: Redactor, log: LogFunction) -> None:
    """Redact the workers' output, because tools may log their keys and CI stores the console."""
    with stream:
        for line in stream:
            with suppress(OSError, ValueError):  # a closed console must not block the workers
                log(redactor.redact_text(line.decode(errors="replace").removesuffix("\n")))
