"""A console logger that prints the stages' messages, and Dagster's events only at the DEBUG level."""

import logging
import sys
from typing import Any

import dagster as dg

_LABELS = {logging.WARNING: "Warning: ", logging.ERROR: "Error: ", logging.CRITICAL: "Error: "}


class _PlainHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        meta = getattr(record, "dagster_meta", {})
        message = meta.get("orig_message", record.getMessage())
        if self.level <= logging.DEBUG:
            message = record.getMessage()
        elif event := meta.get("dagster_event"):
            if not event.is_step_failure:  # other error events repeat the step failure
                return
            error = event.step_failure_data.error
            message = f"{event.step_key} failed. {_format_cause(error)}"
        # The stream is looked up now: a progress bar replaces it, to keep lines above the bar.
        print(f"{_LABELS.get(record.levelno, '')}{message}".rstrip(), file=sys.stderr, flush=True)


def _format_cause(error: Any) -> str:
    if error is None or error.cls_name in ("Failure", "DagsterAssetCheckFailedError"):
        return ""  # register_exit_message prints the cause
    return error.to_string()


@dg.logger({"log_level": dg.Field(str, default_value="INFO", description="DEBUG adds Dagster's own events.")})
def plain_console(context: dg.InitLoggerContext) -> logging.Logger:
    """Log plain lines, without ids and timestamps."""
    level = context.logger_config["log_level"].upper()
    logger = logging.Logger("distill", level)
    logger.addHandler(_PlainHandler(level))
    return logger
