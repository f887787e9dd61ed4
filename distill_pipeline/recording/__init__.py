"""Record the calls of any smolagents model. Works alone, without Dagster, polars or datasets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distill_pipeline.recording.model import RecordingModel
    from distill_pipeline.recording.recorder import Recorder, Run
    from distill_pipeline.recording.student import StudentModel

__all__ = ["Recorder", "RecordingModel", "Run", "StudentModel"]
_MODULES = {"Recorder": "recorder", "Run": "recorder", "RecordingModel": "model", "StudentModel": "student"}


def __getattr__(name: str) -> Any:
    """Import these classes on first use. They import smolagents, which the gateway does not need."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
