"""`distill-pipeline gateway`: record the calls of an application that runs by itself."""

import asyncio
import gc
import re
import secrets
import signal
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory, append_line
from distill_pipeline.migration.records import upgrade_records
from distill_pipeline.models.apis.base import Body
from distill_pipeline.models.apis.responses import ResponseHistory
from distill_pipeline.models.errors import InvalidRequestError
from distill_pipeline.models.exchange import EventBuffer, ModelRequest, ModelResponse
from distill_pipeline.models.gateway import Gateway
from distill_pipeline.models.limits import AttemptTimeout
from distill_pipeline.models.server.http_server import GatewayServer
from distill_pipeline.models.session import GatewaySession, RecordingError
from distill_pipeline.recording.call_log import CallLog
from distill_pipeline.recording.student_prompts import StudentPromptBuilder

MAX_CALLS_IN_FLIGHT = 4096
CALL_TIMEOUT_SECONDS = 6 * 3600
# The start of a line of this gateway, in which the task id repeats the run id.
_RECORD_START = re.compile(rb'"run_id":"([^"]*)","task_id":"\1",.{0,200}"call_index":(\d+)')


class _PostedOutcome(msgspec.Struct, forbid_unknown_fields=True):
    passed: bool
    score: float | None = None
    reason: str = ""


class _SharedCounterLog(CallLog):
    """Lives for one request, so that only a count per run stays in memory."""

    def __init__(self, state: StateDirectory, run_id: str, call_counts: Counter[str]) -> None:
        super().__init__(state, run_id, run_id)
        self._call_counts = call_counts

    def _take_call_index(self) -> int:
        self._call_counts[self.run_id] += 1
        return self._call_counts[self.run_id] - 1


class StandaloneClient:
    """The holder of `gateway_key`."""

    def __init__(self, gateway: Gateway, settings: Settings) -> None:
        self.model_ids = [teacher.model_id for teacher in settings.teachers]
        self._gateway = gateway
        self._state_directory = StateDirectory(settings.state_dir.absolute())
        self._student = StudentPromptBuilder(settings.student_system_prompt) if settings.is_student else None
        self._history = ResponseHistory()
        self._call_counts = _count_recorded_calls(self._state_directory.records)

    async def complete(self, run_id: str, request: ModelRequest, events: EventBuffer | None) -> ModelResponse:
        model_id = request.body.get("model")
        request.teacher = self.model_ids.index(model_id) if model_id in self.model_ids else 0
        call_log = _SharedCounterLog(self._state_directory, run_id, self._call_counts)
        session = GatewaySession(call_log, self._history, None if request.teacher else self._student)
        call = session.prepare(request)
        return session.record(call, await self._gateway.call(request, AttemptTimeout(CALL_TIMEOUT_SECONDS), 0, events))

    def post_outcome(self, run_id: str, body: Body) -> None:
        try:
            outcome = msgspec.convert(body, _PostedOutcome)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f'An outcome is like {{"passed": true}}: {error}') from None
        if not self._call_counts[run_id]:
            raise InvalidRequestError(f"No call of the run {run_id} is recorded.", 404)
        call_log = CallLog(self._state_directory, run_id, run_id)
        call_log.call_indexes = list(range(self._call_counts[run_id]))
        if not call_log.finish(outcome.passed, outcome.score, outcome.reason):
            raise RecordingError("The outcome could not be recorded. Is the disk of state_dir full?")


async def serve_gateway(settings: Settings, port: int, log: LogFunction, on_ready: Callable[[str, str], None]) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` receives the server's URL and its key."""
    state = StateDirectory(settings.state_dir.absolute())
    upgrade_records(state, log)
    append_line(state.records, b"")  # fails now, and not after a paid call, if the file is not writable
    gateway = Gateway(settings, MAX_CALLS_IN_FLIGHT, log)
    key = settings.gateway_key.get_secret_value().strip() if settings.gateway_key else f"dp-{secrets.token_hex(16)}"
    server = GatewayServer(gateway.remove_keys)
    server.clients[key] = StandaloneClient(gateway, settings)
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    try:
        await server.start(port)
        gc.freeze()  # keeps the imported modules out of every later collection
        on_ready(server.url, key)
        await signals.get()
        log("Waiting for the calls in flight. Interrupt again to drop them.")
        waits = [asyncio.create_task(server.drain()), asyncio.create_task(signals.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await server.close()
        await gateway.close()


def _count_recorded_calls(records: Path) -> Counter[str]:
    """Return the next `call_index` of each run, so that a run can continue after a restart."""
    counts: Counter[str] = Counter()
    with records.open("rb", buffering=1 << 20) as lines:
        for line in lines:
            if match := _RECORD_START.search(line, 0, 700):
                counts[match[1].decode(errors="replace")] = int(match[2]) + 1
    return counts
