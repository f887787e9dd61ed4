"""The user's imported modules. Turns an `AccessLog` into dependencies and state labels."""

import ast
import builtins
import copy
import dis
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from distill_pipeline.core import identity
from distill_pipeline.core.dependencies import (
    ANY_VARIABLE,
    OPAQUE,
    SETTINGS_KEY,
    Dependencies,
    compute_input_digest,
    decode_dependencies,
    get_file_signature,
)
from distill_pipeline.core.outcomes import Attempt
from distill_pipeline.rollout.agent_loader import AGENT_FUNCTIONS, GRADER_FUNCTIONS, find_agent_path, load_agent
from distill_pipeline.rollout.directory import RolloutDirectory
from distill_pipeline.rollout.workers.instrumentation import AccessLog, Instrumentation, walk_code
from distill_pipeline.rollout.workers.snapshots import Snapshot, get_library_labels, take_snapshot

# A change in one of these kinds matters only if it changed a function or a variable that was used.
_IMPORT_KINDS = ("module:", "import-file:", "env:")
_REFLECTION_NAMES = frozenset({"globals", "eval", "exec", "vars", "getattr", "import_module", "modules"})
_IMMUTABLE_TYPES = (str, bytes, int, float, frozenset, Path, re.Pattern, ModuleType, FunctionType)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class UserCode:
    """Imports the agent file `agent` under observation. Create it once, before the workers are forked."""

    def __init__(self, agent: str | None, state_directory: RolloutDirectory) -> None:
        self.instrumentation = Instrumentation(state_directory, _find_package_directory(agent))
        self._initial_variables = dict(os.environ)
        self.import_log = AccessLog()
        with self.instrumentation.observe(self.import_log):
            self._agent_module = load_agent(agent).__name__ if agent else ""
        self.instrumentation.is_agent_loaded = True
        self._imported_variables = dict(os.environ)
        modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
        files = {vars(module).get("__file__"): module for module in modules}
        self._modules = {name: files[name] for name in self.instrumentation.module_files if name in files}
        self._module_names = {module.__name__ for module in self._modules.values()}
        self._snapshots = {key: take_snapshot(value, self._module_names) for key, value in self._get_globals().items()}
        self._function_digests = {
            f"function:{module.__name__}:{name}": digest
            for file_name, module in self._modules.items()
            for name, digest in _compute_function_digests(Path(file_name)).items()
        }
        # The snapshot of a module, or of a library's function or class, is only its name.
        self._named_values = {
            key: value
            for key, value in self._get_globals().items()
            if isinstance(value, ModuleType)
            or (
                isinstance(value, FunctionType | type)
                and value.__module__ not in self._module_names
                and "<" not in value.__qualname__
            )
        }
        self._constants = self._find_constants()
        self.state_directory = state_directory
        self._cached_log = AccessLog()
        self._last_accesses: object = None
        self._references: dict[int, set[str]] = {}
        module_paths = set(map(self.instrumentation.to_relative_path, self.instrumentation.module_files))
        self.import_log.written_paths |= self.import_log.find_written_paths() | module_paths
        self.import_paths = self.import_log.signatures.keys() - self.import_log.written_paths
        self.import_dependencies = self.compute_digests(
            {f"module:{path}" for path in module_paths}
            | {f"import-file:{path}" for path in self.import_paths}
            | {f"listing:{path}" for path in self.import_log.listed_paths}
            | {f"env:{name}" for name in self.import_log.variables}
        )
        self.agent_digest = self._compute_reachable_digest(AGENT_FUNCTIONS)
        self.grader_digest = self._compute_reachable_digest(GRADER_FUNCTIONS)

    def get_code_dependencies(self, log: AccessLog) -> Dependencies:
        """Return the functions that ran, the global variables that they name, and the modules imported late."""
        keys = {self._get_function_key(code) for code in log.functions.values()}
        keys |= {key for key in self._find_references(log) if key.startswith("global:")}
        return self.compute_digests(keys | {f"file:{path}" for path in self.instrumentation.late_module_paths})

    def get_dependencies(self, log: AccessLog, entry_points: Iterable[str], state: set[str]) -> Dependencies:
        """Return all that `log` depends on. Files that it or the labels `state` name as written are no inputs."""
        if not self._agent_module:
            return {}
        keys = {f"global:{self._agent_module}:{name}" for name in entry_points}
        keys |= {f"file:{path}" for path in log.signatures} | {f"listing:{path}" for path in log.listed_paths}
        keys |= {f"{kind}:{name}" for name in log.variables for kind in ("env", "getenv")}
        if has_hidden_state(self._find_hidden_labels(log)):  # any part of the import may have configured it
            keys |= {f"function:{name}:<module>" for name in self._module_names}
            keys |= {f"file:{path}" for path in self.import_paths}
            keys |= {f"getenv:{name}" for name in self.import_log.variables}
        inputs = self.compute_digests(keys - state - log.find_written_labels())
        return self.import_dependencies | self.get_code_dependencies(log) | inputs

    def find_changed_keys(self, stored: Dependencies) -> list[str]:
        """Return the functions, variables and files in `stored` whose digest is now different."""
        keys = [key for key in stored if not key.startswith(_IMPORT_KINDS) and key != SETTINGS_KEY]
        return [key for key, digest in self.compute_digests(keys).items() if digest != stored[key]]

    def find_edited_tools(self, attempt: Attempt) -> list[str]:
        """Return the tools of `attempt` whose code or seed files changed. A rotated API key is no edit."""
        stored = decode_dependencies(attempt.dependencies)
        is_edited = any(
            stored.get(key) != digest for key, digest in self.import_dependencies.items() if key.startswith("module:")
        )
        return [
            name
            for name, encoded in attempt.tool_dependencies.items()
            if any(is_edited or key.startswith("file:") for key in self.find_changed_keys(decode_dependencies(encoded)))
        ]

    def compute_digests(self, keys: Iterable[str]) -> Dependencies:
        return {key: self._compute_digest(key) for key in keys}

    def find_changed_import_files(self) -> set[str]:
        """Return the labels of the files that were written through a connection that the import opened."""
        signatures = self.import_log.signatures
        paths = (path for path in self.import_paths if get_file_signature(path) != signatures[path])
        return {f"file:{path}" for path in paths if not Path(path).is_dir()}

    def add_cached_accesses(self, log: AccessLog) -> AccessLog:
        """Return `log` with the accesses of this process's earlier gradings that may have filled a cache."""
        merged = AccessLog()
        merged.update(log)
        merged.update(self._cached_log)
        accesses = (set(merged.functions), set(merged.signatures), set(merged.variables))
        if accesses != self._last_accesses and has_process_state(
            self.find_written_labels(log, checks_all_globals=False)
        ):
            self._cached_log.update(log)
        self._last_accesses = accesses
        return merged

    def has_leftover_state(self) -> bool:
        """Return whether this process has state that a grader or a changed global variable left."""
        return has_process_state(self.find_written_labels(self._cached_log))

    def refresh_dependencies(self, stored: Dependencies) -> Dependencies:
        """Return `stored` with the current digests."""
        keys = [key for key in stored if not key.startswith(("module:", "import-file:")) and key != SETTINGS_KEY]
        settings = {key: digest for key, digest in stored.items() if key == SETTINGS_KEY}
        return settings | self.compute_digests(keys) | self.import_dependencies

    def get_read_labels(self, log: AccessLog) -> set[str]:
        references = self._find_references(log)
        reads_variable = any(key.startswith("global:") for key in references - self._constants)
        labels = log.get_read_labels() | references | self._find_hidden_labels(log)
        return labels | ({ANY_VARIABLE} if reads_variable or has_hidden_state(labels) else set())

    def find_written_labels(self, log: AccessLog, checks_all_globals: bool = True) -> set[str]:
        """Return the labels of the state that differs from the state after the import, or that may."""
        values = self._get_globals()
        keys = values.keys() if checks_all_globals else values.keys() & self._find_references(log)
        changed = {key for key in keys if self._has_changed(key, values[key])}
        return changed | log.find_written_labels() | self._find_hidden_labels(log)

    def _has_changed(self, key: str, value: object) -> bool:
        if (snapshot := self._snapshots.get(key)) is None:
            return True
        if self._named_values.get(key, snapshot) is value:
            return False
        return snapshot.digest != take_snapshot(value, self._module_names).digest

    def _find_hidden_labels(self, log: AccessLog) -> set[str]:
        references = self._find_references(log)
        snapshots = [self._snapshots[key] for key in references if key in self._snapshots]
        libraries = {key for key in references if key.startswith("library:")}
        return libraries.union(log.labels & {OPAQUE}, *(snapshot.labels for snapshot in snapshots))

    def _find_constants(self) -> set[str]:
        """Return the globals that have an immutable value, and that no `global` statement names."""
        trees = (ast.parse(Path(file_name).read_bytes()) for file_name in self._modules)
        rebound = {
            name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names
        }
        immutable = (key for key, value in self._get_globals().items() if isinstance(value, _IMMUTABLE_TYPES))
        return {key for key in immutable if key.rpartition(":")[2] not in rebound}

    def _get_globals(self) -> dict[str, object]:
        return {
            f"global:{module.__name__}:{name}": value
            for module in self._modules.values()
            for name, value in list(vars(module).items())
            if not name.startswith("__")
        }

    def _get_function_key(self, code: CodeType) -> str:
        module = self._modules.get(code.co_filename)
        return f"function:{module.__name__ if module else ''}:{code.co_qualname}"

    def _find_references(self, log: AccessLog) -> set[str]:
        return set().union(*map(self._resolve_names, list(log.functions.values())))

    def _resolve_names(self, code: CodeType) -> set[str]:
        """Return the labels of the globals and libraries that the bytecode `code` can load."""
        if id(code) not in self._references and (module := self._modules.get(code.co_filename)):
            names = set(code.co_names)
            values = [vars(module).get(name, sys.modules.get(name)) for name in names]
            modules = {value.__name__ for value in values if isinstance(value, ModuleType)}
            user_packages = {name.partition(".")[0] for name in self._module_names}
            libraries = {name for name in modules if name.partition(".")[0] not in user_packages}
            scopes = self._module_names if modules - libraries else {module.__name__}
            keys = {f"global:{scope}:{name}" for scope in scopes for name in names}
            # A `global` statement can create a variable that does not exist after the import.
            keys = self._snapshots.keys() & keys | {f"global:{module.__name__}:{name}" for name in _find_globals(code)}
            if names & _REFLECTION_NAMES:
                keys |= self._snapshots.keys()
            self._references[id(code)] = keys.union(*map(get_library_labels, libraries))
        return self._references.get(id(code), set())

    def _compute_digest(self, key: str) -> str:
        if key.startswith("getenv:"):  # as the import left it, for example after load_dotenv()
            return identity.compute_short_hash(self._imported_variables.get(key.removeprefix("getenv:")))
        if key.startswith("global:"):
            return self._snapshots.get(key, Snapshot()).digest
        return self._function_digests.get(key) or compute_input_digest(key, self._initial_variables) or ""

    def _compute_reachable_digest(self, entry_points: Iterable[str]) -> str | None:
        """Return a digest of the code that `entry_points` name. It labels runs, and decides nothing."""
        pending = [key for name in entry_points if (key := f"global:{self._agent_module}:{name}") in self._snapshots]
        keys = set(pending)
        while pending:
            functions = self._snapshots.get(pending.pop(), Snapshot()).functions
            for code in (code for function in functions for code in walk_code(function)):
                pending += (new_keys := self._resolve_names(code) - keys)
                keys |= new_keys | {self._get_function_key(code)}
        return identity.compute_short_hash(sorted(self.compute_digests(keys).items())) if keys else None


@cache
def compute_version_label(settings_version: str, code_digest: str | None) -> str:
    """Return the `agent_version` or `grader_version` that users see."""
    return identity.compute_version(code=code_digest, settings=settings_version) if code_digest else settings_version


def has_hidden_state(labels: Iterable[str]) -> bool:
    """Return whether `labels` name state in this process that no snapshot covers."""
    return any(label == OPAQUE or label.startswith("library:") for label in labels)


def has_process_state(labels: set[str]) -> bool:
    return has_hidden_state(labels) or any(label.startswith("global:") for label in labels)


def _find_globals(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    return names - vars(builtins).keys()


def _find_package_directory(agent: str | None) -> str | None:
    """Return the directory of the agent's top-level package, whose modules are the user's even if it is installed."""
    if not agent or agent.endswith(".py"):
        return None
    path = find_agent_path(agent)
    depth = agent.count(".") + (path.name == "__init__.py")
    return f"{path.parents[depth - 1]}/" if depth else str(path)


def _compute_function_digests(path: Path) -> dict[str, str]:
    """Return a digest for each qualified function name in `path`, and for the rest of the module as "<module>"."""
    tree = ast.parse(path.read_bytes())
    nodes: dict[str, list[ast.AST]] = defaultdict(list)
    nodes["<module>"] = [statement for statement in tree.body if not isinstance(statement, _DEFINITIONS)]
    for name, node in _walk_functions(tree, ""):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node = copy.copy(node)
            node.body = node.body[1:]
        nodes[name].append(node)
    return {name: identity.compute_short_hash(*map(identity.compute_syntax_hash, each)) for name, each in nodes.items()}


def _walk_functions(parent: ast.AST, prefix: str) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, (*_DEFINITIONS, ast.Lambda)):
            name = prefix + getattr(node, "name", "<lambda>")
            yield name, node
            yield from _walk_functions(node, f"{name}.<locals>.")
        else:
            yield from _walk_functions(node, f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix)
