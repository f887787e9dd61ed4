"""Single calls with a label, for training on passed and failed runs that make no pair."""

from collections.abc import Iterator

from distill_pipeline.dataset.configs.config import CALL_COLUMNS, DatasetConfig, Row, SelectedRun, build_call_row


def _build_rows(selected: SelectedRun) -> Iterator[Row]:
    calls = sorted((call for run in selected.run.conversations for call in run.calls), key=lambda call: call.line)
    has_passed = selected.kind == "kept"
    for call in [call for call in calls if call.reply.is_target or not has_passed][-1:]:
        if not call.reply.is_masked:
            yield build_call_row(call) | {"label": has_passed}


_MEANING = "the last call of a passed or a failed run, labelled with its outcome"
CONFIG = DatasetConfig(
    "kto", _MEANING, CALL_COLUMNS | {"label": "flag"}, ("kept", "negative"), _build_rows, needs_calls=True
)
