"""Report the problems that the stages find as asset checks, redacted and as plain text."""

from collections.abc import Iterable, Iterator, Mapping

import dagster as dg

from distill_pipeline.core.markdown import format_code_block
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.orchestration.exit_summary import register_exit_message


def build_check_specs(
    asset_key: dg.AssetKey, descriptions: Mapping[str, str], is_blocking: bool = True
) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(name, asset=asset_key, description=description, blocking=is_blocking)
        for name, description in descriptions.items()
    ]


def build_check_results(
    asset_key: dg.AssetKey,
    descriptions: Mapping[str, str],
    redactor: Redactor,
    problems: Mapping[str, str | None],
    warnings: Mapping[str, str] | None = None,
) -> Iterator[dg.AssetCheckResult]:
    """Yield one result per check. An entry in `problems` fails the run; one in `warnings` fails only the check."""
    logger = dg.get_dagster_logger()  # Dagster's CLI prints only the name of a failed check
    for name in descriptions:
        severity = dg.AssetCheckSeverity.ERROR
        if message := redactor.redact_text(problems.get(name) or ""):
            logger.error(message)
            register_exit_message(message)
        elif message := redactor.redact_text((warnings or {}).get(name, "")):
            logger.warning(message)
            severity = dg.AssetCheckSeverity.WARN
        description = format_code_block(message) if message else None  # the UI renders it as Markdown
        yield dg.AssetCheckResult(
            passed=not message, asset_key=asset_key, check_name=name, severity=severity, description=description
        )


def build_skipped_check_results(
    asset_key: dg.AssetKey, names: Iterable[str], reason: str
) -> Iterator[dg.AssetCheckResult]:
    """Yield a result that says that the check did not run, since Dagster requires one for each check."""
    for name in sorted(names):
        yield dg.AssetCheckResult(passed=True, asset_key=asset_key, check_name=name, description=f"Not run. {reason}")
