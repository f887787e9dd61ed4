"""Single calls, each with exactly the prompt that the model saw."""

from collections.abc import Iterator

from distill_pipeline.dataset.configs.config import CALL_COLUMNS, DatasetConfig, Row, SelectedRun, build_call_row


def _build_rows(selected: SelectedRun) -> Iterator[Row]:
    calls = [call for run in selected.run.conversations for call in run.calls if call.reply.is_target]
    return (build_call_row(call) for call in sorted(calls, key=lambda call: call.line) if not call.reply.is_empty)


_MEANING = "one good call of a passed run: what the model saw, and what it answered"
CONFIG = DatasetConfig("steps", _MEANING, CALL_COLUMNS, ("kept",), _build_rows, needs_calls=True)
