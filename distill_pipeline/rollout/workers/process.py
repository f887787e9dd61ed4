"""The worker processes, and the parent that forks them.

The parent starts from a fresh interpreter without the key, imports smolagents and the agent once, and forks
a worker for each socket that the supervisor sends. When the supervisor exits, for any reason, it kills them all.
"""

import gc
import importlib
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil
from msgspec.structs import replace

from distill_pipeline.core.text import to_json
from distill_pipeline.rollout.agent_loader import PLAIN_AGENT, TABLE_MAPPER, load_agent
from distill_pipeline.rollout.directory import RolloutDirectory
from distill_pipeline.rollout.workers.attempt import execute_attempt
from distill_pipeline.rollout.workers.description import describe_agent
from distill_pipeline.rollout.workers.protocol import (
    TEARDOWN_SECONDS,
    BatchRequest,
    RevalidationSteps,
    StartupReport,
    TerminationNotice,
    WorkerRequest,
    WorkerResponse,
    WorkerResult,
    WorkerSetup,
)
from distill_pipeline.rollout.workers.revalidation import refuse_model_call, revalidate, revalidate_without_replay
from distill_pipeline.rollout.workers.runner import patch_smolagents
from distill_pipeline.rollout.workers.session import AttemptSession, CallModel, describe_error, select_runner_kind
from distill_pipeline.rollout.workers.supervisor_client import SupervisorClient
from distill_pipeline.rollout.workers.tool_calls import format_user_traceback
from distill_pipeline.rollout.workers.user_code import UserCode, has_process_state

_decode = msgspec.json.Decoder(WorkerRequest | BatchRequest).decode


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    setup = msgspec.json.decode(sys.argv[2], type=WorkerSetup)
    try:
        user_code = _preload(setup)
    except BaseException as error:
        control.sendall(to_json(StartupReport(traceback=format_user_traceback(error))) + b"\n")
        return
    control.sendall(to_json(StartupReport(user_code.import_dependencies)) + b"\n")
    workers: set[int] = set()
    try:
        while True:
            # Eight bytes: with a socket, "fork a worker for it"; without, the id of a worker to kill.
            message, sockets, _, _ = socket.recv_fds(control, 8, 1)
            if not message:
                return
            if not sockets:
                workers.remove(int(message))
                _kill(int(message))
                continue
            if (pid := os.fork()) == 0:
                control.close()
                _Worker(Connection(sockets[0]), setup, user_code).serve()
            os.setpgid(pid, pid)
            workers.add(pid)
            os.close(sockets[0])
    finally:
        processes = list(map(psutil.Process, workers))
        for process in processes:
            process.terminate()  # so that it tears down its environment
        psutil.wait_procs(processes, TEARDOWN_SECONDS)
        for pid in workers:
            _kill(pid)


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # the group, so that what the agent's code started goes too
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _preload(setup: WorkerSetup) -> UserCode:
    patch_smolagents()
    load_agent(PLAIN_AGENT)
    load_agent(TABLE_MAPPER)
    # Python takes cached bytecode for current after an edit that keeps a file's size and second.
    sys.dont_write_bytecode = True
    user_code = UserCode(setup.agent, RolloutDirectory(Path(setup.state_dir)))
    if select_runner_kind(setup) != "build_agent":
        importlib.import_module(f"{__package__}.endpoint")  # once for all workers; aiohttp is slow to import
    gc.freeze()  # the collector would touch every object, and so copy each shared page into each worker
    return user_code


class _Worker:
    def __init__(self, connection: Connection, setup: WorkerSetup, user_code: UserCode) -> None:
        self._connection = connection
        self._setup = setup
        self._user_code = user_code
        self._session: AttemptSession | None = None
        self._has_leftover_state = False
        self._supervisor = SupervisorClient(connection)

    def serve(self) -> NoReturn:
        try:
            signal.signal(signal.SIGTERM, self._terminate)
            memory, memory_limit = psutil.Process().memory_info(), self._setup.task_memory_mb << 20
            if hasattr(memory, "data"):  # Linux
                resource.setrlimit(resource.RLIMIT_DATA, (memory.data + memory_limit,) * 2)
            self._connection.send_bytes(str(os.getpid()).encode())
            while True:
                request = _decode(self._connection.recv_bytes())
                if isinstance(request, BatchRequest):
                    results = [self._handle(each, is_batched=True) for each in request.requests]
                else:
                    results = [self._handle(request, is_batched=False)]
                # Leftover threads or memory would count against the next attempt.
                has_grown = psutil.Process().memory_info().rss > memory.rss + memory_limit // 4
                has_state = self._has_leftover_state or self._user_code.has_leftover_state()
                response = WorkerResponse(results, has_grown or has_state or threading.active_count() > 1)
                self._connection.send_bytes(to_json(response))
        except EOFError, ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(0)

    def _handle(self, request: WorkerRequest, is_batched: bool) -> WorkerResult:
        call_model: CallModel = self._supervisor.call_model
        if is_batched:
            call_model = refuse_model_call
        session = self._session = AttemptSession(self._setup, self._user_code, request, call_model)
        if request.describes_agent:  # the supervisor then terminates this worker, which closes the session
            return WorkerResult(request.outcome, agent=describe_agent(session))
        if request.steps:
            outcome, steps = revalidate_without_replay(session) if is_batched else revalidate(session)
        else:
            outcome, steps = execute_attempt(session), RevalidationSteps()
        try:
            session.close()
        except Exception as error:  # the grade stands, because it was computed before the teardown
            outcome = replace(outcome, traceback=outcome.traceback or format_user_traceback(error))
            print(f"The teardown of task {outcome.task_id} raised {describe_error(error)}", file=sys.stderr)
            self._has_leftover_state = True
        self._session = None
        self._has_leftover_state |= has_process_state(session.state_written)
        # Retiring the worker kills the processes that a command left in its group.
        self._has_leftover_state |= bool(self._setup.agent_command and session.runner)
        if count := session.run.unrecorded_calls:
            outcome = replace(outcome, unrecorded_calls=count).replace_attempt(answer=None)  # so that it is resumed
            return WorkerResult(outcome.to_failed("disk", f"{count} calls could not be recorded."))
        rerun_count = session.tool_log.rerun_count if session.tool_log else 0
        return WorkerResult(outcome, steps if steps.must_compare or steps.must_grade else None, rerun_count)

    def _terminate(self, *_: object) -> NoReturn:
        try:
            if session := self._session:
                with suppress(OSError):  # the supervisor is gone
                    tool_error = session.tool_log.describe_interruption() if session.tool_log else ""
                    self._connection.send_bytes(to_json(TerminationNotice(tool_error)))
                session.close()
        finally:
            os._exit(0)


if __name__ == "__main__":
    main()
