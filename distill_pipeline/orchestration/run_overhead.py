"""Cut the fixed cost of a command-line run, which dominates a night with few new records."""

import atexit
import functools
import gc
import sys
from typing import Any

from distill_pipeline.orchestration.exit_summary import is_single_run_process

_SQLITE_EVENT_LOG_MODULE = "dagster._core.storage.event_log.sqlite.sqlite_event_log"


def reduce_run_overhead() -> None:
    """Tune the garbage collector and the event log. This affects the process, so no host project calls it."""
    if is_single_run_process():
        gc.freeze()  # Dagster's modules hold no garbage
        _pool_event_log_connections()
    atexit.register(_skip_final_collection)


def _pool_event_log_connections() -> None:
    """Reuse one engine per database. Dagster's SQLite event log builds one per query, at twice the cost.

    Dagster has no setting for this. With another storage, or a release without this module, nothing changes.
    """
    module: Any = sys.modules.get(_SQLITE_EVENT_LOG_MODULE)
    if not (create_engine := getattr(module, "create_engine", None)):
        return
    engines: dict[str, Any] = {}

    @functools.wraps(create_engine)
    def get_engine(url: str, poolclass: object = None, **options: Any) -> Any:
        if url not in engines:
            engines[url] = create_engine(url, **options)
            atexit.register(engines[url].dispose)
            engines[url].dispose = lambda: None
        return engines[url]

    module.create_engine = get_engine


def _skip_final_collection() -> None:
    """Skip a slow collection. Triton, which a local model loads, reports leaks without it."""
    if "triton" not in sys.modules:
        gc.freeze()
