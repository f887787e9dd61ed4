"""Errors that the review page maps to HTTP status codes."""

from distill_pipeline.errors import ConfigurationError, StateError


class NotFoundError(ConfigurationError):
    """An id or a filter value matches nothing."""


class TableNotReadyError(StateError):
    """The curated table does not exist, or is being replaced."""
