"""Observe what code in a worker accesses: files, environment variables, services and the user's functions."""

# ruff: noqa: PTH100, PTH109, PTH112, PTH118, PTH120
# The hooks run on every file access, where pathlib is slow and would call them again.

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from urllib.parse import unquote, urlsplit

import distill_pipeline
from distill_pipeline.core.dependencies import (
    ANY_FILE,
    ENVIRONMENT,
    EXTERNAL,
    OPAQUE,
    SOME_FILE,
    FileSignature,
    get_file_signature,
)
from distill_pipeline.rollout.directory import RolloutDirectory

_MONITOR_ID = 4  # a sys.monitoring tool id that debuggers, coverage tools and profilers do not use
_LIBRARY_DIRECTORIES = tuple(
    os.path.join(directory, "") for directory in (os.path.dirname(os.__file__), *distill_pipeline.__path__)
)
_PROCESS_EVENTS = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"})
_NETWORK_EVENTS = frozenset({"socket.connect", "socket.sendto", "socket.getaddrinfo"})
_PROCESS_STATE_EVENTS = frozenset({"os.putenv", "os.unsetenv", "os.chdir"})
_WRITE_EVENTS = frozenset({"os.remove", "os.rmdir", "os.mkdir", "os.rename"})


@dataclass
class AccessLog:
    """The accesses of one phase: the import, the setup, the agent, one tool call or the grader."""

    functions: dict[int, CodeType] = field(default_factory=dict)  # the user's that were executed, by id
    signatures: dict[str, FileSignature] = field(default_factory=dict)  # of each path, at its first access
    listed_paths: set[str] = field(default_factory=set)
    written_paths: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)  # state that counts as both read and written
    has_subprocess: bool = False

    def update(self, other: AccessLog) -> None:
        self.functions |= other.functions
        self.signatures = other.signatures | self.signatures
        self.listed_paths |= other.listed_paths
        self.written_paths |= other.written_paths
        self.variables |= other.variables
        self.labels |= other.labels
        self.has_subprocess |= other.has_subprocess

    def find_written_paths(self) -> set[str]:
        """Return the paths that were opened for writing, or that changed after their first access."""
        changed = {path for path, signature in self.signatures.items() if get_file_signature(path) != signature}
        return self.written_paths | {path for path in changed if not os.path.isdir(path)}

    def find_written_labels(self) -> set[str]:
        paths = self.find_written_paths()
        labels = {f"file:{path}" for path in paths} | {f"listing:{os.path.dirname(path) or '.'}" for path in paths}
        return self.labels | labels | ({SOME_FILE} if paths else set()) | ({ANY_FILE} if self.has_subprocess else set())

    def get_read_labels(self) -> set[str]:
        paths = self.signatures.keys()
        labels = {f"file:{path}" for path in paths} | {f"listing:{path}" for path in self.listed_paths}
        return self.labels | labels | ({ANY_FILE} if paths else set()) | ({SOME_FILE} if self.has_subprocess else set())


class _ThreadState(threading.local):
    log: AccessLog | None = None  # overrides the process's log while this thread is in a tool call
    is_in_hook = False


class Instrumentation:
    """The hooks of this process. They cannot be removed, so create one instance."""

    def __init__(self, state_directory: RolloutDirectory, agent_package_directory: str | None) -> None:
        self.module_files: list[str] = []  # of the user's modules that loading the agent file imported
        self.late_module_paths: set[str] = set()  # of those that were imported inside a function
        self.is_agent_loaded = False
        self._log: AccessLog | None = None
        self._thread = _ThreadState()
        self._project_directory = os.path.join(os.getcwd(), "")
        self._work_root = os.path.join(state_directory.work, "")
        self._agent_package_directory = agent_package_directory
        own_directories = (
            state_directory.records.parent,
            state_directory.tool_calls.parent,
            state_directory.articles,
            "/proc",
            "/sys",
            "/dev",
        )
        self._ignored_directories = (*(os.path.join(each, "") for each in own_directories), *_LIBRARY_DIRECTORIES)
        self._ignored_paths = set(
            map(str, (state_directory.root, state_directory.work, state_directory.root / "lock", *own_directories))
        )
        sys.addaudithook(self._on_audit_event)
        sys.monitoring.use_tool_id(_MONITOR_ID, "distill-pipeline")
        sys.monitoring.register_callback(_MONITOR_ID, sys.monitoring.events.PY_START, self._on_function_start)
        self._patch_unaudited_functions()

    @contextmanager
    def observe(self, log: AccessLog | None) -> Iterator[None]:
        """Write the accesses of every thread to `log`. With None, discard them."""
        previous, self._log = self._log, log
        try:
            yield
        finally:
            self._log = previous
            if log and self.late_module_paths:  # their functions and variables are not observed
                log.labels.add(OPAQUE)
                log.signatures |= {path: get_file_signature(path) for path in self.late_module_paths}

    @contextmanager
    def observe_thread(self, log: AccessLog) -> Iterator[None]:
        """Write the accesses of the current thread to `log`."""
        previous, self._thread.log = self._thread.log, log
        try:
            yield
        finally:
            self._thread.log = previous

    def to_relative_path(self, path: str) -> str:
        """Return `path` relative to the project directory if it is inside, so that a project can be moved."""
        return os.path.join(path, "").removeprefix(self._project_directory).rstrip("/") or "."

    def _is_user_source(self, file_name: str) -> bool:
        if self._agent_package_directory and file_name.startswith(self._agent_package_directory):
            return True
        return file_name.endswith(".py") and not (
            file_name.startswith(_LIBRARY_DIRECTORIES) or "-packages/" in file_name
        )

    def _on_function_start(self, code: CodeType, _offset: int) -> None:
        if log := self._thread.log or self._log:
            log.functions[id(code)] = code

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not (log := self._thread.log or self._log):
            return
        if event == "open":
            self._add_path(log, arguments[0], is_write=bool(arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)))
        elif event in ("os.listdir", "os.scandir"):
            if not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
                self._add_path(log, arguments[0] or ".", is_listing=True)
        elif event in _WRITE_EVENTS and arguments[-1] == -1:  # the last argument is dir_fd
            for path in arguments[: 2 if event == "os.rename" else 1]:
                self._add_path(log, path, is_write=True)
        elif event == "sqlite3.connect":
            self._add_database(log, os.fsdecode(arguments[0]))
        elif event == "exec" and isinstance(code := arguments[0], CodeType):
            self._add_module(code)
        elif event in _PROCESS_EVENTS:
            log.has_subprocess = True
            log.labels.add(EXTERNAL)
            for argument in arguments[1] if event == "subprocess.Popen" else ():
                if isinstance(argument, str | os.PathLike) and os.access(argument, os.F_OK):  # such as a test script
                    self._add_path(log, argument)
        elif event in _NETWORK_EVENTS:
            log.labels.add(EXTERNAL)
        elif event in _PROCESS_STATE_EVENTS:
            log.labels.add(OPAQUE)

    def _add_path(self, log: AccessLog, path: Any, is_write: bool = False, is_listing: bool = False) -> None:
        if self._thread.is_in_hook or not isinstance(path, str | bytes | os.PathLike):
            return
        absolute_path = os.path.abspath(os.fsdecode(path))
        if absolute_path.startswith(self._work_root):
            log.labels.add(ENVIRONMENT)
            return
        if absolute_path in self._ignored_paths or absolute_path.startswith(self._ignored_directories):
            return
        if "-packages" in absolute_path or "__pycache__" in absolute_path:
            return
        name = self.to_relative_path(absolute_path)
        if is_listing:
            log.listed_paths.add(name)
        elif is_write:
            log.written_paths.add(name)
        elif name not in log.signatures:
            self._thread.is_in_hook = True
            log.signatures[name] = get_file_signature(absolute_path)
            self._thread.is_in_hook = False

    def _add_database(self, log: AccessLog, database: str) -> None:
        if "cache=shared" in database:
            log.labels.add(OPAQUE)
        path = unquote(urlsplit(database).path) if database.startswith("file:") else database
        if path not in ("", ":memory:"):
            self._add_path(log, path)
            self._add_path(log, f"{path}-wal")

    def _add_module(self, code: CodeType) -> None:
        if code.co_filename in self.module_files or not self._is_user_source(code.co_filename):
            return
        if self.is_agent_loaded:
            self.late_module_paths.add(self.to_relative_path(code.co_filename))
            return
        self.module_files.append(code.co_filename)
        self._ignored_paths.add(code.co_filename)
        for function_code in walk_code(code):
            sys.monitoring.set_local_events(_MONITOR_ID, function_code, sys.monitoring.events.PY_START)

    def _patch_unaudited_functions(self) -> None:
        """Python raises no audit event for `os.stat`, which `Path.exists` calls, nor for reading a variable."""
        stat, get_variable = os.stat, type(os.environ).__getitem__

        def observed_stat(path: Any, **options: Any) -> os.stat_result:
            if (log := self._thread.log or self._log) and options.get("dir_fd") is None:
                self._add_path(log, path)
            return stat(path, **options)

        def observed_get_variable(environ: Any, name: Any) -> Any:
            if (log := self._thread.log or self._log) and isinstance(name, str):
                frame = sys._getframe(1)
                while frame.f_code.co_name in ("get", "getenv", "__contains__") and frame.f_back:
                    frame = frame.f_back
                # Libraries read variables that change with every materialization.
                if self._is_user_source(frame.f_code.co_filename):
                    log.variables.add(name)
            return get_variable(environ, name)

        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            functions.add(observed_stat)
        os.stat = observed_stat
        type(os.environ).__getitem__ = observed_get_variable  # type: ignore[method-assign]


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function and class that is defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)
